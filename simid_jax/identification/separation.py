"""How well enrolled people are told apart, by leaving some of their recordings out in turn."""

import collections
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from simid_jax.data.table import number, session_ranks
from simid_jax.evaluation.intervals import wilson
from simid_jax.evaluation.safeguards import Safeguards
from simid_jax.identification.evidence import Evidence
from simid_jax.identification.identifier import FALSE_ACCEPT_RATE, Identifier

_ROUNDS, _MOST_QUERIES = 5, 4096
_USELESS_BELOW, _WEAK_BELOW = 0.1, 0.6


class PersonCheck(NamedTuple):
    """Shares of one person's left-out recordings. None with only one recording."""

    person: str
    recordings: int
    told_apart: float | None
    """With the person as the best candidate."""
    named: float | None
    """That also pass the default threshold."""
    taken_for: str | None
    """The commonest wrong candidate."""


class Separation(NamedTuple):
    """Means over the people who could be checked."""

    verdict: Literal["good", "weak", "useless", "unknown"]
    told_apart: float | None
    named: float | None
    chance: float
    fitted: bool
    """Whether the model was trained on every recording, so that new ones will fare worse."""
    people: list[PersonCheck]
    across_sessions: bool = False
    """Whether all were checked on a session of which none of their recordings stayed."""
    safeguards: Safeguards | None = None
    """What was done so that only the person can be recognised."""
    unequal: Sequence[str] = ()
    """Facts of the captures that predict the person. There is no score without those captures."""


def separation(
    make: Callable[[Evidence, np.ndarray], Identifier],
    evidence: Evidence,
    person: Int[np.ndarray, " recordings"],
    names: Sequence[str],
) -> Separation:
    """`person` must be sorted. `make` builds the identifier for the recordings that stay."""
    counts = np.bincount(person)
    take = np.arange(len(person)) - np.searchsorted(person, person)
    # Neighbouring takes leave together, since they are more alike than later queries will be.
    turn = np.where(counts[person] > 1, take * _ROUNDS // counts[person], -1)
    session, sessions = session_ranks(person, evidence.session)
    returns = sessions > 1
    turn = np.where(returns, session * _ROUNDS // sessions, turn)
    if (turn[~evidence.learned] >= 0).any():  # Those that the model was fitted to are too easy.
        turn[evidence.learned] = -1
    answers, sitting = collections.defaultdict(list), number(person, session)
    for asked in (turn == value for value in np.unique(turn[turn >= 0]) if len(names) > 1):
        rows = np.random.default_rng(0).permutation(np.flatnonzero(asked))[:_MOST_QUERIES]
        out = asked | (returns & np.isin(sitting, sitting[asked]))
        verdicts = make(evidence[~out], person[~out]).judge(evidence[rows], FALSE_ACCEPT_RATE)
        for own, *answer in zip(person[rows], verdicts.people[:, 0], verdicts.named(), strict=True):
            answers[own].append(answer)

    def check(own: int) -> PersonCheck:
        if own not in answers:
            return PersonCheck(names[own], int(counts[own]), None, None, None)
        best, named = np.transpose(answers[own])
        wrong = collections.Counter(best[best != own]).most_common(1)
        shares = float(np.mean(best == own)), float(np.mean(named == own))
        return PersonCheck(
            names[own], int(counts[own]), *shares, names[wrong[0][0]] if wrong else None
        )

    people, chance = [check(own) for own in range(len(names))], 1 / len(names)
    fitted = bool(evidence.learned[turn >= 0].all())
    if not answers:
        return Separation("unknown", None, None, chance, fitted, people)
    told_apart, named = np.mean([people[own][2:4] for own in answers], axis=0).tolist()
    across = bool(returns[turn >= 0].all())
    beats_chance = wilson(told_apart, sum(map(len, answers.values())))[0] > chance
    if named < _USELESS_BELOW or not beats_chance:
        return Separation("useless", told_apart, named, chance, fitted, people, across)
    return Separation(
        "weak" if named < _WEAK_BELOW or fitted else "good",
        told_apart,
        named,
        chance,
        fitted,
        people,
        across,
    )
