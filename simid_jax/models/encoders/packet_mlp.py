"""Our default encoder for Wi-PER81, where people stand still and each packet is a snapshot."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simid_jax.models.bounds import bounded
from simid_jax.models.encoders.base import Encoder, check_fitted, unfitted
from simid_jax.models.layers.arrays import joined_features
from simid_jax.models.layers.basic import Dense, global_mean, unit_length
from simid_jax.models.layers.covariance import DirectionCovariance
from simid_jax.models.layers.statistics import (
    low_rank,
    principal_axes,
    split_gain,
    whitened_mean,
    within_cells,
)


@dataclasses.dataclass(frozen=True)
class PacketMLPConfig:
    """The features of a packet, the network on them, and their whitened mean."""

    phase_lags: tuple[int, ...] = bounded((1, 4, 12), least=1)
    """How many subcarriers apart the phase turns are taken."""
    weighted_turns: bool = True
    """Whether a turn is scaled by its two relative amplitudes, since a faded subcarrier's is noise."""
    gain_floor: float = bounded(0.05, least=0, most=1)
    """The least gain of a packet, as a share of the window's mean gain."""
    width: int = bounded(256, least=1)
    network_features: int = bounded(128, least=1)
    linear_ridge: float = bounded(0.1, least=0)
    dense_channels: int | None = bounded(512, least=0)
    """The most channels that are whitened by a dense matrix. None sets no limit."""
    whitening_rank: int = bounded(256, least=1)
    """How many directions are whitened one by one where there are more channels."""
    linear_weight: float = bounded(2.5, least=0)
    """The length of the whitened mean, beside the network's 1."""
    covariance_directions: int = bounded(32, least=0)
    """Of the amplitudes' covariance, which is as long as the whitened mean. 0 leaves it out."""
    training_packets: int = bounded(16, least=1)
    """How many packets of a window the network sees in a training step."""
    augment: bool = True
    """Whether training shifts each window as a change of stance would."""


_DEFAULT = PacketMLPConfig()
_COVARIANCE_FLOOR, _COVARIANCE_RIDGE = 0.05, 1e-4


def packet_features(
    x: Float[Array, "batch packets real_imaginary"], config: PacketMLPConfig
) -> Array:
    """Relative amplitudes, log gain, and the phase turns between subcarriers some way apart.

    Each packet arrives with a random common phase, which the turns do not depend on.
    """
    real, imaginary = jnp.split(x, 2, axis=-1)
    amplitude = jnp.sqrt(real**2 + imaginary**2 + 1e-12)
    relative, log_gain = split_gain(amplitude, config.gain_floor)
    parts = [relative, log_gain]
    length = jnp.exp(log_gain) if config.weighted_turns else amplitude
    cosine, sine = real / length, imaginary / length
    for lag in config.phase_lags:
        parts.append(cosine[..., lag:] * cosine[..., :-lag] + sine[..., lag:] * sine[..., :-lag])
        parts.append(sine[..., lag:] * cosine[..., :-lag] - cosine[..., lag:] * sine[..., :-lag])
    return joined_features(parts)


class PacketMLP(Encoder):
    """Two layers on each packet, averaged over the window, beside two summaries with a closed form.

    The network separates the people it was trained on. The features' whitened mean and the
    amplitudes' covariance carry over to new ones. It gives no embedding before `fit`.
    """

    input_kind = "complex"
    wholly_learned = False
    fit_ignores_weights = True

    def __init__(
        self, channels: int, config: PacketMLPConfig = _DEFAULT, *, rngs: nnx.Rngs
    ) -> None:
        self.config = config
        packet = jax.ShapeDtypeStruct((1, 1, channels), jnp.float32)
        inputs = jax.eval_shape(lambda x: packet_features(x, config), packet).shape[-1]
        self.rank = low_rank(channels, config.dense_channels, config.whitening_rank)
        self.linear = whitened_mean(inputs, config.linear_ridge, self.rank)
        self.deviation = unfitted(inputs)
        self.drift = nnx.BatchStat(jnp.zeros((min(self.rank or inputs, inputs), inputs)))
        self.first = Dense(inputs, config.width, rngs=rngs)
        self.second = Dense(config.width, config.width, rngs=rngs)
        self.projection = Dense(config.width, config.network_features, bias=False, rngs=rngs)
        self.learned_features = config.network_features
        self.features = config.network_features + inputs
        self.subcarriers = channels // 2
        if config.covariance_directions:
            self.covariance = DirectionCovariance(
                self.subcarriers,
                config.covariance_directions,
                _COVARIANCE_FLOOR,
                _COVARIANCE_RIDGE,
                dense=self.rank is None,
            )
            self.features += self.covariance.features

    def fit(self, x: Array, cells: np.ndarray, groups: np.ndarray, sessions: np.ndarray) -> None:
        nnx.jit(PacketMLP._fit)(self, x, jnp.asarray(cells))

    def _fit(self, x: Array, cells: Int[Array, " batch"]) -> None:
        self.deviation[...] = packet_features(x, self.config).std((0, 1)) + 1e-6
        features, used = self._standardised(x), jnp.ones(len(x), bool)
        self.linear.fit(features, cells, used)
        within = within_cells(features.mean(1), cells, used)
        variances, directions = principal_axes(within, self.rank)
        self.drift[...] = (directions * jnp.sqrt(variances)).T
        if self.config.covariance_directions:
            self.covariance.fit(self._amplitudes(features), cells, used)

    def _amplitudes(self, standardised: Array) -> Array:
        """The relative amplitudes, less their usual values."""
        centred = (standardised - self.linear.centre[...]) * self.deviation[...]
        return centred[..., : self.subcarriers]

    def _standardised(self, x: Array) -> Array:
        return packet_features(x, self.config) / self.deviation[...]

    def learned(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        """With a key, it sees a few of the packets, all shifted as a change of stance would."""
        check_fitted(self, self.deviation)
        offset = self.linear.centre[...][None, None]
        if key is not None:
            packets_key, drift_key = jax.random.split(key)
            count = self.config.training_packets
            x = x[:, jax.random.randint(packets_key, (count,), 0, x.shape[1])]
            if self.config.augment:
                drift = self.drift[...]
                offset += jax.random.normal(drift_key, (len(x), 1, len(drift))) @ drift
        hidden = jax.nn.relu(self.first(self._standardised(x) - offset))
        return unit_length(self.projection(global_mean(jax.nn.relu(self.second(hidden)))))

    def __call__(
        self, x: Float[Array, "batch packets real_imaginary"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch features"]:
        summaries = [self.linear(features := self._standardised(x))]
        if self.config.covariance_directions:
            summaries.append(self.covariance(self._amplitudes(features)))
        scaled = [self.config.linear_weight * unit_length(summary) for summary in summaries]
        return jnp.concatenate([self.learned(x), *scaled], axis=-1)
