"""Places the integers that an ESP32 reports on their subcarriers.

ESP-IDF's guide to Wi-Fi lists the training fields for each length. Their order depends on the
router's secondary channel, which many logs omit, so the empty guard bands tell it.
"""

import collections
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Complex, Int

from simid_jax.captures import physics
from simid_jax.captures.capture import Layout
from simid_jax.captures.channels import Channels, grid
from simid_jax.captures.subcarriers import OCCUPIED, filled_in
from simid_jax.errors import InputError

ROW_LENGTHS = (128, 256, 384)
"""Of bare rows that are taken for an ESP32's without a flag."""
CLOCK = "local_timestamp"
FIRST_BYTES, _FIRST_WORD = 4, 2  # In bytes and in pairs. The hardware may leave it invalid.
_CLEAR_MARGIN = 4  # In subcarriers, by which a packet must contradict the rest of its file.
_TWELVE_BIT_BYTES = 106
_LONGEST_SHIFT = 8  # In pairs.
_LINE_FEED, _RETURN = 10, 13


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
    as_0_2: bool,
) -> list[Layout]:
    """Rows of one length. Those that fit no documented order keep their places as their labels.

    A row that cannot be right becomes NaN, and so counts as damaged.
    """
    csi, spoiled = _pairs(values if as_0_2 else _without_returns(values)), _FIRST_WORD
    if values.shape[1] == _TWELVE_BIT_BYTES and _has_twelve_bits(values):
        csi, spoiled = _pairs(_twelve_bits(values)), 1
    orders, length = _orders().get(csi.shape[1], []), csi.shape[1]
    present = _presence(csi, first_word_invalid)
    if orders and not as_0_2:
        _check_nulls(present.mean(0), orders)
    if (choices := _choices(present, orders)) is None:
        is_spoiled = length >= 64 and (as_0_2 or first_word_invalid.any())
        places = np.arange(_FIRST_WORD if is_spoiled else 0, length)
        return [Layout(grid(f"row{length}", [0], [0], places), csi[:, places], positions, seconds)]
    found = []
    for choice in np.unique(choices):
        rows, order = choices == choice, orders[choice]
        channels, placed = _placed(
            csi if rows.all() else csi[rows], order, first_word_invalid[rows], spoiled
        )
        if not as_0_2:
            # A wide router leaks into one null at times. A shifted row fills more.
            filled = (present[:, ~_occupied(order)][rows] == 1).sum(1)
            is_noise = physics.is_noise_among_signal(np.nan_to_num(physics.likeness(placed)))
            placed[is_noise | (filled > np.quantile(filled, 0.25) + 1)] = np.nan
        times = None if seconds is None else seconds[rows]
        found.append(Layout(channels, placed, positions[rows], times))
    return found


def _without_returns(values: np.ndarray) -> np.ndarray:
    """A console that takes bytes for text puts a 13 before each 10. The row's end is then lost."""
    feeds = values[:, 1:] == _LINE_FEED
    if feeds.sum() < 5 or (values[:, :-1][feeds] != _RETURN).any():
        return values
    added = np.pad(feeds, ((0, 0), (0, 1)))
    return np.take_along_axis(np.where(added, np.nan, values), added.argsort(1, stable=True), 1)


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


def _occupied(order: _Order) -> np.ndarray:
    return np.concatenate([field.occupied() for field in order])


def _presence(csi: np.ndarray, invalid: np.ndarray) -> np.ndarray:
    """1 for a value of at least half its row's mean, less for a smaller one, and 0.5 if unknown."""
    present = np.abs(csi)
    np.fmax(present, 0, out=present)  # A lost value is NaN.
    present *= 2 / (present[:, min(_FIRST_WORD, csi.shape[1] - 1) :].mean(1)[:, None] + 1e-9)
    np.minimum(present, 1, out=present)
    present[invalid, :_FIRST_WORD] = 0.5
    return present


def _check_nulls(present: np.ndarray, orders: list[_Order]) -> None:
    """Refuses rows whose empty subcarriers fit an order only when they are moved."""
    misfits = {
        shift: min(np.abs(np.roll(present, shift) - _occupied(one)).sum() for one in orders)
        for shift in range(-_LONGEST_SHIFT, _LONGEST_SHIFT + 1)
    }
    shift = min(misfits, key=misfits.__getitem__)
    if misfits[shift] + 3 < misfits[0] and misfits[shift] < 0.6 * misfits[0]:
        raise InputError(
            f"its null subcarriers lie {2 * abs(shift)} values too {'early' if shift > 0 else 'late'}"
            ", as when a script drops or adds values at the start of an ESP32's row"
        )


def _choices(present: np.ndarray, orders: list[_Order]) -> np.ndarray | None:
    """For each packet, the order whose null subcarriers are the empty ones."""
    if not orders:
        return None
    occupied = np.array([_occupied(one) for one in orders])
    misfit = occupied.sum(1) + present @ np.where(occupied, -1, 1).astype(np.float32).T
    live = present[:, _FIRST_WORD:].any(1)
    usual = np.bincount(misfit[live].argmin(1), minlength=1).argmax()
    contradicts = live & (misfit.min(1) + _CLEAR_MARGIN < misfit[:, usual])
    nulls = present.compress(~occupied[usual], 1)[~contradicts]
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
        numbers, part = field.subcarriers[kept], csi.take(start + kept, 1)
        if (missing := start + kept < spoiled).any():
            part[invalid] = filled_in(part[invalid], numbers, missing)
        channels += grid(field.name, [field.transmitter], [0], numbers)
        parts.append(part)
        start += len(field.subcarriers)
    return channels, np.hstack(parts) if len(parts) > 1 else parts[0]
