"""Finds the table in a text, among titles, log lines and damaged rows, for PyArrow to read."""

import collections
import csv
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from simid_jax.captures import clocks, esp32, esp32_logs
from simid_jax.captures.cells import Table, column_of, kind_of
from simid_jax.errors import InputError

_LIST = re.compile(r'\[[^\[\]"]{47,}+\]')
_QUOTED = re.compile(r'"[^"]*+"')
_MARKS = ",.'\N{RIGHT SINGLE QUOTATION MARK} \xa0\N{NARROW NO-BREAK SPACE}"
_GROUPED = re.compile(rf"[-+]?[1-9]\d{{0,2}}([{_MARKS}])\d{{3}}((?:\1\d{{3}})*(?:(?!\1)[.,]\d+)?)")
_SAMPLE_LINES, _MOST_COLUMNS, _MOST_WIDTHS = 10, 2**17, 64


def read(lines: list[str], as_0_2: bool) -> Table:
    """The rows of the commonest width. Release 0.2 knew a list only in an ESP32's log."""
    unmarked, has_wrong_header = 0, False
    if is_log := esp32_logs.recognises(lines):
        lines, unmarked = esp32_logs.packets_in(lines)
    if is_log or not as_0_2:
        lines = [_with_lists_quoted(line) if "[" in line else line for line in lines]
    separator = _separator(lines)
    lines = _tidied(lines, separator, as_0_2) or [""]
    header, rows, damaged = _rows(lines, separator, as_0_2)
    step = max(1, len(rows) // _SAMPLE_LINES)
    sample = [_cells(row, separator) for row in (*rows[:4], *rows[4:-1:step], *rows[4:][-1:])]
    if is_log:
        names, has_wrong_header = esp32_logs.names_of(header, sample)
    else:
        names = _names(header, sample, as_0_2)
    marks = list(map(_thousands_mark, names, zip(*sample, strict=False)))
    places = [str(place) for place in range(len(names))]
    content = "\n".join([*rows, ""]).encode()
    block = max(2**20, 8 * max(map(len, rows)))
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        pyarrow.csv.ReadOptions(column_names=places, block_size=block, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=separator, invalid_row_handler=lambda row: "skip"),
        pyarrow.csv.ConvertOptions(
            column_types={at: pa.string() for at, mark in zip(places, marks, strict=False) if mark},
            strings_can_be_null=True,
        ),
    )
    columns = [
        column_of(name, pc.replace_substring(cells, mark, "") if mark else cells)
        for name, mark, cells in zip(names, marks, table.columns, strict=False)
    ]
    return Table(columns, unmarked + damaged + len(rows) - len(table), is_log, has_wrong_header)


def _with_lists_quoted(line: str) -> str:
    return _LIST.sub(lambda found: f'"{found[0]}"', line) if '"[' not in line else line


def _separator(lines: Sequence[str]) -> str:
    """Commas come after the others, as they may be decimal marks, and spaces come last."""
    sample = max(lines[:200], key=lambda line: sum(map(line.count, "0123456789")))
    sample = _QUOTED.sub("0", sample).strip(" \t;|,")
    best = max("\t;|", key=sample.count)
    has_list = kind_of(max(sample.split(best), key=len)) == "lists"
    has_list &= sum(best in line for line in lines[:200]) > 1
    if best in sample and (has_list or 2 * sample.count(best) + 1 >= sample.count(",")):
        return best
    return "," if "," in sample else " "


def _tidied(lines: list[str], separator: str, as_0_2: bool) -> list[str]:
    """Without blank rows and padding. A time on a line of its own joins the packet after it."""
    lines = [line.strip(" \0") for line in lines if line.strip(f' \t\0"{separator}')]
    if separator == " ":
        lines = [" ".join(line.split()) if "  " in line or "\t" in line else line for line in lines]
    else:
        lines = [line.replace(f'{separator} "', f'{separator}"') for line in lines]
    is_time = [len(line) < 40 and kind_of(line) in ("numbers", "times") for line in lines]
    if as_0_2 or not 0.4 < np.mean(is_time or [False]) < 0.6:
        return lines
    before = ["", *(line if time else "" for line, time in zip(lines, is_time, strict=True))]
    return [
        f'"{time}"{separator}{line}' if time else line
        for time, line, alone in zip(before, lines, is_time, strict=False)
        if not alone
    ]


def _width(line: str, separator: str) -> int:
    """0 for a line that ends within quotes."""
    if '"' in line and '"' in (line := _QUOTED.sub("", line)):
        return 0
    return line.count(separator) + 1


def _cells(line: str, separator: str) -> list[str]:
    if '"' in line and len(line) <= csv.field_size_limit():
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
    return [cell.strip() for cell in line.split(separator)]


def _values_in(line: str, separator: str) -> int:
    """How many cells hold values, if enough of them do for a packet, and else 0."""
    kinds = [kind_of(cell) for cell in _cells(line, separator) if cell]
    count = len(kinds) - kinds.count("words")
    is_packet = {"lists", "bytes"} & {*kinds} or 2 * count >= len(kinds) > 1
    return count if is_packet else 0


def _rows(lines: list[str], separator: str, as_0_2: bool) -> tuple[list[str], list[str], int]:
    """The header's cells, the rows, and the count of other lines that hold values."""
    widths = np.array([_width(line, separator) for line in lines], int)
    # Separators at the ends of lines are cut off, unless they stand for empty cells.
    trimmed = [line.rstrip(f" {separator}") for line in lines]
    fewer = widths - [
        line.count(separator, len(cut)) for line, cut in zip(lines, trimmed, strict=True)
    ]
    if np.bincount(fewer.clip(0), minlength=1).max() >= np.bincount(widths, minlength=1).max():
        lines, widths = trimmed, fewer
    for width, _ in collections.Counter(widths[widths > 0].tolist()).most_common(_MOST_WIDTHS):
        places = np.flatnonzero(widths == width)
        if width > _MOST_COLUMNS:
            raise InputError(f"it has {width:,} columns; the limit is {_MOST_COLUMNS:,}")
        if usual := max(_values_in(lines[at], separator) for at in places[[len(places) // 2, -1]]):
            break
    else:
        raise InputError(f"no line holds a packet's numbers; it begins {''.join(lines[:1])[:80]!r}")
    first = next(
        (at for at in places[:200] if not _is_header(lines[at], separator, usual)), places[0]
    )
    above = [line for line in lines[:first][-200:] if _is_header(line, separator, usual)]
    # Of the lines above the rows, the header has a name of its own for most columns.
    count = len if as_0_2 else lambda names: len({*names} - {""})
    misfits = {line: abs(count(_cells(line, separator)) - width) for line in above[::-1]}
    header = min(misfits, key=misfits.__getitem__, default="")
    rows = [lines[at] for at in places if at >= first and lines[at] != header]
    others = (lines[at] for at in np.flatnonzero(widths != width) if lines[at] not in above)
    damaged = sum(
        "CSI_DATA" in line[:9] or _values_in(line[:200], separator) > 0 for line in others
    )
    return _cells(header.casefold(), separator), rows or [lines[first]], damaged


def _is_header(line: str, separator: str, usual: int) -> bool:
    """A line of words, or of rising numbers as in `0,1,2,label`."""
    if not (count := _values_in(line, separator)):
        return True
    cells = _cells(line, separator)
    numbers = np.array([float(cell) for cell in cells if re.fullmatch(r"-?\d{1,9}(\.0+)?", cell)])
    if count < usual:
        return len(numbers) >= max(2, 0.9 * count) and (np.diff(numbers) > 0).mean() > 0.9
    return len(numbers) == count and clocks.counts_up(numbers)


def _names(header: list[str], sample: list[list[str]], as_0_2: bool) -> list[str]:
    """Empty ones if the header does not fit the rows. R gives the row numbers no name."""
    width, first = len(sample[0]), [row[0] for row in sample[:4]]
    numbered = all(map(str.isdecimal, first)) and (np.diff(np.array(first, float)) == 1).all()
    if len(header) == width - 1 and (numbered or as_0_2):
        return ["index", *header]
    if len(header) == width and 2 * header.count("") <= width:
        return [header[0] or "index", *header[1:]]
    splits_numbers = re.search(r"(^|,)[1-9]\d{0,2},\d{3}\b", ",".join(sample[-1]))
    if (
        1 < len(header) < width <= len(header) + 4
        and splits_numbers
        and any(map(clocks.is_named, header))
    ):
        raise InputError(
            "its rows have more cells than its header; save it without thousands separators"
        )
    return [""] * width


def _thousands_mark(name: str, column: Sequence[str]) -> str | None:
    """In `1,234` it is a decimal mark, unless the column's name or other cells rule that out."""
    if not (grouped := list(filter(None, map(_GROUPED.fullmatch, column)))):
        return None
    if certain := [found[1] for found in grouped if found[2] or found[1] not in ",."]:
        return certain[0]
    mark = grouped[0][1]
    numbers = [cell for cell in column if re.fullmatch(r"[-+]?\d+([.,]\d+)?", cell)]
    others = [cell for cell in numbers if not _GROUPED.fullmatch(cell)]
    if any(mark in cell for cell in others):
        return None
    counts_ticks = name.casefold() == esp32.CLOCK or clocks.unit_in(name) in ("ms", "us", "ns")
    values = [float(cell.replace(mark, "").replace(",", ".")) for cell in numbers]
    passes_a_thousand = bool(others) and values == sorted(values)
    return mark if counts_ticks or passes_a_thousand else None
