"""LaplacianShot: Ziko, Dolz, Granger and Ben Ayed (2020), arXiv:2006.15486."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..scorers import Present
from .base import EpisodeScorer, Queries, Scores, Support, inner
from .bd_cspn import rectified_prototypes


def laplacian_shot(
    prototypes: Float[Array, "ways features"],
    queries: Queries,
    *,
    neighbours: int,
    weight: float,
    steps: int,
) -> Scores:
    """Iterates Y = softmax(-distance + weight x the sum of Y over a query's nearest queries)."""
    closeness = 2 * inner(prototypes, queries) - jnp.square(prototypes).sum(1, keepdims=True)
    cosines = jnp.where(jnp.eye(len(queries), dtype=bool), -jnp.inf, inner(queries, queries))
    nearest = jax.lax.top_k(cosines, min(neighbours, len(queries) - 1))[1]

    def step(_: Array, logits: Array) -> Array:
        return closeness + weight * jax.nn.softmax(logits, axis=0)[:, nearest.T].sum(1)

    return jax.nn.log_softmax(jax.lax.fori_loop(0, steps, step, closeness), axis=0).T


class LaplacianShot(EpisodeScorer):
    """Queries go to near prototypes, and agree with their `neighbours`. Prototypes are BD-CSPN's."""

    is_transductive = True
    iterates = True

    def __init__(self, neighbours: int = 2, weight: float = 0.7, steps: int = 20) -> None:
        self.neighbours, self.weight, self.steps = neighbours, weight, steps

    def score_episode(self, support: Support, queries: Queries, present: Present = None) -> Scores:
        prototypes = rectified_prototypes(support, queries, temperature=1.0)
        return laplacian_shot(
            prototypes, queries, neighbours=self.neighbours, weight=self.weight, steps=self.steps
        )
