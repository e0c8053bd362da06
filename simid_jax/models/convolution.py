"""Channels-last convolution with symmetric padding, in the form that each platform runs fastest."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def convolve(
    x: Float[Array, "batch *space channels"],
    kernel: Float[Array, "*taps inputs outputs"],
    stride: int = 1,
    platform: str | None = None,
) -> Float[Array, "batch *strided outputs"]:
    """Pads by `taps // 2`. A kernel with one input for many channels is depthwise.

    Every form computes the same sums. With no `platform` it is XLA's own convolution.
    """
    if math.prod(kernel.shape[:-2]) == 1:
        return _taps(x, 1, stride, 0.0)[0] @ kernel.reshape(kernel.shape[-2:])
    if platform != "cpu":
        return _native(x, kernel, stride)
    if kernel.shape[-2] != x.shape[-1]:
        return _depthwise_on_cpu(x, kernel, stride)
    return _dense_on_cpu(x, kernel, stride)


def max_pool(x: Array, size: int, stride: int) -> Array:
    """Odd sizes are padded by `size // 2`. Slices beat `reduce_window`, above all backward."""
    return functools.reduce(jnp.maximum, _taps(x, size, stride, -math.inf))


def average_pool(x: Array, size: int) -> Array:
    taps = _taps(x, size, size, 0.0)
    return functools.reduce(jnp.add, taps) / len(taps)


def _taps(x: Array, size: int, stride: int, fill: float) -> list[Array]:
    """What each position of a sliding window sees, in row-major order."""
    axes = x.ndim - 2
    if size % 2 and size > 1:
        x = jnp.pad(x, [(0, 0), *[(size // 2, size // 2)] * axes, (0, 0)], constant_values=fill)
    spans = [(length - size) // stride * stride + 1 for length in x.shape[1:-1]]
    return [
        lax.slice(
            x,
            (0, *corner, 0),
            (x.shape[0], *(at + span for at, span in zip(corner, spans, strict=True)), x.shape[-1]),
            (1, *[stride] * axes, 1),
        )
        for corner in itertools.product(range(size), repeat=axes)
    ]


def channels_last(
    x: Array,
    kernel: Array,
    padding: Sequence[tuple[int, int]],
    stride: int = 1,
    input_dilation: int = 1,
    kernel_dilation: int = 1,
) -> Array:
    space = "DHW"[5 - x.ndim :]
    return lax.conv_general_dilated(
        x,
        kernel,
        [stride] * len(space),
        padding,
        [input_dilation] * len(space),
        [kernel_dilation] * len(space),
        (f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=x.shape[-1] // kernel.shape[-2],
    )


def _native(x: Array, kernel: Array, stride: int) -> Array:
    return channels_last(x, kernel, [(taps // 2, taps // 2) for taps in kernel.shape[:-2]], stride)


def _depthwise_on_cpu(x: Array, kernel: Array, stride: int) -> Array:
    weights = kernel.reshape(-1, x.shape[-1])
    taps = _taps(x, kernel.shape[0], stride, 0.0)
    return functools.reduce(jnp.add, (tap * weights[index] for index, tap in enumerate(taps)))


_dense_on_cpu = jax.custom_vjp(_native, nondiff_argnums=(2,))


def _dense_gradients(stride: int, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """Both gradients as channels-last convolutions.

    Inside a loop, XLA's CPU backend runs any other layout about 70 times slower. The barriers stop
    it from folding the transposes back in.
    """
    x, kernel = saved
    space = tuple(range(1, x.ndim - 1))
    pads = [taps // 2 for taps in kernel.shape[:-2]]
    unread = [x.shape[axis] - 1 - (grad.shape[axis] - 1) * stride for axis in space]
    barrier = lax.optimization_barrier
    x_grad = channels_last(
        grad,
        barrier(jnp.flip(kernel, range(len(space))).swapaxes(-1, -2)),
        [(pad, pad + extra) for pad, extra in zip(pads, unread, strict=True)],
        input_dilation=stride,
    )
    kernel_grad = channels_last(
        barrier(x.swapaxes(0, -1)),
        barrier(jnp.moveaxis(grad, 0, -2)),
        [(pad, pad - extra) for pad, extra in zip(pads, unread, strict=True)],
        kernel_dilation=stride,
    )
    return x_grad, jnp.moveaxis(barrier(kernel_grad), 0, -2)


_dense_on_cpu.defvjp(
    lambda x, kernel, stride: (_native(x, kernel, stride), (x, kernel)), _dense_gradients
)
