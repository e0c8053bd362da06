"""Reads a capture and cuts it into windows, in the same way for training, testing and use."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Float

from simid_jax.captures import Capture, read_capture
from simid_jax.errors import listing
from simid_jax.inputs.equalising import Form
from simid_jax.inputs.facts import Facts, Packets, longest
from simid_jax.inputs.preprocessing import Preprocessing, Stretch, TooShort
from simid_jax.options import CaptureOptions
from simid_jax.signal.windows import cut_windows, elapsed, packet_rate, window_starts

Recording = str | os.PathLike[str] | np.ndarray | Capture
"""A file, a capture that was read from one, or unprocessed CSI as [packets, channels]."""
WHOLE = (0.0, 1.0)

_log = logging.getLogger(__name__)


class Windows(NamedTuple):
    """A recording as the model takes it."""

    signals: Float[np.ndarray, "windows time features"]
    starts: Float[np.ndarray, " windows"]
    """Where each begins in its capture, in window lengths."""
    static: Float[np.ndarray, " channels"]
    """The mean amplitude, with its gain, which the static control compares."""
    shares: Float[np.ndarray, " windows"] | float = 1.0
    """How much of each was recorded. The rest is mirrored."""
    facts: Facts | None = None
    """How it was captured. None where every recording of its source was captured alike."""


@dataclasses.dataclass
class Remarks:
    """What there is to say about some files, with one line for each kind of thing."""

    untimed: list[str] = dataclasses.field(default_factory=list)
    assumed_rate: float = 0.0
    lost_packets: dict[str, int] = dataclasses.field(default_factory=dict)

    def log(self) -> None:
        """As warnings."""
        if self.lost_packets:
            lost, names = sum(self.lost_packets.values()), listing(self.lost_packets, 3)
            _log.warning("Skipped %d damaged or odd packets, in %s", lost, names)
        if self.untimed:
            rate, names = self.assumed_rate, listing(self.untimed, 3)
            _log.warning("Taken to be at %g Hz, having no timestamps: %s", rate, names)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """How files are read, and what is then done to their CSI."""

    preprocessing: Preprocessing
    reading: CaptureOptions = CaptureOptions()
    form: Form | None = None
    """What a test cuts each recording down to, where facts of the captures predict the person."""

    def reading_as(self, options: CaptureOptions) -> Self:
        """With the options that are given in place of its own."""
        reading = dataclasses.replace(self.reading, **options.reading().given())
        return dataclasses.replace(self, reading=reading)

    def read(
        self,
        recording: Recording,
        options: CaptureOptions = CaptureOptions(),
        name: str = "the recording",
        remarks: Remarks | None = None,
    ) -> Capture:
        """Where `options` give no time axis, the run's is only a hint: a file may be transposed.

        Warnings are logged at once, unless `remarks` gather them.
        """
        if isinstance(recording, Capture):
            return recording
        if isinstance(recording, np.ndarray | jax.Array):
            return Capture(np.asarray(recording), "array", name=name)
        reading = dataclasses.replace(self.reading_as(options).reading, time_axis=options.time_axis)
        capture = read_capture(
            recording,
            reading,
            self.preprocessing.channels,
            self.reading.time_axis,
            report=False,
            accept_0_2=self.preprocessing.reads_as_0_2,
        )
        noted = remarks or Remarks()
        if lost := capture.skipped + capture.other_layout:
            noted.lost_packets[capture.name] = lost
        rate = self.preprocessing.sample_rate
        if rate and not reading.sample_rate and not _has_clock(capture):
            noted.untimed.append(capture.name)
            noted.assumed_rate = rate
        if not remarks:
            noted.log()
        return capture

    def stretches(self, capture: Capture) -> list[Stretch]:
        """Every unbroken stretch of a capture, evenly sampled."""
        return self.preprocessing.stretches(capture, self.reading.sample_rate)

    def windows(self, capture: Capture) -> Windows:
        """Windows that cover every stretch of a capture that is long enough for one."""
        return self.cut(self.stretches(capture), capture.name)

    def cut(self, stretches: Sequence[Stretch], name: str) -> Windows:
        """`windows`, for stretches that are at hand."""
        length, shortest = self.preprocessing.length, self.preprocessing.shortest
        if not (usable := [one for one in stretches if len(one.samples) >= shortest]):
            most = max((len(one.samples) for one in stretches), default=0)
            between = " between gaps" if len(stretches) > 1 else ""
            raise TooShort(f"{name} is too short: {most} samples{between} of {shortest} needed")
        received = [one.received() for one in usable]
        facts = Facts.of(received)
        if self.form:
            if not self.form.fits(facts):
                raise TooShort(f"{name} has too few packets to be made equal to the others")
            usable = [self._in_form(longest(received), self.form)]
        smoothed = [self.preprocessing.smooth(cut_windows(one.samples, length)) for one in usable]
        starts = [one.start + window_starts(len(one.samples), length) for one in usable]
        shares = [min(1, len(one.samples) / length) for one in usable]
        windows = self.finished(np.concatenate(smoothed), np.concatenate(starts) / length)
        return windows._replace(shares=np.repeat(shares, list(map(len, starts))), facts=facts)

    def _in_form(self, packets: Packets, form: Form) -> Stretch:
        values = form.taken_from(packets, self.preprocessing.keep_phase)
        samples = self.preprocessing.resampled(values, np.arange(len(values)) * form.spacing, 1.0)
        return Stretch(round(packets.times[0]), samples)

    def finished(self, smoothed: np.ndarray, starts: np.ndarray) -> Windows:
        """From windows that have been through the filter and the decimation."""
        static = self.preprocessing.amplitudes(smoothed).mean(1).mean(0)
        return Windows(self.preprocessing.levelled(smoothed), starts, static)

    def seconds(self, capture: Capture, windows: Windows) -> Float[np.ndarray, "windows 2"] | None:
        """When each window starts and ends. None where neither the file nor a rate tells."""
        samples = np.c_[windows.starts, windows.starts + windows.shares] * self.preprocessing.length
        if self.preprocessing.sample_rate:
            return samples / self.preprocessing.sample_rate
        capture = self.preprocessing.selected(capture)
        if capture.timestamps is not None and _has_clock(capture):
            return np.interp(samples, np.arange(len(capture.csi)), elapsed(capture.timestamps))
        return samples / self.reading.sample_rate if self.reading.sample_rate else None


def part_of(stretches: Sequence[Stretch], part: Sequence[float]) -> list[Stretch]:
    """The samples between two fractions of all that there are."""
    counts = np.array([len(stretch.samples) for stretch in stretches])
    first, last = np.round(np.multiply(part, counts.sum())).astype(int)
    bounds = zip(stretches, counts.cumsum() - counts, strict=True)
    return [
        stretch.part(first - before, last - before)
        for stretch, before in bounds
        if before < last and first < before + len(stretch.samples)
    ]


def _has_clock(capture: Capture) -> bool:
    return capture.timestamps is not None and bool(packet_rate(capture.timestamps))
