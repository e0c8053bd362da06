"""From packets at uneven times to windows of evenly spaced samples."""

import math

import numpy as np
from jaxtyping import Float

_LONGEST_GAP_SECONDS = 1.0


def cut_windows(
    signal: Float[np.ndarray, "time channels"], length: int
) -> Float[np.ndarray, "windows length channels"]:
    """The fewest evenly spread windows that cover the signal. They overlap rather than pad."""
    if len(signal) == length:
        return signal[None]
    starts = np.linspace(0, len(signal) - length, math.ceil(len(signal) / length))
    return signal[starts.round().astype(int)[:, None] + np.arange(length)]


def longest_stretch(timestamps: Float[np.ndarray, " packets"]) -> slice:
    """The most packets in a row between which the clock neither steps back nor skips a second."""
    intervals = np.diff(timestamps)
    breaks = np.flatnonzero((intervals < 0) | (intervals > _LONGEST_GAP_SECONDS)) + 1
    bounds = np.concatenate([[0], breaks, [len(timestamps)]])
    longest = np.diff(bounds).argmax()
    return slice(int(bounds[longest]), int(bounds[longest + 1]))


def packet_rate(timestamps: Float[np.ndarray, " packets"]) -> float | None:
    """Packets a second over the longest stretch, or None where the clock stands still."""
    times = timestamps[longest_stretch(timestamps)]
    return float((len(times) - 1) / (times[-1] - times[0])) if times[-1] > times[0] else None


def resample(
    signal: Float[np.ndarray, "packets channels"],
    timestamps: Float[np.ndarray, " packets"],
    sample_rate: float,
) -> Float[np.ndarray, "time channels"]:
    """Samples at an even rate: the mean of the packets nearest to each, or else interpolated."""
    position = (timestamps - timestamps[0]) * sample_rate
    slots, first, counts = np.unique(position.round(), return_index=True, return_counts=True)
    means = np.add.reduceat(signal, first, axis=0, dtype=np.float64) / counts[:, None]
    times = np.add.reduceat(position, first) / counts
    grid = np.arange(slots[-1] + 1)
    return np.stack([np.interp(grid, times, channel) for channel in means.T], axis=1)
