"""Rows as terminal text, Markdown or CSV. The first row is the header, and text stays text."""

import csv
import io
import re
from collections.abc import Sequence

import numpy as np
from etils import epath

from simid_jax.files import write_atomically

Rows = Sequence[Sequence[object]]


def _printable(cell: object) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in str(cell))


def aligned(rows: Rows) -> str:
    cells = [[_printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def markdown(rows: Rows) -> str:
    def escaped(cell: object) -> str:
        return re.sub(r"[\\`*<>\[\]|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _printable(cell))

    lines = ["| " + " | ".join(map(escaped, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def write_csv(path: epath.PathLike, rows: Rows) -> None:
    """A leading apostrophe stops a spreadsheet from running text as a formula."""

    def inert(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text).writerows([inert(cell) for cell in row] for row in rows)
    write_atomically(path, text.getvalue().encode())


def percent(rate: float) -> str:
    return f"{100 * rate:.1f}"


def mean_and_spread(rates: Sequence[float]) -> str:
    """In percent, with the standard deviation over seeds if there are several."""
    spread = f" ± {percent(float(np.std(rates, ddof=1)))}" if len(rates) > 1 else ""
    return percent(float(np.mean(rates))) + spread
