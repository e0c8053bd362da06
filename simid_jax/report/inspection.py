"""What `simid inspect FOLDER` finds, and its tables."""

import textwrap
from collections.abc import Sequence
from typing import TypedDict

from simid_jax.data.confounding import Confounded
from simid_jax.inputs.equalising import Equalised
from simid_jax.report.tables import aligned

WIDTH = 100
_MOST_ROWS, _MOST_COLUMNS = 20, 24


class Range(TypedDict):
    """A measure, over some recordings."""

    least: float
    median: float
    most: float


class Captured(TypedDict):
    """Some recordings. A range is None where their files do not tell."""

    recordings: int
    sessions: dict[str, int]
    """How many each session has."""
    scenes: dict[str, int]
    packet_rate: Range | None
    """In Hz."""
    seconds: Range | None
    """Without the gaps."""
    packets: Range | None
    loss: Range | None
    """The share of packets that are missing between gaps."""
    with_gaps: int | None


class Repeat(TypedDict):
    """A file that repeats all or a part of an earlier one."""

    file: str
    earlier: str
    same_person: bool


class DefaultRun(TypedDict):
    """How `train` would divide the recordings, or why it would refuse them."""

    split: str | None
    trained_people: list[str]
    test_people: list[str]
    refusal: str | None


class Inspection(TypedDict):
    """Counts are of the recordings that a run can read, with any that repeat another."""

    dataset: str
    simulated: bool
    sessions: list[str]
    """Earliest first."""
    scenes: list[str]
    actions: list[str]
    everyone: Captured
    people: dict[str, Captured]
    untimed: int
    """Recordings without timestamps."""
    duplicates: list[Repeat]
    overlaps: list[Repeat]
    left_out: list[dict[str, str]]
    """The `file`, `person` and `reason` of each that a run cannot read."""
    confounded: Confounded | None
    equalised: Equalised | None
    same_session_people: list[str]
    """Those who can be tested within a session."""
    across_people: list[str]
    """Those who can be tested across sessions, or across scenes if `across_label` says so."""
    across_label: str | None
    default_run: DefaultRun


def counted(count: int, one: str, several: str = "") -> str:
    """As in `1 file` and `1,200 files`."""
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def totals(found: Inspection) -> str:
    """One line on the size of the data."""
    labels = {"session": found["sessions"], "scene": found["scenes"], "action": found["actions"]}
    counts = [
        counted(found["everyone"]["recordings"], "recording"),
        counted(len(found["people"]), "person", "people"),
        *(counted(len(names), label) for label, names in labels.items() if names),
    ]
    return f"{'SIMULATED data' if found['simulated'] else found['dataset']}: {', '.join(counts)}"


def grid(found: Inspection) -> str:
    """People by sessions, or by scenes where there are no sessions. Empty if there are neither."""
    label = "session" if found["sessions"] else "scene"
    if not (columns := found["sessions"] or found["scenes"]):
        return ""
    people, shown = list(found["people"].items()), columns[:_MOST_COLUMNS]
    rows: list[Sequence[object]] = [
        [person, *((own["sessions"] or own["scenes"]).get(column, ".") for column in shown)]
        for person, own in people[:_MOST_ROWS]
    ]
    lines = [aligned([["Person", *shown], *rows])]
    if max(map(len, lines[0].splitlines())) > WIDTH:
        key = ", ".join(f"{place}={name}" for place, name in enumerate(shown, start=1))
        lines = [aligned([["Person", *range(1, len(shown) + 1)], *rows])]
        lines.append(wrapped(f"The {label}s: {key}"))
    lines += _not_shown(len(people) - _MOST_ROWS, "person", "people")
    lines += _not_shown(len(columns) - _MOST_COLUMNS, label)
    return "\n".join([f"Recordings of each person in each {label}", *lines])


def capture_table(found: Inspection) -> str:
    """The rate, length and loss of each person's recordings."""
    people = list(found["people"].items())
    in_seconds = bool(found["everyone"]["seconds"])
    length = "Seconds" if in_seconds else "Packets"
    rows = [["Person", "Recordings", "Packets a second", length, "Lost packets, %", "With gaps"]]
    for person, own in [*people[:_MOST_ROWS], ("Everyone", found["everyone"])]:
        rows.append(
            [
                person,
                f"{own['recordings']:,}",
                _spread(own["packet_rate"]),
                _spread(own["seconds"], decimals=1) if in_seconds else _spread(own["packets"]),
                _spread(own["loss"], scale=100),
                "unknown" if own["with_gaps"] is None else f"{own['with_gaps']:,}",
            ]
        )
    heading = "How they were captured: the median, and the range where recordings differ"
    rest = _not_shown(len(people) - _MOST_ROWS, "person", "people")
    return "\n".join([heading, aligned(rows), *rest])


def wrapped(text: str, bullet: str = "") -> str:
    """For a terminal. A file's name stays whole, and any control character in it becomes a space."""
    return textwrap.fill(
        aligned([[text]]),
        WIDTH,
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _spread(values: Range | None, scale: float = 1, decimals: int = 0) -> str:
    if not values:
        return "unknown"
    least, median, most = (
        f"{scale * value:,.{decimals}f}"
        for value in (values["least"], values["median"], values["most"])
    )
    return median if least == most else f"{median} ({least} to {most})"


def _not_shown(count: int, one: str, several: str = "") -> list[str]:
    return [f"Not shown: {counted(count, one, several)}. --json has all."] if count > 0 else []
