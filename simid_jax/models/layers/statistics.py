"""Summaries of a recording whose weights have a closed form, fitted once on training data."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from simid_jax.models.layers.initialisers import constant

Cells = Int[Array, " batch"]
"""Each recording's cell: one person doing one action in one scene."""
Used = Bool[Array, " batch"]
"""Which recordings show how one person's takes differ."""

_TINY = 1e-12
_POWER_ITERATIONS, _SPARE_DIRECTIONS = 3, 32
_LOG_SHIFTS = np.linspace(-8.5, 6.5, 6, dtype=np.float32)


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def split_gain(
    amplitude: Float[Array, "... channels"], floor: float
) -> Float[Array, "... channels+1"]:
    """Each packet over its mean amplitude, then that mean's log. Receivers vary gain by packet.

    No gain counts as less than `floor` times the mean gain, so a packet of zeros stays bounded.
    """
    gain = jnp.abs(amplitude).mean(-1, keepdims=True)
    gain = jnp.maximum(gain, floor * gain.mean(-2, keepdims=True) + _TINY)
    return jnp.concatenate([amplitude / gain, jnp.log(gain)], axis=-1)


def within_cells(x: Float[Array, "batch features"], cells: Cells, used: Used) -> Array:
    """Each used row less its cell's mean, scaled so that moments over all rows are theirs."""
    weights = used.astype(x.dtype)[:, None]
    sums, counts = (jax.ops.segment_sum(v, cells, len(x))[cells] for v in (x * weights, weights))
    return (x - sums / counts.clip(1)) * weights / jnp.sqrt(weights.mean())


def _typical_length(x: Array) -> Array:
    return jnp.sqrt(jnp.square(x).sum(-1).mean() + _TINY)


def principal_axes(
    centred: Float[Array, "samples features"], rank: int | None = None
) -> tuple[Array, Array]:
    """Variances in rising order, and their directions as columns.

    A `rank` keeps only so many of the strongest, found by subspace iteration in time linear in the
    features. That is exact for as many samples, and otherwise close.
    """
    if rank is None:
        variances, directions = jnp.linalg.eigh(_dot(centred.T, centred) / len(centred))
        return variances.clip(0), directions
    features = centred.shape[1]
    basis = jax.random.normal(
        jax.random.key(0), (features, min(rank + _SPARE_DIRECTIONS, features))
    )
    for _ in range(_POWER_ITERATIONS):
        basis = jnp.linalg.qr(_dot(_dot(centred, basis).T, centred).T)[0]
    variances, directions = principal_axes(_dot(centred, basis))
    return variances[-rank:], _dot(basis, directions[:, -rank:])


def low_rank(channels: int, dense_channels: int | None, rank: int) -> int | None:
    """The rank of a whitening, or None where the channels are few enough for a dense matrix."""
    return None if dense_channels is None or channels <= dense_channels else rank


def _gains(variances: Array, mean_variance: Array, ridge: float) -> Array:
    return jax.lax.rsqrt(variances + ridge * mean_variance + _TINY)


def _whitening(
    centred: Float[Array, "samples features"], ridge: float, rank: int | None = None
) -> Array:
    variances, directions = principal_axes(centred, rank)
    mean_variance = variances.mean() if rank is None else jnp.square(centred).mean()
    return directions * _gains(variances, mean_variance, ridge)


class WhitenedMean(nnx.Module):
    """The mean over time, with the directions in which one person's takes differ scaled down.

    This is within-class covariance normalisation. A take lies about 1 from its person's mean.
    """

    def __init__(self, features: int, ridge: float) -> None:
        self.centre = nnx.BatchStat(constant(0, features))
        self.whitening = nnx.BatchStat(jax.device_put(np.eye(features, dtype=np.float32)))
        self.features, self.ridge = features, ridge

    def fit(self, x: Float[Array, "batch time features"], cells: Cells, used: Used) -> None:
        """Sets the centre and the whitening from training recordings."""
        within = within_cells(x.mean(1), cells, used)
        whitening = _whitening(within, self.ridge)
        self.centre[...] = x.mean((0, 1))
        self.whitening[...] = whitening / _typical_length(_dot(within, whitening))

    def __call__(self, x: Float[Array, "batch time features"]) -> Float[Array, "batch features"]:
        return _dot(x.mean(1) - self.centre[...], self.whitening[...])


class LowRankWhitenedMean(nnx.Module):
    """`WhitenedMean` in time and size linear in the features.

    The `rank` strongest directions each have a gain, and all others share one. Distances are those
    of `WhitenedMean` as long as the takes differ in no more directions.
    """

    def __init__(self, features: int, ridge: float, rank: int) -> None:
        self.features, self.ridge, self.rank = features, ridge, min(rank, features)
        self.centre = nnx.BatchStat(constant(0, features))
        self.directions = nnx.BatchStat(constant(0, features, self.rank))
        self.gains = nnx.BatchStat(constant(1, self.rank))
        self.other_gain = nnx.BatchStat(constant(1))

    def fit(self, x: Float[Array, "batch time features"], cells: Cells, used: Used) -> None:
        """Sets the centre, the directions and the gains from training recordings."""
        within = within_cells(x.mean(1), cells, used)
        variances, directions = principal_axes(within, self.rank)
        rest = within - _dot(_dot(within, directions), directions.T)
        other_variance = jnp.square(rest).sum(1).mean() / max(1, self.features - self.rank)
        gains = _gains(jnp.append(variances, other_variance), jnp.square(within).mean(), self.ridge)
        self.centre[...], self.directions[...] = x.mean((0, 1)), directions
        self.gains[...], self.other_gain[...] = gains[:-1], gains[-1]
        length = _typical_length(self._whiten(within))
        self.gains[...], self.other_gain[...] = gains[:-1] / length, gains[-1] / length

    def __call__(self, x: Float[Array, "batch time features"]) -> Float[Array, "batch features"]:
        return self._whiten(x.mean(1) - self.centre[...])

    def _whiten(self, centred: Array) -> Array:
        directions, other_gain = self.directions[...], self.other_gain[...]
        corrections = _dot(centred, directions) * (self.gains[...] - other_gain)[None]
        return other_gain * centred + _dot(corrections, directions.T)


def whitened_mean(
    features: int, ridge: float, rank: int | None
) -> WhitenedMean | LowRankWhitenedMean:
    """The dense layer, or with a `rank` the one that is linear in the features."""
    if rank is None:
        return WhitenedMean(features, ridge)
    return LowRankWhitenedMean(features, ridge, rank)


def _inverse(matrices: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    """Gauss-Jordan elimination, which positive definite matrices survive without pivoting."""
    size = matrices.shape[-1]

    def eliminate(index: Array, a: Array) -> Array:
        row, column = (jax.lax.dynamic_slice_in_dim(a, index, 1, axis) for axis in (-2, -1))
        pivot = jax.lax.dynamic_slice_in_dim(row, index, 1, -1)
        at = jnp.arange(size) == index
        rest = jnp.where(at | at[:, None], 0, a)
        return rest - jnp.where(at[:, None], -1, column) * (jnp.where(at, 1, row) / pivot)

    return jax.lax.fori_loop(0, size, eliminate, matrices)


def matrix_log(matrices: Float[Array, "batch n n"]) -> Float[Array, "batch n n"]:
    """log C = h sum_s (1/2 - s (C + s)^-1) + a constant, over shifts s that are e^h apart.

    It is within 0.1 for eigenvalues from 0.001 to 100, and levels off beyond. Unlike `eigh` it needs
    no platform's library, and its gradient is finite for equal eigenvalues.
    """
    identity, shifts = jnp.eye(matrices.shape[-1]), np.exp(_LOG_SHIFTS)[:, None, None]
    inverses = _inverse(matrices[:, None] + shifts * identity)
    spacing = _LOG_SHIFTS[1] - _LOG_SHIFTS[0]
    return _LOG_SHIFTS.mean() * identity + spacing * (identity / 2 - shifts * inverses).sum(1)


class LogCovariance(nnx.Module):
    """Which channels move together: the log of the covariance over time, in whitened coordinates.

    A take lies about 1 from its person's mean. Unless `dense`, fitting is linear in the channels.
    """

    def __init__(
        self,
        channels: int,
        directions: int = 32,
        floor: float = 1e-3,
        ridge: float = 1e-4,
        dense: bool = True,
    ) -> None:
        self.dense = dense
        self.directions, self.floor, self.ridge = min(directions, channels), floor, ridge
        self.projection = nnx.BatchStat(
            jax.device_put(np.eye(channels, self.directions, dtype=np.float32))
        )
        self.spread = nnx.BatchStat(constant(1))
        self.features = self.directions * (self.directions + 1) // 2

    def fit(self, moving: Float[Array, "batch time channels"], cells: Cells, used: Used) -> None:
        """Sets the strongest directions and the scale from training recordings."""
        rank = None if self.dense else self.directions
        whitening = _whitening(moving.reshape(-1, moving.shape[-1]), self.ridge, rank)
        self.projection[...] = whitening[:, -self.directions :]
        self.spread[...] = jnp.ones(())
        self.spread[...] = _typical_length(within_cells(self(moving), cells, used))

    def __call__(
        self, moving: Float[Array, "batch time channels"]
    ) -> Float[Array, "batch features"]:
        projected = _dot(moving, self.projection[...])
        covariance = _dot(projected.mT, projected) / moving.shape[1]
        logarithm = matrix_log(covariance + self.floor * jnp.eye(self.directions))
        rows, columns = np.triu_indices(self.directions)
        twice_off_diagonal = np.sqrt(np.float32(2) - (rows == columns))
        return logarithm[:, rows, columns] * twice_off_diagonal / self.spread[...]
