"""Which channels move together within a recording, as a vector that distances suit."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from ..tuned.platforms import is_for_gpu
from .basic import unit_length
from .statistics import (
    Cells,
    LowRankWhitening,
    Summaries,
    UnitLength,
    Used,
    exact_dot,
    store,
    whitening_of,
)

_LOG_SHIFTS = np.linspace(-8.5, 6.5, 6, dtype=np.float32)
# Only the few directions in which takes differ most are scaled down.
_NUISANCE_RIDGE, _NUISANCE_RANK = 10.0, 32
# Unrolled, so many eliminations fuse into one pass over the matrices.
_PIVOTS_IN_A_PASS = 6
_PACKETS_OF_A_WINDOW = 50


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


def log_covariance(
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

    def fit_projection(self, packets: Float[np.ndarray, "... channels"]) -> None:
        """Finds the directions. `summary` needs them, and `fit` needs its results."""
        rank = None if self.dense else self.directions
        whitening = whitening_of(packets.reshape(-1, packets.shape[-1]), self.ridge, rank)
        store(self.projection, whitening[:, -self.directions :])


class DirectionCovariance(Projected):
    """The log-covariance of packets at one length, so that no burst of movement outweighs the rest.

    A constant beside each packet brings their mean in. The result is whitened by how one person's
    takes differ. Unless it `keeps_length`, only its direction is kept.
    """

    def __init__(
        self,
        channels: int,
        directions: int,
        floor: float = 0.05,
        ridge: float = 1e-4,
        dense: bool = True,
        keeps_length: bool = False,
    ) -> None:
        super().__init__(channels, directions, floor, ridge, dense)
        self.features = (self.directions + 1) * (self.directions + 2) // 2
        self.whitened = LowRankWhitening(self.features, _NUISANCE_RIDGE, _NUISANCE_RANK)
        self.unit = UnitLength(keeps_length)

    def summary(self, x: Float[Array, "batch time channels"]) -> Float[Array, "batch features"]:
        """What `fit` and a call take."""
        packets = unit_length(exact_dot(x, jnp.pad(self.projection[...], ((0, 0), (0, 1)))))
        packets = (
            self.directions**0.5 * packets
            + np.eye(self.directions + 1, dtype=np.float32)[None, -1:]
        )
        return log_covariance(packets, self.floor, self.platform)

    def fit(self, x: Summaries, cells: Cells, used: Used) -> Summaries:
        """Sets the whitening from training recordings, and returns what it makes of them."""
        return self.unit.fit(self.whitened.fit(x, cells, used), cells, used)

    def __call__(self, x: Float[Array, "batch features"]) -> Float[Array, "batch features"]:
        return self.unit(self.whitened(x))


def some_packets(x: Float[Array, "batch time channels"]) -> Float[Array, "batch few channels"]:
    """Evenly spread ones, which are enough for `fit_projection`."""
    return x[:, :: -(-x.shape[1] // _PACKETS_OF_A_WINDOW)]
