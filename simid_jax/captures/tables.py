"""Text tables with a packet in each row: ESP32 integers, complex numbers or amplitudes."""

import re
from collections.abc import Sequence

import numpy as np

from simid_jax.captures import esp32
from simid_jax.captures.capture import AmbiguousCapture, Capture, commonest
from simid_jax.errors import InputError

_WRAPPING = str.maketrans(dict.fromkeys("\"'()[]") | {"\N{MINUS SIGN}": "-", "\xa0": " "})
_NUMBER = re.compile(r"\s*[-+]?[\d.][\d.,eE+\-ij ]*")
_IMAGINARY = re.compile(r"\d[ij]\b")
_TIME_NAME = re.compile(r"(\w+[ _])?(t|ts|time|times|timestamps?|seconds)([ _]\w+)?")
_NOT_CSI_NAMES = ("index", "id", "seq", "packet", "rssi", "unnamed: 0")
_FEWEST_COLUMNS = 2


def _separator(lines: Sequence[str]) -> str | None:
    """None means runs of spaces. Commas come last, as they may be decimal marks."""
    sample = max(lines[:200], key=lambda line: sum(map(line.count, "0123456789"))).strip(" \t;|,")
    best = max("\t;|", key=sample.count)
    if sample.count(best) and 2 * sample.count(best) + 1 >= sample.count(","):
        return best
    return "," if "," in sample else None


def _rows(lines: Sequence[str]) -> tuple[list[str], np.ndarray, int]:
    """The header's names, the intact rows, and the count of damaged ones. Prose is passed over."""
    separator = _separator(lines)
    rows: list[np.ndarray] = []
    headers, damaged = {}, 0
    for line in lines:
        line = line.translate(_WRAPPING).strip(f" \t{separator or ''}")
        if (
            separator and 2 * separator in line
        ):  # An empty column; a lone empty cell shortens its row.
            line = separator.join(filter(None, line.split(separator)))
        numeric = line if separator == "," else line.replace(",", ".")
        is_complex = ("j" in line or "i" in line) and _IMAGINARY.search(line)
        if is_complex:
            numeric = numeric.replace("i", "j").replace(" ", "" if separator else " ")
        try:
            if line:
                rows.append(np.array(numeric.split(separator), complex if is_complex else float))
        except ValueError:
            cells = [cell.strip().casefold() for cell in line.split(separator)]
            is_data = 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > len(cells)
            if not is_data or any(_TIME_NAME.fullmatch(cell) for cell in cells):
                headers[len(cells)] = cells
            else:
                damaged += 1
    finite = [row for row in rows if len(row) >= _FEWEST_COLUMNS and np.isfinite(row).all()]
    if not finite:
        raise InputError("it holds no intact row of numbers")
    table = np.stack([finite[index] for index in commonest([len(row) for row in finite])])
    width = table.shape[1]
    # pandas leaves the name of its index column empty.
    header = headers.get(width) or (["index", *headers[width - 1]] if width - 1 in headers else [])
    numbered = [row for row in rows[:1] if _counts_up(row)]
    skipped = damaged + len(rows) - len(table) - sum(len(row) != width for row in numbered)
    return header, table[1:] if _counts_up(table[0]) else table, skipped


def _counts_up(values: np.ndarray) -> bool:
    """As column numbers or row numbers do, and no signal."""
    steps = np.diff(values.real)
    return len(values) >= 5 and bool(
        (steps >= 1).all() and np.median(steps) == 1 and not (values.real % 1).any()
    )


def _looks_like_a_clock(column: np.ndarray, others: np.ndarray) -> bool:
    if np.iscomplexobj(column) and column.imag.any():
        return False
    rising = np.diff(column.real) >= 0
    if np.median(column.real) > 1e6 > np.median(np.abs(others)):
        return len(column) < 3 or rising.mean() > 0.5
    return len(column) >= 16 and bool(rising.all()) and len(np.unique(column)) > len(column) / 2


def _in_seconds(clock: np.ndarray, name: str) -> np.ndarray | None:
    """The unit is the one that the name gives, or the one that makes it a date. Else it is unknown."""
    for suffix, scale in (("ms", 1e3), ("us", 1e6), ("ns", 1e9), ("s", 1), ("seconds", 1)):
        if re.split("[ _]", name)[-1] == suffix:
            return clock / scale
    for scale in (1, 1e3, 1e6, 1e9):
        if 1e9 < np.median(clock) / scale < 4e9 and (
            scale > 1 or np.ptp(clock) < 1e5 or (clock % 1).any()
        ):
            return clock / scale
    return clock if (clock % 1).any() and np.median(np.diff(clock, prepend=0)) < 1 else None


def _split_columns(header: list[str], table: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The CSI columns, and the time in seconds if a column holds it."""
    names = header or [""] * table.shape[1]
    columns = [at for at, name in enumerate(names) if name not in _NOT_CSI_NAMES]
    if columns and not header and _counts_up(table[:, 0]):
        columns.pop(0)
    clocks = [at for at in columns if _TIME_NAME.fullmatch(names[at])]
    if not clocks and len(columns) > _FEWEST_COLUMNS:
        clocks = [
            at for at in (columns[-1], columns[0]) if _looks_like_a_clock(table[:, at], table)
        ][:1]
    seconds = _in_seconds(table[:, clocks[0]].real, names[clocks[0]]) if clocks else None
    return table[:, [at for at in columns if at not in clocks]], seconds


def read_table(lines: Sequence[str], capture_format: str | None) -> Capture:
    """Rows of text, with a packet in each."""
    header, table, skipped = _rows(lines)
    if not len(table):
        raise InputError("it holds no intact row of numbers")
    values, seconds = _split_columns(header, table)
    if np.iscomplexobj(values):
        return Capture(values, "complex table", seconds, skipped)
    width, integers = values.shape[1], not (values % 1).any()
    if capture_format is None and integers:
        signed, usual = bool((values < 0).any()), width in esp32.ROW_LENGTHS
        if signed != usual:
            raise AmbiguousCapture(
                f"rows of {width} integers may be ESP32 CSI or amplitudes; set "
                "--capture_format=esp32 or --capture_format=amplitudes"
            )
        capture_format = "esp32" if signed else "amplitudes"
    if capture_format != "esp32":
        return Capture(values, "amplitudes", seconds, skipped)
    if width % 2 or not integers:
        raise InputError(f"ESP32 rows are pairs of integers, and these hold {width} other numbers")
    return Capture(esp32.from_integers(values), "esp32", seconds, skipped)
