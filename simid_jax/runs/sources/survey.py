"""Finds one shape of window for captures of unequal length and rate, and says what it leaves out."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from simid_jax.captures.capture import Capture, commonest
from simid_jax.data.omissions import Omission, omitted
from simid_jax.data.table import Table
from simid_jax.errors import InputError, listing
from simid_jax.inputs.preprocessing import SHORTEST_RECORDING, Preprocessing
from simid_jax.signal.windows import longest_stretch, packet_rate

# Recordings beyond this are taken to be continuous, and not one action each.
_LONGEST_WINDOW_SECONDS, _CONTINUOUS_WINDOW_SECONDS = 20, 5
_RATE_OF_UNTIMED = 100  # Only to turn those two into packets.
_LEAST_SHARE = 0.25

_log = logging.getLogger(__name__)


class Extent(NamedTuple):
    """The size of a capture. `rate` is None, and `seconds` 0, without timestamps."""

    packets: int
    channels: int
    rate: float | None = None
    seconds: float = 0.0
    """Of its longest unbroken stretch."""

    @classmethod
    def of(cls, capture: Capture) -> Self:
        """Measures a capture."""
        if capture.csi.ndim != 2:
            shape = capture.csi.shape
            raise InputError(f"{capture.name} has shape {shape}, not [packets, channels]")
        (packets, channels), times = capture.csi.shape, capture.timestamps
        if times is None or not (rate := packet_rate(times)):
            return cls(packets, channels)
        return cls(packets, channels, rate, float(np.ptp(times[longest_stretch(times)])))


@dataclasses.dataclass(frozen=True)
class Survey:
    """Captures' labels and sizes, and the stated packet rate of those without timestamps."""

    table: Table
    extents: Sequence[Extent]
    stated_rate: float | None

    def preprocessing(self, parts: int) -> Preprocessing:
        """A window is as long as the shortest recording of a usual length, or one of its `parts`."""
        channels = [extent.channels for extent in self.extents]
        usual, rate = channels[commonest(channels)[0]], self._rate()
        lengths = self._lengths(rate)[np.equal(channels, usual)]
        least = max(SHORTEST_RECORDING, int(np.ceil(np.median(lengths) / 2)))
        shortest = int(min(lengths[lengths >= least], default=least))
        length, per_second = shortest // parts, rate or _RATE_OF_UNTIMED
        if shortest > _LONGEST_WINDOW_SECONDS * per_second + 1:
            length = min(length, round(_CONTINUOUS_WINDOW_SECONDS * per_second))
        steps = Preprocessing.simid(max(SHORTEST_RECORDING, length), usual, rate)
        return dataclasses.replace(steps, least_share=_LEAST_SHARE)

    def usable(self, preprocessing: Preprocessing) -> tuple[Table, np.ndarray, list[Omission]]:
        """The captures that give a window, how many whole ones fit into each, and the others."""
        names, usual, length = self.table.origin, preprocessing.channels, preprocessing.shortest
        channels = np.array([extent.channels for extent in self.extents])
        samples, fits = self._lengths(preprocessing.sample_rate), channels == usual
        if not fits.any():
            raise InputError(f"{names[0]} and the rest have {channels[0]} channels, not {usual}")
        if not (kept := fits & (samples >= length)).any():
            raise InputError(f"{names[0]} and the rest are too short: {length} samples needed")
        left_out = omitted(self.table[~fits], f"lacking {usual} channels (or transposed)")
        left_out += omitted(self.table[fits & ~kept], f"being too short, under {length} samples")
        untimed = kept & np.array([not extent.rate for extent in self.extents])
        if not preprocessing.sample_rate:
            _log.info("With no timestamps and no --sample_rate, nothing is filtered or decimated.")
        elif untimed.any() and not self.stated_rate:
            _log.warning(
                "Taken to be at %g Hz, having no timestamps: %s",
                *(preprocessing.sample_rate, listing(names[untimed])),
            )
        return self.table[kept], samples[kept] // preprocessing.length, left_out

    def _rate(self) -> float | None:
        rates = [extent.rate for extent in self.extents if extent.rate]
        return self.stated_rate or (float(f"{np.median(rates):.3g}") if rates else None)

    def _lengths(self, rate: float | None) -> np.ndarray:
        def samples(extent: Extent) -> int:
            seconds = extent.seconds
            if not seconds and self.stated_rate:
                seconds = (extent.packets - 1) / self.stated_rate
            return round(seconds * rate) + 1 if seconds and rate else extent.packets

        return np.array([samples(extent) for extent in self.extents])
