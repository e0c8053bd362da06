"""Who was there when: a recording's segments, each judged on all of its windows."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from simid_jax.identification.evidence import Embedded, Evidence
from simid_jax.identification.identifier import Identifier, Verdicts
from simid_jax.identification.segments import changes_of_candidate, clear_changes

_LARGEST_IGNORED_SHARE = 0.2
_WINDOWS_TO_SMOOTH, _CANDIDATES = 6, 5


class Stay(NamedTuple):
    """Windows `start` to `stop` of a recording."""

    start: int
    stop: int
    person: int
    """-1 for a stranger."""
    score: float


def stays(
    identifier: Identifier,
    recording: Embedded,
    judge: Callable[[Evidence], Verdicts],
    even_if_one: bool = True,
) -> list[Stay]:
    """Neighbouring segments with the same answer are joined, and scored as one.

    Without `even_if_one`, a recording that has just one segment gives no stay, which is quicker.
    """

    def verdicts(spans: Sequence[tuple[int, int]]) -> Verdicts:
        return judge(identifier.space.evidence([recording.part(*span) for span in spans]))

    cuts = _cuts(identifier, recording)
    if not cuts and not even_if_one:
        return []
    spans = list(itertools.pairwise([0, *cuts, len(recording.starts)]))
    joined, people = [], []
    answers = zip(verdicts(spans).named().tolist(), spans, strict=True)
    for person, run in itertools.groupby(answers, key=lambda answer: answer[0]):
        own = [span for _, span in run]
        joined.append((own[0][0], own[-1][1]))
        people.append(person)
    scores = verdicts(joined).scores[:, 0].tolist()
    return [Stay(*span, *rest) for span, *rest in zip(joined, people, scores, strict=True)]


def _cuts(identifier: Identifier, recording: Embedded) -> list[int]:
    if (count := len(recording.starts)) < 2:
        return []
    windows = identifier.space.evidence([recording.part(at, at + 1) for at in range(count)])
    cuts = set(clear_changes(windows.points, identifier.noise.single))
    if count >= _WINDOWS_TO_SMOOTH:
        people, scores, _ = identifier.judge(windows, None, top=_CANDIDATES)
        cuts.update(changes_of_candidate(people, scores))
    return sorted(cuts)


def disagree(timeline: Sequence[Stay]) -> bool:
    """Whether no one answer covers most of the recording, or two people are named at length."""
    if len(timeline) < 2:
        return False
    windows: collections.Counter[int] = collections.Counter()
    for stay in timeline:
        windows[stay.person] += stay.stop - stay.start
    present = {stay.person for stay in timeline if stay.person >= 0 and stay.stop - stay.start > 2}
    return (
        len(present) > 1 or max(windows.values()) < (1 - _LARGEST_IGNORED_SHARE) * windows.total()
    )
