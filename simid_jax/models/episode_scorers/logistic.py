"""Logistic regression on the support, as in Tian et al. (2020), arXiv:2003.11539."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from ..scorers import Present
from .base import (
    EpisodeScorer,
    Queries,
    Scores,
    Support,
    chances,
    flattened,
    inner,
    support_labels,
    weighted_sums,
)

_Fit = tuple[Array, Array]
"""Each way's weights as a combination of the support, and its intercept."""


def logistic(
    support: Support, queries: Queries, present: Present, *, penalty: float, steps: int
) -> Scores:
    """Log-probabilities that minimise the summed cross-entropy plus penalty |W|^2 / 2.

    The best W is a combination of the support, so Nesterov's method runs on the Gram matrix.
    """
    labels, points = support_labels(support, present), flattened(support)
    counted = labels.sum(0, keepdims=True)
    centre = weighted_sums(counted / counted.sum(), points)
    centred = counted.T * (points - centre)
    gram = inner(centred, centred)
    # Bounds on the curvature, which give step sizes that cannot overshoot.
    curvature = jax.lax.stop_gradient(jnp.linalg.norm(gram) / 2 + penalty)
    intercept_curvature = counted.sum() / 2
    no_way = jnp.where(labels.any(1, keepdims=True), 0.0, -jnp.inf)

    def step(state: tuple[_Fit, _Fit], momentum: Array) -> tuple[tuple[_Fit, _Fit], None]:
        fit, before = state
        duals, intercept = jax.tree.map(lambda now, old: now + momentum * (now - old), fit, before)
        errors = counted * (chances(weighted_sums(duals, gram) + intercept + no_way) - labels)
        duals -= (errors + penalty * duals) / curvature
        intercept -= errors.sum(1, keepdims=True) / intercept_curvature
        return ((duals, intercept), fit), None

    start, done = (jnp.zeros_like(labels), jnp.zeros_like(labels[:, :1])), jnp.arange(float(steps))
    ((duals, intercept), _), _ = jax.lax.scan(step, (start, start), done / (done + 3), unroll=2)
    weights = weighted_sums(duals, centred)
    logits = inner(weights, queries) - inner(weights, centre) + intercept
    return jax.nn.log_softmax(logits + no_way, axis=0).T


class Logistic(EpisodeScorer):
    """Answers as scikit-learn's `LogisticRegression(C=1 / penalty)` does on unit embeddings."""

    iterates = True

    def __init__(self, penalty: float = 1.0, steps: int = 50) -> None:
        self.penalty, self.steps = penalty, steps

    def score_episode(self, support: Support, queries: Queries, present: Present = None) -> Scores:
        return logistic(support, queries, present, penalty=self.penalty, steps=self.steps)
