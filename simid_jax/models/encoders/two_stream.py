"""Our default encoder for actions. It treats a recording's static and moving parts apart."""

import dataclasses
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.models.bounds import TINY, bounded
from simid_jax.models.encoders.base import Encoder
from simid_jax.models.encoders.resnet import ResNet, ResNetConfig
from simid_jax.models.layers.basic import Dense, unit_length
from simid_jax.models.layers.covariance import DirectionCovariance, LogCovariance
from simid_jax.models.layers.pooling import average_pool
from simid_jax.models.layers.spectrum import Spectrum
from simid_jax.models.layers.statistics import UnitLength, low_rank, split_gain, whitened_mean
from simid_jax.models.layers.weighting import clear_best, trials


@dataclasses.dataclass(frozen=True)
class TwoStreamConfig:
    """The parts of the embedding, and how each is fitted or trained."""

    parts: tuple[Literal["mean", "covariance", "spectrum", "network"], ...] = bounded(
        ("mean", "covariance", "spectrum", "network"), fewest=1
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
    unit_length: bool = True
    """Whether the covariance's packets, the covariance and the whitened mean count by direction."""
    covariance_directions: int = bounded(32, least=1)
    covariance_ridge: float = bounded(1e-4, least=0)
    covariance_floor: float = bounded(0.05, least=0)
    """Added to the covariance's diagonal before the logarithm."""
    covariance_static_share: float = bounded(1.0, least=0)
    """How much of the static part joins the moving part in it."""
    covariance_weight: float = bounded(2.5, least=TINY)
    """Its weight beside the mean's 1, unless held-out takes ask for more or less."""
    spectrum_bands: int = bounded(24, least=0)
    """0 leaves the spectrum out, and out of the choice of weights."""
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


def _weightings(config: TwoStreamConfig, across_sessions: bool) -> Float[np.ndarray, "n parts"]:
    """Of the plain mean, the whitened mean, the covariance and the spectrum. The usual one is first.

    (1, 0, 0, 0) is the static control. On real data the covariance did not outlast its session.
    """
    candidates: list[tuple[float, ...]] = [(0.7, 0.7, 0.0, 0.0)] if across_sessions else []
    candidates += [
        (*means, share * config.covariance_weight, spectrum)
        for spectrum in ((0, 0.7, 2) if config.spectrum_bands else (0,))
        for share in (1, 5 / 3, 0.5, 0.25, 0)
        for means in ((0, 1), (0.7, 0.7), (1, 0))
    ]
    if not config.spectrum_bands:
        return np.array(candidates, np.float32)[:, :-1]
    return np.array([*candidates, (0, 0.3, 0, 2), (0, 0, 0, 2)], np.float32)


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
    """The static part's mean, the movement's log-covariance and spectrum, and a small SE-ResNet.

    The parts are weighted by how they do on held-out training sessions or takes, down to the plain
    mean alone. The network's share has a bounded length and shrinks with the movement's. It decides
    close calls, and cannot overturn a clear answer from the statistics, however much it overfits.
    """

    wholly_learned = False
    fit_ignores_weights = True
    # On held-out training data, larger episodes and more steps took several times as long and gained nothing.
    recipe_changes: ClassVar = {
        ("prototypical", "fast"): {
            "steps": 100,
            "recordings_for_steps": 1000,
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
        self.weights = nnx.BatchStat(jax.device_put(_weightings(config, False)[0]))
        self.static = whitened_mean(channels + 1, config.static_ridge, rank)
        if config.unit_length:
            self.static_unit = UnitLength()
        self.covariance = (DirectionCovariance if config.unit_length else LogCovariance)(
            channels,
            config.covariance_directions,
            config.covariance_floor,
            config.covariance_ridge,
            dense=rank is None,
        )
        if config.spectrum_bands:
            self.spectrum = Spectrum(config.spectrum_bands)
        resnet = ResNetConfig(widths=config.widths)
        self.network = ResNet(channels, resnet, rngs=rngs)
        self.projection = Dense(self.network.features, self.learned_features, bias=False, rngs=rngs)
        sizes = {
            "mean": self.plain.features + self.static.features,
            "covariance": self.covariance.features,
            "spectrum": config.spectrum_bands,
            "network": self.learned_features,
        }
        self.features = sum(size for part, size in sizes.items() if part in config.parts)

    def fit(self, x: Array, cells: np.ndarray, groups: np.ndarray, sessions: np.ndarray) -> None:
        weightings = _weightings(self.config, across_sessions=bool(sessions.any()))

        errors = [
            trial.error_rates(self._fit_to(x, cells, ~trial.held_out), weightings)
            for trial in trials(cells, groups, sessions)
        ]
        self._fit_to(x, cells, np.ones(len(cells), bool))
        self.weights[...] = jax.device_put(weightings[clear_best(np.mean(errors, 0))])

    def fit_like(
        self, final: Self, x: Array, cells: np.ndarray, groups: np.ndarray, sessions: np.ndarray
    ) -> None:
        self._fit_to(x, cells, np.ones(len(cells), bool))
        self.weights[...] = jax.device_put(np.asarray(final.weights[...]))

    def _fit_to(self, x: Array, cells: np.ndarray, used: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(part) for part in _fit(self, x, *jax.device_put((cells, used)))]

    def _fitted_statistics(self, x: Array, cells: Array, used: Array) -> list[Array]:
        self.plain.fit(x, cells, used)
        self.static.fit(self._split_gain(x), cells, used)
        if self.config.unit_length:
            self.static_unit.fit(self.static(self._split_gain(x)), cells, used)
        varying = self._varying(x, self.config.covariance_static_share)
        return [
            *self._means(x),
            *(layer.fit(varying, cells, used) for layer in self._of_movement()),
        ]

    def _means(self, x: Array) -> tuple[Array, Array]:
        static = self.static(self._split_gain(x))
        return self.plain(x), self.static_unit(static) if self.config.unit_length else static

    def _of_movement(self) -> list[Any]:
        return [self.covariance, self.spectrum] if self.config.spectrum_bands else [self.covariance]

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
        varying = self._varying(x, config.covariance_static_share)
        statistics = *self._means(x), *(layer(varying) for layer in self._of_movement())
        plain, static, covariance, *spectrum = (
            weights[index] * part for index, part in enumerate(statistics)
        )
        movement = weights[2] / config.covariance_weight + weights[3:].sum() / 4
        parts = {
            "mean": [plain, static],
            "covariance": [covariance],
            "spectrum": spectrum,
            "network": [jnp.minimum(1, movement) / config.training_radius * self.learned(x, key)],
        }
        kept = [array for part in parts if part in config.parts for array in parts[part]]
        return jnp.concatenate(kept, axis=-1)

    def _split_gain(self, x: Array) -> Array:
        return split_gain(x, self.config.gain_floor)

    def _varying(self, x: Array, static_share: Array | float) -> Array:
        """The moving part, and a share of how the static part differs from the usual one."""
        relative = self._split_gain(x)[..., :-1]
        static = relative.mean(1, keepdims=True)
        return relative - static + static_share * (static - self.static.centre[...][:-1])


_fit = nnx.jit(TwoStream._fitted_statistics)
