"""The Relation Network (Sung et al., 2018), as SimID released it."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from simid_jax.data.episodes import Episode, EpisodePool, draw_episode
from simid_jax.data.table import Table
from simid_jax.errors import InputError
from simid_jax.methods.base import Batch, Method, Sampler
from simid_jax.methods.config import ModelConfig
from simid_jax.methods.prototypical import episode_batch, episode_scores
from simid_jax.methods.recipe import Recipe, Sampling, fast_recipe, usual_recipes
from simid_jax.models.bounds import bounded
from simid_jax.models.relation import RelationEncoder
from simid_jax.models.scorers import Scorer


@dataclasses.dataclass(frozen=True)
class RelationConfig:
    """The channels that the encoder's feature map is narrowed to."""

    map_width: int = bounded(64, least=1)


_DEFAULT = RelationConfig()
_EPISODE = Sampling(shots=10, ways=8, queries=48)


def _pool(table: Table, each: int) -> EpisodePool:
    """Support and queries are cut from one draw of `each` recordings, whatever their roles."""
    return EpisodePool.of(table.without_roles(), each, queries_each=0)


class Relation(Method):
    """`Sampling.queries` is shared equally among the ways."""

    recipes = usual_recipes(
        "se_resnet10",
        "relation",
        published=Recipe(
            steps=2000,
            learning_rate=0.01,
            sampling=_EPISODE,
            decay_every=200,
            scorer_l2=0.01,
            clip_norm=0.5,
        ),
        fast=fast_recipe(steps=600, learning_rate=3e-3, sampling=_EPISODE),
    )
    sampling_fields = ("shots", "ways", "queries")
    compares_feature_maps = True

    def __init__(
        self,
        encoder: nnx.Module,
        scorer: Scorer,
        config: ModelConfig,
        settings: RelationConfig = _DEFAULT,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(encoder, scorer, config, rngs=rngs)

    @classmethod
    def adapt(cls, encoder: nnx.Module, config: ModelConfig, rngs: nnx.Rngs) -> nnx.Module:
        """The encoder's `feature_map` must have as many channels as its embedding has features."""
        width = getattr(config.method.settings, "map_width", _DEFAULT.map_width)
        return RelationEncoder(encoder, cls.features_of(encoder, config), width, rngs=rngs)

    @classmethod
    def within_data(cls, sampling: Sampling, table: Table) -> Sampling:
        if not sampling.ways:
            raise InputError("recipe.sampling.ways must be a number for a Relation Network")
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
            return episode_batch(episode, pool)

        return sample

    def loss(
        self, signals: Array, targets: Episode, sampling: Sampling, key: PRNGKeyArray
    ) -> Array:
        """Mean squared error against one-hot labels."""
        scores = episode_scores(self.scorer, self(signals), targets, key)
        return jnp.square(scores - jax.nn.one_hot(targets.label, scores.shape[1])).mean()
