"""Transductive Information Maximization: Boudiaf et al. (2020), arXiv:2008.11297."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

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


def tim(
    support: Support,
    queries: Queries,
    *,
    temperature: float,
    label_weight: float,
    certainty_weight: float,
    steps: int,
) -> Scores:
    """TIM-ADM, which alternates two closed forms: the queries' soft labels, and the prototypes.

    It minimises label_weight x the support's cross-entropy, plus certainty_weight x each query's
    entropy, less the entropy of the queries' mean. A prototype is kept as weights on the points.
    """
    ways, shots, _ = support.shape
    known, asked = ways * shots, len(queries)
    inner_with = inner_with_sums(jnp.concatenate([flattened(support), queries]))
    labels = jnp.pad(support_labels(support), ((0, 0), (0, asked)))
    is_query = jnp.arange(known + asked)[None] >= known
    counts = jnp.where(is_query, 1 / asked, label_weight / (1 + certainty_weight) / known)

    def log_chances(prototypes: Array) -> Array:
        products = inner_with(prototypes)
        squared_lengths = (prototypes * products).sum(1, keepdims=True)
        return jax.nn.log_softmax(temperature * (products - squared_lengths / 2), axis=0)

    def step(_: Array, prototypes: Array) -> Array:
        logs = log_chances(prototypes)
        sharpened = jnp.where(is_query, jnp.exp((1 + certainty_weight) * logs), 0)
        balanced = sharpened * jax.lax.rsqrt(sharpened.sum(1, keepdims=True) + 1e-30)
        targets = counts * jnp.where(is_query, balanced / balanced.sum(0, keepdims=True), labels)
        chances = counts * jnp.exp(logs)
        moved = targets - chances + chances.sum(1, keepdims=True) * prototypes
        return moved / targets.sum(1, keepdims=True)

    return log_chances(jax.lax.fori_loop(0, steps, step, labels / shots))[:, known:].T


class TIM(EpisodeScorer):
    """Moves the prototypes until the queries' answers are confident, and spread over all ways."""

    is_transductive = True
    iterates = True

    def __init__(
        self,
        temperature: float = 15.0,
        label_weight: float = 0.1,
        certainty_weight: float = 0.1,
        steps: int = 150,
    ) -> None:
        self.temperature, self.steps = temperature, steps
        self.label_weight, self.certainty_weight = label_weight, certainty_weight

    def score_episode(self, support: Support, queries: Queries, present: Present = None) -> Scores:
        return tim(
            support,
            queries,
            temperature=self.temperature,
            label_weight=self.label_weight,
            certainty_weight=self.certainty_weight,
            steps=self.steps,
        )
