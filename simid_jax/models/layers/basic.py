"""The layers that the encoders share. They start from PyTorch's initial values, not Flax's."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.models.layers.arrays import for_each_row, pad_axis, space_axes
from simid_jax.models.layers.convolution import convolve, is_for_gpu
from simid_jax.models.layers.decimated import Decimated
from simid_jax.models.layers.initialisers import Initialiser, constant, draw, uniform
from simid_jax.models.layers.normalisation import BatchNorm, RunningNorm, batch_norms
from simid_jax.models.layers.normalised import Normalised

Activation = Callable[[Array], Array]
"""An elementwise function, such as `jax.nn.relu`."""


class Weighted(nnx.Module):
    """A kernel and perhaps a bias: uniform within 1 / sqrt(fan-in), unless `init` draws the kernel."""

    def __init__(
        self, shape: tuple[int, ...], bias: bool, init: Initialiser | None, rngs: nnx.Rngs
    ) -> None:
        default = uniform(1 / math.sqrt(math.prod(shape[:-1])))
        self.kernel = nnx.Param(draw(init or default, rngs.params(), shape))
        self.bias: nnx.Param | None = nnx.data(None)
        if bias:
            start = constant(0, shape[-1]) if init else draw(default, rngs.params(), shape[-1:])
            self.bias = nnx.Param(start)
        self.compute_dtype: DTypeLike = jnp.float32
        self.platform: str | None = None

    def add_bias(self, y: Array) -> Array:
        """`y` plus the bias, if there is one, in the type of `y`."""
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Dense(Weighted):
    """A linear layer over the last axis."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = True,
        init: Initialiser | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__((inputs, outputs), bias, init, rngs)

    def __call__(self, x: Array) -> Array:
        dtype = self.compute_dtype
        return self.add_bias(x.astype(dtype) @ self.kernel[...].astype(dtype))


class Conv(Weighted):
    """Over time for one entry in `taps`, over an image for two."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        taps: tuple[int, ...],
        stride: int = 1,
        *,
        bias: bool = False,
        depthwise: bool = False,
        init: Initialiser | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__((*taps, 1 if depthwise else inputs, outputs), bias, init, rngs)
        self.stride = stride

    def __call__(self, x: Array | Decimated) -> Array:
        kernel = self.kernel[...].astype(self.compute_dtype)
        if isinstance(x, Decimated):
            return self.add_bias(x.convolve(kernel, self.stride, self.platform))
        return self.add_bias(convolve(x.astype(kernel.dtype), kernel, self.stride, self.platform))


class ConvNorm(nnx.Module):
    """A convolution, a norm, and perhaps an activation."""

    def __init__(self, conv: Conv, norm: RunningNorm, activation: Activation | None = None) -> None:
        self.conv, self.norm, self.activation = conv, norm, activation

    def __call__(self, x: Array | Decimated, counted: Array | None = None) -> Array:
        """`counted` is for a batch norm: the rows that enter its statistics."""
        y = self.norm(self.conv(x), counted)
        return self.activation(y) if self.activation else y

    def deferred(self, x: Array | Decimated) -> Normalised:
        """The norm's result without its last pass, and before any activation."""
        return self.norm.deferred(self.conv(x))


def side_by_side(first: ConvNorm, second: ConvNorm, x: Array) -> list[Array]:
    """ReLU of the first's result and the second's as it is, in float32.

    The two have no biases, and differ only in that the second has fewer taps. A GPU runs them as one
    layer, since the zeros that widen a kernel cost it less than more launches would.
    """
    conv, norms = first.conv, [n for n in (first.norm, second.norm) if isinstance(n, BatchNorm)]
    if not is_for_gpu(conv.platform) or len(norms) < 2:
        return [first.deferred(x).rectified(), second.deferred(x).result()]
    wide, narrow = conv.kernel[...], second.conv.kernel[...]
    margin = (len(wide) - len(narrow)) // 2
    kernel = jnp.concatenate([wide, pad_axis(narrow, 0, margin, margin)], axis=-1)
    y = convolve(x, kernel.astype(x.dtype), conv.stride, conv.platform)
    return jnp.split(batch_norms(norms, y).rectified(wide.shape[-1]), 2, axis=-1)


class SqueezeExcite(nnx.Module):
    """Scales each channel by a gate computed from all channels' means (Hu et al., 2018)."""

    def __init__(
        self,
        squeeze: Dense,
        excite: Dense,
        activation: Activation = jax.nn.relu,
        gate: Activation = jax.nn.sigmoid,
    ) -> None:
        self.squeeze, self.excite, self.activation, self.gate = squeeze, excite, activation, gate

    def __call__(self, x: Float[Array, "batch *space channels"]) -> Array:
        return x * jnp.expand_dims(self.factors(global_mean(x)), space_axes(x)).astype(x.dtype)

    def factors(self, means: Float[Array, "batch channels"]) -> Float[Array, "batch channels"]:
        """What each recording's channels are multiplied by."""
        if not is_for_gpu(self.squeeze.platform):
            return self.gate(self.excite(self.activation(self.squeeze(means)))).astype(jnp.float32)
        # As plain sums, these small products fuse with what surrounds them, and need no casts.
        squeeze, excite = for_each_row(means, self.squeeze.kernel[...].T, self.excite.kernel[...])
        hidden = self.squeeze.add_bias((means[:, None] * squeeze).sum(2))
        hidden = self.activation(jnp.broadcast_to(hidden[:, :, None], excite.shape))
        return self.gate(self.excite.add_bias((hidden * excite).sum(1)))


def global_mean(x: Float[Array, "batch *space channels"]) -> Float[Array, "batch channels"]:
    """The mean over time or over the image, summed in float32."""
    return x.mean(space_axes(x), dtype=jnp.float32)


@jax.custom_jvp
def rectified(x: Array) -> Array:
    """ReLU. Its gradient reads the result, which is in memory, and not all that `x` was summed from."""
    return jnp.maximum(x, 0)


@rectified.defjvp
def _rectified_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    result = jax.lax.optimization_barrier(rectified(*primals))
    return result, jnp.where(result > 0, tangents[0], 0)


def unit_length(x: Array) -> Array:
    """Rows of length 1. A row of zeros stays zero, with a finite gradient."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-24))


def dropout(x: Array, rate: float, key: PRNGKeyArray | None, whole_rows: bool = False) -> Array:
    """Does nothing without a key. Dropping whole rows of a residual branch is stochastic depth."""
    if key is None or not rate:
        return x
    shape = (len(x), *[1] * (x.ndim - 1)) if whole_rows else x.shape
    return jnp.where(jax.random.bernoulli(key, 1 - rate, shape), x / (1 - rate), 0)


def subkey(key: PRNGKeyArray | None, index: int) -> PRNGKeyArray | None:
    """The key for the `index`-th random layer, or None where dropout is off."""
    return None if key is None else jax.random.fold_in(key, index)
