"""What a gallery answers about a recording: a name, the candidates, and who was there when."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from simid_jax.deploy.model import Examined
from simid_jax.errors import InputError
from simid_jax.identification import Embedded, Identifier, timeline
from simid_jax.identification.identifier import NOBODY


class Candidate(NamedTuple):
    """An enrolled person, and how alike a recording is to them. Higher is more alike.

    The score is a log likelihood ratio against a stranger. A scorer other than `l2` or `cosine`
    gives its own score.
    """

    person: str
    score: float


class Visit(NamedTuple):
    """A stretch of a recording, in seconds, and who it shows. `person` is None for a stranger."""

    start: float
    end: float
    person: str | None
    score: float


class Identification(NamedTuple):
    """The answer for one recording."""

    person: str | None
    """None for a stranger, an empty room, a mixed recording and an unusable one."""
    score: float | None
    """The best candidate's."""
    threshold: float | None
    """The score that the best candidate had to pass. None for a closed set."""
    candidates: list[Candidate]
    mixed: bool = False
    """Whether parts of the recording clearly show different people."""
    timeline: list[Visit] | None = None
    """While the room is empty, and in a gap of the capture, there is no visit."""
    error: str | None = None
    """Why the recording could not be used."""
    nobody: bool = False
    """Whether the room is empty."""


def identifications(
    identifier: Identifier,
    names: Sequence[str],
    batch: Sequence[Examined | InputError],
    judge: timeline.Judge,
    closed_set: bool,
    with_timeline: bool,
) -> Iterator[Identification]:
    """One for each of the `batch`. `names` are those of the identifier's people."""
    usable = [found for found in batch if isinstance(found, Examined)]
    timelines = [
        timeline.stays(identifier, found.embedded, judge, with_timeline)
        if with_timeline or len(found.embedded.starts) > 1
        else []
        for found in usable
    ]
    occupied = [
        _occupied(one.embedded, stays) for one, stays in zip(usable, timelines, strict=True)
    ]
    verdicts = judge(identifier.space.evidence(occupied)) if usable else ()
    judged = zip(timelines, *verdicts, strict=True)
    for found in batch:
        if isinstance(found, InputError):
            yield Identification(None, None, None, [], error=str(found))
            continue
        stays, people, scores, threshold, nobody = next(judged)
        if with_timeline and found.seconds is None:
            reason = f"{found.name} has no timestamps, so --timeline needs its --sample_rate"
            yield Identification(None, None, None, [], error=str(InputError(reason)))
            continue
        candidates = [Candidate(names[p], s) for p, s in zip(people, scores.tolist(), strict=True)]
        (person, score), mixed = candidates[0], timeline.disagree(stays)
        yield Identification(
            person=person if closed_set or (score > threshold and not (mixed or nobody)) else None,
            score=score,
            threshold=None if closed_set else float(threshold),
            candidates=candidates,
            mixed=mixed,
            timeline=_visits(stays, found, names) if with_timeline else None,
            nobody=bool(nobody),
        )


def _occupied(recording: Embedded, stays: Sequence[timeline.Stay]) -> Embedded:
    """The windows in which someone is there. One alone may be noise, so then it is all of them."""
    rows = [at for one in stays if one.person != NOBODY for at in range(one.start, one.stop)]
    return recording.part(np.array(rows)) if len(rows) > 1 else recording


def _visits(stays: Sequence[timeline.Stay], found: Examined, names: Sequence[str]) -> list[Visit]:
    """Where windows overlap, they share the overlap. A gap in the capture ends a visit."""
    assert found.seconds is not None
    starts, ends = found.seconds.T.copy()
    overlaps = starts[1:] < ends[:-1] + 1e-6
    starts[1:][overlaps] = ends[:-1][overlaps] = (starts[1:] + ends[:-1])[overlaps] / 2
    visits = []
    for start, stop, person, score in (stay for stay in stays if stay.person != NOBODY):
        gaps = start + 1 + np.flatnonzero(~overlaps[start : stop - 1])
        for first, last in itertools.pairwise([start, *gaps, stop]):
            seconds = round(float(starts[first]), 3), round(float(ends[last - 1]), 3)
            visits.append(Visit(*seconds, names[person] if person >= 0 else None, score))
    return visits
