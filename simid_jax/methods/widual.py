"""WiDual, reconstructed from SimID's description."""

from flax import nnx
from jaxtyping import Array

from simid_jax.methods.base import ModelConfig
from simid_jax.methods.classifier import Classifier, Head, cross_entropy


class WiDual(Classifier):
    """Identity and action heads on the same features, with the sum of their cross-entropies."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.action = Head(self.encoder.features, config.actions, rngs=rngs)

    def action_loss(self, features: Array, action: Array) -> Array:
        return cross_entropy(self.action(features), action)
