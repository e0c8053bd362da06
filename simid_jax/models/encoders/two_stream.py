"""Our default encoder for actions. It treats a recording's static and moving parts apart."""

import dataclasses
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.models.bounds import TINY, bounded
from simid_jax.models.encoders.base import Encoder
from simid_jax.models.encoders.resnet import ResNet, ResNetConfig
from simid_jax.models.layers.basic import Dense, unit_length
from simid_jax.models.layers.initialisers import constant
from simid_jax.models.layers.pooling import average_pool
from simid_jax.models.layers.statistics import LogCovariance, low_rank, split_gain, whitened_mean
from simid_jax.models.layers.weighting import clear_best, error_rates, held_out_half


@dataclasses.dataclass(frozen=True)
class TwoStreamConfig:
    """The three parts of the embedding, and how each is fitted or trained."""

    parts: tuple[Literal["mean", "covariance", "network"], ...] = bounded(
        ("mean", "covariance", "network"), fewest=1
    )
    """Those that the embedding holds. Leaving one out changes nothing about the others."""
    gain_floor: float = bounded(0.05, least=0, most=1)
    """The least gain of a packet, as a share of the window's mean gain."""
    plain_ridge: float = bounded(1e4, least=0)
    """Of the plain mean's whitening. So large a ridge only sets the scale."""
    static_ridge: float = bounded(0.03, least=0)
    """Of the whitened mean, as a share of the mean variance."""
    dense_channels: int | None = bounded(512, least=0)
    """The most channels that are whitened by a dense matrix. None sets no limit."""
    whitening_rank: int = bounded(256, least=1)
    """How many directions are whitened one by one where there are more channels."""
    covariance_directions: int = bounded(32, least=1)
    covariance_ridge: float = bounded(1e-4, least=0)
    covariance_floor: float = bounded(1e-3, least=0)
    """Added to the covariance's diagonal before the logarithm."""
    covariance_static_shares: tuple[float, ...] = bounded((0.0, 1.0), least=0, fewest=1)
    """How much of the static part joins the moving part in it. Held-out takes choose one."""
    covariance_weight: float = bounded(1.5, least=TINY)
    """Its weight beside the mean's 1, unless held-out takes ask for more or less."""
    widths: tuple[int, ...] = bounded((64, 64, 128), least=1, fewest=1)
    """Of the SE-ResNet's stages."""
    network_pooling: int = bounded(2, least=1)
    """The network sees the means of so many samples in a row."""
    network_features: int = bounded(128, least=1)
    static_share: float = bounded(0.3, least=0)
    """How much of the static part the network sees beside the moving part."""
    training_radius: float = bounded(2.0, least=TINY)
    """The length of the network's embedding in the loss."""
    augment: bool = True
    """Whether the network trains on episodes as if in other rooms."""
    own_room_share: float = bounded(0.5, least=0, most=1)
    """The share of those episodes that stay as they were recorded."""


_DEFAULT = TwoStreamConfig()


def _weightings(covariance_weight: float) -> Float[np.ndarray, "candidates 3"]:
    """Of the plain mean, the whitened mean and the covariance. (1, 0, 0) is the static control."""
    candidates = [
        (*means, share * covariance_weight)
        for share in (1, 5 / 3, 0.5, 0.25, 0)
        for means in ((0, 1), (0.7, 0.7), (1, 0))
    ]
    return np.array(candidates, np.float32)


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

    wholly_learned = False
    fit_ignores_weights = True
    # On held-out training data, larger episodes took several times as long and gained nothing.
    recipe_changes: ClassVar = {
        ("prototypical", "fast"): {
            "sampling.shots": 2,
            "sampling.queries": 64,
            "learning_rate": 4e-3,
        }
    }

    def __init__(
        self, channels: int, config: TwoStreamConfig = _DEFAULT, *, rngs: nnx.Rngs
    ) -> None:
        self.config, self.learned_features = config, config.network_features
        rank = low_rank(channels, config.dense_channels, config.whitening_rank)
        self.plain = whitened_mean(channels, config.plain_ridge, rank)
        self.weights = nnx.BatchStat(jax.device_put(_weightings(config.covariance_weight)[0]))
        self.static = whitened_mean(channels + 1, config.static_ridge, rank)
        self.covariance = LogCovariance(
            channels,
            config.covariance_directions,
            config.covariance_floor,
            config.covariance_ridge,
            dense=rank is None,
        )
        if len(config.covariance_static_shares) > 1:
            self.static_share = nnx.BatchStat(constant(config.covariance_static_shares[0]))
        resnet = ResNetConfig(widths=config.widths)
        self.network = ResNet(channels, resnet, rngs=rngs)
        self.projection = Dense(self.network.features, self.learned_features, bias=False, rngs=rngs)
        sizes = {
            "mean": self.plain.features + self.static.features,
            "covariance": self.covariance.features,
            "network": self.learned_features,
        }
        self.features = sum(size for part, size in sizes.items() if part in config.parts)

    def fit(self, x: Array, cells: np.ndarray, groups: np.ndarray) -> None:
        held_out, shares = held_out_half(cells), self.config.covariance_static_shares
        weightings = _weightings(self.config.covariance_weight)

        def fitted_to(used: np.ndarray, share: float) -> tuple[Array, ...]:
            if len(shares) > 1:
                self.static_share[...] = constant(share)
            return _fit(self, x, *jax.device_put((cells, used)))

        errors = []
        for share in shares:
            parts = [np.asarray(part)[held_out] for part in fitted_to(~held_out, share)]
            errors.append(error_rates(parts, cells[held_out], groups[held_out], weightings))
        chosen, weighting = divmod(clear_best(np.concatenate(errors)), len(weightings))
        fitted_to(np.ones(len(cells), bool), shares[chosen])
        self.weights[...] = jax.device_put(weightings[weighting])

    def _fitted_statistics(self, x: Array, cells: Array, used: Array) -> tuple[Array, ...]:
        self.plain.fit(x, cells, used)
        self.static.fit(self._split_gain(x), cells, used)
        self.covariance.fit(self._varying(x, self._covariance_static_share()), cells, used)
        return self._statistics(x)

    def _statistics(self, x: Array) -> tuple[Array, ...]:
        varying = self._varying(x, self._covariance_static_share())
        return self.plain(x), self.static(self._split_gain(x)), self.covariance(varying)

    def learned(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        pooled = average_pool(x, min(self.config.network_pooling, x.shape[1]))
        x = self._varying(pooled, self.config.static_share)
        x = x.astype(self.projection.compute_dtype)
        if key is not None and self.config.augment:
            stays = jax.random.bernoulli(jax.random.fold_in(key, 1), self.config.own_room_share)
            x = jnp.where(stays, x, as_in_another_room(x, key))
        return self.config.training_radius * unit_length(self.projection(self.network(x)))

    def __call__(
        self, x: Float[Array, "batch time channels"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch features"]:
        config, weights = self.config, self.weights[...]
        plain, static, covariance = (
            weights[index] * part for index, part in enumerate(self._statistics(x))
        )
        share = jnp.minimum(1, weights[-1] / config.covariance_weight) / config.training_radius
        parts = {
            "mean": [plain, static],
            "covariance": [covariance],
            "network": [share * self.learned(x, key)],
        }
        kept = [array for part in parts if part in config.parts for array in parts[part]]
        return jnp.concatenate(kept, axis=-1)

    def _covariance_static_share(self) -> Array | float:
        shares = self.config.covariance_static_shares
        return self.static_share[...] if len(shares) > 1 else shares[0]

    def _split_gain(self, x: Array) -> Array:
        return split_gain(x, self.config.gain_floor)

    def _varying(self, x: Array, static_share: Array | float) -> Array:
        """The moving part, and a share of how the static part differs from the usual one."""
        relative = self._split_gain(x)[..., :-1]
        static = relative.mean(1, keepdims=True)
        return relative - static + static_share * (static - self.static.centre[...][:-1])


_fit = nnx.jit(TwoStream._fitted_statistics)
