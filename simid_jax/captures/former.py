"""What earlier releases made of a file. Their runs expect just that."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from simid_jax.captures import clocks, esp32, layouts, physics, rows
from simid_jax.captures.capture import Capture, Layout, Request, commonest, has_signal, keeping
from simid_jax.captures.channels import Channel
from simid_jax.errors import InputError

if TYPE_CHECKING:
    from simid_jax.captures.cells import Column, Table

CHANGED = {*rows.MEANINGS, "complex table", "atheros", "nexmon", "picoscenes"}
"""The formats of which release 0.2 read some files otherwise."""
_NOT_CSI_NAMES = ("index", "id", "seq", "packet", "rssi", "unnamed: 0")
# A second stream on a second antenna, at a subcarrier that the Intel 5300 does not report.
_OF_ATHEROS = {Channel("ht20", 1, 1, 4), Channel("ht40", 1, 1, 4)}


@dataclasses.dataclass
class Misreading:
    """Reads a file as release 0.2 did, once, and only if that is asked for."""

    read: Callable[[], Capture]

    @functools.cached_property
    def _found(self) -> Capture | None:
        with contextlib.suppress(InputError):
            return self.read()
        return None

    def __call__(self) -> Capture | None:
        return self._found


def as_misread(capture: Capture) -> Capture:
    """As release 0.2 read it. That is `capture` itself if it read the same, or refused the file."""
    if not (found := capture.misread and capture.misread()):
        return capture
    old, new = _arrays_of(found), _arrays_of(capture)
    is_same = (
        found.channels == capture.channels
        and len(old) == len(new)
        and all(map(np.array_equal, old, new))
    )
    return capture if is_same else dataclasses.replace(found, name=capture.name)


def _arrays_of(capture: Capture) -> list[np.ndarray]:
    return [capture.csi, np.asarray(capture.timestamps), *(one.csi for one in capture.layouts)]


def may_be_misread(capture: Capture) -> bool:
    """Whether CSI that an earlier release prepared may hold scrambled antennas, noise or a label."""
    if not capture.channels:
        first = capture.csi[0]
        return bool(((capture.csi == first).all(0) & (first != 0)).any())
    held = [layout.channels for layout in capture.layouts] or [capture.channels]
    is_wide_nexmon = len({channel.subcarrier for channel in capture.channels}) in (113, 241)
    if is_wide_nexmon and np.median(physics.likeness(capture.csi)) < physics.SIGNAL:
        return True
    return any(not _OF_ATHEROS.isdisjoint(channels) for channels in held)


def as_formerly_read(capture: Capture) -> Capture:
    """As release 0.1 read it, without labels. A file that it refused gives what 0.2 read."""
    found = capture if capture.former else (capture.misread and capture.misread()) or capture
    with contextlib.suppress(InputError):
        found = found.former() if found.former else found
    return Capture(found.csi, capture.format, found.timestamps, name=capture.name)


def commonest_antennas(capture: Capture) -> Capture:
    """Only the packets with the commonest antennas, whatever their bandwidth."""
    alike: dict[object, list[Layout]] = {}
    for layout in capture.layouts:
        antennas = tuple(channel[1:3] for channel in layout.channels)
        alike.setdefault(antennas, []).append(layout)
    if not alike:
        return capture
    chosen = max(
        alike.values(),
        key=lambda own: (sum(len(one.csi) for one in own), -min(one.positions[0] for one in own)),
    )
    channels = chosen[0].channels
    found = layouts.gathered([one._replace(channels=channels) for one in chosen], channels)
    assert found
    return dataclasses.replace(capture, csi=found.csi, timestamps=found.timestamps)


def columns_of(table: "Table") -> tuple[list["Column"], "Column | None"]:
    """The CSI and the clock of release 0.2, which took nearly every column of numbers for CSI."""
    if table.is_log and (lists := [column for column in table.columns if column.kind == "lists"]):
        return lists[-1:], next((c for c in table.columns if c.name == esp32.CLOCK), None)
    numbers = [column for column in table.columns if column.kind == "numbers"]
    others = [column.example for column in table.columns if column.kind != "numbers"]
    if len(numbers) < 2 or any(re.match(r"\W*\d", example) for example in others):
        raise InputError("release 0.2 read no such table")
    names = [column.name for column in numbers]
    is_numbered = 2 * sum(bool(re.fullmatch(r"[-+]?[\d.]+", name)) for name in names) > len(names)
    has_gap = any(column.name and not column.example for column in table.columns)
    if has_gap or (is_numbered and not any(map(clocks.is_named, names))):
        numbers = [column._replace(name="") for column in numbers]  # It missed such a header.
    lost = np.where(np.all([column.values.real < np.inf for column in numbers], 0), 0, np.nan)
    csi = [c._replace(values=c.values + lost) for c in numbers if c.name not in _NOT_CSI_NAMES]
    if csi and not any(column.name for column in numbers) and clocks.counts_up(csi[0].values):
        csi.pop(0)
    clock = next((column for column in csi if clocks.is_named(column.name)), None)
    for edge in (-1, 0):
        if (
            not clock
            and len(csi) > 2
            and clocks.looks_like_one(csi[edge].values, csi[len(csi) // 2].values)
        ):
            clock = csi.pop(edge)
    if not (csi := [column for column in csi if not clocks.is_named(column.name)]):
        raise InputError("release 0.2 read no such table")
    return csi, clock


def with_reading_of_0_1(
    capture: Capture, found: rows.Rows, table: "Table", request: Request
) -> Capture:
    """That release used only a clock whose unit is evident, and knew no decibels."""
    is_timed = not table.has_wrong_header and found.ticks is not None
    if found.ticks is not None and not table.is_log:
        is_timed = clocks.evident_unit(found.ticks, found.clock_name) is not None
    seconds = rows.seconds_of(found, request) if is_timed else None
    return dataclasses.replace(
        capture, former=functools.partial(_as_0_1, capture.format, found, seconds)
    )


def _as_0_1(name: str, found: rows.Rows, seconds: np.ndarray | None) -> Capture:
    """Of an ESP32's pairs it kept the stored order, without those that are nearly always zero."""
    own = commonest([*zip(found.lengths.tolist(), found.senders.tolist(), strict=True)])
    csi = found.values[own, : found.lengths[own[0]]]
    if name == "esp32":
        csi = (csi[:, :-1:2] + 1j * csi[:, 1::2]).astype(np.complex64)
        used = (csi[found.is_esp32 | has_signal(csi)] != 0).mean(0) > 0.1
        if len(used) >= 64:
            used[:2] = False
            if not used[[2, 3, 4, 60, 61, 62, 63]].any():
                used[:64] = np.isin(np.arange(64), np.r_[6:32, 33:59])
        csi = csi[:, used]
    return keeping(Capture(csi, name, None if seconds is None else seconds[own]), has_signal(csi))
