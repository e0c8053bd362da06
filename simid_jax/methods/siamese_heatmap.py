"""Wi-PER81's Siamese network on heatmaps (Cascio et al., 2025)."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from simid_jax.data.episodes import EpisodePool, draw_episode
from simid_jax.data.table import GALLERY, PROBE, Table, number
from simid_jax.methods.base import Batch, Method, ModelConfig, Sampler, Sampling
from simid_jax.methods.classifier import cross_entropy
from simid_jax.methods.crops import random_crops, with_following
from simid_jax.models.catalogue import HEATMAP_ENCODERS
from simid_jax.models.layers import Dense, unit_length
from simid_jax.models.scorers import Cosine
from simid_jax.signal.heatmaps import render


def pair_loss(cosine: Array, same: Array) -> Array:
    """Eq. 4 with margin 0."""
    return jnp.where(same, 1 - cosine, jax.nn.relu(cosine)).mean()


class SiameseHeatmap(Method):
    """As published, a batch is separate pairs. Ours takes the loss over every pair in the batch."""

    encoders = HEATMAP_ENCODERS

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.classifier = Dense(self.encoder.features, config.people, rngs=rngs)
        self.scorer = Cosine()

    def inputs(self, signals: Array) -> Array:
        """Windows of amplitudes become heatmaps here. Pictures pass through."""
        return render(signals) if signals.ndim == 3 else signals

    def sampler(self, table: Table, sampling: Sampling) -> Sampler:
        person, pairs = number(table.person), sampling.batch_size // 2
        sides = [np.flatnonzero(table.role != other) for other in (GALLERY, PROBE)]
        pool, extend = EpisodePool.of(table.without_roles(), shots=1), with_following(table)

        def any_pairs(key: PRNGKeyArray) -> Batch:
            probe, gallery = (
                jax.random.choice(jax.random.fold_in(key, index), side, (pairs,))
                for index, side in enumerate(sides)
            )
            rows = jnp.stack([probe, gallery], axis=1).ravel()
            return Batch(rows, jnp.asarray(person)[rows])

        def two_of_each(key: PRNGKeyArray) -> Batch:
            rows = draw_episode(key, pool, 2, 0, min(pairs, pool.people_per_group.min())).rows(pool)
            return Batch(extend(rows), jnp.asarray(person)[rows])

        return any_pairs if sampling.as_published else two_of_each

    def loss(self, signals: Array, targets: Array, sampling: Sampling, key: PRNGKeyArray) -> Array:
        """Eq. 6: the pair loss, and the identity loss of Eq. 5 for each of the two branches."""
        crop_key, dropout_key = jax.random.split(key)
        windows = signals if sampling.as_published else random_crops(signals, crop_key)
        signatures = self(windows, dropout_key)
        unit = unit_length(signatures)
        if sampling.as_published:
            pairs = pair_loss((unit[::2] * unit[1::2]).sum(-1), targets[::2] == targets[1::2])
        else:
            pairs = pair_loss(unit @ unit.T, targets[:, None] == targets[None])
        return pairs + 2 * cross_entropy(self.classifier(signatures), targets)
