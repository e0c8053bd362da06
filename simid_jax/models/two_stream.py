"""Our default encoder for actions. It treats a recording's static and moving parts apart."""

import dataclasses

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simid_jax.models.layers import Dense, Encoder, unit_length
from simid_jax.models.resnet import ResNet, ResNetConfig
from simid_jax.models.statistics import LogCovariance, WhitenedMean, split_gain

_NETWORK = ResNetConfig(widths=(64, 64, 128))
_NETWORK_FEATURES = 128
_TRAINING_RADIUS = 2.0


@dataclasses.dataclass(frozen=True)
class TwoStreamConfig:
    """Each part's weight in the embedding."""

    static: float = 1.0
    covariance: float = 1.5
    network: float = 1.0


class TwoStream(Encoder):
    """The static part's whitened mean; the moving part's log-covariance; a small SE-ResNet on it.

    The network's share has a fixed length. It decides close calls, and cannot overturn a clear
    answer from the statistics, however much it overfits.
    """

    learned_features = _NETWORK_FEATURES

    def __init__(
        self, channels: int, config: TwoStreamConfig = TwoStreamConfig(), *, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        self.static = WhitenedMean(channels + 1, ridge=0.03)
        self.covariance = LogCovariance(channels)
        self.network = ResNet(channels, _NETWORK, rngs=rngs)
        self.projection = Dense(self.network.features, _NETWORK_FEATURES, bias=False, rngs=rngs)
        self.features = self.static.features + self.covariance.features + _NETWORK_FEATURES

    def fit(self, x: Array, cells: Int[Array, " batch"]) -> None:
        self.static.fit(split_gain(x), cells)
        self.covariance.fit(_moving(x), cells)

    def learned(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        return _TRAINING_RADIUS * unit_length(self.projection(self.network(_moving(x))))

    def __call__(
        self, x: Float[Array, "batch time channels"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch features"]:
        parts = (
            self.config.static * self.static(split_gain(x)),
            self.config.covariance * self.covariance(_moving(x)),
            self.config.network / _TRAINING_RADIUS * self.learned(x),
        )
        return jnp.concatenate(parts, axis=-1)


def _moving(x: Array) -> Array:
    relative = split_gain(x)[..., :-1]
    return relative - relative.mean(1, keepdims=True)
