"""Places the integers that an ESP32 reports on their subcarriers.

ESP-IDF's guide to Wi-Fi lists the training fields for each length. Their order depends on the
router's secondary channel, which many logs omit, so the empty guard bands tell it.
"""

import collections
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Int

from simid_jax.captures.capture import Layout
from simid_jax.captures.channels import Channels, grid
from simid_jax.captures.subcarriers import OCCUPIED, filled_in

ROW_LENGTHS = (128, 256, 384)
"""Of bare rows that are taken for an ESP32's without a flag."""
_FIRST_WORD = 2  # In values. The hardware may leave it invalid.
_CLEAR_MARGIN = 4  # In subcarriers, by which a packet must contradict the rest of its file.
_TWELVE_BIT_BYTES = 106


class _Field(NamedTuple):
    name: str
    transmitter: int
    subcarriers: np.ndarray
    """As stored, with the null ones."""

    def occupied(self) -> np.ndarray:
        return np.isin(self.subcarriers, OCCUPIED[self.name])


_Order = tuple[_Field, ...]


def _centred(lowest: int, highest: int) -> np.ndarray:
    return np.r_[lowest : highest + 1]


def _zero_first(lowest: int, highest: int) -> np.ndarray:
    return np.r_[: highest + 1, lowest:0]


def _streams(name: str, subcarriers: np.ndarray, count: int = 1) -> _Order:
    """Space-time block coding gives a second stream."""
    return tuple(_Field(name, stream, subcarriers) for stream in range(count))


@functools.cache
def _orders() -> dict[int, list[_Order]]:
    """By the number of values."""
    legacy = _streams("legacy", _centred(-32, 31))
    orders = [
        legacy + _streams("ht40", _zero_first(-64, 63)),
        legacy + _streams("ht20", _centred(-32, 30), 2),
        legacy + _streams("ht20", _centred(-30, 31), 2),
        legacy + _streams("ht40", _zero_first(-60, 60), 2),
        _streams("legacy", np.r_[-26:0:2, 2:27:2]),
    ]
    for stored in (_zero_first, _centred):
        narrow = stored(-32, 31)
        orders += [_streams("legacy", narrow) + _streams("ht20", narrow, n) for n in (0, 1, 2)]
        # The C6, C5 and C61 give one field, and the last two leave out its guard bands.
        orders += [_streams("ht40", stored(-64, 63)), _streams("he20", stored(-128, 127))]
        orders += [_streams("legacy", stored(-26, 26)), _streams("he20", stored(-122, 122))]
        orders += [_streams("ht20", stored(-28, 28), n) for n in (1, 2)]
        orders += [_streams("ht40", stored(-58, 58), n) for n in (1, 2)]
    by_length = collections.defaultdict(list)
    for order in orders:
        by_length[sum(len(field.subcarriers) for field in order)].append(order)
    return dict(by_length)


def layouts_of(
    values: Int[np.ndarray, "packets values"],
    positions: Int[np.ndarray, " packets"],
    seconds: np.ndarray | None,
    first_word_invalid: Bool[np.ndarray, " packets"],
) -> list[Layout]:
    """Rows of one length. Those that fit no documented order keep their places as their labels."""
    csi, spoiled = _pairs(values), _FIRST_WORD
    if values.shape[1] == _TWELVE_BIT_BYTES and _has_twelve_bits(values):
        csi, spoiled = _pairs(_twelve_bits(values)), 1
    orders, length = _orders().get(csi.shape[1], []), csi.shape[1]
    choices = _choices(csi, orders, first_word_invalid)
    if choices is None:
        places = np.arange(_FIRST_WORD if length >= 64 else 0, length)
        return [Layout(grid(f"row{length}", [0], [0], places), csi[:, places], positions, seconds)]
    found = []
    for choice in np.unique(choices):
        rows = choices == choice
        channels, placed = _placed(csi[rows], orders[choice], first_word_invalid[rows], spoiled)
        times = None if seconds is None else seconds[rows]
        found.append(Layout(channels, placed, positions[rows], times))
    return found


def _pairs(values: np.ndarray) -> Complex[np.ndarray, "packets subcarriers"]:
    """The first as real, as in Wi-PER81. Espressif's order mirrors phases, and no amplitude."""
    return np.ascontiguousarray(values, np.float32).view(np.complex64)


def _twelve_bits(values: np.ndarray) -> np.ndarray:
    """Each part is two bytes, low first, whose lowest 12 bits are signed. Two bytes pad the row."""
    parts = values[:, :-2].astype(int) & 0xFF
    return ((parts[:, ::2] | parts[:, 1::2] << 8) + 2048) % 4096 - 2048


def _has_twelve_bits(values: np.ndarray) -> bool:
    """Its high bytes hold four bits, or else only that reading is smooth across subcarriers."""
    high = values[:, 2 * _FIRST_WORD + 1 : -2 : 2]
    if ((high >= 0) & (high < 16)).mean() > 0.98:
        return True
    twelve, eight = (np.abs(_pairs(parts)) for parts in (_twelve_bits(values), values))
    rough_twelve, rough_eight = (np.abs(np.diff(one)).mean() for one in (twelve, eight))
    return bool(2 * rough_twelve * eight.mean() < rough_eight * twelve.mean())


def _choices(csi: np.ndarray, orders: list[_Order], invalid: np.ndarray) -> np.ndarray | None:
    """For each packet, the order whose null subcarriers are the empty ones."""
    if not orders:
        return None
    amplitude = np.abs(csi)
    present = np.minimum(1, 2 * amplitude / (amplitude[:, _FIRST_WORD:].mean(1)[:, None] + 1e-9))
    present[invalid, :_FIRST_WORD] = 0.5
    occupied = np.array([np.concatenate([field.occupied() for field in one]) for one in orders])
    misfit = present @ ~occupied.T + (1 - present) @ occupied.T
    live = amplitude[:, _FIRST_WORD:].any(1)
    usual = np.bincount(misfit[live].argmin(1), minlength=1).argmax()
    contradicts = live & (misfit.min(1) + _CLEAR_MARGIN < misfit[:, usual])
    nulls = present[~contradicts][:, ~occupied[usual]]
    if nulls.size and nulls.mean() > 0.5:
        return None
    return np.where(contradicts, misfit.argmin(1), usual)


def _placed(
    csi: np.ndarray, order: _Order, invalid: np.ndarray, spoiled: int
) -> tuple[Channels, np.ndarray]:
    channels: Channels = ()
    parts, start = [], 0
    for field in order:
        kept = np.flatnonzero(field.occupied())
        kept = kept[field.subcarriers[kept].argsort()]
        numbers, part = field.subcarriers[kept], csi[:, start + kept]
        if (missing := start + kept < spoiled).any():
            part[invalid] = filled_in(part[invalid], numbers, missing)
        channels += grid(field.name, [field.transmitter], [0], numbers)
        parts.append(part)
        start += len(field.subcarriers)
    return channels, np.hstack(parts)
