"""What a text table's numbers are: ESP32 integers, complex CSI, amplitudes or decibels."""

import dataclasses
import functools
import re
from collections.abc import Callable

import numpy as np

from simid_jax.captures import esp32, esp32_logs, former, layouts, tables
from simid_jax.captures.capture import AmbiguousCapture, Capture, Request, has_signal, keeping
from simid_jax.captures.channels import Channel
from simid_jax.captures.tables import Table
from simid_jax.errors import InputError

_CSIKIT_NAME = re.compile(r"sub[ _](\d{1,5})[ _]rxtx[ _](\d{1,2})/(\d{1,2})")


def read(
    content: bytes, request: Request, meaning: Callable[[Table], Capture] | None = None
) -> Capture:
    """Without a `meaning`, the header or the values tell it."""

    def capture_of(table: Table) -> Capture:
        if np.iscomplexobj(table.values):
            return _as_written(table, "complex table")
        return (meaning or _meaning_of(table))(table)

    capture = capture_of(table := tables.parse(content, request.options.time_unit))
    if not (misread := table.misread):
        return capture
    return dataclasses.replace(capture, former=None, misread=lambda: capture_of(misread()))


def read_esp32(content: bytes, request: Request) -> Capture:
    """A log, or bare rows of integers."""
    if esp32_logs.recognises(content):
        return esp32_logs.read(content, request)
    return read(content, request, _esp32)


def amplitudes(table: Table) -> Capture:
    """The numbers as they are."""
    return _as_written(table, "amplitudes")


def decibels(table: Table) -> Capture:
    """20 log10 of the amplitude. A column that is always `-inf` is a null subcarrier."""
    columns = np.flatnonzero(np.isfinite(table.values).any(0)).tolist()
    labels = _csikit_channels(table)
    if labels:
        columns.sort(key=labels.__getitem__)
    with np.errstate(over="ignore"):
        csi = 10 ** (table.values[:, columns] / 20)
    capture = Capture(
        csi,
        "decibels",
        table.seconds,
        table.skipped,
        channels=tuple(labels[at] for at in columns) if labels else None,
        former=functools.partial(_formerly, table),
    )
    return keeping(capture, has_signal(csi))


def _meaning_of(table: Table) -> Callable[[Table], Capture]:
    values, finite = table.values, np.isfinite(table.values).all(1)
    if _csikit_channels(table):
        if finite.all() and values.min() < 0 and np.abs(values).max() <= 3.1416:
            raise AmbiguousCapture(
                "it seems to be CSIKit's export of phases; export amplitudes, or set "
                "--capture_format=decibels if it holds those"
            )
        return decibels
    if finite.mean() < 0.5:
        raise AmbiguousCapture("most rows hold -inf; if it is in dB, set --capture_format=decibels")
    if (values[finite] % 1).any():
        return amplitudes
    signed, width = bool((values[finite] < 0).any()), values.shape[1]
    if table.misread and not signed:  # Stored runs read it without a flag, by its whole width.
        width = table.misread().values.shape[1]
    if signed != (width in esp32.ROW_LENGTHS):
        raise AmbiguousCapture(
            f"rows of {width} integers may be ESP32 CSI or amplitudes; set "
            "--capture_format=esp32 or --capture_format=amplitudes"
        )
    return _esp32 if signed else amplitudes


def _csikit_channels(table: Table) -> list[Channel]:
    """Its header numbers a file's values from 0, and not by their frequency."""
    found = [match for name in table.names if (match := _CSIKIT_NAME.fullmatch(name))]
    if len(found) < len(table.names):
        return []
    field = f"row{1 + max(int(match[1]) for match in found)}"
    return [Channel(field, int(match[3]), int(match[2]), int(match[1])) for match in found]


def _as_written(table: Table, name: str) -> Capture:
    capture = Capture(table.values, name, table.seconds, table.skipped)
    if table.seconds is not None and not table.unit_is_evident:
        capture = dataclasses.replace(capture, former=functools.partial(_formerly, table))
    return keeping(capture, has_signal(table.values))


def _formerly(table: Table) -> Capture:
    return _as_written(table if table.unit_is_evident else table._replace(seconds=None), "")


def _esp32(table: Table) -> Capture:
    rows = _as_written(table, "esp32")
    values, count = rows.csi, len(rows.csi)
    if values.shape[1] % 2 or (values % 1).any() or np.abs(values).max() > 2**15:
        width = values.shape[1]
        raise InputError(f"ESP32 rows are pairs of integers, and these hold {width} other numbers")
    found = esp32.layouts_of(values, np.arange(count), rows.timestamps, np.ones(count, bool))
    seconds = rows.timestamps if table.unit_is_evident else None
    return dataclasses.replace(
        layouts.joined("esp32", found, count, rows.skipped),
        former=functools.partial(former.esp32, values, seconds),
    )
