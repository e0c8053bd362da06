"""WiAi-ID, reconstructed from SimID's description."""

import dataclasses

import jax
from flax import nnx
from jaxtyping import Array

from simid_jax.methods.classifier import (
    Classifier,
    ClassifierConfig,
    Head,
    classifier_recipes,
    cross_entropy,
)
from simid_jax.methods.config import ModelConfig
from simid_jax.models.bounds import bounded
from simid_jax.models.scorers import Scorer


@dataclasses.dataclass(frozen=True)
class WiAiIDConfig(ClassifierConfig):
    """The two heads, and how strongly the encoder works against the discriminator."""

    hidden_widths: tuple[int, ...] = bounded((256, 128), least=1)
    discriminator_widths: tuple[int, ...] = bounded((128,), least=1)
    reversal_weight: float = bounded(0.1, least=0)


_DEFAULT = WiAiIDConfig()


class WiAiID(Classifier):
    """An MLP for identity, and a discriminator of the action behind gradient reversal."""

    recipes = classifier_recipes("multi_scale_cnn")

    def __init__(
        self,
        encoder: nnx.Module,
        scorer: Scorer,
        config: ModelConfig,
        settings: WiAiIDConfig = _DEFAULT,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(encoder, scorer, config, settings, rngs=rngs)
        self.reversal_weight = settings.reversal_weight
        self.discriminator = Head(
            self.features, *settings.discriminator_widths, config.shapes.actions, rngs=rngs
        )

    def action_loss(self, features: Array, action: Array) -> Array:
        fixed = jax.lax.stop_gradient(features)
        reversed_features = fixed - self.reversal_weight * (features - fixed)
        return cross_entropy(self.discriminator(reversed_features), action)
