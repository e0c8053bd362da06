"""Chooses how to weight the parts of an embedding, on recordings that the parts were not fitted to."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

_TRIPLETS = 20_000
_CLEARLY_FEWER_ERRORS = 0.9


def held_out_half(cells: Int[np.ndarray, " batch"]) -> np.ndarray:
    """A mask of every other pair of takes, so that both halves can show how takes differ."""
    order = np.argsort(cells, kind="stable")
    take = np.arange(len(cells)) - np.searchsorted(cells[order], cells[order])
    rank = np.unique(cells[order], return_inverse=True)[1]
    return ((take // 2 + rank) % 2 == 1)[np.argsort(order)]


def _one_of(allowed: np.ndarray, anchors: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For each anchor, a random column that its row of `allowed` permits."""
    counts = allowed.sum(1)
    return allowed.nonzero()[1][
        (counts.cumsum() - counts)[anchors] + random.integers(counts[anchors])
    ]


def choose_weights(
    parts: Sequence[Float[np.ndarray, "batch features"]],
    cells: Int[np.ndarray, " batch"],
    groups: Int[np.ndarray, " batch"],
    candidates: Float[np.ndarray, "candidates parts"],
) -> Float[np.ndarray, " parts"]:
    """The first candidate, unless another is clearly less often nearer to the wrong person.

    Of several that are, the last wins a tie.
    """
    same_cell = cells[:, None] == cells
    same, other = (
        same_cell & ~np.eye(len(cells), dtype=bool),
        (groups[:, None] == groups) & ~same_cell,
    )
    usable, random = np.flatnonzero(same.any(1) & other.any(1)), np.random.default_rng(0)
    if not len(usable):
        return candidates[0]
    anchors = random.choice(usable, _TRIPLETS)
    near, far = _one_of(same, anchors, random), _one_of(other, anchors, random)

    def margin(part: np.ndarray) -> np.ndarray:
        centred = part - part.mean(0, dtype=np.float64)
        products = centred @ centred.T
        distances = products.diagonal() - 2 * products  # Less a constant for each anchor.
        return distances[anchors, far] - distances[anchors, near]

    errors = (candidates**2 @ np.stack([margin(part) for part in parts]) <= 0).mean(1)
    if errors.min() >= _CLEARLY_FEWER_ERRORS * errors[0]:
        return candidates[0]
    return candidates[::-1][errors[::-1].argmin()]
