"""Lines of text, and numbers as spreadsheets write them."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence

import webencodings

from simid_jax.captures.clocks import unit_in
from simid_jax.errors import InputError

_SAMPLE_BYTES, _SAMPLE_LINES = 2**21, 100
_MARKS = ",.'\N{RIGHT SINGLE QUOTATION MARK} \xa0\N{NARROW NO-BREAK SPACE}"
_GROUPED = re.compile(rf"[-+]?[1-9]\d{{0,2}}([{_MARKS}])\d{{3}}((?:\1\d{{3}})*(?:(?!\1)[.,]\d+)?)")


def lines_of(content: bytes) -> list[str]:
    """UTF-8, or what a byte order mark says. Serial noise spoils only its own line."""
    return webencodings.decode(content, "utf-8")[0].splitlines()


def first_lines(content: bytes) -> list[str]:
    """Enough of them to tell the format."""
    return lines_of(content[:_SAMPLE_BYTES])


def without_quoted_commas(line: str) -> str:
    """For a line whose numbers are whole, so that a comma within quotes separates thousands."""
    return re.sub(r'"\d{1,3}(,\d{3})+"', lambda number: number[0].replace(",", ""), line)


def whole_number(cell: str) -> float:
    """With any thousands separator. NaN for anything else that is no number."""
    grouped = _GROUPED.fullmatch(cell := cell.strip())
    try:
        return float(cell.replace(grouped[1], "") if grouped else cell)
    except ValueError:
        return float("nan")


def plain_numbers(lines: Sequence[str], separator: str | None) -> Sequence[str]:
    """The lines without thousands separators, and with no separator inside a cell."""

    def cells(line: str) -> list[str]:
        try:
            return next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True), [])
        except csv.Error as error:
            raise InputError("it holds a cell that is too long to be a number") from error

    step = max(1, len(lines) // _SAMPLE_LINES)
    sample = [cells(line) for line in (*lines[:5], *lines[5::step], *lines[-1:])]
    width = max(map(len, sample), default=0)
    # A few cells may be empty or missing, but no row so short as a title is data.
    rows = [row for row in sample if 2 * len(row) > width > 1]
    marks = {
        column: mark
        for column in range(width)
        if (mark := _thousands_mark([row[column].strip() for row in rows if column < len(row)]))
    }
    if not marks and not any(separator == "," and "," in cell for row in rows for cell in row):
        return lines
    return [_rewritten(cells(line), marks.get, separator or " ") for line in lines]


def _thousands_mark(column: Sequence[str]) -> str | None:
    """In `1,234` it may be a decimal mark, unless other cells or the column's name rule that out."""
    grouped = [found for cell in column if (found := _GROUPED.fullmatch(cell))]
    if certain := [found[1] for found in grouped if found[2] or found[1] not in ",."]:
        return certain[0]
    numbers = [cell for cell in column if re.fullmatch(r"[-+]?[\d.,]+", cell)]
    others = [cell for cell in numbers if not _GROUPED.fullmatch(cell)]
    if not grouped or any(grouped[0][1] in cell for cell in others):
        return None
    is_in_ticks = any(
        unit_in(cell.rstrip(")").replace("(", "")) in ("ms", "us", "ns") for cell in column
    )
    plain = [float(cell.replace(grouped[0][1], "").replace(",", ".")) for cell in _simple(numbers)]
    passes_a_thousand = bool(others) and plain == sorted(plain)
    return grouped[0][1] if is_in_ticks or passes_a_thousand else None


def _simple(numbers: Iterable[str]) -> list[str]:
    return [cell for cell in numbers if re.fullmatch(r"[-+]?\d+([.,]\d+)?", cell)]


def _rewritten(cells: list[str], mark_of: Callable[[int], str | None], separator: str) -> str:
    for column, cell in enumerate(cells):
        if (mark := mark_of(column)) and _GROUPED.fullmatch(cell.strip()):
            cells[column] = cell.replace(mark, "")
    return separator.join(cell.replace(",", ".") for cell in cells)
