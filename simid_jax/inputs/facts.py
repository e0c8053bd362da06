"""How a recording was captured, as opposed to what it shows.

Resampling, bridging lost packets and mirroring a short recording all leave marks that a model can see.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from simid_jax.captures import Capture


class Packets(NamedTuple):
    """What was received in one unbroken stretch, before any resampling."""

    values: Float[np.ndarray, "packets features"]
    times: Float[np.ndarray, " packets"]
    """In samples of the run, from the start of the capture."""
    antennas: int = 0
    """A bit for each receive antenna that they are from. 0 where the file does not say."""

    @classmethod
    def of(cls, capture: Capture, values: np.ndarray, times: np.ndarray, rows: slice) -> Self:
        """Some rows of a capture, whose `values` and `times` have a row for each of its packets.

        A packet that repeats the one before is left out, since that is how some tools hide a lost one.
        """
        csi, values, times = capture.csi[rows], values[rows], times[rows]
        alike = 1 + np.flatnonzero(csi[1:, 0] == csi[:-1, 0])
        if len(repeats := alike[(csi[alike] == csi[alike - 1]).all(1)]):
            values, times = np.delete(values, repeats, 0), np.delete(times, repeats)
        return cls(values, times, sum({1 << one.receiver for one in capture.channels or ()}))

    def between(self, start: float, stop: float) -> Self:
        """Those from one time to another."""
        first, last = np.searchsorted(self.times, [start, stop])
        return self._replace(values=self.values[first:last], times=self.times[first:last])

    @property
    def span(self) -> float:
        """The time from the first to the last."""
        return float(self.times[-1] - self.times[0]) if len(self.times) else 0.0

    @property
    def duration(self) -> float:
        """Its span, and one more interval for the last packet."""
        return self.span * len(self.times) / (len(self.times) - 1) if self.span else 1.0


def longest(stretches: Sequence[Packets]) -> Packets:
    """The stretch that lasts longest."""
    return max(stretches, key=lambda packets: packets.span)


class Facts(NamedTuple):
    """Times are in samples of the run. The last five facts are those of the longest stretch."""

    length: float
    """Of all stretches together."""
    gaps: float
    """How often it breaks."""
    antennas: float
    """As in `Packets`."""
    span: float
    rate: float
    """Packets received for each sample."""
    loss: float
    """The share of packets that are missing, going by the usual interval between two."""
    unevenness: float
    """The variance of those intervals, over their mean squared. Jitter and loss both raise it."""
    timing_error: float
    """The root mean square of the time from a random moment to the nearest packet."""

    @classmethod
    def of(cls, stretches: Sequence[Packets]) -> Self:
        """Measures a recording."""
        packets = longest(stretches)
        whole = sum(one.duration for one in stretches), len(stretches) - 1, packets.antennas
        if not packets.span:
            return cls(*whole, 0.0, 1.0, 0.0, 0.0, 0.0)
        intervals = np.diff(packets.times)
        mean = packets.span / len(intervals)
        error = math.sqrt(intervals @ intervals**2 / (12 * packets.span))
        if np.ptp(intervals) < 1e-3 * mean:
            return cls(*whole, packets.span, 1 / mean, 0.0, 0.0, error)
        unevenness = float(intervals.var()) / mean**2
        return cls(*whole, packets.span, 1 / mean, _loss(intervals), unevenness, error)

    @property
    def sending_rate(self) -> float:
        """Packets for each sample, had none been lost."""
        return self.rate / (1 - self.loss)

    @property
    def spacing(self) -> float:
        """The mean length of the interval that a random moment falls into."""
        return (1 + self.unevenness) / self.rate


def _loss(intervals: np.ndarray) -> float:
    # Even where two packets in three are lost, a quarter of the intervals are the usual one.
    short = np.quantile(intervals[intervals > 0], 0.25, method="lower")
    usual = np.median(intervals[(intervals > short / 2) & (intervals < 1.5 * short)])
    steps = np.round(intervals / usual).clip(1)
    # A lost packet leaves a whole multiple. Packets that merely come in bursts leave any interval.
    if not (steps > 1).any() or np.abs(intervals / usual - steps)[steps > 1].mean() > 0.2:
        return 0.0
    return float(1 - len(intervals) / steps.sum())
