"""What a run reads: a split, and a way to get its preprocessed signals."""

import dataclasses
import hashlib
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from simid_jax.data.protocols import fit_for_episodes, wi_per81_split
from simid_jax.data.table import GALLERY, Split, Table
from simid_jax.errors import InputError, listing
from simid_jax.options import DataOptions
from simid_jax.signal.preprocessing import WI_PER81_AMPLITUDES, Preprocessing

Reader = Callable[[np.ndarray], Iterable[np.ndarray]]

_log = logging.getLogger(__name__)


class Recordings(NamedTuple):
    signals: Float[np.ndarray, "recordings time channels"]
    table: Table
    fingerprints: np.ndarray

    def where(self, mask: np.ndarray) -> "Recordings":
        return Recordings(self.signals[mask], self.table[mask], self.fingerprints[mask])


@dataclasses.dataclass(frozen=True)
class Data:
    split: Split
    read: Reader
    """From a table's `row` column to its preprocessed recordings, one at a time."""
    preprocessing: Preprocessing
    options: DataOptions = dataclasses.field(default_factory=DataOptions)
    read_static: Callable[[np.ndarray], np.ndarray] | None = None
    """The static control's input, where it is not the mean of what the model sees."""

    @classmethod
    def from_arrays(
        cls,
        signals: Float[np.ndarray, "recordings time channels"],
        split: Split,
        sample_rate: float | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> Self:
        """Unfiltered recordings in memory, in the order of the table that `split` came from."""
        if np.ndim(signals) != 3:
            raise InputError(
                f"signals has shape {np.shape(signals)}, not [recordings, time, channels]"
            )
        steps = preprocessing or Preprocessing.simid(
            signals.shape[1], signals.shape[2], sample_rate
        )

        def read(rows: np.ndarray) -> Iterable[np.ndarray]:
            return (steps.middle_window(signals[row], name=f"recording {row}") for row in rows)

        return cls(split, read, steps)

    @classmethod
    def from_wi_per81(
        cls,
        captures: Sequence[np.ndarray],
        labels: Table,
        options: DataOptions,
        preprocessing: Preprocessing,
        validate: bool = False,
    ) -> Self:
        """Complex captures of 1000 packets, whose `labels` have `a` or `b` as the scene."""
        windows = np.concatenate([preprocessing(capture) for capture in captures])
        each = len(windows) // len(captures)
        table = dataclasses.replace(
            labels[np.arange(len(labels)).repeat(each)],
            window=np.tile(np.arange(each), len(labels)),
            row=np.arange(len(windows)),
        )

        def read_static(rows: np.ndarray) -> np.ndarray:
            return np.concatenate([WI_PER81_AMPLITUDES(c).mean(1) for c in captures])[rows]

        split = wi_per81_split(table, options.protocol or "official", validate)
        return cls(split, windows.__getitem__, preprocessing, options, read_static)

    def load(self, table: Table, side: str, seen: np.ndarray | None = None) -> Recordings:
        """Reads a table's signals, without repeats. One that is in `seen` may only be gallery."""
        table = table[fit_for_episodes(table, side)]
        signals = _aligned_empty((len(table), *self.preprocessing.shape))
        by_name = self.options.dataset == "xrf55"  # Its published splits are lists of names.
        kept: dict[int, int] = {}
        trained_on, leaked, repeated = set(map(int, [] if seen is None else seen)), [], []
        for index, signal in enumerate(self.read(table.row)):
            mark = fingerprint(signal, table.origin[index] if by_name else "")
            if mark in trained_on and table.role[index] != GALLERY:
                leaked.append(table.origin[index])
            elif mark in kept:
                repeated.append(table.origin[index])
            else:
                signals[len(kept)], kept[mark] = signal, index
        if not kept:
            raise InputError(f"the run was trained on every recording given for {side}")
        for names, reason in (
            (leaked, "the run trained on them"),
            (repeated, "they repeat others"),
        ):
            if names:
                _log.warning("Left out of %s because %s: %s", side, reason, listing(names))
        table, marks = table[np.array(list(kept.values()))], np.array(list(kept), np.uint64)
        usable = fit_for_episodes(table, side)
        recordings = Recordings(signals[: len(kept)], table, marks)
        return recordings if usable.all() else recordings.where(usable)

    def static(self, recordings: Recordings) -> Float[np.ndarray, "recordings channels"]:
        """Each recording's time-averaged amplitude."""
        if self.read_static:
            return self.read_static(recordings.table.row)
        if self.preprocessing.keep_phase:
            return np.hypot(*np.split(recordings.signals, 2, axis=-1)).mean(1)
        return recordings.signals.mean(1)


def fingerprint(signal: np.ndarray, name: str = "") -> int:
    """Equal for equal recordings. Every value counts, through the sums."""
    sums, middle = signal.view(np.uint32).sum(0, np.uint32), signal[len(signal) // 2]
    summary = sums.tobytes() + middle.tobytes() + name.encode()
    return int.from_bytes(hashlib.blake2b(summary, digest_size=8).digest())


def _aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    """On a 64-byte boundary, where JAX's CPU backend uses an array without copying it."""
    buffer = np.empty(math.prod(shape) + 16, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)
