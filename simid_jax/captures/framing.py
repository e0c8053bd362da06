"""Finds the intact records of a binary log, so that no decoder sees a damaged one."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

SAMPLE_BYTES = 2**18
"""How much of a file's beginning decides its format."""
_BYTES_AT_ONCE = 2**22
_MOST_RECORDS_BETWEEN = 1000


class Records(NamedTuple):
    """A log's intact records."""

    starts: Int[np.ndarray, " records"]
    headers: np.ndarray
    damaged: int


class Framing(NamedTuple):
    """How to know a record by its header, wherever it lies."""

    header: np.dtype
    marks: Mapping[int, range]
    """What the bytes at some offsets may be. The first should be a rare one."""
    lengths: Callable[[np.ndarray], np.ndarray]
    """The whole record's, for each header. It is 0 where a header contradicts itself."""
    other_lengths: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    """Given the file and places in it, the length of a record without CSI at each, or 0."""

    def fits(self, content: bytes) -> bool:
        """Whether a file begins as such a log."""
        sample = content[:SAMPLE_BYTES]
        return b"\0" in sample and bool(len(self.records(sample).starts))

    def records(self, content: bytes) -> Records:
        """A record is damaged if it runs into the next. So is a gap that others do not fill."""
        data = np.frombuffer(content, np.uint8)
        last = len(data) - self.header.itemsize + 1
        if last <= 0:
            return Records(np.zeros(0, int), np.zeros(0, self.header), 0)
        found = [self._headers(data, at, last) for at in range(0, last, _BYTES_AT_ONCE)]
        starts, headers, lengths = map(np.concatenate, zip(*found, strict=True))
        ends, following = np.r_[0, starts + lengths], np.r_[starts, len(data)]
        intact = (ends <= following)[1:]
        for _ in range(_MOST_RECORDS_BETWEEN if self.other_lengths else 0):
            gaps = np.flatnonzero(ends + 2 < following)
            if not self.other_lengths or not (steps := self.other_lengths(data, ends[gaps])).any():
                break
            ends[gaps] += steps
        ends[0] += following[0] == 1  # Some writers begin with a byte that tells their byte order.
        return Records(starts[intact], headers[intact], int((ends != following).sum()))

    def _headers(self, data: np.ndarray, first: int, last: int) -> tuple[np.ndarray, ...]:
        (offset, allowed), *others = self.marks.items()
        stop = min(first + _BYTES_AT_ONCE, last)
        starts = first + np.flatnonzero(_within(data[first + offset : stop + offset], allowed))
        for offset, allowed in others:
            starts = starts[_within(data[starts + offset], allowed)]
        headers = rows_at(data, starts, self.header.itemsize).view(self.header)[:, 0]
        lengths = self.lengths(headers).astype(int)
        return starts[lengths > 0], headers[lengths > 0], lengths[lengths > 0]


def header_of(size: int, /, **fields: tuple[int, str]) -> np.dtype:
    """A header of so many bytes, with each field's offset and type."""
    offsets, formats = zip(*fields.values(), strict=True)
    return np.dtype({"names": [*fields], "formats": formats, "offsets": offsets, "itemsize": size})


def rows_at(
    content: bytes | np.ndarray, starts: Int[np.ndarray, " rows"], size: int
) -> UInt8[np.ndarray, "rows size"]:
    """A copy of so many bytes from each start."""
    return np.lib.stride_tricks.sliding_window_view(np.frombuffer(content, np.uint8), size)[starts]


def key_of(columns: Iterable[np.ndarray]) -> Int[np.ndarray, " rows"]:
    """One number for each row of up to seven columns of bytes."""
    return np.sum([column.astype(int) << 8 * at for at, column in enumerate(columns)], axis=0)


def decoded(
    records: UInt8[np.ndarray, "records size"],
    decode: Callable[[str, int], np.ndarray],
    head: bytes = b"",
) -> np.ndarray:
    """`decode(path, count)` on a few at a time, since `csiread` reads only files, into doubles."""
    step, parts = _BYTES_AT_ONCE // records.shape[1], []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "intact"
        for start in range(0, len(records), step):
            path.write_bytes(head + (some := records[start : start + step]).tobytes())
            parts.append(decode(str(path), len(some)).astype(np.complex64, order="C"))
    return np.concatenate(parts)


def _within(values: np.ndarray, allowed: range) -> np.ndarray:
    return (values >= allowed.start) & (values <= allowed.stop - 1)
