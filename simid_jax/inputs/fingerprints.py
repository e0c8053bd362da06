"""Hashes of raw CSI, by which a recording is known again however it is cut or preprocessed."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Inexact, Int, UInt64

from simid_jax.captures import Capture
from simid_jax.captures.former import as_misread
from simid_jax.inputs.pipeline import WHOLE

_RUN = 8
_MARKS_EACH, _WIDEST_SPACING = 16, 64


class Fingerprint(NamedTuple):
    """Of one recording."""

    digest: int
    """Equal for recordings whose values are all equal."""
    runs: UInt64[np.ndarray, " runs"]
    """A hash of every 8 packets in a row."""

    @classmethod
    def of(
        cls, csi: Inexact[np.ndarray, "packets channels"], part: Sequence[float] = WHOLE
    ) -> Self:
        """Of the packets between two fractions of a capture, rounded to float32."""
        first, last = np.round(np.multiply(part, len(csi))).astype(int)
        kind = np.complex64 if np.iscomplexobj(csi) else np.float32
        words = np.ascontiguousarray(csi[first:last], kind).view(np.uint32)
        packets = np.einsum("pc,c->p", words, _odd_numbers(words.shape[1]))
        packets ^= packets >> np.uint64(29)
        runs = np.lib.stride_tricks.sliding_window_view(packets, min(_RUN, len(packets)))
        # A frozen or silent stretch is the same in unrelated recordings.
        varied = 2 * (runs[:, 1:] != runs[:, :-1]).sum(1) >= runs.shape[1] - 1
        digest = _hashed(packets.tobytes())
        return cls(digest, np.append(runs[varied] @ _odd_numbers(runs.shape[1]), np.uint64(digest)))

    @classmethod
    def of_capture(cls, capture: Capture, part: Sequence[float] = WHOLE) -> Self:
        """As `of`. It is also among the marks of an earlier run that misread the same file."""
        own, wrong = cls.of(capture.csi, part), as_misread(capture)
        if wrong is capture:
            return own
        return own._replace(runs=np.append(cls.of(wrong.csi, part).runs, own.runs))

    def named(self, name: str) -> Self:
        """For a data set in which the name says which recording it is."""
        return type(self)(
            self.digest ^ (mark := _hashed(name.encode())), np.array([mark], np.uint64)
        )

    def marks(self) -> UInt64[np.ndarray, " marks"]:
        """Enough of the runs to notice any recording that shares a fair stretch with this one.

        The first and the last are among them, so a recording that overlaps one end is always noticed.
        """
        spacing = int(np.clip(len(self.runs) // _MARKS_EACH, 1, _WIDEST_SPACING))
        return np.r_[self.runs[::-spacing], self.runs[:1], self.runs[-2:-1]]

    def spread_marks(self, count: int) -> UInt64[np.ndarray, " count"]:
        """Exactly so many of the runs, from the first to the last."""
        return self.runs[np.linspace(0, max(0, len(self.runs) - 2), count).astype(int)]

    def held(self, sorted_marks: UInt64[np.ndarray, " marks"]) -> UInt64[np.ndarray, " held"]:
        """Those of the marks that are among its runs."""
        if not len(sorted_marks):
            return sorted_marks
        nearest = sorted_marks.take(np.searchsorted(sorted_marks, self.runs), mode="clip")
        return nearest[nearest == self.runs]

    def is_among(self, sorted_marks: UInt64[np.ndarray, " marks"]) -> bool:
        """Whether it shares packets with a recording that gave some of these marks."""
        return bool(len(self.held(sorted_marks)))


def overlapping_among(fingerprints: Sequence[Fingerprint]) -> Int[np.ndarray, " recordings"]:
    """`overlapping`, where every fingerprint is at hand."""
    marks = np.unique(np.concatenate([one.marks() for one in fingerprints]))
    return overlapping([one.held(marks) for one in fingerprints])


def overlapping(held: Sequence[UInt64[np.ndarray, " held"]]) -> Int[np.ndarray, " recordings"]:
    """For each recording, an earlier one that it shares packets with, or -1 if it is to be kept.

    `held` has the marks that each holds, of those of all. No two that are kept share any.
    """
    holder: dict[int, int] = {}
    earlier = np.full(len(held), -1)
    for index, marks in enumerate(map(np.ndarray.tolist, held)):
        earlier[index] = next((holder[mark] for mark in marks if mark in holder), -1)
        if earlier[index] < 0:
            holder |= dict.fromkeys(marks, index)
    return earlier


def _hashed(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


@functools.lru_cache(maxsize=16)
def _odd_numbers(count: int) -> np.ndarray:
    """Stored marks depend on these, so they come from a standard and not from NumPy's generator."""
    return np.frombuffer(hashlib.shake_128(b"simid").digest(8 * count), "<u8") | np.uint64(1)
