"""WiDual, reconstructed from SimID's description."""

import dataclasses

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
class WiDualConfig(ClassifierConfig):
    """With the weight of the action's cross-entropy beside the identity's."""

    action_weight: float = bounded(1.0, least=0)


_DEFAULT = WiDualConfig()


class WiDual(Classifier):
    """Identity and action heads on the same features, with the sum of their cross-entropies."""

    recipes = classifier_recipes("dual_attention")

    def __init__(
        self,
        encoder: nnx.Module,
        scorer: Scorer,
        config: ModelConfig,
        settings: WiDualConfig = _DEFAULT,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(encoder, scorer, config, settings, rngs=rngs)
        self.action_weight = settings.action_weight
        self.action = Head(self.features, config.shapes.actions, rngs=rngs)

    def action_loss(self, features: Array, action: Array) -> Array:
        return self.action_weight * cross_entropy(self.action(features), action)
