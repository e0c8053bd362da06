"""Wi-PER81's three outlier rules. They run in float64, since values often sit on a bound."""

import numpy as np
from jaxtyping import Float

from simid_jax.errors import InputError, one_of

_HAMPEL_WINDOW = 50


def _beyond_fences(amplitude: np.ndarray) -> np.ndarray:
    lower, upper = np.quantile(amplitude, [0.25, 0.75], axis=0)
    reach = 1.5 * (upper - lower)
    return (amplitude < lower - reach) | (amplitude > upper + reach)


def _beyond_three_deviations(amplitude: np.ndarray) -> np.ndarray:
    return np.abs(amplitude - amplitude.mean(0)) > 3 * amplitude.std(0)


def _median_of_even_count(windows: np.ndarray) -> np.ndarray:
    # Sorting short rows is several times quicker than np.median's partition.
    middle = _HAMPEL_WINDOW // 2
    return np.sort(windows)[:, middle - 1 : middle + 1].mean(-1)


def _beyond_local_median(amplitude: np.ndarray) -> np.ndarray:
    outlying = np.zeros(amplitude.shape, bool)
    if len(amplitude) < _HAMPEL_WINDOW:
        return outlying
    centres = slice(_HAMPEL_WINDOW // 2, len(amplitude) - _HAMPEL_WINDOW // 2 + 1)
    for subcarrier, series in enumerate(np.ascontiguousarray(amplitude.T)):
        windows = np.lib.stride_tricks.sliding_window_view(series, _HAMPEL_WINDOW)
        median = _median_of_even_count(windows)
        deviation = _median_of_even_count(np.abs(windows - median[:, None]))
        outlying[centres, subcarrier] = np.abs(series[centres] - median) > 3 * deviation
    return outlying


RULES = {"iqr": _beyond_fences, "hampel": _beyond_local_median, "zscore": _beyond_three_deviations}


def remove_outliers(
    amplitude: Float[np.ndarray, "packets subcarriers"], rule: str = "iqr"
) -> Float[np.ndarray, "packets subcarriers"]:
    """Replaces each outlier with its subcarrier's last good value, or at the start the first one.

    `iqr`: outside Q1 - 1.5 IQR to Q3 + 1.5 IQR. `zscore`: over 3 deviations from the mean.
    `hampel`: over 3 MAD from the median of packets i - 25 to i + 24.
    """
    find = RULES[one_of("rule", rule, RULES)]
    amplitude = np.asarray(amplitude)
    if amplitude.ndim != 2 or not amplitude.size or np.iscomplexobj(amplitude):
        raise InputError(f"amplitude must be real, [packets, subcarriers], not {amplitude.shape}")
    amplitude = amplitude.astype(np.float64)
    if not np.isfinite(amplitude).all():
        raise InputError("amplitude holds NaN or infinite values")
    good = ~find(amplitude)
    packet = np.arange(len(amplitude))[:, None]
    source = np.maximum.accumulate(np.where(good, packet, good.argmax(0)), axis=0)
    return np.take_along_axis(amplitude, source, axis=0)
