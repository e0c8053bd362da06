"""BD-CSPN, or prototype rectification: Liu, Song and Qin (2020), arXiv:1911.10713."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ..scorers import Present
from .base import EpisodeScorer, Queries, Scores, Support, folded, inner, product, weighted_sums


def rectified_prototypes(
    support: Support, queries: Queries, *, temperature: float
) -> Float[Array, "ways features"]:
    """A mean of each way's support and of the queries nearest to it, weighted by their cosines.

    The queries are first shifted, so that their mean is the support's. All inputs have unit length.
    """
    means = folded(jnp.add, support, axis=1)[:, 0] / support.shape[1]
    query_mean = weighted_sums(jnp.full((1, len(queries)), 1 / len(queries)), queries)
    shift = folded(jnp.add, means) / len(means) - query_mean

    # The shifted queries are never written out: one product gives their cosines and their lengths.
    rows = jnp.concatenate([means, shift])
    products, with_shift = inner(rows, queries), inner(rows, shift)
    scales = _inverse_lengths(means)
    query_scales = jax.lax.rsqrt(jnp.maximum(1 + 2 * products[-1:] + with_shift[-1:], 1e-12))
    cosines = scales * (products + with_shift)[:-1] * query_scales

    is_nearest = jax.nn.one_hot(cosines.argmax(0), len(support), axis=0)
    query_weights = is_nearest * jnp.exp(temperature * (cosines - 1))
    own_cosines = scales * product("wsf,wf->ws", support, means)
    support_weights = jnp.exp(temperature * (own_cosines - 1))
    query_total = query_weights.sum(1, keepdims=True)
    sums = folded(jnp.add, support_weights[..., None] * support, axis=1)[:, 0]
    sums += weighted_sums(query_weights, queries)
    return (sums + query_total * shift) / (support_weights.sum(1, keepdims=True) + query_total)


def _inverse_lengths(rows: Float[Array, "ways features"]) -> Float[Array, "ways 1"]:
    return jax.lax.rsqrt(jnp.maximum(jnp.square(rows).sum(1, keepdims=True), 1e-24))


class BDCSPN(EpisodeScorer):
    """The cosine to prototypes that the episode's queries have corrected."""

    is_transductive = True
    ceiling = 1.0

    def __init__(self, temperature: float = 1.0) -> None:
        self.temperature = temperature

    def score_episode(self, support: Support, queries: Queries, present: Present = None) -> Scores:
        prototypes = rectified_prototypes(support, queries, temperature=self.temperature)
        return (_inverse_lengths(prototypes) * inner(prototypes, queries)).T
