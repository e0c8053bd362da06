"""Which channels move together within a recording, as a vector that distances suit."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from simid_jax.models.layers.basic import unit_length
from simid_jax.models.layers.convolution import is_for_gpu
from simid_jax.models.layers.initialisers import constant
from simid_jax.models.layers.statistics import (
    Cells,
    LowRankWhitenedMean,
    UnitLength,
    Used,
    exact_dot,
    typical_length,
    whitening_of,
    within_cells,
)

_LOG_SHIFTS = np.linspace(-8.5, 6.5, 6, dtype=np.float32)
# Only the few directions in which takes differ most are scaled down.
_NUISANCE_RIDGE, _NUISANCE_RANK = 10.0, 32
# Unrolled, so many eliminations fuse into one pass over the matrices.
_PIVOTS_IN_A_PASS = 6


def _inverse(matrices: Float[Array, "... n n"], platform: str | None) -> Float[Array, "... n n"]:
    """Gauss-Jordan elimination, which positive definite matrices survive without pivoting."""
    size = matrices.shape[-1]

    def eliminate(index: Array | int, a: Array) -> Array:
        row, column = (jax.lax.dynamic_slice_in_dim(a, index, 1, axis) for axis in (-2, -1))
        pivot = jax.lax.dynamic_slice_in_dim(row, index, 1, -1)
        at = jnp.arange(size) == index
        rest = jnp.where(at | at[:, None], 0, a)
        return rest - jnp.where(at[:, None], -1, column) * (jnp.where(at, 1, row) / pivot)

    if not is_for_gpu(platform):
        return jax.lax.fori_loop(0, size, eliminate, matrices)
    for index in range(size):
        matrices = eliminate(index, matrices)
        if (index + 1) % _PIVOTS_IN_A_PASS == 0:
            matrices = jax.lax.optimization_barrier(matrices)
    return matrices


def matrix_log(
    matrices: Float[Array, "batch n n"], platform: str | None = None
) -> Float[Array, "batch n n"]:
    """log C = h sum_s (1/2 - s (C + s)^-1) + a constant, over shifts s that are e^h apart.

    It is within 0.1 for eigenvalues from 0.001 to 100, and levels off beyond. Unlike `eigh` it needs
    no platform's library, and its gradient is finite for equal eigenvalues.
    """
    identity, shifts = jnp.eye(matrices.shape[-1]), np.exp(_LOG_SHIFTS)[:, None, None]
    inverses = _inverse(matrices[:, None] + shifts * identity, platform)
    spacing = _LOG_SHIFTS[1] - _LOG_SHIFTS[0]
    return _LOG_SHIFTS.mean() * identity + spacing * (identity / 2 - shifts * inverses).sum(1)


def _log_covariance(
    x: Float[Array, "batch time n"], floor: float, platform: str | None
) -> Float[Array, "batch features"]:
    """The upper triangle, scaled so that distances are those between the whole matrices."""
    size = x.shape[-1]
    logarithm = matrix_log(exact_dot(x.mT, x) / x.shape[1] + floor * jnp.eye(size), platform)
    rows, columns = np.triu_indices(size)
    return logarithm[:, rows, columns] * np.sqrt(np.float32(2) - (rows == columns))


class Projected(nnx.Module):
    """Holds the strongest directions, whitened. Unless `dense`, fitting is linear in the channels."""

    def __init__(
        self, channels: int, directions: int, floor: float, ridge: float, dense: bool
    ) -> None:
        self.dense = dense
        self.platform: str | None = None
        self.directions, self.floor, self.ridge = min(directions, channels), floor, ridge
        self.projection = nnx.BatchStat(
            jax.device_put(np.eye(channels, self.directions, dtype=np.float32))
        )

    def _fit_projection(self, x: Array) -> None:
        rank = None if self.dense else self.directions
        whitening = whitening_of(x.reshape(-1, x.shape[-1]), self.ridge, rank)
        self.projection[...] = whitening[:, -self.directions :]


class LogCovariance(Projected):
    """The log of the covariance over time. A take lies about 1 from its person's mean."""

    def __init__(
        self,
        channels: int,
        directions: int = 32,
        floor: float = 1e-3,
        ridge: float = 1e-4,
        dense: bool = True,
    ) -> None:
        super().__init__(channels, directions, floor, ridge, dense)
        self.spread = nnx.BatchStat(constant(1))
        self.features = self.directions * (self.directions + 1) // 2

    def fit(self, x: Float[Array, "batch time channels"], cells: Cells, used: Used) -> Array:
        """Sets the strongest directions and the scale from recordings, and returns their summaries."""
        self._fit_projection(x)
        logarithms = _log_covariance(exact_dot(x, self.projection[...]), self.floor, self.platform)
        self.spread[...] = typical_length(within_cells(logarithms, cells, used))
        return logarithms / self.spread[...]

    def __call__(self, x: Float[Array, "batch time channels"]) -> Float[Array, "batch features"]:
        return (
            _log_covariance(exact_dot(x, self.projection[...]), self.floor, self.platform)
            / self.spread[...]
        )


class DirectionCovariance(Projected):
    """`LogCovariance` of packets at one length, so that no burst of movement outweighs the rest.

    A constant beside each packet brings their mean in. The result is whitened by how one person's
    takes differ, and has only its direction kept. A take lies about 1 from its person's mean.
    """

    def __init__(
        self, channels: int, directions: int, floor: float, ridge: float, dense: bool = True
    ) -> None:
        super().__init__(channels, directions, floor, ridge, dense)
        self.features = (self.directions + 1) * (self.directions + 2) // 2
        self.whitened = LowRankWhitenedMean(self.features, _NUISANCE_RIDGE, _NUISANCE_RANK)
        self.unit = UnitLength()

    def fit(self, x: Float[Array, "batch time channels"], cells: Cells, used: Used) -> Array:
        """Sets everything from training recordings, and returns their summaries."""
        self._fit_projection(x)
        logarithms = self._logarithms(x)
        self.whitened.fit(logarithms, cells, used)
        self.unit.fit(whitened := self.whitened(logarithms), cells, used)
        return self.unit(whitened)

    def __call__(self, x: Float[Array, "batch time channels"]) -> Float[Array, "batch features"]:
        return self.unit(self.whitened(self._logarithms(x)))

    def _logarithms(self, x: Array) -> Float[Array, "batch 1 features"]:
        packets = unit_length(exact_dot(x, jnp.pad(self.projection[...], ((0, 0), (0, 1)))))
        packets = (
            self.directions**0.5 * packets
            + np.eye(self.directions + 1, dtype=np.float32)[None, -1:]
        )
        return _log_covariance(packets, self.floor, self.platform)[:, None]
