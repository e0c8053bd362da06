"""SimID's Butterworth filter, and the decimation that it allows."""

import functools

import numpy as np
from jaxtyping import Float

CUTOFF_HZ = 2.0
DECIMATED_HZ = 25.0
PAD_SAMPLES = 8  # As released. SciPy's default of 9 moves the edges by several percent.
_LONGEST_MATRIX = 2048


def decimation_step(sample_rate: float) -> int:
    """Every how-manyth sample to keep for about 25 Hz: 8 at 200 Hz, 1 at 20 or 30 Hz."""
    return max(1, round(sample_rate / DECIMATED_HZ))


def kept_samples(length: int, step: int) -> np.ndarray:
    """Every `step`-th sample and the last, so that no sample needs extrapolating."""
    return np.unique(np.append(np.arange(0, length, step), length - 1))


def lowpass(
    signal: Float[np.ndarray, "*batch time channels"],
    sample_rate: float,
    cutoff_hz: float = CUTOFF_HZ,
    step: int = 1,
) -> Float[np.ndarray, "*batch kept channels"]:
    """A second-order Butterworth filter, forward and backward, then `kept_samples`. In float64."""
    cutoff, length = cutoff_hz / (sample_rate / 2), signal.shape[-2]
    if length > _LONGEST_MATRIX:
        return _filter(signal, cutoff, step)
    return _filter_matrix(length, cutoff, step) @ signal


def _filter(signal: np.ndarray, cutoff: float, step: int) -> np.ndarray:
    import scipy.signal  # Half a second, which runs that do not filter need not pay.

    filtered = scipy.signal.filtfilt(
        *scipy.signal.butter(2, cutoff), signal, -2, padlen=PAD_SAMPLES
    )
    return filtered[..., kept_samples(signal.shape[-2], step), :]


@functools.lru_cache(maxsize=8)
def _filter_matrix(length: int, cutoff: float, step: int) -> np.ndarray:
    matrix = np.ascontiguousarray(_filter(np.eye(length), cutoff, step))
    matrix[np.abs(matrix) < 1e-30] = 0  # Subnormal numbers would slow the product down.
    return matrix
