"""Our method for Wi-PER81: classify random crops by their cosine to a learned vector per person."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from simid_jax.data.table import Table, number
from simid_jax.methods.base import Batch, Method, Sampler
from simid_jax.methods.classifier import cross_entropy
from simid_jax.methods.config import ModelConfig
from simid_jax.methods.crops import random_crops, with_following
from simid_jax.methods.recipe import Defaults, Sampling, fast_recipe
from simid_jax.models.bounds import TINY, bounded
from simid_jax.models.layers.basic import unit_length
from simid_jax.models.scorers import Scorer


@dataclasses.dataclass(frozen=True)
class CosineSoftmaxConfig:
    """What the cosines are multiplied by before the softmax."""

    logit_scale: float = bounded(8.0, least=TINY)


_DEFAULT = CosineSoftmaxConfig()


class CosineSoftmax(Method):
    """The vectors serve only training. A test compares embeddings, so it takes new people."""

    recipes: ClassVar[Mapping[str, Defaults]] = {
        "fast": Defaults(fast_recipe(steps=1000, learning_rate=3e-3), "packet_mlp", "cosine")
    }
    sampling_fields = ("batch_size",)
    trains_scorer = False

    def __init__(
        self,
        encoder: nnx.Module,
        scorer: Scorer,
        config: ModelConfig,
        settings: CosineSoftmaxConfig = _DEFAULT,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(encoder, scorer, config, rngs=rngs)
        features = self.learned_features
        centres = jax.random.normal(rngs.params(), (config.shapes.people, features))
        self.centres = nnx.Param(centres / features**0.5)
        self.logit_scale = settings.logit_scale

    def sampler(self, table: Table, sampling: Sampling) -> Sampler:
        person, extend = number(table.person), with_following(table)

        def sample(key: PRNGKeyArray) -> Batch:
            rows = jax.random.randint(key, (sampling.batch_size,), 0, len(table))
            return Batch(extend(rows), jnp.asarray(person)[rows])

        return sample

    def loss(self, signals: Array, targets: Array, sampling: Sampling, key: PRNGKeyArray) -> Array:
        crop_key, encoder_key = jax.random.split(key)
        embeddings = self.learned(random_crops(signals, crop_key), encoder_key)
        cosines = unit_length(embeddings) @ unit_length(self.centres[...]).T
        return cross_entropy(self.logit_scale * cosines, targets)
