"""Chooses how to weight the parts of an embedding, on recordings that the parts were not fitted to."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

_TRIPLETS = 20_000
_CLEARLY_FEWER_ERRORS = 0.9


class Trial(NamedTuple):
    """Triplets of a held-out recording, one of its own person, and one of another."""

    held_out: Bool[np.ndarray, " batch"]
    supports: Bool[np.ndarray, " batch"]
    cells: Int[np.ndarray, " batch"]
    """From 0."""
    triplets: Int[np.ndarray, "3 triplets"]

    def error_rates(
        self,
        parts: Sequence[Float[np.ndarray, "batch features"]],
        candidates: Float[np.ndarray, "candidates parts"],
    ) -> Float[np.ndarray, " candidates"]:
        """How often each weighting puts a recording nearer to the wrong one of two people.

        It is the geometric mean of that for one shot and for all of a person's other recordings.
        """
        if not self.triplets.size:
            return np.ones(len(candidates))
        weighted = np.tensordot(candidates**2, np.stack([self._margins(p) for p in parts]), 1)
        # Rates below one recording's worth differ by chance, and their ratio would decide the choice.
        return np.sqrt(((weighted <= 0).mean(-1) + 1 / len(np.unique(self.triplets[0]))).prod(1))

    def _margins(self, part: np.ndarray) -> Float[np.ndarray, "2 triplets"]:
        (anchors, near, far), supports = self.triplets, self.supports
        points = part - part.mean(0)
        members = (np.arange(self.cells.max() + 1)[:, None] == self.cells) & supports
        others = (members.sum(1)[self.cells] - supports)[:, None].astype(part.dtype)
        rest = (members.astype(part.dtype) @ points)[self.cells] - supports[:, None] * points
        means = np.where(others > 0, rest / others.clip(1), points)
        asked, place = np.unique(anchors, return_inverse=True)

        def margin(targets: np.ndarray, own: np.ndarray) -> np.ndarray:
            distances = np.square(targets).sum(1) - 2 * points[asked] @ targets.T
            return distances[place, far] - distances[place, own]

        return np.stack([margin(points, near), margin(means, anchors)])


def trials(cells: np.ndarray, groups: np.ndarray, sessions: np.ndarray) -> list[Trial]:
    """Each third of the sessions against the rest. Without those, half of the takes among themselves."""
    cells, sessions = (np.unique(of, return_inverse=True)[1] for of in (cells, sessions))

    def trial(held_out: np.ndarray, supports: np.ndarray) -> Trial:
        return Trial(held_out, supports, cells, _triplets(held_out, supports, cells, groups))

    across = [trial(sessions % 3 == part, sessions % 3 != part) for part in range(3)]
    half = _half_of_the_takes(cells)
    return [one for one in across if one.triplets.size] or [trial(half, half)]


def _half_of_the_takes(cells: Int[np.ndarray, " batch"]) -> np.ndarray:
    """A mask of every other pair of takes, so that both halves can show how takes differ."""
    order = np.argsort(cells, kind="stable")
    take = np.arange(len(cells)) - np.searchsorted(cells[order], cells[order])
    return ((take // 2 + cells[order]) % 2 == 1)[np.argsort(order)]


def _triplets(
    asked: np.ndarray, supports: np.ndarray, cells: np.ndarray, groups: np.ndarray
) -> np.ndarray:
    rows, columns = np.flatnonzero(asked), np.flatnonzero(supports)
    same_cell = cells[rows, None] == cells[columns]
    same = same_cell & (rows[:, None] != columns)
    other = (groups[rows, None] == groups[columns]) & ~same_cell
    usable, random = np.flatnonzero(same.any(1) & other.any(1)), np.random.default_rng(0)
    if not len(usable):
        return np.zeros((3, 0), int)
    chances = 1 / np.bincount(cells[rows[usable]])[cells[rows[usable]]]  # Cells count equally.
    anchors = random.choice(usable, _TRIPLETS, p=chances / chances.sum())
    near, far = (columns[_one_of(allowed, anchors, random)] for allowed in (same, other))
    return np.stack([rows[anchors], near, far])


def _one_of(allowed: np.ndarray, anchors: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For each anchor, a random column that its row of `allowed` permits."""
    counts = allowed.sum(1)
    return allowed.nonzero()[1][
        (counts.cumsum() - counts)[anchors] + random.integers(counts[anchors])
    ]


def clear_best(errors: Float[np.ndarray, " candidates"]) -> int:
    """The first candidate, unless another has clearly fewer errors. Then the last wins a tie."""
    if errors.min() >= _CLEARLY_FEWER_ERRORS * errors[0]:
        return 0
    return len(errors) - 1 - int(errors[::-1].argmin())
