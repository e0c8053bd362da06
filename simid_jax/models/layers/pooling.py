"""Pooling by slices, which beats `reduce_window` on every platform, above all backward."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from simid_jax.models.layers.arrays import pad_axis, unfused


def max_pool(
    x: Float[Array, "batch *space channels"], size: int, stride: int, platform: str | None = None
) -> Array:
    """Odd sizes are padded by `size // 2`. Of equal values, the first gets the gradient."""
    for axis in reversed(range(1, x.ndim - 1)):
        # Fused with a dense block's gradient, this one is not vectorised.
        x = unfused(_max_along(x, axis, size, stride), platform)
    return x


def average_pool(x: Float[Array, "batch *space channels"], size: int) -> Array:
    """Means of blocks that do not overlap. A remainder is dropped."""
    for axis in range(1, x.ndim - 1):
        x = _in_blocks(x, axis, x.shape[axis] // size, size).mean(axis + 1)
    return x


def _in_blocks(x: Array, axis: int, count: int, size: int, fill: float = 0) -> Array:
    x = pad_axis(x, axis, 0, count * size - x.shape[axis], fill)
    return x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :])


def _windows(x: Array, axis: int, size: int, stride: int) -> list[Array]:
    """What each position of the window sees. A window is one block, and may reach into the last."""
    assert size in (stride, stride + 1)
    count = -(-x.shape[axis] // stride) if size > stride else x.shape[axis] // stride
    blocks = _in_blocks(x, axis, count, stride, -math.inf)
    seen = [lax.index_in_dim(blocks, at, axis + 1, keepdims=False) for at in range(stride)]
    return [pad_axis(seen[-1], axis, 1, -1, -math.inf), *seen] if size > stride else seen


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _max_along(x: Array, axis: int, size: int, stride: int) -> Array:
    return functools.reduce(jnp.maximum, _windows(x, axis, size, stride))


@_max_along.defjvp
def _max_along_jvp(
    axis: int, size: int, stride: int, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Keeps one byte for each output, and transposes into a broadcast in place of a scatter."""
    windows, first = _windows(primals[0], axis, size, stride), stride - size
    largest, winner = windows[0], jnp.full(windows[0].shape, first, jnp.int8)
    for offset, values in enumerate(windows[1:], start=first + 1):
        winner = jnp.where(values > largest, jnp.int8(offset), winner)
        largest = jnp.maximum(largest, values)
    largest, winner = lax.optimization_barrier((largest, winner))
    blocks = _in_blocks(tangents[0], axis, largest.shape[axis], stride)
    position = lax.broadcasted_iota(jnp.int8, blocks.shape, axis + 1)

    def picked(offsets: Array) -> Array:
        is_winner = jnp.expand_dims(offsets, axis + 1) == position
        return lax.reduce_sum(jnp.where(is_winner, blocks, 0), [axis + 1])

    tangent = picked(winner)
    if first:
        tangent += pad_axis(picked(pad_axis(winner, axis, -1, 1) + stride), axis, 1, -1)
    return largest, tangent
