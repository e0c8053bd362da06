"""Our default encoder for actions. It treats a recording's static and moving parts apart."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from ..bounds import bounded
from ..layers import movement
from ..layers.arrays import pad_axis
from ..layers.basic import Dense, unit_length
from ..layers.covariance import DirectionCovariance, some_packets
from ..layers.pooling import average_pool
from ..layers.spectrum import log_spectrum
from ..layers.statistics import (
    GatedScaling,
    Scaling,
    Summaries,
    UnitLength,
    Whitening,
    in_batches,
    low_rank,
    split_gain,
    store,
    whitening,
)
from ..layers.weighting import best_weights, trials
from .base import Encoder, InputKind, check_fitted, unfitted
from .resnet import ResNet, ResNetConfig

PartName = Literal["mean", "covariance", "spectrum", "gait", "course", "network"]
_CLOSED_FORM: tuple[PartName, ...] = ("mean", "covariance", "spectrum", "gait", "course")
SUMMARIES = ("plain", "static", "covariance", "spectrum", "gait", "course")
"""In the order of `weights` and of the embedding. The first two make the part `mean`."""

_WITHIN_A_SESSION = {"static": 1.0, "covariance": 2.5}
# On real data, only movement has carried over to another receiver. Without it, the means did best.
_OF_A_WALK, _OF_A_GESTURE = {"gait": 1.0, "course": 0.4}, {"gait": 0.4, "course": 1.0}
_MEANS = {"plain": 0.7, "static": 0.7}
_TWO_STRIDES_SECONDS = 3.0
_DENSE_CHANNELS, _WHITENING_RANK = 512, 256
_STATIC_RIDGE, SPECTRUM_RIDGE = 0.03, 0.1


@dataclasses.dataclass(frozen=True)
class TwoStreamConfig:
    """The parts of the embedding, and their sizes."""

    parts: tuple[PartName, ...] = bounded((*_CLOSED_FORM, "network"), fewest=1)
    """Those that the embedding holds. `gait` and `course` apply where there is a spectrogram."""
    covariance_directions: int = bounded(32, least=1)
    spectrum_bands: int = bounded(24, least=1)
    widths: tuple[int, ...] = bounded((64, 64, 128), least=1, fewest=1)
    """Of the network's stages."""
    augment: bool = True
    """Whether the network trains on episodes as if in other rooms."""


_DEFAULT = TwoStreamConfig()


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
    """Summaries of a window with a closed form, and if asked a small SE-ResNet.

    The mean and the covariance say how a body changes the room's channel, and hold for a session.
    The spectrum, the gait and the course say how it moves. `fit` weights them by how they do on
    held-out training sessions or takes, and there is no embedding before that.

    With `spectrogram_bins`, so many of the `channels` are a Doppler spectrogram at `frame_rate`.

    If it `is_household`, the mean and the covariance keep their length. A few people surround their
    own centre, so every direction from it is near one of them, and only length shows a stranger.
    """

    input_kind: ClassVar[InputKind] = "amplitude_and_spectrogram"
    wholly_learned = False
    fit_ignores_weights = True
    # The network has added nothing on real data, so a run has one only if it asks to train.
    untrained_settings: ClassVar = {"parts": _CLOSED_FORM}
    network_settings = "widths", "augment"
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
    gain_floor = 0.05
    """The least gain of a packet, as a share of the window's mean gain."""
    network_features, network_pooling, training_radius = 128, 2, 2.0
    static_share = 0.3
    """How much of the static part the network sees beside the moving part."""
    own_room_share = 0.5
    """The share of the network's episodes that stay as they were recorded."""
    covariance_weight = _WITHIN_A_SESSION["covariance"]

    def __init__(
        self,
        channels: int,
        config: TwoStreamConfig = _DEFAULT,
        *,
        rngs: nnx.Rngs,
        spectrogram_bins: int = 0,
        frame_rate: float | None = None,
        is_household: bool = False,
    ) -> None:
        self.config, self.frame_rate = config, frame_rate or movement.FRAMES_A_SECOND
        self.channels = channels = channels - spectrogram_bins
        rank = low_rank(channels, _DENSE_CHANNELS, _WHITENING_RANK)
        self.weights = unfitted(len(SUMMARIES))
        self.plain: Any = Scaling(channels)
        self.static = whitening(channels + 1, _STATIC_RIDGE, rank)
        self.static_unit = UnitLength(keeps_length=is_household)
        self.covariance: Any = DirectionCovariance(
            channels, config.covariance_directions, dense=rank is None, keeps_length=is_household
        )
        self.spectrum: Any = Whitening(config.spectrum_bands, SPECTRUM_RIDGE)
        if spectrogram_bins:
            self.gait = GatedScaling(movement.GAIT_FEATURES)
            self.course = GatedScaling(movement.COURSE_FEATURES)
        self._finish(rngs, has_network="network" in config.parts)

    def _finish(self, rngs: nnx.Rngs, has_network: bool) -> None:
        parts = self.config.parts
        asked = {*parts, *(SUMMARIES[:2] if "mean" in parts else ())}
        self.kept = tuple(name for name in SUMMARIES if name in asked and hasattr(self, name))
        if not (self.kept or has_network):
            raise ValueError(f"the parts {parts} need a spectrogram, which this data cannot give")
        self.learned_features = self.network_features if has_network else 0
        if has_network:
            self.network = ResNet(self.channels, ResNetConfig(widths=self.config.widths), rngs=rngs)
            self.projection = Dense(
                self.network.features, self.learned_features, bias=False, rngs=rngs
            )
        self.features = sum(getattr(self, name).features for name in self.kept)
        self.features += self.learned_features if "network" in parts else 0

    def __call__(
        self, x: Float[Array, "batch time channels"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch features"]:
        check_fitted(self, self.weights)
        summaries, weights, parts = self._means(x) | self._changes(x), self.weights[...], []
        for name in self.kept:
            summary = summaries[name]
            for layer in self._layers(name):
                summary = layer(summary)
            parts.append(weights[SUMMARIES.index(name)] * summary)
        if "network" in self.config.parts:
            # Its length is bounded, so it decides close calls, however much it overfits.
            share = jnp.minimum(1, self._network_share(weights)) / self.training_radius
            parts.append(share * self.learned(x, key))
        return jnp.concatenate(parts, axis=-1)

    def fit(self, x: Array, cells: np.ndarray, groups: np.ndarray, sessions: np.ndarray) -> None:
        summaries = self._summaries(x)
        weights = self._usual_weights(bool(sessions.any()), seconds=x.shape[1] / self.frame_rate)
        if len(self.kept) > 1 and (found := trials(cells, groups, sessions)):
            margins = [
                [one.margins(part) for part in self._fit_layers(summaries, cells, ~one.held_out)]
                for one in found
            ]
            anchors = np.concatenate([one.triplets[0] for one in found])
            kept = [SUMMARIES.index(name) for name in self.kept]
            weights[kept] = best_weights(np.concatenate(margins, -1), anchors, weights[kept])
        self._fit_layers(summaries, cells, np.ones(len(cells), bool))
        store(self.weights, weights[: self.weights.shape[0]])

    def fit_like(
        self, final: Self, x: Array, cells: np.ndarray, groups: np.ndarray, sessions: np.ndarray
    ) -> None:
        self._fit_layers(self._summaries(x), cells, np.ones(len(cells), bool))
        store(self.weights, final.weights[...])

    def needs_training(self) -> bool:
        has_weight = self._network_share(np.asarray(self.weights[...])) > 0
        return "network" in self.config.parts and bool(has_weight)

    def _usual_weights(
        self, across_sessions: bool, seconds: float
    ) -> Float[np.ndarray, " summaries"]:
        """The first of the usual weightings that gives this embedding anything."""
        moving = _OF_A_WALK if seconds >= _TWO_STRIDES_SECONDS else _OF_A_GESTURE
        within = _WITHIN_A_SESSION | {name: weight / 2 for name, weight in moving.items()}
        choices = [within, dict.fromkeys(self.kept, 1.0)]
        if across_sessions:
            choices = [moving, _MEANS, *choices]
        usual = next((one for one in choices if one.keys() & {*self.kept}), within)
        return np.array(
            [usual.get(name, 0) if hasattr(self, name) else 0 for name in SUMMARIES], np.float32
        )

    def _network_share(self, weights: Any) -> Any:
        """It sees what the covariance and the spectrum see, so it counts as far as they do."""
        return weights[2] / self.covariance_weight + weights[3:4].sum() / 4

    def _layers(self, name: str) -> list[Any]:
        return [self.static, self.static_unit] if name == "static" else [getattr(self, name)]

    def _fit_layers(
        self, summaries: Mapping[str, Summaries], cells: np.ndarray, used: np.ndarray
    ) -> list[Summaries]:
        parts = []
        for name in self.kept:
            summary = summaries[name]
            for layer in self._layers(name):
                summary = layer.fit(summary, cells, used)
            parts.append(summary)
        return parts

    def _summaries(self, x: Array) -> dict[str, Summaries]:
        """Of training windows. On the way it sets the usual packet and the strongest directions."""
        means, packets = in_batches(type(self)._means_and_packets, self, x)
        usual = store(self.static.centre, means["static"].mean(0))[:-1]
        self.covariance.fit_projection(self._covarying(packets, usual))
        return means | in_batches(type(self)._changes, self, x)

    def _means_and_packets(self, x: Array) -> tuple[dict[str, Array], Array]:
        return self._means(x), some_packets(self._relative(x))

    def _means(self, x: Array) -> dict[str, Array]:
        """The mean amplitudes. For `static`, they are relative, and the mean log gain follows."""
        x = x[..., : self.channels]
        relative, log_gain = (part.mean(1) for part in split_gain(x, self.gain_floor))
        # A concatenation here breaks XLA's GPU compiler, unless it gets kernels of its own.
        static = pad_axis(relative, -1, 0, 1) + pad_axis(log_gain, -1, self.channels, 0)
        return {"plain": x.mean(1), "static": static}

    def _changes(self, x: Array) -> dict[str, Array]:
        """The summaries of what changes within a window."""
        relative, log_power = self._relative(x), x[..., self.channels :]
        summaries = {
            "covariance": lambda: self.covariance.summary(self._covarying(relative, self._usual())),
            "spectrum": lambda: log_spectrum(relative, self.config.spectrum_bands),
            "gait": lambda: movement.gait(log_power, self.frame_rate),
            "course": lambda: movement.course(log_power, self.frame_rate),
        }
        return {name: summary() for name, summary in summaries.items() if name in self.kept}

    def _relative(self, x: Array) -> Array:
        return split_gain(x[..., : self.channels], self.gain_floor)[0]

    def _covarying(self, relative: Any, usual: Any) -> Any:
        """About the usual packet, and not the window's own mean, so that the static part counts."""
        return relative - usual

    def _usual(self) -> Array:
        return self.static.centre[...][:-1]

    def condense(self, x: Array) -> _Pooled:
        """All that the network's input needs of each window."""
        relative = self._relative(average_pool(x, min(self.network_pooling, x.shape[1])))
        return _Pooled(relative - (1 - self.static_share) * relative.mean(1, keepdims=True))

    def learned(self, x: Array | _Pooled, key: PRNGKeyArray | None = None) -> Array:
        check_fitted(self, self.weights)
        pooled = x if isinstance(x, _Pooled) else TwoStream.condense(self, x)
        x = pooled.values - self.static_share * self._usual()
        x = x.astype(self.projection.compute_dtype)
        if key is not None and self.config.augment:
            x = as_in_another_room(x, key, self.own_room_share)
        return self.training_radius * unit_length(self.projection(self.network(x)))
