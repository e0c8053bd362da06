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


def error_rates(
    parts: Sequence[Float[np.ndarray, "batch features"]],
    cells: Int[np.ndarray, " batch"],
    groups: Int[np.ndarray, " batch"],
    candidates: Float[np.ndarray, "candidates parts"],
) -> Float[np.ndarray, " candidates"]:
    """How often each weighting puts a recording nearer to the wrong one of two people.

    It is the geometric mean of that for one shot and for all of a person's other takes.
    """
    same_cell = cells[:, None] == cells
    same, other = (
        same_cell & ~np.eye(len(cells), dtype=bool),
        (groups[:, None] == groups) & ~same_cell,
    )
    usable, random = np.flatnonzero(same.any(1) & other.any(1)), np.random.default_rng(0)
    if not len(usable):
        return np.ones(len(candidates))
    anchors = random.choice(usable, _TRIPLETS)
    near, far = _one_of(same, anchors, random), _one_of(other, anchors, random)

    others = same.sum(1)

    def margins(part: np.ndarray) -> np.ndarray:
        """Both distances lack the same constant for each anchor."""
        centred = part - part.mean(0, dtype=np.float64)
        products = centred @ centred.T
        one = products.diagonal() - 2 * products
        # Column j stands for the mean of the other takes in j's cell, or for j if there are none.
        mixing = np.where(others > 0, same / others.clip(1), np.eye(len(cells)))
        mixed = products @ mixing
        many = (mixing * mixed).sum(0) - 2 * mixed
        return np.stack(
            [one[anchors, far] - one[anchors, near], many[anchors, far] - many[anchors, anchors]]
        )

    weighted = np.tensordot(candidates**2, np.stack([margins(part) for part in parts]), 1)
    # Rates below one recording's worth differ by chance, and their ratio would decide the choice.
    return np.sqrt(((weighted <= 0).mean(-1) + 1 / len(usable)).prod(1))


def clear_best(errors: Float[np.ndarray, " candidates"]) -> int:
    """The first candidate, unless another has clearly fewer errors. Then the last wins a tie."""
    if errors.min() >= _CLEARLY_FEWER_ERRORS * errors[0]:
        return 0
    return len(errors) - 1 - int(errors[::-1].argmin())
