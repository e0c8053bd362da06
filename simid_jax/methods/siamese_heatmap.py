"""Wi-PER81's Siamese network on heatmaps (Cascio et al., 2025)."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from simid_jax.data.episodes import EpisodePool, draw_episode
from simid_jax.data.table import GALLERY, PROBE, Table, number
from simid_jax.methods.base import Batch, Method, Sampler
from simid_jax.methods.classifier import cross_entropy
from simid_jax.methods.config import ModelConfig, Shapes
from simid_jax.methods.crops import random_crops, with_following
from simid_jax.methods.recipe import Recipe, Sampling, fast_recipe, usual_recipes
from simid_jax.models.bounds import bounded
from simid_jax.models.layers.basic import Dense, unit_length
from simid_jax.models.scorers import Scorer
from simid_jax.signal.heatmaps import INPUT_SHAPE, render

_EPOCH = 5126  # 164,025 pairs, 32 a step.


@dataclasses.dataclass(frozen=True)
class SiameseHeatmapConfig:
    """The two terms of Eq. 6."""

    margin: float = bounded(0.0, least=-1, most=1)
    """The cosine below which a pair of two people costs nothing."""
    identity_weight: float = bounded(2.0, least=0)
    """Of the mean cross-entropy. Eq. 6 counts it once for each branch."""


_DEFAULT = SiameseHeatmapConfig()


def pair_loss(cosine: Array, same: Array, margin: float = 0.0) -> Array:
    """Eq. 4: the mean of 1 - cosine for one person, and of its excess over `margin` for two."""
    return jnp.where(same, 1 - cosine, jax.nn.relu(cosine - margin)).mean()


class SiameseHeatmap(Method):
    """As published, a batch is separate pairs. Ours takes the loss over every pair in the batch."""

    recipes = usual_recipes(
        "baseline_dropout",
        "cosine",
        published=Recipe(
            steps=50 * _EPOCH,
            learning_rate=5e-4,
            sampling=Sampling(batch_size=64, as_published=True),
            validate_every=_EPOCH,
        ),
        fast=fast_recipe(
            steps=2000,
            learning_rate=7e-4,
            sampling=Sampling(batch_size=64),
            validate_every=250,
            calibration_folds=0,  # Two more such networks would triple a long training.
        ),
    )
    sampling_fields = ("batch_size",)
    trains_scorer = False
    takes_pictures = True

    def __init__(
        self,
        encoder: nnx.Module,
        scorer: Scorer,
        config: ModelConfig,
        settings: SiameseHeatmapConfig = _DEFAULT,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(encoder, scorer, config, rngs=rngs)
        self.classifier = Dense(self.features, config.shapes.people, rngs=rngs)
        self.settings = settings

    @classmethod
    def input_shape(cls, shapes: Shapes) -> tuple[int, ...]:
        return *INPUT_SHAPE, 3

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
            cosines, same = (unit[::2] * unit[1::2]).sum(-1), targets[::2] == targets[1::2]
        else:
            cosines, same = unit @ unit.T, targets[:, None] == targets[None]
        pairs = pair_loss(cosines, same, self.settings.margin)
        identity = cross_entropy(self.classifier(signatures), targets)
        return pairs + self.settings.identity_weight * identity
