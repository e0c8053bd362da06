"""Finds the intact records in binary logs, so that `csiread` never sees a damaged one."""

import re
import struct
from collections.abc import Callable, Hashable, Iterator
from typing import Literal, NamedTuple

Order = Literal["little", "big"]
PCAP_HEADER = 24
_PCAP_ORDERS: dict[bytes, Order] = {
    b"\xd4\xc3\xb2\xa1": "little",
    b"\x4d\x3c\xb2\xa1": "little",
    b"\xa1\xb2\xc3\xd4": "big",
    b"\xa1\xb2\x3c\x4d": "big",
}


class Record(NamedTuple):
    """Where one packet lies in a file, and what tells packets of another shape from it."""

    start: int
    end: int
    layout: Hashable


def _headers(content: bytes, mark: bytes, offset: int, size: int) -> Iterator[tuple[int, bytes]]:
    """Each place where `mark` stands `offset` bytes into a header, and that header."""
    for match in re.finditer(b"(?=" + mark + b")", content, re.DOTALL):
        start = match.start() - offset
        if start >= 0 and start + size <= len(content):
            yield start, content[start : start + size]


def _keep_intact(
    content: bytes, found: list[Record], begin: int, other_length: Callable[[int], int]
) -> tuple[list[Record], int]:
    """A record is damaged if it runs into the next. So is any gap that other records do not fill."""

    def is_debris(start: int, end: int) -> bool:
        while start < end and (length := other_length(start)):
            start += length
        return start != end

    starts = [record.start for record in found] + [len(content)]
    intact, skipped = [], int(starts[0] > begin + 1 and is_debris(begin, starts[0]))
    for record, following in zip(found, starts[1:], strict=True):
        if record.end <= following:
            intact.append(record)
        skipped += record.end > following or is_debris(record.end, following)
    return intact, skipped


def intel5300(content: bytes) -> tuple[list[Record], int]:
    """The intact records of the Linux 802.11n CSI Tool, and how many were damaged."""
    found = []
    for start, header in _headers(content, rb"\xbb.{8}[\x01-\x03]{2}", 2, 23):
        receivers, transmitters, order = header[11], header[12], header[18]
        antennas = frozenset(order >> 2 * index & 3 for index in range(receivers))
        size = (30 * (16 * receivers * transmitters + 3) + 7) // 8
        claimed = int.from_bytes(header[:2], "big") - 21, int.from_bytes(header[19:21], "little")
        if claimed == (size, size) and len(antennas - {3}) == receivers:
            found.append(Record(start, start + 23 + size, (antennas, transmitters)))

    def other_length(start: int) -> int:
        is_frame = content[start + 2 : start + 3] == b"\xc1"
        return is_frame * (2 + int.from_bytes(content[start : start + 2], "big"))

    return _keep_intact(content, found, 0, other_length)


def atheros(content: bytes) -> tuple[list[Record], int]:
    """The Atheros CSI Tool writes in its machine's byte order, which the layout records."""
    found = []
    for start, header in _headers(content, rb"[\x00\x01][\x38\x72][\x01-\x03]{2}", 17, 27):
        tones, receivers, transmitters = header[18:21]
        for code, order in (("<", "little"), (">", "big")):
            length, csi_size, payload = struct.unpack(code + "H8xH13xH", header)
            spare = csi_size - tones * receivers * transmitters * 20 // 8
            if length == 25 + csi_size + payload and 0 <= spare < 4:
                found.append(
                    Record(start, start + 2 + length, (tones, receivers, transmitters, order))
                )
                break
    return _keep_intact(content, found, 0, lambda _: 0)


def is_pcap(content: bytes) -> bool:
    """Whether it starts as a classic pcap file does, in either byte order."""
    return content[:4] in _PCAP_ORDERS


def nexmon(content: bytes) -> tuple[list[Record], int]:
    """UDP packets to port 5500. The layout is the subcarrier count, the chip and the sender."""
    if not is_pcap(content):
        return [], 0
    order, found = _PCAP_ORDERS[content[:4]], []
    for start, header in _headers(content, rb"\x15\x7c.{4}\x11\x11", 52, 76):
        length = int.from_bytes(header[8:12], order)
        if length - 60 in (256, 512, 1024):
            chip = int.from_bytes(header[74:76], "little")
            found.append(
                Record(start, start + 16 + length, ((length - 60) // 4, chip, header[62:68]))
            )

    def other_length(start: int) -> int:
        is_csi = content[start + 52 : start + 54] == b"\x15\x7c"
        return (not is_csi) * (16 + int.from_bytes(content[start + 8 : start + 12], order))

    return _keep_intact(content, found, PCAP_HEADER, other_length)
