"""Counts a test's answers by recording and by person, in bounded memory."""

from typing import Any

import numpy as np
from jaxtyping import Int

from simid_jax.data.query_sets import EpisodeRows
from simid_jax.evaluation.intervals import wilson
from simid_jax.evaluation.results import FewShotResult, Outcomes, PersonResult

MOST_COUNTERS = 2**21
"""Up to this many recordings times people, each such pair has a counter of its own."""
_MOST_PEOPLE_IN_CONFUSION = 256
_MOST_MISTAKES_KEPT = 2**22


class Tally:
    """The answers of one predictor. `person` gives each table row's index into `people`."""

    def __init__(self, person: Int[np.ndarray, " recordings"], people: list[str]) -> None:
        self.person, self.people = person, people
        self.queries, self.right = np.zeros((2, len(person)), np.int64)
        self.predicted = np.zeros(len(people), np.int64)
        few = len(people) <= _MOST_PEOPLE_IN_CONFUSION
        self.confusion = np.zeros((len(people), len(people)), np.int64) if few else None
        self.by_episode: list[np.ndarray] = []
        """Each episode's accuracy, if it has several queries."""
        self.aurocs: list[np.ndarray] = []
        self._mistakes = [np.zeros((2, 0), np.int64)]
        self._room = _MOST_MISTAKES_KEPT

    def add(self, rows: np.ndarray, answers: np.ndarray, times: np.ndarray | int = 1) -> None:
        """Counts that each of the rows was taken `times` times for the person in `answers`."""
        counts = np.full(len(rows), times, np.int64)
        right = answers == self.person[rows]
        np.add.at(self.queries, rows, counts)
        np.add.at(self.right, rows, counts * right)
        np.add.at(self.predicted, answers, counts)
        if self.confusion is not None:
            np.add.at(
                self.confusion.ravel(), self.person[rows] * len(self.people) + answers, counts
            )
        kept = np.flatnonzero(~right)[: self._room]
        if len(kept):
            pairs = rows[kept].astype(np.int64) * len(self.people) + answers[kept]
            self._mistakes.append(np.stack([pairs, counts[kept]]))
            self._room -= len(kept)

    def add_episodes(
        self, episodes: EpisodeRows, ways: Int[np.ndarray, "episodes queries"], aurocs: Any
    ) -> None:
        """Counts the way that each query was taken for. Strangers' queries count only in the AUROC."""
        count, enrolled = episodes.person.shape
        rows, is_known = np.ravel(episodes.queries), episodes.label < enrolled
        answers = np.take(episodes.person, ways + enrolled * np.arange(count)[:, None]).ravel()
        if ways.shape[1] > 1:  # Every episode has equally many queries of enrolled people.
            right = np.count_nonzero(ways == episodes.label, axis=1)
            self.by_episode.append(right / is_known[0].sum())
        if aurocs is not None:
            self.aurocs.append(aurocs)
            rows, answers = rows[is_known.ravel()], answers[is_known.ravel()]
        if len(self.person) * len(self.people) > MOST_COUNTERS:
            self.add(rows, answers)
            return
        counts = np.bincount(rows * len(self.people) + answers)
        (pairs,) = counts.nonzero()
        self.add(*np.divmod(pairs, len(self.people)), counts[pairs])
        self._merge_mistakes()

    def _merge_mistakes(self) -> tuple[np.ndarray, np.ndarray]:
        """Leaves one entry for each pair of a row and an answer, and returns those with their counts."""
        pairs, counts = np.hstack(self._mistakes)
        pairs, which = np.unique(pairs, return_inverse=True)
        counts = np.bincount(which, counts).astype(np.int64)
        self._mistakes, self._room = [np.stack([pairs, counts])], _MOST_MISTAKES_KEPT - len(pairs)
        return pairs, counts

    def taken_for(self) -> Int[np.ndarray, " recordings"]:
        """Each row's commonest wrong answer, the first person among equals, or -1."""
        pairs, counts = self._merge_mistakes()
        rows, answers = np.divmod(pairs, len(self.people))
        people, best = len(self.people), np.zeros(len(self.person), np.int64)
        np.maximum.at(best, rows, counts * people + people - 1 - answers)
        return np.where(best, people - 1 - best % people, -1)

    def by_person(self) -> list[PersonResult]:
        """Each person against all others."""
        true, right = (np.bincount(self.person, rows) for rows in (self.queries, self.right))
        total = float(true.sum())
        columns = (true.tolist(), right.tolist(), self.predicted.tolist())
        return [
            PersonResult(
                person=person,
                queries=int(true),
                accuracy=1 - (true + predicted - 2 * right) / total,
                precision=right / max(predicted, 1),
                recall=right / max(true, 1),
                f1=2 * right / max(true + predicted, 1),
            )
            for person, true, right, predicted in zip(self.people, *columns, strict=True)
        ]


def summarise(
    model: Tally,
    control: Tally | None = None,
    *,
    shots: int,
    ways: int,
    episodes: int,
    evidence: float,
    chance: float,
) -> FewShotResult:
    """Figures from the model's answers, and from the static control's to the same queries.

    `evidence` is how many independent queries the test is worth.
    """
    total = model.queries.sum()
    accuracy = float(model.right.sum() / total)
    control_right = None if control is None else control.right
    return FewShotResult(
        shots=shots,
        ways=ways,
        episodes=episodes,
        accuracy=accuracy,
        ci95=wilson(accuracy, evidence),
        static_control=None if control_right is None else float(control_right.sum() / total),
        chance=chance,
        people=model.by_person(),
        confusion=model.confusion,
        outcomes=Outcomes(model.queries, model.right, control_right, model.taken_for()),
    )
