"""Summaries of a recording whose weights have a closed form, fitted once on training data."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from simid_jax.models.layers.basic import unit_length
from simid_jax.models.layers.initialisers import constant

Cells = Int[Array, " batch"]
"""Each recording's cell: one person doing one action in one scene."""
Used = Bool[Array, " batch"]
"""Which recordings show how one person's takes differ."""

_TINY = 1e-12
_POWER_ITERATIONS, _SPARE_DIRECTIONS = 3, 32


def exact_dot(a: Array, b: Array | np.ndarray) -> Array:
    """A product in full float32 on any device."""
    # XLA's GPU compiler would fuse slices and transposes into the product, and fail for some sizes.
    rows = a.reshape(-1, a.shape[-1]) if b.ndim == 2 else a
    product = jnp.matmul(*jax.lax.optimization_barrier((rows, b)), precision="highest")
    return product.reshape(*a.shape[:-1], b.shape[-1])


def split_gain(
    amplitude: Float[Array, "... channels"], floor: float
) -> tuple[Float[Array, "... channels"], Float[Array, "... 1"]]:
    """Each packet over its mean amplitude, and that mean's log. Receivers vary gain by packet.

    No gain counts as less than `floor` times the mean gain, so a packet of zeros stays bounded.
    """
    gain = jnp.abs(amplitude).mean(-1, keepdims=True)
    gain = jnp.maximum(gain, floor * gain.mean(-2, keepdims=True) + _TINY)
    return amplitude / gain, jnp.log(gain)


def within_cells(x: Float[Array, "batch features"], cells: Cells, used: Used) -> Array:
    """Each used row less its cell's mean, scaled so that moments over all rows are theirs."""
    weights = used.astype(x.dtype)[:, None]
    sums, counts = (jax.ops.segment_sum(v, cells, len(x))[cells] for v in (x * weights, weights))
    return (x - sums / counts.clip(1)) * weights / jnp.sqrt(weights.mean())


def typical_length(x: Array) -> Array:
    """The root mean square of the rows' lengths."""
    return jnp.sqrt(jnp.square(x).sum(-1).mean() + _TINY)


def principal_axes(
    centred: Float[Array, "samples features"], rank: int | None = None
) -> tuple[Array, Array]:
    """Variances in rising order, and their directions as columns.

    A `rank` keeps only so many of the strongest, found by subspace iteration in time linear in the
    features. That is exact for as many samples, and otherwise close.
    """
    if rank is None:
        variances, directions = jnp.linalg.eigh(exact_dot(centred.T, centred) / len(centred))
        return variances.clip(0), directions
    features = centred.shape[1]
    basis = jax.random.normal(
        jax.random.key(0), (features, min(rank + _SPARE_DIRECTIONS, features))
    )
    for _ in range(_POWER_ITERATIONS):
        basis = jnp.linalg.qr(exact_dot(exact_dot(centred, basis).T, centred).T)[0]
    variances, directions = principal_axes(exact_dot(centred, basis))
    return variances[-rank:], exact_dot(basis, directions[:, -rank:])


def low_rank(channels: int, dense_channels: int | None, rank: int) -> int | None:
    """The rank of a whitening, or None where the channels are few enough for a dense matrix."""
    return None if dense_channels is None or channels <= dense_channels else rank


def _gains(variances: Array, mean_variance: Array, ridge: float) -> Array:
    return jax.lax.rsqrt(variances + ridge * mean_variance + _TINY)


def whitening_of(
    centred: Float[Array, "samples features"], ridge: float, rank: int | None = None
) -> Array:
    """Columns that give unit variance, the strongest direction last. `ridge` is relative."""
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
        whitening = whitening_of(within, self.ridge)
        self.centre[...] = x.mean((0, 1))
        self.whitening[...] = whitening / typical_length(exact_dot(within, whitening))

    def __call__(self, x: Float[Array, "batch time features"]) -> Float[Array, "batch features"]:
        return exact_dot(x.mean(1) - self.centre[...], self.whitening[...])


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
        rest = within - exact_dot(exact_dot(within, directions), directions.T)
        other_variance = jnp.square(rest).sum(1).mean() / max(1, self.features - self.rank)
        gains = _gains(jnp.append(variances, other_variance), jnp.square(within).mean(), self.ridge)
        self.centre[...], self.directions[...] = x.mean((0, 1)), directions
        self.gains[...], self.other_gain[...] = gains[:-1], gains[-1]
        length = typical_length(self._whiten(within))
        self.gains[...], self.other_gain[...] = gains[:-1] / length, gains[-1] / length

    def __call__(self, x: Float[Array, "batch time features"]) -> Float[Array, "batch features"]:
        return self._whiten(x.mean(1) - self.centre[...])

    def _whiten(self, centred: Array) -> Array:
        directions, other_gain = self.directions[...], self.other_gain[...]
        corrections = exact_dot(centred, directions) * (self.gains[...] - other_gain)[None]
        return other_gain * centred + exact_dot(corrections, directions.T)


def whitened_mean(
    features: int, ridge: float, rank: int | None
) -> WhitenedMean | LowRankWhitenedMean:
    """The dense layer, or with a `rank` the one that is linear in the features."""
    if rank is None:
        return WhitenedMean(features, ridge)
    return LowRankWhitenedMean(features, ridge, rank)


class UnitLength(nnx.Module):
    """Keeps only the direction of a centred summary, since noisy recordings lie far from everyone.

    A take still lies about 1 from its person's mean.
    """

    def __init__(self) -> None:
        self.spread = nnx.BatchStat(constant(1))

    def fit(self, x: Float[Array, "batch features"], cells: Cells, used: Used) -> None:
        """Sets the scale from training recordings."""
        self.spread[...] = typical_length(within_cells(unit_length(x), cells, used))

    def __call__(self, x: Float[Array, "batch features"]) -> Float[Array, "batch features"]:
        return unit_length(x) / self.spread[...]
