"""The layers that the encoders share. They start from PyTorch's initial values, not Flax's."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.models.layers.convolution import convolve
from simid_jax.models.layers.decimated import Decimated
from simid_jax.models.layers.initialisers import Initialiser, constant, draw, uniform
from simid_jax.models.layers.normalisation import RunningNorm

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
        gate = self.gate(self.excite(self.activation(self.squeeze(global_mean(x)))))
        return x * jnp.expand_dims(gate, range(1, x.ndim - 1)).astype(x.dtype)


def global_mean(x: Float[Array, "batch *space channels"]) -> Float[Array, "batch channels"]:
    """The mean over time or over the image, summed in float32."""
    return x.mean(tuple(range(1, x.ndim - 1)), dtype=jnp.float32)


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
