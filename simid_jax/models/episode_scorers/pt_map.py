"""PT-MAP: Hu, Gripon and Pateux (2020), arXiv:2006.03806."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..layers.basic import unit_length
from ..scorers import Present
from .base import (
    EpisodeScorer,
    Queries,
    Scores,
    Support,
    flattened,
    inner_with_sums,
    support_labels,
)

_SINKHORN_ROUNDS = 20  # For each step, which starts from the scales of the step before.


def pt_map(
    support: Support, queries: Queries, *, temperature: float, rate: float, steps: int
) -> Scores:
    """Sinkhorn's algorithm gives each way an equal share of the queries, and prototypes follow.

    Support and queries are each centred first. A prototype is kept as weights on the points.
    """
    ways, shots, _ = support.shape
    sides = (unit_length(x - x.mean(0, keepdims=True)) for x in (flattened(support), queries))
    inner_with, labels = inner_with_sums(jnp.concatenate(list(sides))), support_labels(support)

    def assign(prototypes: Array, scales: Array) -> tuple[Array, Array]:
        products = inner_with(prototypes)
        closeness = 2 * products - (prototypes * products).sum(1, keepdims=True)
        kernel = jax.nn.softmax(temperature * closeness[:, ways * shots :], axis=0)

        def shares(scales: Array) -> Array:
            return scales * kernel / (scales * kernel).sum(0, keepdims=True)

        def balance(_: Array, scales: Array) -> Array:
            return scales / (ways * shares(scales).mean(1, keepdims=True))

        scales = jax.lax.fori_loop(0, _SINKHORN_ROUNDS, balance, scales)
        return shares(scales), scales

    def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        prototypes, (assigned, scales) = state[0], assign(*state)
        members = jnp.concatenate([labels, assigned], axis=1)
        return prototypes + rate * (members / members.sum(1, keepdims=True) - prototypes), scales

    start = jnp.pad(labels / shots, ((0, 0), (0, len(queries)))), jnp.ones((ways, 1))
    return jnp.log(assign(*jax.lax.fori_loop(0, steps, step, start))[0]).T


class PTMAP(EpisodeScorer):
    """It takes every way to have equally many queries, and suffers where they do not."""

    is_transductive = True
    iterates = True

    def __init__(
        self, power: float = 0.5, temperature: float = 10.0, rate: float = 0.2, steps: int = 20
    ) -> None:
        self.power, self.temperature, self.rate, self.steps = power, temperature, rate, steps

    def prepare(self, embeddings: Array) -> Array:
        """The paper's features are never negative. Ours keep their sign."""
        return unit_length(jnp.sign(embeddings) * jnp.abs(embeddings) ** self.power)

    def score_episode(self, support: Support, queries: Queries, present: Present = None) -> Scores:
        return pt_map(
            support, queries, temperature=self.temperature, rate=self.rate, steps=self.steps
        )
