"""Siamese Networks (Koch et al., 2015), as SimID released them."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from simid_jax.data.episodes import EpisodePool, draw_episode
from simid_jax.data.table import Table
from simid_jax.methods.base import Batch, Method, Sampler
from simid_jax.methods.recipe import Recipe, Sampling, fast_recipe, usual_recipes


class Siamese(Method):
    """Trains on pairs, and tests by the mean distance to a person's support recordings."""

    recipes = usual_recipes(
        "se_resnet10",
        "mean_distance",
        published=Recipe(steps=15_000, learning_rate=0.1, sampling=Sampling(batch_size=256)),
        fast=fast_recipe(steps=600, learning_rate=1e-3),
    )
    sampling_fields = ("batch_size",)
    trains_scorer = False
    only_embeds_signals = True

    def sampler(self, table: Table, sampling: Sampling) -> Sampler:
        """Every other pair shows two people. Both members of a pair share an action."""
        pool, pairs = EpisodePool.of(table, shots=1), sampling.batch_size // 2

        def draw_pair(key: PRNGKeyArray, different: Array) -> Array:
            episode = draw_episode(key, pool, shots=1, ways=2)
            rows = episode.rows(pool)
            return jnp.stack([rows[-1], rows[episode.label[0] ^ different]])

        def sample(key: PRNGKeyArray) -> Batch:
            different = jnp.arange(pairs) % 2
            return Batch(
                jax.vmap(draw_pair)(jax.random.split(key, pairs), different).ravel(), different
            )

        return sample

    def loss(self, signals: Array, targets: Array, sampling: Sampling, key: PRNGKeyArray) -> Array:
        """Binary cross-entropy, with the squared distance as the logit of "different"."""
        pairs = self.learned(signals, key).reshape(len(targets), 2, -1)
        distances = jnp.square(pairs[:, 0] - pairs[:, 1]).sum(-1)
        return optax.sigmoid_binary_cross_entropy(distances, targets.astype(jnp.float32)).mean()
