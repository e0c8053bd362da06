"""Our default encoder for actions. It treats a recording's static and moving parts apart."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.models.layers import Dense, Encoder, unit_length
from simid_jax.models.resnet import ResNet, ResNetConfig
from simid_jax.models.statistics import LogCovariance, WhitenedMean, split_gain
from simid_jax.models.weighting import choose_weights, held_out_half

_NETWORK = ResNetConfig(widths=(64, 64, 128))
_NETWORK_FEATURES = 128
_COVARIANCE_WEIGHT = 1.5
# Weights of the plain mean, the whitened mean and the covariance. (1, 0, 0) is the static control.
_WEIGHTINGS = np.array(
    [
        (*means, share * _COVARIANCE_WEIGHT)
        for share in (1, 0.5, 0.25, 0)
        for means in ((0, 1), (0.7, 0.7), (1, 0))
    ],
    np.float32,
)
_STATIC_SHARE_OF_INPUT = 0.3
_TRAINING_RADIUS = 2.0


def as_in_another_room(x: Float[Array, "batch time channels"], key: PRNGKeyArray) -> Array:
    """One sign, channel direction and channel rotation for the batch, and a time shift for each.

    Which subcarriers a movement strengthens depends on the room and the antennas, not the person.
    """
    sign_key, flip_key, rotation_key, time_key = jax.random.split(key, 4)
    batch, length, channels = x.shape
    x = jnp.where(jax.random.bernoulli(flip_key), x[..., ::-1], x)
    x = jnp.roll(x, jax.random.randint(rotation_key, (), 0, channels), axis=-1)
    times = (jax.random.randint(time_key, (batch, 1), 0, length) + jnp.arange(length)) % length
    return jax.random.rademacher(sign_key, (), x.dtype) * jax.vmap(lambda one, at: one[at])(
        x, times
    )


class TwoStream(Encoder):
    """The static part's mean, the moving part's log-covariance, and a small SE-ResNet.

    The parts are weighted by how they do on held-out training takes, down to the plain mean alone.
    The network's share has a bounded length and shrinks with the covariance's. It decides close
    calls, and cannot overturn a clear answer from the statistics, however much it overfits.
    """

    learned_features = _NETWORK_FEATURES

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        self.plain = WhitenedMean(channels, ridge=1e4)  # So large a ridge only sets the scale.
        self.weights = nnx.BatchStat(jax.device_put(_WEIGHTINGS[0]))
        self.static = WhitenedMean(channels + 1, ridge=0.03)
        self.covariance = LogCovariance(channels)
        self.network = ResNet(channels, _NETWORK, rngs=rngs)
        self.projection = Dense(self.network.features, _NETWORK_FEATURES, bias=False, rngs=rngs)
        statistics = self.plain, self.static, self.covariance
        self.features = sum(part.features for part in statistics) + _NETWORK_FEATURES

    def fit(self, x: Array, cells: np.ndarray, groups: np.ndarray) -> None:
        held_out = held_out_half(cells)

        def fitted_to(used: np.ndarray) -> tuple[Array, ...]:
            return nnx.jit(TwoStream._fitted_statistics)(self, x, *jax.device_put((cells, used)))

        parts = fitted_to(~held_out)
        held_parts = [np.asarray(part)[held_out] for part in parts]
        weights = choose_weights(held_parts, cells[held_out], groups[held_out], _WEIGHTINGS)
        fitted_to(np.ones(len(cells), bool))
        self.weights[...] = jax.device_put(weights)

    def _fitted_statistics(self, x: Array, cells: Array, used: Array) -> tuple[Array, ...]:
        self.plain.fit(x, cells, used)
        self.static.fit(split_gain(x), cells, used)
        self.covariance.fit(_static_and_moving(x)[1], cells, used)
        return self._statistics(x)

    def _statistics(self, x: Array) -> tuple[Array, ...]:
        return self.plain(x), self.static(split_gain(x)), self.covariance(_static_and_moving(x)[1])

    def learned(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        static, moving = _static_and_moving(x)
        x = moving + _STATIC_SHARE_OF_INPUT * (static - self.static.centre[...][:-1])
        x = x.astype(self.projection.compute_dtype)
        features = self.network(x if key is None else as_in_another_room(x, key))
        return _TRAINING_RADIUS * unit_length(self.projection(features))

    def __call__(
        self, x: Float[Array, "batch time channels"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch features"]:
        weights = self.weights[...]
        parts = [weights[index] * part for index, part in enumerate(self._statistics(x))]
        network = weights[-1] / (_COVARIANCE_WEIGHT * _TRAINING_RADIUS) * self.learned(x, key)
        return jnp.concatenate([*parts, network], axis=-1)


def _static_and_moving(x: Array) -> tuple[Array, Array]:
    relative = split_gain(x)[..., :-1]
    static = relative.mean(1, keepdims=True)
    return static, relative - static
