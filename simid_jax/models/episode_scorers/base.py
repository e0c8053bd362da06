"""What these scorers share. Their arrays are [ways, points], so a softmax adds whole rows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from ..layers.basic import unit_length
from ..scorers import Present, Scorer

Support = Float[Array, "ways shots features"]
Queries = Float[Array, "queries features"]
Scores = Float[Array, "queries ways"]

_MOST_UNROLLED = 10


class EpisodeScorer(Scorer):
    """A scorer that needs each support embedding, not only their mean. Write `score_episode`.

    Embeddings are scaled to unit length first, unless `prepare` is overridden.
    """

    def prepare(self, embeddings: Array) -> Array:
        return unit_length(embeddings)

    def score_episode(self, support: Support, queries: Queries, present: Present = None) -> Scores:
        raise NotImplementedError

    def compare(
        self, queries: Array, prototypes: Array, present: Present, key: PRNGKeyArray | None
    ) -> Array:
        """A gallery keeps one prototype of each person, which is then their only shot."""
        return self.score_episode(prototypes[:, None], queries, present)


def product(subscripts: str, a: Array, b: Array) -> Array:
    """An `einsum` in full float32. The barrier spares XLA's GPU compiler fusions that it fails on."""
    return jnp.einsum(subscripts, *jax.lax.optimization_barrier((a, b)), precision="highest")


def inner(a: Float[Array, "a features"], b: Float[Array, "b features"]) -> Float[Array, "a b"]:
    """The inner product of each row of `a` with each row of `b`."""
    return product("af,bf->ab", a, b)


def weighted_sums(weights: Float[Array, "a b"], rows: Float[Array, "b c"]) -> Float[Array, "a c"]:
    """A sum of the `rows` for each row of `weights`."""
    return product("ab,bc->ac", weights, rows)


def inner_with_sums(
    points: Float[Array, "points features"],
) -> Callable[[Float[Array, "ways points"]], Float[Array, "ways points"]]:
    """A function that takes weighted sums of the points, and gives their inner products with each.

    A hundred points span at most a hundred dimensions. So where points are fewer than features, it
    works with their Gram matrix, and an iteration never touches the features.
    """
    count, features = points.shape
    if count > features:
        return lambda weights: inner(weighted_sums(weights, points), points)
    gram = inner(points, points)
    return lambda weights: weighted_sums(weights, gram)


def folded(operation: Any, x: Array, axis: int = 0) -> Array:
    """Reduces an axis to length 1 with a ufunc. A short one is unrolled into the kernel beside it."""
    if x.shape[axis] <= _MOST_UNROLLED:
        return functools.reduce(operation, jnp.split(x, x.shape[axis], axis))
    return operation.reduce(x, axis, keepdims=True)


def chances(logits: Float[Array, "ways points"]) -> Float[Array, "ways points"]:
    """The softmax over the ways."""
    odds = jnp.exp(logits - jax.lax.stop_gradient(folded(jnp.maximum, logits)))
    return odds / folded(jnp.add, odds)


def support_labels(support: Support, present: Present = None) -> Float[Array, "ways ways*shots"]:
    """1 where a support embedding belongs to a way. Padding belongs to none."""
    ways, shots, _ = support.shape
    labels = jnp.eye(ways, dtype=support.dtype).repeat(shots, axis=1)
    return labels if present is None else jnp.where(present[:, None], labels, 0)


def flattened(support: Support) -> Float[Array, "ways*shots features"]:
    """The support set as rows, way by way."""
    return support.reshape(-1, support.shape[-1])
