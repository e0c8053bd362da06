"""A full-rate network that reads a low-passed signal from its decimated samples.

A convolution of a band-limited signal is band-limited too. So the first layer is computed only at
the stored samples and interpolated, and the full-rate input never exists.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simid_jax.models.layers.arrays import count_parts, pad_axis, unfused
from simid_jax.models.layers.convolution import convolve, is_for_gpu, spare_room
from simid_jax.models.layers.gradients import with_gradient

_POINTS = 6
_FOLDED_TAPS = 5
_ROWS_IN_A_BAND = 64


def _lagrange_matrix(knots: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """[targets, knots]: interpolation by the polynomial through the nearest six knots."""
    points = min(_POINTS, len(knots))
    first = (np.searchsorted(knots, targets) - points // 2).clip(0, len(knots) - points)
    nearest = first[:, None] + np.arange(points)
    times = knots[nearest].astype(float)
    own = np.eye(points, dtype=bool)
    ratios = (targets[:, None, None] - times[:, None]) / (times[..., None] - times[:, None] + own)
    matrix = np.zeros((len(targets), len(knots)), np.float32)
    np.put_along_axis(matrix, nearest, np.where(own, 1, ratios).prod(-1), axis=1)
    return matrix


def _along_time(matrix: np.ndarray, x: Array) -> Array:
    # A batched product leaves its result channels-last, so nothing is transposed afterwards.
    each = jnp.zeros_like(x[:, *[slice(1)] * matrix.ndim])  # It has the batch's sharding.
    return (each + jnp.asarray(matrix, x.dtype)[None]) @ x


def _folded(folding: np.ndarray, kernel: Array, platform: str | None) -> Array:
    """On a GPU as plain sums, which fuse with the casts around them."""
    if is_for_gpu(platform):
        return (folding[:, :, None, None] * kernel[:, None]).sum(0)
    return jnp.einsum("km,kio->mio", folding, kernel, precision="highest")


def _interpolated(matrix: np.ndarray, x: Array, platform: str | None) -> Array:
    """`_along_time` for a banded matrix, in the form that each platform runs fastest."""
    if platform == "cpu":
        return _along_time_in_bands(matrix, unfused(x, platform))
    if not is_for_gpu(platform):
        return _along_time(matrix, x)
    rows, columns = (spare_room(size, platform) for size in matrix.shape)
    padded, x = np.pad(matrix, [(0, rows), (0, columns)]), pad_axis(x, 1, 0, columns)
    # JAX's own gradient would put time last, and transpose twice.
    y = with_gradient(
        lambda x: _along_time(padded, x), lambda x, grad: [_along_time(padded.T, grad)], x
    )
    return y[:, : len(matrix)]


def _along_time_in_bands(matrix: np.ndarray, x: Array) -> Array:
    """`_along_time` without the zeros that lie far from the matrix's diagonal."""
    rows, count = len(matrix), count_parts(len(matrix), _ROWS_IN_A_BAND)
    bands = np.split(np.pad(matrix, [(0, -rows % count), (0, 0)]), count)
    used = [np.flatnonzero(band.any(0)) for band in bands]
    width = max(np.ptp(columns) + 1 for columns in used if len(columns))
    starts = [columns.min(initial=matrix.shape[1] - width) for columns in used]
    narrow = np.stack([band[:, at : at + width] for band, at in zip(bands, starts, strict=True)])
    seen = jnp.stack([x[:, at : at + width] for at in starts], axis=1)
    return _along_time(narrow, seen).reshape(len(x), -1, x.shape[-1])[:, :rows]


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["samples"], meta_fields=["length", "step"]
)
@dataclasses.dataclass(frozen=True)
class Decimated:
    """Every `step`-th sample and the last, of a signal that was `length` long."""

    samples: Float[Array, "batch kept channels"]
    length: int
    step: int

    def restore(self) -> Float[Array, "batch length channels"]:
        """The full-rate signal, by interpolation."""
        return _along_time(self._interpolation(np.arange(self.length)), self.samples)

    def convolve(self, kernel: Array, stride: int, platform: str | None = None) -> Array:
        """`convolve(self.restore(), kernel, stride)`, to about the accuracy of `restore` itself."""
        taps, margin = len(kernel), _FOLDED_TAPS // 2
        evenly_spaced = (self.length - 1) // self.step + 1
        if self.step % stride or self.step < taps or evenly_spaced < 2 * (_POINTS + margin):
            return convolve(self.restore().astype(kernel.dtype), kernel, stride, platform)

        spare = spare_room(self.samples.shape[-1], platform)
        samples = pad_axis(self.samples.astype(kernel.dtype), -1, 0, spare)
        kernel = pad_axis(kernel, -2, 0, spare)

        offsets = np.arange(taps) - taps // 2
        folding = _lagrange_matrix(np.arange(-margin, margin + 1) * self.step, offsets)
        folded = _folded(folding, kernel.astype(jnp.float32), platform)
        knots = np.arange(margin, evenly_spaced - margin)
        at_knots = convolve(samples, folded.astype(kernel.dtype), 1, platform)
        centres, times = np.arange(0, self.length, stride), knots * self.step
        early, late = centres < times[0], centres > times[-1]
        from_knots = _lagrange_matrix(times, centres) * ~(early | late)[:, None]

        # Zero padding is not band-limited, so each tap's share of the outputs near an end is kept apart.
        seen = self._interpolation((centres[:, None] + offsets).ravel())
        seen = seen.reshape(len(centres), taps, -1).swapaxes(1, 2)
        first = np.flatnonzero(seen[early].any((0, 2)))[-1] + 1
        last = np.flatnonzero(seen[late].any((0, 2)))[0]
        from_early = seen[:, :first].reshape(len(centres), -1) * early[:, None]
        from_late = seen[:, last:].reshape(len(centres), -1) * late[:, None]
        ends = jnp.concatenate([samples[:, :first], samples[:, last:]], axis=1)
        shares = jnp.einsum("bsi,kio->bsko", ends, kernel)
        shares = shares.reshape(ends.shape[0], -1, kernel.shape[-1])

        at_start, at_end = jnp.split(shares, [first * taps], axis=1)
        if platform == "cpu":  # Summed first, the shares do not widen the matrix's band.
            at_start, at_end = (
                _along_time(from_early[early], at_start),
                _along_time(from_late[late], at_end),
            )
            from_early, from_late = (
                np.eye(len(centres), dtype="f")[:, end] for end in (early, late)
            )
        values = jnp.concatenate([at_start, at_knots[:, knots[0] : knots[-1] + 1], at_end], axis=1)
        return _interpolated(np.hstack([from_early, from_knots, from_late]), values, platform)

    def _interpolation(self, times: np.ndarray) -> np.ndarray:
        """[times, kept], with zeros outside the signal."""
        knots = np.minimum(np.arange(self.samples.shape[1]) * self.step, self.length - 1)
        return _lagrange_matrix(knots, times) * ((times >= 0) & (times < self.length))[:, None]
