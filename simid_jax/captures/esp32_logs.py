"""The `CSI_DATA` lines of ESP32-CSI-Tool and of Espressif's examples, and their columns' names."""

import re

from simid_jax.captures.cells import kind_of
from simid_jax.captures.esp32 import CLOCK

_MARK = re.compile(r"CSI_DATA\"?(?:\s*[,;\t|]| |$)", re.IGNORECASE)
# Each name's distance from the column that says `CSI_DATA`.
_KNOWN_COLUMNS = (
    {CLOCK: 18, "len": 24, "data": 25},
    {CLOCK: 18, "len": 22, "first_word": 23, "data": 24},
    {CLOCK: 9, "len": 12, "first_word": 13, "data": 14},
)
_SAMPLE_LINES, _FEWEST_DIGITS = 2000, 32


def recognises(lines: list[str]) -> bool:
    """By a line with the mark and a packet's worth of digits."""
    marked = (line for line in lines[:_SAMPLE_LINES] if "csi_data" in line.lower())
    return any(_MARK.search(line) and _holds_a_packet(line) for line in marked)


def packets_in(lines: list[str]) -> tuple[list[str], int]:
    """Headers and marked lines, without a log's text before the mark, and how many lost the mark."""
    starts = [mark.start() if (mark := _MARK.search(line)) else None for line in lines]
    begins_lines = 2 * starts.count(0) > len(starts) - starts.count(None)
    kept, unmarked = [], 0
    for line, start in zip(lines, starts, strict=True):
        if "timestamp" in line.lower() and not _holds_a_packet(line):
            kept.append(line)
        elif start is not None:
            kept.append(line[start:] if begins_lines else line)
        else:
            unmarked += line.rstrip(' ",;\t').endswith("]") and _holds_a_packet(line)
    return kept, unmarked


def names_of(header: list[str], sample: list[list[str]]) -> tuple[list[str], bool]:
    """Also whether the header is wrong: Espressif's script writes its 25 names above rows of 15."""
    row = sample[len(sample) // 2]
    header = [re.sub("local.timestamp", CLOCK, name) for name in header]
    names = header.copy() if len(header) == len(row) else [""] * len(row)
    stated = {}
    if "type" in header and CLOCK in header:
        stated = {name: at - header.index("type") for at, name in enumerate(header)}
        stated.setdefault("data", stated.pop("csi_data", len(header) - 1 - header.index("type")))
    for places in ([*range(len(row))], [at for at, cell in enumerate(row) if cell]):
        first = next((i for i, at in enumerate(places) if "CSI_DATA" in row[at].upper()), 0)
        lists = [i - first for i, at in enumerate(places) if kind_of(row[at]) in ("lists", "bytes")]
        for columns in (stated, *_KNOWN_COLUMNS):
            if columns.get("data") in lists:
                for name, distance in columns.items():
                    if 0 <= first + distance < len(places):
                        names[places[first + distance]] = name
                return names, bool(stated) and columns is not stated
    return names, bool(stated)


def _holds_a_packet(line: str) -> bool:
    return sum(map(line.count, "0123456789")) >= _FEWEST_DIGITS
