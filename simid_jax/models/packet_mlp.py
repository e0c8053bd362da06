"""Our default encoder for Wi-PER81, where people stand still and each packet is a snapshot."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simid_jax.models.layers import Dense, Encoder, global_mean, unit_length
from simid_jax.models.statistics import WhitenedMean, principal_axes, split_gain, within_cells

_PHASE_LAGS = (1, 4, 12)
_HIDDEN, _NETWORK_FEATURES = 256, 128
_LINEAR_WEIGHT = 1.5
_TRAINING_PACKETS = 16


def packet_features(x: Float[Array, "batch packets real_imaginary"]) -> Array:
    """Relative amplitudes, log gain, and the phase turns between subcarriers some way apart.

    Each packet arrives with a random common phase, which the turns do not depend on.
    """
    real, imaginary = jnp.split(x, 2, axis=-1)
    amplitude = jnp.sqrt(real**2 + imaginary**2 + 1e-12)
    cosine, sine = real / amplitude, imaginary / amplitude
    parts = [split_gain(amplitude)]
    for lag in _PHASE_LAGS:
        parts.append(cosine[..., lag:] * cosine[..., :-lag] + sine[..., lag:] * sine[..., :-lag])
        parts.append(sine[..., lag:] * cosine[..., :-lag] - cosine[..., lag:] * sine[..., :-lag])
    return jnp.concatenate(parts, axis=-1)


class PacketMLP(Encoder):
    """Two layers on each packet, averaged over the window, beside the features' whitened mean.

    The network separates the people it was trained on. The linear part carries over to new ones.
    """

    learned_features = _NETWORK_FEATURES

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        inputs = jax.eval_shape(packet_features, jnp.zeros((1, 1, channels))).shape[-1]
        self.linear = WhitenedMean(inputs, ridge=0.1)
        self.deviation = nnx.BatchStat(jnp.ones(inputs))
        self.drift = nnx.BatchStat(jnp.zeros((inputs, inputs)))
        self.first = Dense(inputs, _HIDDEN, rngs=rngs)
        self.second = Dense(_HIDDEN, _HIDDEN, rngs=rngs)
        self.projection = Dense(_HIDDEN, _NETWORK_FEATURES, bias=False, rngs=rngs)
        self.features = _NETWORK_FEATURES + inputs

    def fit(self, x: Array, cells: np.ndarray, groups: np.ndarray) -> None:
        nnx.jit(PacketMLP._fit)(self, x, jnp.asarray(cells))

    def _fit(self, x: Array, cells: Int[Array, " batch"]) -> None:
        self.deviation[...] = packet_features(x).std((0, 1)) + 1e-6
        features, used = self._standardised(x), jnp.ones(len(x), bool)
        self.linear.fit(features, cells, used)
        variances, directions = principal_axes(within_cells(features.mean(1), cells, used))
        self.drift[...] = (directions * jnp.sqrt(variances)).T

    def _standardised(self, x: Array) -> Array:
        return packet_features(x) / self.deviation[...]

    def learned(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        """With a key, it sees a few of the packets, all shifted as a change of stance would."""
        offset = self.linear.centre[...][None, None]
        if key is not None:
            packets_key, drift_key = jax.random.split(key)
            x = x[:, jax.random.randint(packets_key, (_TRAINING_PACKETS,), 0, x.shape[1])]
            offset += jax.random.normal(drift_key, (len(x), 1, offset.size)) @ self.drift[...]
        hidden = jax.nn.relu(self.first(self._standardised(x) - offset))
        return unit_length(self.projection(global_mean(jax.nn.relu(self.second(hidden)))))

    def __call__(
        self, x: Float[Array, "batch packets real_imaginary"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch features"]:
        linear = _LINEAR_WEIGHT * unit_length(self.linear(self._standardised(x)))
        return jnp.concatenate([self.learned(x), linear], axis=-1)
