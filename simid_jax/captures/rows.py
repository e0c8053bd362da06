"""What the numbers in a table or an array are: ESP32 integers, complex CSI, amplitudes or decibels."""

import dataclasses
import fnmatch
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from simid_jax.captures import clocks, esp32, layouts, physics
from simid_jax.captures.capture import AmbiguousCapture, Capture, Request, has_signal, keeping
from simid_jax.captures.channels import Channel
from simid_jax.errors import InputError, listing

_CSIKIT_NAME = re.compile(r"sub[ _](\d{1,5})[ _]rxtx[ _](\d{1,2})/(\d{1,2})")
_PLACES = re.compile(r"(\d{1,9})(?:(?:\.\.|-)(\d{1,9})(?:/([1-9]\d{0,8}))?)?")


class Rows(NamedTuple):
    """A file's packets. A value is finite, or minus infinity as in decibels."""

    values: np.ndarray
    """Zeros fill the rows that are shorter than others."""
    lengths: Int[np.ndarray, " packets"]
    senders: Int[np.ndarray, " packets"]
    first_word: Float[np.ndarray, " packets"]
    """An ESP32's flag for an invalid one, or NaN."""
    ticks: np.ndarray | None
    clock_name: str
    names: Sequence[str] = ()
    skipped: int = 0
    is_esp32: bool = False
    """Whether the file says so."""

    @classmethod
    def of(cls, values: np.ndarray, ticks: np.ndarray | None, clock: str, skipped: int) -> "Rows":
        """A bare array's, all from one sender."""
        ones = np.ones(len(values), int)
        return cls(
            values, ones * values.shape[1], ones, ones * np.nan, ticks, clock, skipped=skipped
        )


def places_in(wanted: str, names: Sequence[str]) -> list[int]:
    """The columns that `--columns` means: numbers from 1, ranges as in `2..128/2`, names, `amp_*`."""
    places: list[int] = []
    for part in (part.strip().casefold() for part in wanted.split(",")):
        if span := _PLACES.fullmatch(part):
            first, last = int(span[1]), int(span[2] or span[1])
            found = (
                [*range(first - 1, last, int(span[3] or 1))]
                if 0 < first <= last <= len(names)
                else []
            )
        else:
            found = [
                at
                for at, name in enumerate(names)
                if name and (name == part or fnmatch.fnmatchcase(name, part))
            ]
        if not found:
            held = listing(filter(None, names)) or "which have no names"
            raise InputError(f"--columns={part} is not among its {len(names)} columns, {held}")
        places += found
    return list(dict.fromkeys(places))


def capture_of(rows: Rows, request: Request) -> Capture:
    """As `--capture_format` says, or else the names or the values."""
    name = request.options.capture_format
    if np.iscomplexobj(rows.values):
        if name in MEANINGS:
            request.warn("--capture_format is not used, since its values are complex")
        return _as_written(rows, request, "complex table")
    return MEANINGS[name if name in MEANINGS else _meaning_of(rows, request)](rows, request)


def _meaning_of(rows: Rows, request: Request) -> str:
    values, finite = rows.values, np.isfinite(rows.values).all(1)
    if _csikit_channels(rows):
        if finite.all() and values.min() < 0 and np.abs(values).max() <= 3.1416:
            raise AmbiguousCapture(
                "it seems to be CSIKit's export of phases; export amplitudes, or set "
                "--capture_format=decibels if it holds those"
            )
        return "decibels"
    if finite.mean() < 0.5:
        raise AmbiguousCapture("most rows hold -inf; if it is in dB, set --capture_format=decibels")
    if rows.is_esp32 and (np.rint(some := values[:100]) == some).all(1).mean() > 0.5:
        return "esp32"
    if not (np.rint(values) == values).all(1)[finite].all():
        return "amplitudes"
    signed, width = bool((values.min(1)[finite] < 0).any()), int(np.bincount(rows.lengths).argmax())
    if signed != (width in esp32.ROW_LENGTHS):
        raise AmbiguousCapture(
            f"rows of {width} integers may be ESP32 CSI or amplitudes; set --capture_format=esp32 "
            "or --capture_format=amplitudes, and --columns if some of them are not CSI"
        )
    return "esp32" if signed else "amplitudes"


def seconds_of(rows: Rows, request: Request) -> np.ndarray | None:
    """None without a working clock."""
    unit = request.options.time_unit
    if unit and (rows.ticks is None or rows.clock_name == clocks.DATES):
        request.warn("--time_unit is not used, since it has no clock of plain numbers")
    if rows.ticks is None or rows.clock_name == clocks.DATES:
        return rows.ticks
    if rows.is_esp32 and rows.clock_name == esp32.CLOCK and (request.as_0_2 or not unit):
        return clocks.seconds_from_counter(rows.ticks)
    return clocks.in_seconds(rows.ticks, rows.clock_name, unit)


def _as_written(rows: Rows, request: Request, name: str = "amplitudes") -> Capture:
    """The packets of the commonest sender and length."""
    senders = np.unique(rows.senders, return_inverse=True)[1]
    own = layouts.groups(senders * (rows.values.shape[1] + 1) + rows.lengths)[0]
    values, seconds = rows.values[own, : rows.lengths[own[0]]], seconds_of(rows, request)
    times = None if seconds is None else seconds[own]
    values = values.astype(np.result_type(values, np.float32), copy=False)
    capture = Capture(values, name, times, rows.skipped, len(rows.values) - len(own))
    return keeping(capture, has_signal(values))


def _decibels(rows: Rows, request: Request) -> Capture:
    """20 log10 of the amplitude. A column that is always `-inf` is a null subcarrier."""
    columns = np.flatnonzero(np.isfinite(rows.values[:, : rows.lengths.min()]).any(0)).tolist()
    if labels := _csikit_channels(rows):
        columns.sort(key=labels.__getitem__)
    with np.errstate(over="ignore"):
        values = 10 ** (rows.values[:, columns].astype(float) / 20)
    rows = rows._replace(values=values, lengths=np.full(len(values), len(columns)))
    channels = tuple(labels[at] for at in columns) if labels else None
    return dataclasses.replace(_as_written(rows, request, "decibels"), channels=channels)


def _csikit_channels(rows: Rows) -> list[Channel]:
    """Its header numbers a file's values from 0, and not by their frequency."""
    found = [match for name in rows.names if (match := _CSIKIT_NAME.fullmatch(name))]
    if len(found) != rows.values.shape[1]:
        return []
    field = f"row{1 + max(int(match[1]) for match in found)}"
    return [Channel(field, int(match[3]), int(match[2]), int(match[1])) for match in found]


def _esp32(rows: Rows, request: Request) -> Capture:
    """The packets of the commonest sender, of any length."""
    values, seconds = rows.values, seconds_of(rows, request)
    with np.errstate(invalid="ignore"):
        intact = (rows.lengths % 2 == 0) & (values.astype(np.int16) == values).all(1)
    if 2 * intact.sum() < len(intact):
        raise InputError(
            f"ESP32 rows are pairs of integers, and these hold {rows.lengths[0]} other numbers; "
            "if some of them are not CSI, name the rest with --columns"
        )
    # The first pair is a null subcarrier, so without the flag its value tells.
    is_empty = np.isnan(rows.first_word) & ~values[:, :2].any(1) & (not request.as_0_2)
    invalid = (rows.first_word != 0) & ~is_empty
    own, found = np.flatnonzero(intact)[layouts.groups(rows.senders[intact])[0]], []
    for group in layouts.groups(rows.lengths[own]):
        at = own[group]
        alike, times = values[at, : rows.lengths[at[0]]], None if seconds is None else seconds[at]
        found += esp32.layouts_of(alike, at, times, invalid[at], request.as_0_2)
    capture = layouts.joined("esp32", found, int(intact.sum()), rows.skipped + int((~intact).sum()))
    is_guess = not (request.as_0_2 or request.options.capture_format == "esp32" or rows.is_esp32)
    assert capture.channels
    if (
        is_guess
        and capture.channels[0].field.startswith("row")
        and (np.median(physics.likeness(capture.csi)) < physics.SIGNAL)
    ):
        raise AmbiguousCapture(
            "as an ESP32's pairs, its integers have no null subcarriers and look like noise; set "
            "--capture_format=esp32 or --capture_format=amplitudes"
        )
    return capture


MEANINGS = {"amplitudes": _as_written, "decibels": _decibels, "esp32": _esp32}
"""By the name that `--capture_format` takes."""
