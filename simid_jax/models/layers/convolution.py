"""Channels-last convolution with symmetric padding, in the form that each platform runs fastest."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_TENSOR_CORE_CHANNELS = 8
_ROWS_IN_CACHE = 2048


def convolve(
    x: Float[Array, "batch *space channels"],
    kernel: Float[Array, "*taps inputs outputs"],
    stride: int = 1,
    platform: str | None = None,
) -> Float[Array, "batch *strided outputs"]:
    """Pads by `taps // 2`. A kernel with one input for many channels is depthwise.

    Every form computes the same sums. With no `platform` it is XLA's own convolution.
    """
    if platform == "cpu":
        return _on_cpu(x, kernel, stride)
    if platform == "gpu" and len(kernel) > 1 and not _is_depthwise(x, kernel):
        # cuDNN would pad too, in a pass of its own over the input, forward and backward.
        spare = -x.shape[-1] % _TENSOR_CORE_CHANNELS
        x, kernel = pad_axis(x, -1, 0, spare), pad_axis(kernel, -2, 0, spare)
    return _native(x, kernel, stride)


def pad_axis(x: Array, axis: int, before: int, after: int, fill: float = 0) -> Array:
    """Negative amounts crop."""
    amounts = [(before, after, 0) if at == axis % x.ndim else (0, 0, 0) for at in range(x.ndim)]
    return lax.pad(x, jnp.asarray(fill, x.dtype), amounts)


def _is_depthwise(x: Array, kernel: Array) -> bool:
    return kernel.shape[-2] != x.shape[-1]


def _taps(x: Array, size: int, stride: int) -> list[Array]:
    """What each position of a sliding window sees, in row-major order."""
    axes, spans = x.ndim - 2, x.shape[1:-1]
    x = jnp.pad(x, [(0, 0), *[(size // 2, size // 2)] * axes, (0, 0)])
    return [
        lax.slice(
            x,
            (0, *corner, 0),
            (x.shape[0], *(at + span for at, span in zip(corner, spans, strict=True)), x.shape[-1]),
            (1, *[stride] * axes, 1),
        )
        for corner in itertools.product(range(size), repeat=axes)
    ]


def _native(x: Array, kernel: Array, stride: int) -> Array:
    if len(kernel) == 1:
        return _taps(x, 1, stride)[0] @ kernel.reshape(kernel.shape[-2:])
    space = "DHW"[5 - x.ndim :]
    return lax.conv_general_dilated(
        x,
        kernel,
        [stride] * len(space),
        [(taps // 2, taps // 2) for taps in kernel.shape[:-2]],
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=x.shape[-1] // kernel.shape[-2],
    )


def _forward_on_cpu(x: Array, kernel: Array, stride: int) -> Array:
    """XLA's depthwise convolution is 40 times slower than these shifted products."""
    if not _is_depthwise(x, kernel):
        return _native(x, kernel, stride)
    weights = kernel.reshape(-1, x.shape[-1])

    def shifted_products(x: Array) -> Array:
        taps = _taps(x, len(kernel), stride)
        return functools.reduce(jnp.add, (tap * weights[at] for at, tap in enumerate(taps)))

    def undefined(x: Array) -> Array:
        return jnp.full_like(_taps(x, 1, stride)[0], jnp.nan)

    # The branch stops XLA from computing the sum again inside each of its readers.
    return lax.cond(jnp.isnan(weights[0, 0]), undefined, shifted_products, x)


def _input_gradient(x: Array, kernel: Array, stride: int, grad: Array) -> Array:
    space = tuple(range(x.ndim - 2))
    flipped = jnp.flip(kernel, space)
    flipped = lax.optimization_barrier(flipped if _is_depthwise(x, kernel) else flipped.mT)
    if stride == 1:
        return _forward_on_cpu(grad, flipped, 1)
    spans = zip(x.shape[1:-1], grad.shape[1:-1], strict=True)
    holes = [(0, whole - 1 - (strided - 1) * stride, stride - 1) for whole, strided in spans]
    if _is_depthwise(x, kernel):
        spread = lax.pad(grad, jnp.zeros((), grad.dtype), [(0, 0, 0), *holes, (0, 0, 0)])
        return _forward_on_cpu(lax.optimization_barrier(spread), flipped, 1)
    # Each tap's share is one product, where a dilated convolution would multiply the holes too.
    parts = jnp.split(
        grad @ jnp.moveaxis(kernel, -1, 0).reshape(kernel.shape[-1], -1),
        kernel[..., 0, 0].size,
        axis=-1,
    )
    return jax.linear_transpose(lambda x: _taps(x, len(kernel), stride), x)(parts)[0]


def _kernel_gradient(x: Array, kernel: Array, stride: int, grad: Array) -> Array:
    """A few recordings at a time, so that their unrolled windows stay in the cache."""
    if _is_depthwise(x, kernel):
        return _depthwise_kernel_gradient(x, kernel, stride, grad)
    rows_each = math.prod(grad.shape[1:-1])
    parts = -(-len(x) // max(1, _ROWS_IN_CACHE // rows_each))
    parts = next((count for count in range(parts, 2 * parts) if len(x) % count == 0), parts)

    def in_parts(array: Array) -> Array:
        return pad_axis(array, 0, 0, -len(x) % parts).reshape(parts, -1, *array.shape[1:])

    def add_part(total: Array, part: tuple[Array, Array]) -> tuple[Array, None]:
        taps, rows = _taps(part[0], len(kernel), stride), part[1].reshape(-1, grad.shape[-1])
        sums = jnp.concatenate(taps, axis=-1).reshape(len(rows), -1).T @ rows
        return total + sums.reshape(kernel.shape), None

    return lax.scan(add_part, jnp.zeros_like(kernel), (in_parts(x), in_parts(grad)))[0]


def _depthwise_kernel_gradient(x: Array, kernel: Array, stride: int, grad: Array) -> Array:
    """Sums over recordings and a few rows in one fused loop; a reduction would copy every tap."""
    height = grad.shape[1]
    bands = next(count for count in (8, 4, 2, 1) if height % count == 0)

    def add_recording(totals: list[Array], one: tuple[Array, Array]) -> tuple[list[Array], None]:
        products = (tap[0] * one[1] for tap in _taps(one[0][None], len(kernel), stride))
        return [
            sum(jnp.split(p, bands), total) for total, p in zip(totals, products, strict=True)
        ], None

    zeros = [jnp.zeros_like(grad[0, : height // bands])] * (kernel.size // x.shape[-1])
    totals = jnp.stack(lax.scan(add_recording, zeros, (x, grad))[0])
    return totals.reshape(len(zeros), -1, x.shape[-1]).sum(1).reshape(kernel.shape)


# XLA's own gradients use layouts that its CPU backend runs about 70 times slower inside a loop.
_on_cpu = jax.custom_vjp(_forward_on_cpu, nondiff_argnums=(2,))
_on_cpu.defvjp(
    lambda x, kernel, stride: (_forward_on_cpu(x, kernel, stride), (x, kernel)),
    lambda stride, saved, grad: (
        _input_gradient(saved[0], saved[1], stride, grad),
        _kernel_gradient(saved[0], saved[1], stride, grad),
    ),
)
