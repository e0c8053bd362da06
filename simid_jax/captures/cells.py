"""Turns a column that PyArrow has read into numbers, times or lists, whichever file held it."""

import binascii
import collections
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_Kind = Literal["numbers", "times", "addresses", "bytes", "lists", "words"]
_WRAPPING = " \t\xa0\"'()[]"
_DIGITS = r"(\d[\d,.'\u2019 \xa0\u202f]*+|\.\d+)(e[-+]?\d+)?"
_TIME = r"(?P<hour>\d\d?)(?P<rest>:\d\d:\d\d(?:[.,]\d{1,9})?)"
# The first that fits a whole cell. A packet has at least 52 bytes, and a checksum has fewer.
_KINDS: dict[_Kind, str] = {
    "addresses": r"([\da-f]{2}:){5}[\da-f]{2}",
    "times": rf".{{0,30}}?{_TIME}.{{0,12}}",
    "bytes": r"[\w+/]{68,}+=*|([\da-f]{2} ){51,}+[\da-f]{2}",
    "lists": r"[-+\d.eijnfa\u2212,;|\s()\[\]]{48,}+",
    "numbers": rf"[-+\u2212]?({_DIGITS}( ?[-+] ?{_DIGITS})?[ij]?|inf|nan)",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{form})" for kind, form in _KINDS.items()), re.IGNORECASE)
_AROUND_SIGNS = re.compile(" ?([-+]) ?")
_TO_SPACES = str.maketrans(dict.fromkeys(",;|()[]", " "))
_SAMPLE, _AT_ONCE, _HALF_A_DAY = 16, 2**14, 12 * 3600


class Column(NamedTuple):
    """One of a table's. A number or time that is missing or damaged is NaN."""

    name: str
    """In small letters, and empty where the file gives none."""
    kind: _Kind
    example: str
    values: np.ndarray
    """Numbers, seconds, a number for each address, or all the lists end to end."""
    lengths: np.ndarray | None = None
    """Of each row's list, which may have been written as bytes."""


class Table(NamedTuple):
    """A packet in each row."""

    columns: list[Column]
    damaged: int = 0
    """Rows that could not be split into these columns."""
    is_log: bool = False
    """Whether its rows are an ESP32's `CSI_DATA` lines."""
    has_wrong_header: bool = False


def kind_of(cell: str) -> _Kind:
    """What a cell of text holds."""
    found = _KIND.fullmatch(cell.strip(_WRAPPING))
    return next(kind for kind in _KINDS if found[kind]) if found else "words"


def column_of(name: str, cells: pa.ChunkedArray) -> Column:
    """Text is of the kind that most of its cells are. Words among values are mostly damage."""
    name = name.strip().casefold()
    if cells.null_count == len(cells):
        return Column(name, "words", "", np.zeros(len(cells)))
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        return Column(name, "numbers", str(cells[0]), _compact(cells.to_numpy()))
    filled = (cells := cells.combine_chunks()).drop_null()
    if pa.types.is_timestamp(cells.type):
        seconds = _floats(cells.cast(pa.timestamp("ns")).cast(pa.int64())) / 1e9
        return Column(name, "times", str(filled[0]), seconds)
    if hasattr(cells, "value_lengths"):
        return _nested(name, cells)
    if pa.types.is_binary(cells.type):
        return _of_bytes(name, cells.fill_null(b"").to_pylist())
    sample = filled[:: 1 + len(filled) // _SAMPLE].cast(pa.string()).to_pylist()
    kinds = collections.Counter(map(kind_of, sample))
    kind = max(kinds, key=lambda kind: kinds[kind] / (4 if kind == "words" else 1))
    return _of_text(Column(name, kind, sample[0], np.zeros(len(cells))), cells.cast(pa.string()))


def _of_text(column: Column, cells: pa.Array) -> Column:
    match column.kind:
        case "numbers":
            coded = cells.fill_null("nan").dictionary_encode()  # CSI repeats few values.
            plain = pc.replace_substring(pc.utf8_trim(coded.dictionary, _WRAPPING), ",", ".")
            return column._replace(values=_numbers(plain)[coded.indices.to_numpy()])
        case "times":
            return column._replace(values=_seconds(cells))
        case "addresses":
            codes = pc.utf8_lower(cells.fill_null("")).dictionary_encode().indices
            return column._replace(values=codes.to_numpy())
        case "bytes":
            return _of_bytes(column.name, list(map(_decoded, cells.fill_null("").to_pylist())))
        case "lists":
            spaced = [
                (cell or "").translate(_TO_SPACES).strip() or None for cell in cells.to_pylist()
            ]
            lists = pc.ascii_split_whitespace(pa.array(spaced, pa.string()))
            return column._replace(values=_numbers(lists.flatten()), lengths=_lengths(lists))
    return column


def _floats(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _compact(values: np.ndarray) -> np.ndarray:
    """In single precision if that loses nothing, which halves the time that integers take."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    return single if (single == values).all() else values.astype(float, copy=False)


def _lengths(lists: pa.Array) -> np.ndarray:
    return lists.value_lengths().fill_null(0).to_numpy().astype(int)


def _numbers(cells: pa.Array) -> np.ndarray:
    """A few at a time, since PyArrow takes no complex number and stops at a damaged cell."""
    parts = [np.zeros(0, np.float32)]
    for start in range(0, len(cells), _AT_ONCE):
        some = cells[start : start + _AT_ONCE]
        try:
            _floats(some[:1])  # To fail at every cell takes long.
            parts.append(_compact(_floats(some)))
        except pa.ArrowInvalid:
            values = _complex(some)
            parts.append(values if values.imag.any() else values.real)
    return np.concatenate(parts)


def _complex(cells: pa.Array) -> np.ndarray:
    line = pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], cells), ",")[0].as_py()
    try:
        return np.loadtxt([line or "nan"], complex, comments=None, delimiter=",").reshape(
            len(cells)
        )
    except ValueError:
        return np.fromiter(map(_number, cells.to_pylist()), complex)


def _number(cell: str) -> complex:
    try:
        return complex(
            _AROUND_SIGNS.sub(r"\1", re.sub("i$", "j", cell.replace("\N{MINUS SIGN}", "-")))
        )
    except ValueError:
        return np.nan


def _seconds(cells: pa.Array) -> np.ndarray:
    """By the time of day alone, so that neither the order of day and month nor "PM" matters."""
    found = pc.extract_regex(cells, _TIME)
    hour = pc.utf8_lpad(pc.struct_field(found, "hour"), 2, "0")
    rest = pc.replace_substring(pc.struct_field(found, "rest"), ",", ".")
    whole = pc.binary_join_element_wise(hour, pc.utf8_slice_codeunits(rest, 0, 6), "")
    seconds = _floats(pc.strptime(whole, "%H:%M:%S", "s", error_is_null=True).cast(pa.int64()))
    fraction = pc.binary_join_element_wise("0", pc.utf8_slice_codeunits(rest, 6), "")
    seconds = seconds % (2 * _HALF_A_DAY) + _floats(fraction)
    seconds[np.isfinite(seconds)] = np.unwrap(seconds[np.isfinite(seconds)], period=_HALF_A_DAY)
    return seconds


def _nested(name: str, lists: pa.Array) -> Column:
    """Lists of lists are joined. Pairs of fractions are real and imaginary parts."""
    lengths, inner = _lengths(lists), column_of(name, pa.chunked_array([lists.flatten()]))
    if inner.kind not in ("numbers", "lists"):
        return Column(name, "words", "[...]", np.zeros(len(lists)))
    values = inner.values
    if inner.lengths is not None:
        ends = np.r_[0, inner.lengths.cumsum()][np.r_[0, lengths.cumsum()]]
        lengths = np.diff(ends)
        if (inner.lengths == 2).all() and np.isrealobj(values) and (values % 1 > 0).any():
            values, lengths = values[::2] + 1j * values[1::2], lengths // 2
    return Column(name, "lists", f"[{inner.example.strip('[.], ')}, ...]", values, lengths)


def _decoded(cell: str) -> bytes:
    """Hexadecimal or base64. A damaged one gives a single byte, which no packet is."""
    try:
        is_hexadecimal = not cell.strip("0123456789abcdefABCDEF ")
        return (
            bytes.fromhex(cell) if is_hexadecimal else binascii.a2b_base64(cell, strict_mode=True)
        )
    except ValueError:
        return b"\0"


def _of_bytes(name: str, rows: Sequence[bytes]) -> Column:
    values = np.frombuffer(b"".join(rows), np.int8)
    return Column(name, "bytes", values[:8].tobytes().hex(), values, np.array([*map(len, rows)]))
