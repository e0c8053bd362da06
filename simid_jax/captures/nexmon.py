"""Packet captures of Nexmon CSI, decoded by `csiread`."""

import dataclasses
import functools
import struct
from collections.abc import Sequence

import numpy as np

from simid_jax.captures import framing, layouts, pcap, physics
from simid_jax.captures.capture import (
    AmbiguousCapture,
    Capture,
    Layout,
    Request,
    commonest,
    has_signal,
    keeping,
)
from simid_jax.captures.channels import Channels, grid
from simid_jax.captures.subcarriers import OCCUPIED
from simid_jax.errors import InputError

CHIPS = {
    0x0001: "4339",
    0x0065: "43455c0",
    0xA6DC: "43455c0",
    0x0003: "4358",
    0xDEAD: "4358",
    0x006A: "4366c0",
    0xE834: "4366c0",
}
_PORT, _MAGIC, _HEADER_BYTES = 5500, b"\x11\x11", 18
_FIELDS = {64: "ht20", 128: "ht40", 256: "vht80"}
# The firmware writes status bytes over values 28 to 30 at 20 MHz, and else over 0 to 2. At 20 MHz
# it does not say which frames are 802.11a/g, whose outermost four subcarriers are arbitrary.
_TRUSTED = {
    64: OCCUPIED["legacy"],
    128: np.setdiff1d(OCCUPIED["ht40"], [2]),
    256: np.setdiff1d(OCCUPIED["vht80"], [2]),
}
_SAMPLE_PACKETS, _WEAKER = 64, 3


def read(content: bytes, request: Request, chip: str = "") -> Capture:
    """Each core and spatial stream of a frame arrives as its own packet. They become channels."""
    found, damaged = pcap.datagrams(content, _PORT, _MAGIC)
    intact = [one for one in found if _size(one) in _FIELDS]
    if not intact:
        raise InputError(f"it holds no intact nexmon packet, which is UDP to port {_PORT}")
    kinds = [(_size(one), one.payload[4:10], one.payload[16:18]) for one in intact]
    own = [intact[at] for at in commonest(kinds).tolist()]
    is_named, chip, size = bool(chip), chip or _chip(own[0]), _size(own[0])
    if not request.as_0_2 and (better := _better_chip(own, chip)):
        doubt = f"its values look like chip {better}'s, not {chip}'s"
        if not is_named:
            raise AmbiguousCapture(f"{doubt}; set --capture_format=nexmon_{better}")
        request.warn(doubt)
    subcarriers, streams = _TRUSTED[size], _streams(own)
    values = _decoded(own, chip, subcarriers, blank_others=True)
    seconds, groups = np.array([one.seconds for one in own]), []
    bands = np.zeros(len(own), int) if request.as_0_2 else _bands(values, size)
    for frames in _frames(own, streams):
        # A frame is narrow only if all of its packets agree on the band.
        band = np.where((bands[frames] == bands[frames[:, :1]]).all(1), bands[frames[:, 0]], 0)
        for rows in layouts.groups(band):
            kept, first = _within(size)[band[rows[0]]], frames[rows].min(1)
            csi = values[frames[rows]].compress(kept, -1).reshape(len(rows), -1)
            channels = _channels(streams[frames[0]], size, subcarriers[kept])
            groups.append(Layout(channels, csi, first, seconds[first]))
    capture = layouts.joined("nexmon", groups, sum(len(one.csi) for one in groups), 0)
    # That counts frames, and a capture counts packets.
    each = len({channel[1:3] for channel in capture.channels or ()})
    silent = capture.skipped * each
    return dataclasses.replace(
        capture,
        skipped=damaged + len(found) - len(intact) + silent,
        other_layout=max(0, len(intact) - len(capture.csi) * each - silent),
        packets_per_sample=each,
        former=functools.partial(_as_formerly_read, own, chip) if request.as_0_2 else None,
    )


def _size(datagram: pcap.Datagram) -> int:
    """The values that it holds, passing over a few bytes after them."""
    return (len(datagram.payload) - _HEADER_BYTES) // 256 * 64


def _chip(datagram: pcap.Datagram) -> str:
    if (version := int.from_bytes(datagram.payload[16:18], "little")) in CHIPS:
        return CHIPS[version]
    names = ", ".join(f"nexmon_{name}" for name in sorted(set(CHIPS.values())))
    raise AmbiguousCapture(f"chip {version:#x} is unknown; set --capture_format to one of {names}")


def _better_chip(datagrams: Sequence[pcap.Datagram], chip: str) -> str | None:
    """One whose way of packing values makes neighbouring subcarriers far more alike."""
    sample, size = datagrams[:: 1 + len(datagrams) // _SAMPLE_PACKETS], _size(datagrams[0])
    unlike = {}
    for name in dict.fromkeys([chip, "43455c0", "4358", "4366c0"]):
        csi = _decoded(sample, name, _TRUSTED[size], blank_others=True)
        parts = [physics.likeness(csi[:, kept]) for kept in _within(size)[-size // 64 :]]
        unlike[name] = 1 - np.median(np.max(parts, 0))
    best = min(unlike, key=unlike.__getitem__)
    return best if 3 * unlike[best] + 0.01 < unlike[chip] else None


@functools.cache
def _within(size: int) -> np.ndarray:
    """The subcarriers of each band that a frame may fill: the whole, the halves, and the quarters."""
    bands = [_TRUSTED[size]]
    bands += [middle + OCCUPIED["ht40"] for middle in (-64, 64) if size == 256]
    bands += [
        middle + OCCUPIED["legacy"] for middle in range(32 - size // 2, size // 2, 64) if size > 64
    ]
    return np.array([np.isin(_TRUSTED[size], band) for band in bands])


def _bands(csi: np.ndarray, size: int) -> np.ndarray:
    """For each packet, the narrowest band outside which there is only weak noise."""
    bands, chosen = _within(size), np.zeros(len(csi), int)
    quarters = bands[-size // 64 :]
    if len(bands) > 1:
        level = np.array([np.median(np.abs(csi[:, kept]), 1) for kept in quarters])
        is_noise = np.array([physics.likeness(csi[:, kept]) < physics.NOISE for kept in quarters])
        is_empty = is_noise & (_WEAKER * level < level.max(0))
        for number, band in enumerate(bands):
            chosen[is_empty[~(quarters & band).any(1)].all(0)] = number
    return chosen


def _streams(datagrams: Sequence[pcap.Datagram]) -> np.ndarray:
    """Eight times the spatial stream, plus the core. Chips put it in either byte of its word."""
    return np.array([(one.payload[12] | one.payload[13]) & 0x3F for one in datagrams])


def _channels(streams: np.ndarray, size: int, subcarriers: np.ndarray) -> Channels:
    pairs = (grid(_FIELDS[size], [one // 8], [one % 8], subcarriers) for one in streams)
    return sum(pairs, ())


def _frames(datagrams: Sequence[pcap.Datagram], streams: np.ndarray) -> list[np.ndarray]:
    """For each set of streams, [frames, streams] of the packets that make up its frames."""
    starts, sets, sequence = [], [0], None
    for index, (one, stream) in enumerate(zip(datagrams, streams.tolist(), strict=True)):
        if one.payload[10:12] != sequence or sets[-1] >> stream & 1:
            sequence = one.payload[10:12]
            starts.append(index)
            sets.append(0)
        sets[-1] |= 1 << stream
    firsts, frames = np.array(starts), []
    for rows in layouts.groups(np.array(sets[1:], np.uint64)):
        packets = firsts[rows, None] + np.arange(sets[1 + rows[0]].bit_count())
        frames.append(np.take_along_axis(packets, streams[packets].argsort(1), 1))
    return frames


def _decoded(
    datagrams: Sequence[pcap.Datagram], chip: str, subcarriers: np.ndarray, blank_others: bool
) -> np.ndarray:
    """Chips with floats are scaled by a packet's largest value, which must not be a status word."""
    import csiread

    size = _size(datagrams[0])

    def decode(path: str, count: int) -> np.ndarray:
        log = csiread.Nexmon(path, chip, size * 20 // 64, if_report=False, bufsize=count)
        log.read()
        return log.csi.take(subcarriers, 1)

    # `csiread` takes only plain Ethernet frames from the address NEXMON, in a classic pcap file.
    length = _HEADER_BYTES + 4 * size
    before = struct.pack("<8x2I6x6s30x", 42 + length, 42 + length, b"NEXMON")
    joined = bytearray().join(before + one.payload[:length] for one in datagrams)
    records = np.frombuffer(joined, np.uint8).reshape(len(datagrams), -1)
    if blank_others:
        records[:, -4 * size :] *= np.isin(np.arange(size), subcarriers % size).repeat(4)
    return framing.decoded(records, decode, struct.pack("<I20x", 0xA1B2C3D4))


def _usual_streams(datagrams: Sequence[pcap.Datagram]) -> list[int]:
    counts = np.bincount(_streams(datagrams).astype(int), minlength=1)
    usual = np.flatnonzero((2 * counts >= counts.max()) & (counts > 0)).tolist()
    return sorted(usual, key=lambda stream: (stream % 8, stream // 8))


def _as_formerly_read(datagrams: Sequence[pcap.Datagram], chip: str) -> Capture:
    """Release 0.1 kept every occupied subcarrier, core by core, and no frame with a trailer."""
    plain = [one for one in datagrams if not one.has_trailer]
    if _usual_streams(plain) == (usual := _usual_streams(datagrams)):
        datagrams = plain
    streams = _streams(datagrams)
    whole = [
        frames[:, np.searchsorted(streams[frames[0]], usual)]
        for frames in _frames(datagrams, streams)
        if np.isin(usual, streams[frames[0]]).all()
    ]
    if not whole:
        raise InputError("no frame has a packet from every antenna")
    frames = np.concatenate(whole)
    frames = frames[frames[:, 0].argsort()]
    values = _decoded(datagrams, chip, OCCUPIED[_FIELDS[_size(datagrams[0])]], blank_others=False)
    seconds = np.array([datagrams[first].seconds for first in frames[:, 0]])
    capture = Capture(values[frames].reshape(len(frames), -1), "nexmon", seconds)
    return keeping(capture, has_signal(capture.csi))
