"""Our default encoder for actions. It treats a recording's static and moving parts apart."""

import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.models.bounds import TINY, bounded
from simid_jax.models.encoders.base import Encoder, check_fitted, unfitted
from simid_jax.models.encoders.resnet import ResNet, ResNetConfig
from simid_jax.models.layers.arrays import pad_axis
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

    def __post_init__(self) -> None:
        if set(self.parts) == {"spectrum"} and not self.spectrum_bands:
            raise ValueError("the spectrum cannot be the only part if it has no bands")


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


def as_in_another_room(
    x: Float[Array, "batch time channels"], key: PRNGKeyArray, own_room_share: float
) -> Array:
    """One sign, channel direction and channel rotation for the batch, and a time shift for each.

    Which subcarriers a movement strengthens depends on the room and the antennas, not the person.
    """
    batch, length, channels = x.shape
    draws = jax.random.uniform(key, (4 + batch,))  # Each further call would be a kernel or two.
    draws = jnp.where(draws[0] < own_room_share, 0, draws)
    sign, flip, rotation, shifts = draws[1], draws[2], draws[3], draws[4:, None]
    x = jnp.where(flip < 0.5, x, x[..., ::-1])
    x = jnp.roll(x, (rotation * channels).astype(int), axis=-1)
    times = ((shifts * length).astype(int) + jnp.arange(length)[None]) % length
    x = jnp.where(sign < 0.5, x, -x)
    return jnp.take_along_axis(x, times[:, :, None], 1, mode="promise_in_bounds")


class _Pooled(NamedTuple):
    """The network's input, before the usual static part is taken out."""

    values: Float[Array, "batch time channels"]


class TwoStream(Encoder):
    """The static part's mean, the movement's log-covariance and spectrum, and a small SE-ResNet.

    The parts are weighted by how they do on held-out training sessions or takes, down to the plain
    mean alone. The network's share has a bounded length and shrinks with the movement's. It decides
    close calls, and cannot overturn a clear answer from the statistics, however much it overfits.

    It gives no embedding before `fit`.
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
        self.weights = unfitted(_weightings(config, False).shape[1])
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
        weightings = weightings[[any(self._shares(one).values()) for one in weightings]]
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

    def needs_training(self) -> bool:
        return bool(self._shares(np.asarray(self.weights[...])).get("network"))

    def _shares(self, weights: np.ndarray) -> dict[str, float]:
        """How much each part that the embedding holds counts."""
        shares = weights[:2].sum(), weights[2], weights[3:].sum(), self._movement(weights)
        named = zip(("mean", "covariance", "spectrum", "network"), shares, strict=True)
        return {part: float(share) for part, share in named if part in self.config.parts}

    def _movement(self, weights: Any) -> Any:
        return weights[2] / self.config.covariance_weight + weights[3:].sum() / 4

    def _fit_to(self, x: Array, cells: np.ndarray, used: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(part) for part in _fit(self, x, *jax.device_put((cells, used)))]

    def _fitted_statistics(self, x: Array, cells: Array, used: Array) -> list[Array]:
        self.plain.fit(x, cells, used)
        self.static.fit(self._mean_packet(x), cells, used)
        if self.config.unit_length:
            self.static_unit.fit(self.static(self._mean_packet(x)), cells, used)
        varying = self._varying(x, self.config.covariance_static_share, self._usual())
        return [
            *self._means(x),
            *(layer.fit(varying, cells, used) for layer in self._of_movement()),
        ]

    def _means(self, x: Array) -> tuple[Array, Array]:
        static = self.static(self._mean_packet(x))
        return self.plain(x), self.static_unit(static) if self.config.unit_length else static

    def _of_movement(self) -> list[Any]:
        return [self.covariance, self.spectrum] if self.config.spectrum_bands else [self.covariance]

    def condense(self, x: Array) -> _Pooled:
        """All that the network's input needs of each window."""
        pooled = average_pool(x, min(self.config.network_pooling, x.shape[1]))
        return _Pooled(self._varying(pooled, self.config.static_share, usual=0))

    def learned(self, x: Array | _Pooled, key: PRNGKeyArray | None = None) -> Array:
        check_fitted(self, self.weights)
        pooled = x if isinstance(x, _Pooled) else TwoStream.condense(self, x)
        x = pooled.values - self.config.static_share * self._usual()
        x = x.astype(self.projection.compute_dtype)
        if key is not None and self.config.augment:
            x = as_in_another_room(x, key, self.config.own_room_share)
        return self.config.training_radius * unit_length(self.projection(self.network(x)))

    def __call__(
        self, x: Float[Array, "batch time channels"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch features"]:
        config, weights = self.config, self.weights[...]
        varying = self._varying(x, config.covariance_static_share, self._usual())
        statistics = *self._means(x), *(layer(varying) for layer in self._of_movement())
        plain, static, covariance, *spectrum = (
            weights[index] * part for index, part in enumerate(statistics)
        )
        movement = jnp.minimum(1, self._movement(weights))
        parts = {
            "mean": [plain, static],
            "covariance": [covariance],
            "spectrum": spectrum,
            "network": [movement / config.training_radius * self.learned(x, key)],
        }
        kept = [array for part in parts if part in config.parts for array in parts[part]]
        return jnp.concatenate(kept, axis=-1)

    def _mean_packet(self, x: Array) -> Float[Array, "batch 1 channels+1"]:
        """The mean relative amplitudes, then the mean log gain."""
        relative, log_gain = (
            part.mean(1, keepdims=True) for part in split_gain(x, self.config.gain_floor)
        )
        # A concatenation here breaks XLA's GPU compiler, unless it gets kernels of its own.
        return pad_axis(relative, -1, 0, 1) + pad_axis(log_gain, -1, x.shape[-1], 0)

    def _usual(self) -> Array:
        return self.static.centre[...][:-1]

    def _varying(self, x: Array, static_share: float, usual: Array | float) -> Array:
        """The moving part, and a share of how the static part differs from the usual one."""
        relative, _ = split_gain(x, self.config.gain_floor)
        static = relative.mean(1, keepdims=True)
        return relative - static + static_share * (static - usual)


_fit = nnx.jit(TwoStream._fitted_statistics)
