"""ESP32 logs: the `CSI_DATA` lines of ESP32-CSI-Tool and of Espressif's examples."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Int

from simid_jax.captures.capture import Capture, commonest, seconds_from_counter

MARK = re.compile(r"CSI_DATA\"?\s*([,;\t|]| +)", re.IGNORECASE)
ROW_LENGTHS = (128, 256, 384)
LEGACY_SUBCARRIERS = np.r_[6:32, 33:59]

_ADDRESS = re.compile(r"(?:[0-9a-f]{2}:){5}[0-9a-f]{2}", re.IGNORECASE)
_TO_SPACES = str.maketrans({",": " ", ";": " ", "|": " ", '"': " ", "\N{MINUS SIGN}": "-"})
# By the number of fields before the values: where the local time and the value count are.
_COLUMNS = {25: (18, 24), 24: (18, 22), 14: (9, 12)}


class _Packet(NamedTuple):
    values: np.ndarray
    sender: str
    microseconds: float
    claimed_length: float


def from_integers(
    values: Int[np.ndarray, "packets values"],
) -> Complex[np.ndarray, "packets channels"]:
    """Pairs integers as Wi-PER81 does, first as real, and drops the null subcarriers.

    Espressif documents the other order. That mirrors every phase and changes no amplitude.
    """
    csi = (values[:, ::2] + 1j * values[:, 1::2]).astype(np.complex64)
    used = (csi != 0).mean(0) > 0.1
    if len(used) >= 64:
        used[:2] = False  # The hardware's first word is not CSI.
        if not used[[2, 3, 4, 60, 61, 62, 63]].any():
            # The legacy training field. Power leaks into its nulls, so zeros do not show them all.
            used[:64] = np.isin(np.arange(64), LEGACY_SUBCARRIERS)
    return csi[:, used]


def _number(fields: Sequence[str], column: int) -> float:
    try:
        return float(fields[column])
    except (ValueError, IndexError):
        return np.nan


def _parse(line: str, header: list[str]) -> _Packet | None:
    mark = MARK.search(line)
    opening, closing = line.rfind("["), line.rfind("]")
    if not mark or not mark.start() < opening < closing or MARK.search(line, mark.end()):
        return None
    try:
        values = np.array(line[opening + 1 : closing].translate(_TO_SPACES).split(), np.int16)
    except (ValueError, OverflowError):
        return None
    separator = mark[1].strip(" ") or None
    fields = line[mark.start() : opening].replace('"', "").strip(" \t,;|").split(separator)
    if "local_timestamp" in header and "len" in header:
        time, length = (
            header.index(name) - header.index("type") for name in ("local_timestamp", "len")
        )
    else:
        time, length = _COLUMNS.get(len(fields), (len(fields),) * 2)
    sender = _ADDRESS.search(line)
    return _Packet(
        values, sender[0].lower() if sender else "", _number(fields, time), _number(fields, length)
    )


def read_log(lines: Sequence[str]) -> Capture:
    """A line is intact if it holds as many values as it claims, or as most lines do."""
    header: list[str] = []
    parsed = []
    for line in lines:
        if "local_timestamp" in line.lower() and "type" in (
            names := re.findall(r"\w+", line.lower())
        ):
            header = names
        elif "CSI_DATA" in line.upper() or (
            line.rstrip(' ",;\t').endswith("]") and len(line) > 200
        ):
            parsed.append(_parse(line, header))
    packets = [packet for packet in parsed if packet and len(packet.values) % 2 == 0]
    lengths = collections.Counter(len(packet.values) for packet in packets)
    usual = max(lengths, key=lambda length: (lengths[length], length), default=0)
    intact = [p for p in packets if len(p.values) and len(p.values) in (usual, p.claimed_length)]
    chosen = [intact[index] for index in commonest([(len(p.values), p.sender) for p in intact])]

    times = np.array([packet.microseconds for packet in chosen])
    timed = np.isfinite(times)
    kept = timed if timed.mean() > 0.5 else np.ones_like(timed)
    return Capture(
        from_integers(np.stack([packet.values for packet in chosen])[kept]),
        "esp32",
        seconds_from_counter(times[kept]) if timed[kept].all() else None,
        skipped=len(parsed) - len(intact) + int((~kept).sum()),
        other_layout=len(intact) - len(chosen),
    )
