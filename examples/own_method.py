"""A method and a scorer of your own: a margin loss on episodes, and a learned Manhattan distance.

From this folder:

    simid train --workdir=runs/margin --imports=own_method --method=own_method:Margin \
        --scorer=own_method:Manhattan --set=method.margin=0.5
"""

import jax
import jax.numpy as jnp
from flax import nnx

from simid_jax.data import Episode, EpisodePool, Table, draw_episode
from simid_jax.methods import Batch, Method, ModelConfig, Sampler, Sampling, episode_scores
from simid_jax.models import Scorer


class Manhattan(Scorer):
    """Minus the mean absolute difference, with a learned weight for each feature."""

    def __init__(self, features: int, *, scale: float = 10.0) -> None:
        self.log_weights = nnx.Param(jnp.zeros(features))
        self.scale = scale

    def compare(
        self,
        queries: jax.Array,
        prototypes: jax.Array,
        present: jax.Array | None,
        key: jax.Array | None,
    ) -> jax.Array:
        differences = jnp.abs(queries[:, None] - prototypes[None])
        return -self.scale * (differences * jnp.exp(self.log_weights[...])).mean(axis=-1)


class Margin(Method):
    """Asks that a query's own person outscore the best other one by `margin`."""

    sampling_fields = ("shots", "ways", "queries")

    def __init__(
        self,
        encoder: nnx.Module,
        scorer: Scorer,
        config: ModelConfig,
        *,
        rngs: nnx.Rngs,
        margin: float = 1.0,
    ) -> None:
        super().__init__(encoder, scorer, config, rngs=rngs)
        self.margin = margin

    def sampler(self, table: Table, sampling: Sampling) -> Sampler:
        pool = EpisodePool.of(table, sampling.shots, sampling.ways)

        def sample(key: jax.Array) -> Batch:
            episode = draw_episode(key, pool, sampling.shots, sampling.queries, sampling.ways)
            return Batch(rows=episode.rows(pool), targets=episode)

        return sample

    def loss(
        self, signals: jax.Array, targets: Episode, sampling: Sampling, key: jax.Array
    ) -> jax.Array:
        scores = episode_scores(self.scorer, self.learned(signals, key), targets)
        is_own = jax.nn.one_hot(targets.label, scores.shape[1], dtype=bool)
        own = scores.sum(axis=1, where=is_own)
        best_other = jnp.where(is_own, -jnp.inf, scores).max(axis=1)
        return nnx.relu(self.margin + best_other - own).mean()
