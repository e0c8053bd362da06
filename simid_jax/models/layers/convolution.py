"""Channels-last convolution with symmetric padding, in the form that each platform runs fastest."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from simid_jax.models.layers import depthwise, winograd
from simid_jax.models.layers.arrays import pad_axis, sum_in_parts, window_taps

_TENSOR_CORE_CHANNELS = 8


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


def _is_depthwise(x: Array, kernel: Array) -> bool:
    return kernel.shape[-2] != x.shape[-1]


def _native(x: Array, kernel: Array, stride: int) -> Array:
    if len(kernel) == 1:
        return window_taps(x, 1, stride)[0] @ kernel.reshape(kernel.shape[-2:])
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
    if _is_depthwise(x, kernel):
        return depthwise.convolve(x, kernel, stride)
    if winograd.pays(x, kernel, stride):
        return winograd.convolve(x, kernel, stride)
    return _native(x, kernel, stride)


def _input_gradient(x: Array, kernel: Array, stride: int, grad: Array) -> Array:
    if stride == 1:
        flipped = jnp.flip(kernel, tuple(range(x.ndim - 2)))
        flipped = flipped if _is_depthwise(x, kernel) else flipped.mT
        return _forward_on_cpu(grad, lax.optimization_barrier(flipped), 1)
    if _is_depthwise(x, kernel):
        return depthwise.strided_input_gradient(x, kernel, stride, grad)
    # Each tap's share is one product, where a dilated convolution would multiply the holes too.
    parts = jnp.split(
        grad @ jnp.moveaxis(kernel, -1, 0).reshape(kernel.shape[-1], -1),
        kernel[..., 0, 0].size,
        axis=-1,
    )
    return jax.linear_transpose(lambda x: window_taps(x, len(kernel), stride), x)(parts)[0]


def _kernel_gradient(x: Array, kernel: Array, stride: int, grad: Array) -> Array:
    """A few recordings at a time, so that their unrolled windows stay in the cache."""
    if _is_depthwise(x, kernel):
        return depthwise.kernel_gradient(x, kernel, stride, grad)
    if winograd.pays(x, kernel, stride):
        return winograd.kernel_gradient(x, kernel, stride, grad)

    def of_part(x: Array, grad: Array) -> Array:
        rows = grad.reshape(-1, grad.shape[-1])
        windows = jnp.concatenate(window_taps(x, len(kernel), stride), axis=-1).reshape(
            len(rows), -1
        )
        return windows.T @ rows

    sums = of_part(x, grad) if len(kernel) == 1 else sum_in_parts(of_part, x, grad)
    return sums.reshape(kernel.shape)


# XLA's own gradients use layouts that its CPU backend runs about 70 times slower inside a loop.
_on_cpu = jax.custom_vjp(_forward_on_cpu, nondiff_argnums=(2,))
_on_cpu.defvjp(
    lambda x, kernel, stride: (_forward_on_cpu(x, kernel, stride), (x, kernel)),
    lambda stride, saved, grad: (
        _input_gradient(saved[0], saved[1], stride, grad),
        _kernel_gradient(saved[0], saved[1], stride, grad),
    ),
)
