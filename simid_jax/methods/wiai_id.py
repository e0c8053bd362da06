"""WiAi-ID, reconstructed from SimID's description."""

import jax
from flax import nnx
from jaxtyping import Array

from simid_jax.methods.base import ModelConfig
from simid_jax.methods.classifier import Classifier, Head, cross_entropy

_REVERSAL_WEIGHT = 0.1


class WiAiID(Classifier):
    """An MLP for identity, and a discriminator of the action behind gradient reversal."""

    hidden_widths = (256, 128)

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.discriminator = Head(self.encoder.features, 128, config.actions, rngs=rngs)

    def action_loss(self, features: Array, action: Array) -> Array:
        fixed = jax.lax.stop_gradient(features)
        reversed_features = fixed - _REVERSAL_WEIGHT * (features - fixed)
        return cross_entropy(self.discriminator(reversed_features), action)
