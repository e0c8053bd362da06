"""Batch and instance norm with PyTorch's statistics, in float32 whatever the activations are."""

import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from simid_jax.models.layers.initialisers import constant


def _affine(x: Array, mean: Array, gain: Array, bias: Array | float) -> Array:
    return ((x.astype(jnp.float32) - mean) * gain + bias).astype(x.dtype)


def _batch_norm_forward(
    x: Array, scale: Array, bias: Array, epsilon: float
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    axes = tuple(range(x.ndim - 1))
    # Measuring from a sample keeps one pass exact, even for values of 1000 +- 0.1.
    origin = x[tuple(size // 2 for size in x.shape[:-1])].astype(jnp.float32)
    offset = x.astype(jnp.float32) - origin
    shift = offset.mean(axes)
    variance = jnp.maximum(jnp.square(offset).mean(axes) - shift**2, 0)
    inverse_deviation = lax.rsqrt(variance + epsilon)
    gain = scale * inverse_deviation
    y = (offset * gain + (bias - shift * gain)).astype(x.dtype)
    return (y, origin + shift, variance), (x, origin, shift, inverse_deviation, gain)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _batch_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[Array, ...]:
    return _batch_norm_forward(x, scale, bias, epsilon)[0]


def _batch_norm_backward(
    epsilon: float, saved: tuple[Array, ...], grads: tuple[Array, ...]
) -> tuple[Array, Array, Array]:
    """Two sums over the batch in one pass, where autodiff makes several passes."""
    x, origin, shift, inverse_deviation, gain = saved
    axes, count = tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
    grad, offset = grads[0].astype(jnp.float32), x.astype(jnp.float32) - origin
    bias_grad = grad.sum(axes)
    scale_grad = ((grad * offset).sum(axes) - shift * bias_grad) * inverse_deviation
    slope = scale_grad * inverse_deviation / count
    x_grad = (grad - offset * slope + (shift * slope - bias_grad / count)) * gain
    return x_grad.astype(x.dtype), scale_grad, bias_grad


_batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)


class RunningNorm(nnx.Module):
    """Keeps running statistics, which `.eval()` switches to. `momentum=0.1` is PyTorch's."""

    def __init__(self, features: int, epsilon: float = 1e-5, momentum: float = 0.1) -> None:
        self.mean = nnx.BatchStat(constant(0, features))
        self.var = nnx.BatchStat(constant(1, features))
        self.epsilon, self.momentum = epsilon, momentum
        self.use_running_average = False

    def inverse_deviation(self) -> Array:
        """One over the running deviation."""
        return lax.rsqrt(self.var[...] + self.epsilon)

    def track(self, mean: Array, variance: Array, count: int | Array) -> None:
        """Moves the running statistics towards those of a batch of `count` rows."""
        freedom = max(count - 1, 1) if isinstance(count, int) else jnp.maximum(count - 1, 1)
        mean, unbiased = lax.stop_gradient((mean, variance * (count / freedom)))
        self.mean[...] += self.momentum * (mean - self.mean[...])
        self.var[...] += self.momentum * (unbiased - self.var[...])

    def __call__(self, x: Array, counted: Array | None = None) -> Array:
        raise NotImplementedError


class BatchNorm(RunningNorm):
    """Over every axis but the last (Ioffe and Szegedy, 2015)."""

    def __init__(self, features: int, epsilon: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(features, epsilon, momentum)
        self.scale = nnx.Param(constant(1, features))
        self.bias = nnx.Param(constant(0, features))

    def gain(self) -> Array:
        """What each feature is multiplied by in evaluation mode."""
        return self.scale[...] * self.inverse_deviation()

    def __call__(
        self, x: Float[Array, "... features"], counted: Bool[Array, "..."] | None = None
    ) -> Float[Array, "... features"]:
        """Only the rows that are `counted` enter the statistics. It broadcasts against `x`."""
        if self.use_running_average:
            return _affine(x, self.mean[...], self.gain(), self.bias[...])
        if counted is not None:
            return self._over_counted(x, jnp.broadcast_to(counted, (*x.shape[:-1], 1)))
        y, mean, variance = _batch_norm(x, self.scale[...], self.bias[...], self.epsilon)
        self.track(mean, variance, math.prod(x.shape[:-1]))
        return y

    def _over_counted(self, x: Array, counted: Array) -> Array:
        axes, exact = tuple(range(x.ndim - 1)), x.astype(jnp.float32)
        mean = exact.mean(axes, where=counted)
        variance = jnp.square(exact - mean).mean(axes, where=counted)
        self.track(mean, variance, counted.sum(dtype=jnp.float32))
        return _affine(
            x, mean, self.scale[...] * lax.rsqrt(variance + self.epsilon), self.bias[...]
        )


class InstanceNorm(RunningNorm):
    """Over time within each recording while training. It has no scale or bias."""

    def __call__(
        self, x: Float[Array, "batch time features"], counted: Array | None = None
    ) -> Array:
        """No recording affects another, so `counted` changes no output."""
        if self.use_running_average:
            return _affine(x, self.mean[...], self.inverse_deviation(), 0.0)
        mean = x.mean(1, jnp.float32, keepdims=True)
        variance = jnp.square(x.astype(jnp.float32) - mean).mean(1, keepdims=True)
        self.track(mean.mean((0, 1)), variance.mean((0, 1)), x.shape[1])
        return _affine(x, mean, lax.rsqrt(variance + self.epsilon), 0.0)
