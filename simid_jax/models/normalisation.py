"""Batch and instance norm with PyTorch's statistics, in float32 whatever the activations are."""

import functools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Mean and variance in one pass. Measuring from a sample keeps 1000 +- 0.1 exact."""
    middle = [slice(size // 2, size // 2 + 1) for size in x.shape]  # The ends hold padding.
    sample = x[tuple(middle[axis] if axis in axes else slice(None) for axis in range(x.ndim))]
    origin = lax.stop_gradient(sample.astype(jnp.float32))
    offset = x.astype(jnp.float32) - origin
    mean = offset.mean(axes, keepdims=True)
    return origin + mean, jnp.maximum(jnp.square(offset).mean(axes, keepdims=True) - mean**2, 0)


def _affine(x: Array, mean: Array, gain: Array, bias: Array | float) -> Array:
    return ((x.astype(jnp.float32) - mean) * gain + bias).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _batch_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple[Array, Array, Array]:
    mean, variance = (moment.ravel() for moment in _moments(x, tuple(range(x.ndim - 1))))
    return _affine(x, mean, scale * lax.rsqrt(variance + epsilon), bias), mean, variance


def _batch_norm_forward(
    x: Array, scale: Array, bias: Array, epsilon: float
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    y, mean, variance = _batch_norm(x, scale, bias, epsilon)
    return (y, mean, variance), (x, scale, mean, lax.rsqrt(variance + epsilon))


def _batch_norm_backward(
    epsilon: float, saved: tuple[Array, ...], grads: tuple[Array, ...]
) -> tuple[Array, Array, Array]:
    """Two sums over the batch in one pass, where autodiff makes several passes."""
    x, scale, mean, inverse_deviation = saved
    axes, count = tuple(range(x.ndim - 1)), math.prod(x.shape[:-1])
    grad = grads[0].astype(jnp.float32)
    standard = (x.astype(jnp.float32) - mean) * inverse_deviation
    bias_grad, scale_grad = grad.sum(axes), (grad * standard).sum(axes)
    x_grad = (grad - bias_grad / count - standard * (scale_grad / count)) * (
        scale * inverse_deviation
    )
    return x_grad.astype(x.dtype), scale_grad, bias_grad


_batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)


class RunningNorm(nnx.Module):
    """Keeps running statistics, which `.eval()` switches to. `momentum=0.1` is PyTorch's."""

    def __init__(self, features: int, epsilon: float = 1e-5, momentum: float = 0.1) -> None:
        self.mean = nnx.BatchStat(jnp.zeros(features))
        self.var = nnx.BatchStat(jnp.ones(features))
        self.epsilon, self.momentum = epsilon, momentum
        self.use_running_average = False

    def inverse_deviation(self) -> Array:
        return lax.rsqrt(self.var[...] + self.epsilon)

    def track(self, mean: Array, variance: Array, count: int) -> None:
        mean, unbiased = lax.stop_gradient((mean, variance * (count / max(count - 1, 1))))
        self.mean[...] += self.momentum * (mean - self.mean[...])
        self.var[...] += self.momentum * (unbiased - self.var[...])

    def __call__(self, x: Array) -> Array:
        raise NotImplementedError


class BatchNorm(RunningNorm):
    def __init__(self, features: int, epsilon: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(features, epsilon, momentum)
        self.scale = nnx.Param(jnp.ones(features))
        self.bias = nnx.Param(jnp.zeros(features))

    def gain(self) -> Array:
        """What each feature is multiplied by in evaluation mode."""
        return self.scale[...] * self.inverse_deviation()

    def __call__(self, x: Float[Array, "... features"]) -> Float[Array, "... features"]:
        if self.use_running_average:
            return _affine(x, self.mean[...], self.gain(), self.bias[...])
        y, mean, variance = _batch_norm(x, self.scale[...], self.bias[...], self.epsilon)
        self.track(mean, variance, math.prod(x.shape[:-1]))
        return y


class InstanceNorm(RunningNorm):
    """Over time within each recording while training. It has no scale or bias."""

    def __call__(self, x: Float[Array, "batch time features"]) -> Array:
        if self.use_running_average:
            return _affine(x, self.mean[...], self.inverse_deviation(), 0.0)
        mean, variance = _moments(x, (1,))
        self.track(mean.mean((0, 1)), variance.mean((0, 1)), x.shape[1])
        return _affine(x, mean, lax.rsqrt(variance + self.epsilon), 0.0)
