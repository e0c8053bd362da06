"""Layers with a closed form, which put a window's summary on the scale of one person's takes.

Each is fitted in NumPy, since a summary is small, and compiling the fit would take longer than it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from .basic import unit_length
from .initialisers import constant

Cells = Int[np.ndarray, " batch"]
"""Each recording's cell: one person doing one action in one scene."""
Used = Bool[np.ndarray, " batch"]
"""Which recordings show how one person's takes differ."""
Summaries = Float[np.ndarray, "batch features"]

_TINY = 1e-12
_POWER_ITERATIONS, _SPARE_DIRECTIONS = 3, 32
_WINDOWS_AT_ONCE = 64


def exact_dot(a: Array, b: Array | np.ndarray) -> Array:
    """A product in full float32 on any device."""
    # XLA's GPU compiler would fuse slices and transposes into the product, and fail for some sizes.
    rows = a.reshape(-1, a.shape[-1]) if b.ndim == 2 else a
    product = jnp.matmul(*jax.lax.optimization_barrier((rows, b)), precision="highest")
    return product.reshape(*a.shape[:-1], b.shape[-1])


def in_batches(method: Callable[[Any, Array], Any], module: nnx.Module, x: Any) -> Any:
    """A module's method on any number of windows, as NumPy arrays, from one compiled program."""
    (graph, state), x = nnx.split(module), np.asarray(x)
    batches = [
        _summarise(method, graph, state, x.take(range(at, at + _WINDOWS_AT_ONCE), 0, mode="wrap"))
        for at in range(0, len(x), _WINDOWS_AT_ONCE)
    ]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(x)], *batches)


@jax.jit(static_argnums=(0, 1))
def _summarise(method: Callable[[Any, Array], Any], graph: Any, state: Any, x: Array) -> Any:
    return method(nnx.merge(graph, state), x)


def store(statistic: nnx.BatchStat, value: Any) -> np.ndarray:
    """Sets a fitted statistic, and returns the value as it was stored."""
    statistic[...] = jax.device_put(value := np.asarray(value, np.float32))
    return value


def split_gain(
    amplitude: Float[Array, "... channels"], floor: float
) -> tuple[Float[Array, "... channels"], Float[Array, "... 1"]]:
    """Each packet over its mean amplitude, and that mean's log. Receivers vary gain by packet.

    No gain counts as less than `floor` times the mean gain, so a packet of zeros stays bounded.
    """
    gain = jnp.abs(amplitude).mean(-1, keepdims=True)
    gain = jnp.maximum(gain, floor * gain.mean(-2, keepdims=True) + _TINY)
    return amplitude / gain, jnp.log(gain)


def within_cells(x: Summaries, cells: Cells, used: Used) -> Summaries:
    """Each used row less the mean of the used rows of its cell."""
    _, cell, counts = np.unique(cells[used], return_inverse=True, return_counts=True)
    in_order = x[used][np.argsort(cell, kind="stable")]
    sums = np.add.reduceat(in_order, counts.cumsum() - counts, dtype=np.float64)
    return (x[used] - (sums / counts[:, None])[cell]).astype(np.float32)


def typical_length(x: Summaries) -> float:
    """The root mean square of the rows' lengths."""
    return float(np.sqrt(np.square(x).sum(-1).mean() + _TINY))


def principal_axes(centred: Summaries, rank: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Variances in rising order, and their directions as columns.

    A `rank` keeps only so many of the strongest, found by subspace iteration in time linear in the
    features. That is exact for as many samples, and otherwise close.
    """
    if rank is None:
        variances, directions = np.linalg.eigh(centred.T @ centred / len(centred))
        return variances.clip(0), directions
    features = centred.shape[1]
    shape = features, min(rank + _SPARE_DIRECTIONS, features)
    basis = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(centred.T @ (centred @ basis))[0]
    variances, directions = principal_axes(centred @ basis)
    return variances[-rank:], basis @ directions[:, -rank:]


def low_rank(channels: int, dense_channels: int | None, rank: int) -> int | None:
    """The rank of a whitening, or None where the channels are few enough for a dense matrix."""
    return None if dense_channels is None or channels <= dense_channels else rank


def _gains(variances: np.ndarray, centred: Summaries, ridge: float) -> np.ndarray:
    return (variances + ridge * np.square(centred).mean() + _TINY) ** -0.5


def whitening_of(centred: Summaries, ridge: float, rank: int | None = None) -> np.ndarray:
    """Columns that give unit variance, the strongest direction last. `ridge` is relative."""
    variances, directions = principal_axes(centred, rank)
    return directions * _gains(variances, centred, ridge)


class Scaling(nnx.Module):
    """Centres and scales a summary. After any of these layers, a take lies about 1 from its person."""

    def __init__(self, features: int) -> None:
        self.features = features
        self.centre = nnx.BatchStat(constant(0, features))
        self.spread = nnx.BatchStat(constant(1))

    def fit(self, x: Summaries, cells: Cells, used: Used) -> Summaries:
        """Sets the layer from training recordings, and returns what it makes of them."""
        spread = store(self.spread, typical_length(within_cells(x, cells, used)))
        return (x - store(self.centre, x.mean(0))) / spread

    def __call__(self, x: Float[Array, "batch features"]) -> Float[Array, "batch features"]:
        return (x - self.centre[...][None]) / self.spread[...]


class GatedScaling(Scaling):
    """`Scaling` of all columns but the last, which says from 0 to 1 how much the window counts."""

    def fit(self, x: Summaries, cells: Cells, used: Used) -> Summaries:
        x, gate = x[:, :-1], x[:, -1:]
        centred = gate * (x - store(self.centre, (gate * x).sum(0) / (gate.sum() + _TINY)))
        return centred / store(self.spread, typical_length(within_cells(centred, cells, used)))

    def __call__(self, x: Float[Array, "batch features+1"]) -> Float[Array, "batch features"]:
        return x[:, -1:] * super().__call__(x[:, :-1])


class Whitening(nnx.Module):
    """Scales down the directions in which one person's takes differ.

    This is within-class covariance normalisation.
    """

    def __init__(self, features: int, ridge: float) -> None:
        self.centre = nnx.BatchStat(constant(0, features))
        self.whitening = nnx.BatchStat(jax.device_put(np.eye(features, dtype=np.float32)))
        self.features, self.ridge = features, ridge

    def fit(self, x: Summaries, cells: Cells, used: Used) -> Summaries:
        """As `Scaling.fit`."""
        whitening = whitening_of(within := within_cells(x, cells, used), self.ridge)
        whitening = store(self.whitening, whitening / typical_length(within @ whitening))
        return (x - store(self.centre, x.mean(0))) @ whitening

    def __call__(self, x: Float[Array, "batch features"]) -> Float[Array, "batch features"]:
        return exact_dot(x - self.centre[...], self.whitening[...])


class LowRankWhitening(nnx.Module):
    """`Whitening` in time and size linear in the features.

    The `rank` strongest directions each have a gain, and all others share one. Distances are those
    of `Whitening` as long as the takes differ in no more directions.
    """

    def __init__(self, features: int, ridge: float, rank: int) -> None:
        self.features, self.ridge, self.rank = features, ridge, min(rank, features)
        self.centre = nnx.BatchStat(constant(0, features))
        self.directions = nnx.BatchStat(constant(0, features, self.rank))
        self.gains = nnx.BatchStat(constant(1, self.rank))
        self.other_gain = nnx.BatchStat(constant(1))

    def fit(self, x: Summaries, cells: Cells, used: Used) -> Summaries:
        """As `Scaling.fit`."""
        variances, directions = principal_axes(within := within_cells(x, cells, used), self.rank)
        rest = within - within @ directions @ directions.T
        other_variance = np.square(rest).sum(1).mean() / max(1, self.features - self.rank)
        gains = _gains(np.append(variances, other_variance), within, self.ridge)

        def whitened(centred: Summaries) -> Summaries:
            corrections = centred @ directions * (gains[:-1] - gains[-1])
            return gains[-1] * centred + corrections @ directions.T

        gains /= typical_length(whitened(within))
        store(self.directions, directions)
        store(self.gains, gains[:-1])
        store(self.other_gain, gains[-1])
        return whitened(x - store(self.centre, x.mean(0)))

    def __call__(self, x: Float[Array, "batch features"]) -> Float[Array, "batch features"]:
        centred = x - self.centre[...]
        directions, other_gain = self.directions[...], self.other_gain[...]
        corrections = exact_dot(centred, directions) * (self.gains[...] - other_gain)[None]
        return other_gain * centred + exact_dot(corrections, directions.T)


def whitening(features: int, ridge: float, rank: int | None) -> Whitening | LowRankWhitening:
    """The dense layer, or with a `rank` the one that is linear in the features."""
    return Whitening(features, ridge) if rank is None else LowRankWhitening(features, ridge, rank)


class UnitLength(nnx.Module):
    """Keeps only the direction of a centred summary, since noisy recordings lie far from everyone.

    With `keeps_length` it only scales.
    """

    def __init__(self, keeps_length: bool = False) -> None:
        self.keeps_length, self.spread = keeps_length, nnx.BatchStat(constant(1))

    def fit(self, x: Summaries, cells: Cells, used: Used) -> Summaries:
        """As `Scaling.fit`."""
        if not self.keeps_length:
            x = x / np.sqrt(np.square(x).sum(-1, keepdims=True) + _TINY)
        return x / store(self.spread, typical_length(within_cells(x, cells, used)))

    def __call__(self, x: Float[Array, "batch features"]) -> Float[Array, "batch features"]:
        return (x if self.keeps_length else unit_length(x)) / self.spread[...]
