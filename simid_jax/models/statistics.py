"""Summaries of a recording whose weights have a closed form, fitted once on training data."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

_TINY = 1e-12


def _dot(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def split_gain(amplitude: Float[Array, "... channels"]) -> Float[Array, "... channels+1"]:
    """Each packet over its mean amplitude, then that mean's log. Receivers vary gain by packet."""
    gain = jnp.abs(amplitude).mean(-1, keepdims=True)
    # A packet of zeros must not become an outlier of unbounded size.
    gain = jnp.maximum(gain, 0.05 * gain.mean(-2, keepdims=True) + _TINY)
    return jnp.concatenate([amplitude / gain, jnp.log(gain)], axis=-1)


def within_cells(x: Float[Array, "batch features"], cells: Int[Array, " batch"]) -> Array:
    sums = jax.ops.segment_sum(x, cells, len(x))
    return x - sums[cells] / jnp.bincount(cells, length=len(x))[cells, None].astype(x.dtype)


def _typical_length(x: Array) -> Array:
    return jnp.sqrt(jnp.square(x).sum(-1).mean() + _TINY)


def principal_axes(centred: Float[Array, "samples features"]) -> tuple[Array, Array]:
    """Variances in rising order, and their directions as columns."""
    variances, directions = jnp.linalg.eigh(_dot(centred.T, centred) / len(centred))
    return variances.clip(0), directions


def _whitening(centred: Float[Array, "samples features"], ridge: float) -> Array:
    variances, directions = principal_axes(centred)
    return directions * jax.lax.rsqrt(variances + ridge * variances.mean() + _TINY)


class WhitenedMean(nnx.Module):
    """The mean over time, with the directions in which one person's takes differ scaled down.

    This is within-class covariance normalisation. A take lies about 1 from its person's mean.
    """

    def __init__(self, features: int, ridge: float) -> None:
        self.centre = nnx.BatchStat(jnp.zeros(features))
        self.whitening = nnx.BatchStat(jnp.eye(features))
        self.features, self.ridge = features, ridge

    def fit(self, x: Float[Array, "batch time features"], cells: Int[Array, " batch"]) -> None:
        within = within_cells(x.mean(1), cells)
        whitening = _whitening(within, self.ridge)
        self.centre[...] = x.mean((0, 1))
        self.whitening[...] = whitening / _typical_length(_dot(within, whitening))

    def __call__(self, x: Float[Array, "batch time features"]) -> Float[Array, "batch features"]:
        return _dot((x - self.centre[...]).mean(1), self.whitening[...])


@jax.custom_jvp
def _matrix_log(matrix: Array) -> Array:
    values, vectors = jnp.linalg.eigh(matrix)
    return _dot(vectors * jnp.log(values.clip(_TINY))[..., None, :], vectors.mT)


@_matrix_log.defjvp
def _matrix_log_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """By divided differences, which unlike `eigh`'s own rule stay finite for equal eigenvalues."""
    values, vectors = jnp.linalg.eigh(primals[0])
    row, column = values[..., :, None], values[..., None, :]
    close = jnp.abs(row - column) < 1e-3 * row
    slopes = jnp.where(
        close, 2 / (row + column), jnp.log(row / column) / jnp.where(close, 1, row - column)
    )
    rotated = _dot(_dot(vectors.mT, tangents[0]), vectors)
    return _matrix_log(primals[0]), _dot(_dot(vectors, slopes * rotated), vectors.mT)


class LogCovariance(nnx.Module):
    """Which channels move together: the log of the covariance over time, in whitened coordinates.

    A take lies about 1 from its person's mean.
    """

    def __init__(self, channels: int, directions: int = 32, floor: float = 1e-3) -> None:
        self.directions, self.floor = min(directions, channels), floor
        self.projection = nnx.BatchStat(jnp.eye(channels, self.directions))
        self.spread = nnx.BatchStat(jnp.ones(()))
        self.features = self.directions * (self.directions + 1) // 2

    def fit(self, moving: Float[Array, "batch time channels"], cells: Int[Array, " batch"]) -> None:
        whitening = _whitening(moving.reshape(-1, moving.shape[-1]), ridge=1e-4)
        self.projection[...] = whitening[:, -self.directions :]
        self.spread[...] *= _typical_length(within_cells(self(moving), cells))

    def __call__(
        self, moving: Float[Array, "batch time channels"]
    ) -> Float[Array, "batch features"]:
        projected = _dot(moving, self.projection[...])
        covariance = _dot(projected.mT, projected) / moving.shape[1]
        logarithm = _matrix_log(covariance + self.floor * jnp.eye(self.directions))
        rows, columns = np.triu_indices(self.directions)
        twice_off_diagonal = np.sqrt(np.float32(2) - (rows == columns))
        return logarithm[:, rows, columns] * twice_off_diagonal / self.spread[...]
