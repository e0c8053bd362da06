"""The rules that pick a table's CSI and its clock, whichever kind of file held it."""

import re
from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from simid_jax.captures import clocks, esp32
from simid_jax.captures.capture import AmbiguousCapture, Request, check_size
from simid_jax.captures.cells import Column, Table
from simid_jax.captures.rows import Rows, places_in
from simid_jax.errors import InputError, listing

_NOT_CSI = re.compile(
    r"phase|angle|rssi|(?<!de)noise|label|class|target|subj|person|user|participant|volunteer|ident"
    r"|index$|^unnamed|^(id|seq|packet|frame)$"
)
_SAYS_CSI = re.compile("csi|amp|mag|sub|data")
_PARTS = re.compile(r"(?<![a-z])(?:(real|re|i)|imag|im|q)(?![a-z])")
_FEWEST_ROWS = 8  # Fewer may be whole or equal by chance, and are too few to train on.


def chosen(table: Table, request: Request) -> Rows:
    """The columns that `--columns` names, or else that the table's own names or values show."""
    columns = table.columns
    if wanted := request.options.columns:
        csi = [columns[at] for at in places_in(wanted, [column.name for column in columns])]
        for column in csi:
            if column.kind != "numbers" and (column.lengths is None or len(csi) > 1):
                _ask(table, f"--columns={wanted} takes {column.kind}, not numbers or one list")
    else:
        csi = _csi_in(table)
    taken = set(map(id, csi))
    others = [column for column in columns if id(column) not in taken]
    return rows_of(table, csi, _clock_in(others, csi))


def _csi_in(table: Table) -> list[Column]:
    usable = [c for c in table.columns if not (_NOT_CSI.search(c.name) or clocks.is_named(c.name))]
    numbers = [column for column in usable if column.kind == "numbers"]
    lists = [[column] for column in usable if column.lengths is not None]
    families: dict[str, list[Column]] = {}
    for column in numbers:
        stem = _PARTS.sub("part", re.sub(r"[\W\d_]+", " ", column.name).strip())
        families.setdefault(stem, []).append(column)
    largest = max(map(_size, [*lists, *families.values()]), default=0)
    if not lists and len(numbers) > 1 and largest < max(2, min(len(numbers) / 2, 16)):
        return _of_one_kind(table, numbers)  # Names such as a, b and c say nothing.
    found = [one for one in (*lists, *families.values()) if _size(one) >= max(2, largest / 4)]
    if len(found) > 1:
        found = [one for one in found if _SAYS_CSI.search(one[0].name)] or found
    if len(found) > 1:
        _ask(table, f"{listing([one[0].name or 'a list' for one in found])} could each be the CSI")
    if not found:
        _ask(table, "no list or row of numbers in it is named as CSI")
    (csi,) = found
    if csi[0].lengths is not None:
        return csi
    return _paired(csi) if re.search("[a-z]", csi[0].name) else _of_one_kind(table, csi)


def _size(columns: list[Column]) -> int:
    lengths = columns[0].lengths
    return len(columns) if lengths is None else int(lengths.max())


def _paired(family: list[Column]) -> list[Column]:
    """Columns such as `real_1` and `imag_1` become one."""
    parts = [(_PARTS.search(column.name), column) for column in family]
    real = [column for part, column in parts if part and part[1]]
    imaginary = [column for part, column in parts if part and not part[1]]
    if not len(real) == len(imaginary) == len(family) / 2:
        return family
    with np.errstate(invalid="ignore"):  # An infinite part makes NaN, and so a damaged row.
        pairs = zip(real, imaginary, strict=True)
        return [a._replace(values=a.values + 1j * b.values) for a, b in pairs]


def _of_one_kind(table: Table, csi: list[Column]) -> list[Column]:
    """Columns whose names say nothing, less the row numbers and the clock."""
    if len(csi) > 2 and clocks.counts_up(csi[0].values):
        csi = csi[1:]
    for edge in (-1, 0):
        if len(csi) > 2 and clocks.looks_like_one(csi[edge].values, csi[len(csi) // 2].values):
            csi = csi[:-1] if edge else csi[1:]
    kinds = [_kind(column.values) for column in csi]
    if "whole numbers" in kinds and len(csi) in esp32.ROW_LENGTHS:
        kinds = kinds[esp32.FIRST_BYTES :]  # These are often constant.
    usual = max({*kinds} - {None}, key=kinds.count, default=None)
    for column, kind in zip(csi[-len(kinds) :], kinds, strict=True):
        if kind not in (usual, None):
            place = 1 + list(map(id, table.columns)).index(id(column))
            _ask(table, f"column {place} holds {kind} among {usual}, and may be a label")
    return csi


def _kind(values: np.ndarray) -> str | None:
    """None for a null subcarrier, which fits any kind."""
    values = values[np.isfinite(values)]
    if len(values) < _FEWEST_ROWS or not values.any():
        return None
    if (values == values[0]).all():
        return "one constant"
    if np.iscomplexobj(values):
        return "complex numbers"
    return "whole numbers" if (values == values.round()).all() else "fractions"


def _ask(table: Table, cause: str) -> NoReturn:
    cells = [
        f"{column.name or place}: {column.example[:20]}"
        for place, column in enumerate(table.columns, 1)
    ]
    shown = cells if len(cells) <= 8 else [*cells[:4], "...", *cells[-4:]]
    raise AmbiguousCapture(
        f"{cause}; its first row is {', '.join(shown)}; name the CSI with --columns, as in 1..64"
    )


def _clock_in(others: Sequence[Column], csi: Sequence[Column]) -> Column | None:
    """The ESP32's own, or the finest that its name or its times show, or one that rises."""
    numbers = [c for c in others if c.kind == "numbers" and not _NOT_CSI.search(c.name)]
    found = (
        [column for column in numbers if column.name == esp32.CLOCK]
        or [
            c
            for c in others
            if c.kind == "times" or (c.kind == "numbers" and clocks.is_named(c.name))
        ]
        or [c for c in numbers if clocks.looks_like_one(c.values, csi[len(csi) // 2].values)]
    )
    found = [c for c in found if clocks.is_named(c.name) or not clocks.counts_up(c.values)]
    return max(found, key=lambda column: len(np.unique(column.values)), default=None)


def rows_of(table: Table, csi: Sequence[Column], clock: Column | None) -> Rows:
    """The intact rows. A list is intact if it is as long as its row says, or as most are."""
    named = {column.name: column.values for column in table.columns if column.kind == "numbers"}
    if (lengths := csi[0].lengths) is None:
        values = np.array([column.values for column in csi]).T
        lengths = np.where(np.isnan(values).all(1), 0, len(csi))
        intact = lengths > 0
    else:
        counts = np.bincount(lengths[lengths > 1], minlength=1)
        usual = len(counts) - 1 - counts[::-1].argmax()
        intact = (lengths > 1) & ((lengths == usual) | (lengths == named.get("len", 0)))
        check_size(len(lengths) * (longest := int(lengths[intact].max(initial=0))), "it fills")
        values = np.zeros((len(lengths), longest), csi[0].values.dtype)
        kept = csi[0].values if intact.all() else csi[0].values[intact.repeat(lengths)]
        values[np.arange(longest) < (lengths * intact)[:, None]] = kept
    intact &= (values.real < np.inf).all(1)
    if clock and 2 * (timed := intact & np.isfinite(clock.values)).sum() > intact.sum():
        intact = timed
    else:
        clock = None
    if not intact.any():
        raise InputError(
            f"every row lacks some of its {values.shape[1]} values, or has text for one"
        )
    says_esp32 = table.is_log or "first_word" in named
    senders = [column.values for column in table.columns if column.kind == "addresses"]
    first_word = named.get("first_word", np.full(len(intact), np.nan))
    return Rows(
        values if intact.all() else values[intact],
        lengths[intact],
        names=[column.name for column in csi],
        skipped=table.damaged + int(np.count_nonzero(lengths) - intact.sum()),
        ticks=clock.values[intact].real.astype(float) if clock else None,
        clock_name=(clocks.DATES if clock.kind == "times" else clock.name) if clock else "",
        senders=senders[0][intact] if senders else np.zeros(intact.sum(), int),
        first_word=first_word[intact],
        is_esp32=csi[0].kind == "bytes" or (csi[0].kind == "lists" and says_esp32),
    )
