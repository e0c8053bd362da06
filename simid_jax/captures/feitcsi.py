"""Logs of FeitCSI."""

import numpy as np

from simid_jax.captures import framing, intel_ax, layouts
from simid_jax.captures.capture import Capture, Layout, Request
from simid_jax.captures.clocks import seconds_from_counter
from simid_jax.errors import InputError

_HEADER_BYTES = 272
_HEADER = framing.header_of(
    96,
    size=(0, "<u4"),
    receivers=(46, "u1"),
    transmitters=(47, "u1"),
    tones=(52, "<u4"),
    sender=(68, "6u1"),
    microseconds=(88, "<u4"),
    rate=(92, "<u4"),
)
_STANDARDS = {1: "legacy", 2: "ht", 3: "vht", 4: "he"}


def _lengths(headers: np.ndarray) -> np.ndarray:
    size = 4 * headers["tones"].astype(int) * headers["receivers"] * headers["transmitters"]
    return np.where((headers["size"] == size) & (headers["tones"] >= 26), _HEADER_BYTES + size, 0)


FRAMING = framing.Framing(
    _HEADER,
    {46: range(1, 5), 47: range(1, 5), 54: range(1), 55: range(1), 2: range(1), 3: range(1)},
    _lengths,
)


def read(content: bytes, request: Request) -> Capture:
    """The packets of the commonest sender."""
    starts, headers, damaged = FRAMING.records(content)
    if not len(starts):
        raise InputError("it holds no intact packet")
    own = layouts.groups(framing.key_of(headers["sender"].T))[0]
    standards, widths = headers["rate"] >> 8 & 7, headers["rate"] >> 11 & 7
    shapes = [standards, widths, headers["receivers"], headers["transmitters"], headers["tones"]]
    seconds, found = seconds_from_counter(headers["microseconds"]), []
    for group in layouts.groups(framing.key_of(shapes)[own]):
        rows = own[group]
        standard, width, receivers, transmitters, tones = (int(one[rows[0]]) for one in shapes)
        if field := intel_ax.field_of(_STANDARDS.get(standard, ""), 20 << width, tones):
            size = int(headers["size"][rows[0]])
            payloads = framing.rows_at(content, starts[rows] + _HEADER_BYTES, size)
            channels, csi = intel_ax.decoded(payloads, field, receivers, transmitters)
            found.append(Layout(channels, csi, rows, seconds[rows]))
    if not found:
        raise InputError("it holds no single-user frame of 802.11a, g, n, ac or ax")
    return layouts.joined("feitcsi", found, len(starts), damaged)
