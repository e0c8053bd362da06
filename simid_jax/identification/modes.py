"""Divides each person's recordings into modes, such as their actions or the places where they stand."""

import numpy as np
from jaxtyping import Bool, Float, Int

from simid_jax.identification.evidence import energy, means_by

_F_TO_SPLIT = 4.0
"""A mode is cut in two if the F statistic of that cut is larger."""
_PRIOR_RECORDINGS = 2
"""The degrees of freedom that the usual noise adds to that statistic's denominator."""
_POWER_ITERATIONS = 8


def find_modes(
    points: Float[np.ndarray, "recordings features"],
    person: Int[np.ndarray, " recordings"],
    sitting: Int[np.ndarray, " recordings"],
    learned: Bool[np.ndarray, " recordings"],
    usual_noise: float,
) -> Int[np.ndarray, " recordings"]:
    """Numbers the modes from 0, person by person. It needs no labels, and `usual_noise` may be 0.

    Each sitting's mean is taken out first: the next query will be from none of those sittings.
    """
    deviations = points - means_by(points, sitting)[sitting]
    counts, order = np.bincount(person), np.argsort(person, kind="stable")
    place, first = np.zeros(len(person), int), counts.cumsum() - counts
    for one in np.flatnonzero(np.bincount(person, energy(deviations)) > _F_TO_SPLIT * usual_noise):
        rows = order[first[one] : first[one] + counts[one]]
        products = deviations[rows] @ deviations[rows].T
        noises = usual_noise, _noise_of_new(products, learned[rows])
        for index, members in enumerate(_divided(products, np.arange(len(rows)), *noises)):
            place[rows[members]] = index
    return np.unique(person.astype(np.int64) * counts.max() + place, return_inverse=True)[1]


def _noise_of_new(products: np.ndarray, learned: np.ndarray) -> float:
    """Beside quiet recordings that the encoder learned, each new one would pass for a mode."""
    if learned.all() or not learned.any():
        return 0.0
    distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
    np.fill_diagonal(distances, np.inf)
    return float(np.median(distances[~learned].min(1))) / 2


def _divided(
    products: np.ndarray, rows: np.ndarray, usual_noise: float, least_noise: float
) -> list[np.ndarray]:
    """Cuts across the first principal direction, and then cuts each side, while that is significant."""
    count, freedom = len(rows), len(rows) - 2 + (_PRIOR_RECORDINGS if usual_noise else 0)
    if count < 2 or freedom < 1:
        return [rows]
    gram = products[np.ix_(rows, rows)].astype(float)
    gram -= gram.mean(0)
    gram -= gram.mean(1, keepdims=True)
    along = gram[gram.diagonal().argmax()]
    for _ in range(_POWER_ITERATIONS):
        along = gram @ along / (gram.trace() or 1.0)
    order, sizes = np.argsort(along), np.arange(1, count)
    cut = 1 + np.argmax(along[order].cumsum()[:-1] ** 2 / (sizes * (count - sizes)))
    sides = order[:cut], order[cut:]
    between = gram[np.ix_(sides[0], sides[0])].sum() * count / (cut * (count - cut))
    within = (gram.trace() - between + _PRIOR_RECORDINGS * usual_noise) / freedom
    if between <= _F_TO_SPLIT * max(within, least_noise):
        return [rows]
    return [
        mode for side in sides for mode in _divided(products, rows[side], usual_noise, least_noise)
    ]
