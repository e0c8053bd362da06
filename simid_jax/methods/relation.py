"""The Relation Network (Sung et al., 2018), as SimID released it."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from simid_jax.data.episodes import Episode, EpisodePool, draw_episode
from simid_jax.data.table import Table
from simid_jax.methods.base import Batch, Method, ModelConfig, Sampler, Sampling
from simid_jax.methods.prototypical import episode_scores
from simid_jax.models.catalogue import SIMID_ENCODERS
from simid_jax.models.densenet import DenseNet
from simid_jax.models.relation import RelationEncoder, RelationScorer
from simid_jax.models.resnet import ResNet


def _pool(table: Table, each: int) -> EpisodePool:
    """Support and queries are cut from one draw of `each` recordings, whatever their roles."""
    return EpisodePool.of(table.without_roles(), each, queries_each=0)


class Relation(Method):
    """`Sampling.queries` is shared equally among the ways."""

    encoders = SIMID_ENCODERS
    flags = ("train_shots", "train_ways", "queries")

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        assert isinstance(self.encoder, ResNet | DenseNet)
        self.encoder = RelationEncoder(self.encoder, rngs=rngs)
        self.scorer = RelationScorer(rngs=rngs)

    @classmethod
    def within_data(cls, sampling: Sampling, table: Table) -> Sampling:
        assert sampling.ways
        pool = _pool(table, 2)
        ways, takes = min(sampling.ways, int(pool.people_per_group.min())), pool.most_shots + 1
        shots = min(sampling.shots, takes - 1)
        each = max(1, min(sampling.queries // sampling.ways, takes - shots))
        return dataclasses.replace(sampling, shots=shots, ways=ways, queries=each * ways)

    def sampler(self, table: Table, sampling: Sampling) -> Sampler:
        assert sampling.ways
        shots, ways, each = sampling.shots, sampling.ways, sampling.queries // sampling.ways
        pool = _pool(table, shots + each)

        def sample(key: PRNGKeyArray) -> Batch:
            drawn = draw_episode(key, pool, shots + each, queries=0, ways=ways)
            episode = drawn._replace(
                support=drawn.support[:, :shots],
                query=drawn.support[:, shots:].ravel(),
                label=jnp.arange(ways).repeat(each),
            )
            return Batch(episode.rows(pool), episode)

        return sample

    def loss(
        self, signals: Array, targets: Episode, sampling: Sampling, key: PRNGKeyArray
    ) -> Array:
        """Mean squared error against one-hot labels."""
        scores = episode_scores(self.scorer, self(signals), targets, key)
        return jnp.square(scores - jax.nn.one_hot(targets.label, scores.shape[1])).mean()
