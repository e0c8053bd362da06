"""Makes one capture of packets whose antennas or subcarriers differ."""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int

from simid_jax.captures.capture import Capture, Layout, has_signal
from simid_jax.captures.channels import Channels
from simid_jax.errors import InputError

_LEAST_SHARE = 0.9  # Of the most packets that any choice of channels keeps.
_MOST_LAYOUTS, _MOST_COMBINED = 32, 8


def groups(keys: Int[np.ndarray, " packets"]) -> list[np.ndarray]:
    """The indices of each key, from the commonest down. Very many rare ones are left out."""
    values, first, counts = np.unique(keys, return_index=True, return_counts=True)
    order = np.lexsort((first, -counts))[:_MOST_LAYOUTS]
    return [np.flatnonzero(keys == value) for value in values[order]]


def overlaps(packets: collections.Counter[Channels]) -> list[Channels]:
    """The commonest layouts, and what any two of them, or all, have in common."""
    usual = [channels for channels, _ in packets.most_common(_MOST_COMBINED)]
    pairs = itertools.starmap(_in_both, itertools.combinations(usual, 2))
    found = [*usual, *pairs, *itertools.accumulate(usual, _in_both)]
    return [channels for channels in dict.fromkeys(found) if channels]


@functools.lru_cache(maxsize=1024)
def columns_of(wanted: Channels, held: Channels) -> np.ndarray | None:
    """Where each wanted channel is, or None if one is missing."""
    places = {channel: place for place, channel in enumerate(held)}
    if not all(channel in places for channel in wanted):
        return None
    return np.array([places[channel] for channel in wanted])


def gathered(layouts: Iterable[Layout], wanted: Channels) -> Layout | None:
    """Those channels of every packet that has them all, in the file's order."""
    parts = [
        layout if layout.channels == wanted else layout._replace(csi=layout.csi.take(columns, 1))
        for layout in layouts
        if (columns := columns_of(wanted, layout.channels)) is not None
    ]
    if len(parts) < 2:
        return parts[0]._replace(channels=wanted) if parts else None
    positions = np.concatenate([part.positions for part in parts])
    order = np.argsort(positions)
    times = [part.timestamps for part in parts if part.timestamps is not None]
    csi = np.concatenate([part.csi for part in parts])[order]
    return Layout(wanted, csi, positions[order], np.concatenate(times)[order] if times else None)


def joined(name: str, layouts: Sequence[Layout], found: int, damaged: int) -> Capture:
    """The channels that nearly all packets share. `found` counts those in no layout too."""
    live = [_with_signal(layout) for layout in layouts]
    silent = sum(len(old.csi) - len(new.csi) for old, new in zip(layouts, live, strict=True))
    if not (live := [layout for layout in live if len(layout.csi)]):
        raise InputError("it holds nothing but zeros" if layouts else "it holds no intact packet")
    shared = gathered(live, _shared(packets := counted(live)))
    assert shared
    return Capture(
        shared.csi,
        name,
        shared.timestamps,
        skipped=damaged + silent,
        other_layout=found - silent - len(shared.csi),
        channels=shared.channels,
        layouts=tuple(live) if len(packets) > 1 else (),
    )


def counted(layouts: Iterable[Layout]) -> collections.Counter[Channels]:
    """How many packets have each list of channels."""
    packets: collections.Counter[Channels] = collections.Counter()
    for layout in layouts:
        packets[layout.channels] += len(layout.csi)
    return packets


def packets_with(wanted: Channels, packets: collections.Counter[Channels]) -> int:
    """How many have all of those channels."""
    return sum(count for held, count in packets.items() if columns_of(wanted, held) is not None)


def _shared(packets: collections.Counter[Channels]) -> Channels:
    kept = {channels: packets_with(channels, packets) for channels in overlaps(packets)}
    enough = [channels for channels in kept if kept[channels] >= _LEAST_SHARE * max(kept.values())]
    return max(enough, key=lambda channels: len(channels) * kept[channels])


def _in_both(first: Channels, second: Channels) -> Channels:
    return tuple(filter(set(second).__contains__, first))


def _with_signal(layout: Layout) -> Layout:
    if (live := has_signal(layout.csi)).all():
        return layout
    times = None if layout.timestamps is None else layout.timestamps[live]
    return Layout(layout.channels, layout.csi[live], layout.positions[live], times)
