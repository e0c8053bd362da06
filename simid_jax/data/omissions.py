"""Recordings that a run could not use, and why."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from simid_jax.data.table import Table, canonical, natural_order
from simid_jax.errors import listing

_MOST_REASONS, _MOST_PEOPLE = 8, 20

_log = logging.getLogger(__name__)


class Omission(NamedTuple):
    """A row of `left_out.csv`. `person` is empty for a file without labels."""

    file: str
    person: str
    reason: str


def omitted(table: Table, reason: str) -> list[Omission]:
    """Every recording of the table, for one reason."""
    pairs = zip(table.origin.tolist(), table.person.tolist(), strict=True)
    return [Omission(file, person, reason) for file, person in dict.fromkeys(pairs)]


def report(omissions: Sequence[Omission], remaining: Iterable[str], lost_to: str) -> None:
    """Logs a line for each reason, and for each person who is not among those `remaining`."""
    files: dict[str, list[str]] = {}
    for file, _, reason in omissions:
        files.setdefault(reason, []).append(file)
    reasons = sorted(files, key=lambda reason: -len(files[reason]))
    for reason in reasons[:_MOST_REASONS]:
        _log.warning(
            "Left out %s, %s: %s", _files(files[reason]), reason, listing(files[reason], 3)
        )
    if rest := [file for reason in reasons[_MOST_REASONS:] for file in files[reason]]:
        _log.warning("Left out %s for other reasons: %s", _files(rest), listing(rest, 3))
    lost = natural_order({canonical(one.person) for one in omissions} - {"", *remaining})
    for person in lost[:_MOST_PEOPLE]:
        _log.warning("Person %s has no recording left for %s.", person, lost_to)
    if others := lost[_MOST_PEOPLE:]:
        _log.warning("Nor have %s.", listing(others))


def _files(names: Sequence[str]) -> str:
    return "1 file" if len(names) == 1 else f"{len(names):,} files"
