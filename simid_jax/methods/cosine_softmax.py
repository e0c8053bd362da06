"""Our method for Wi-PER81: classify random crops by their cosine to a learned vector per person."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from simid_jax.data.table import Table, number
from simid_jax.methods.base import Batch, Method, ModelConfig, Sampler, Sampling
from simid_jax.methods.classifier import cross_entropy
from simid_jax.methods.crops import random_crops, with_following
from simid_jax.models.layers import unit_length
from simid_jax.models.scorers import Cosine

_LOGIT_SCALE = 8.0


class CosineSoftmax(Method):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        features = self.encoder.learned_features
        centres = jax.random.normal(rngs.params(), (config.people, features))
        self.centres = nnx.Param(centres / features**0.5)
        self.scorer = Cosine()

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
        return cross_entropy(_LOGIT_SCALE * cosines, targets)
