"""Batch and instance norm with PyTorch's statistics, in float32 whatever the activations are.

A batch norm reads its input once, for each recording's sums. All else happens on those small arrays,
until one last pass multiplies and adds. The gradient then takes two passes as well.
"""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float

from simid_jax.models.layers.arrays import column_sums, for_each_row, pad_axis, space_axes
from simid_jax.models.layers.initialisers import constant
from simid_jax.models.layers.normalised import Normalised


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

    def deferred(self, x: Array) -> Normalised:
        """The call, without its last pass."""
        raise NotImplementedError

    def __call__(self, x: Array, counted: Array | None = None) -> Array:
        """`counted` is for a batch norm."""
        return self.deferred(x).result().astype(x.dtype)


class BatchNorm(RunningNorm):
    """Over every axis but the last (Ioffe and Szegedy, 2015)."""

    def __init__(self, features: int, epsilon: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__(features, epsilon, momentum)
        self.scale = nnx.Param(constant(1, features))
        self.bias = nnx.Param(constant(0, features))

    def gain(self) -> Array:
        """What each feature is multiplied by in evaluation mode."""
        return self.scale[...] * self.inverse_deviation()

    def deferred(self, x: Array) -> Normalised:
        return batch_norms([self], x)

    def __call__(
        self, x: Float[Array, "... features"], counted: Bool[Array, "..."] | None = None
    ) -> Float[Array, "... features"]:
        """Only the rows that are `counted` enter the statistics. It broadcasts against `x`."""
        if counted is None or self.use_running_average:
            return super().__call__(x)
        axes, counted = tuple(range(x.ndim - 1)), jnp.broadcast_to(counted, (*x.shape[:-1], 1))
        mean = x.mean(axes, jnp.float32, where=counted)
        variance = jnp.square(_less(x, mean)).mean(axes, where=counted)
        self.track(mean, variance, counted.sum(dtype=jnp.float32))
        gain = self.scale[...] * lax.rsqrt(variance + self.epsilon)
        return Normalised.of(x, mean, gain, self.bias[...]).result().astype(x.dtype)


class InstanceNorm(RunningNorm):
    """Over time within each recording while training. It has no scale or bias."""

    def deferred(self, x: Float[Array, "batch time features"]) -> Normalised:
        no_offset = jnp.zeros(x.shape[-1])
        if self.use_running_average:
            return Normalised.of(x, self.mean[...], self.inverse_deviation(), no_offset)
        mean = x.mean(1, jnp.float32)
        centred = x.astype(jnp.float32) - mean[:, None]
        variance = jnp.square(centred).mean(1)
        self.track(mean.mean(0), variance.mean(0), x.shape[1])
        gain = lax.rsqrt(variance + self.epsilon)
        return Normalised(centred, jnp.zeros_like(mean), gain, no_offset[None])


def batch_norms(norms: Sequence[BatchNorm], x: Float[Array, "batch *space features"]) -> Normalised:
    """Of norms that are alike but for their weights, each over an equal share of the features."""
    scale, bias = _joined([n.scale[...] for n in norms]), _joined([n.bias[...] for n in norms])
    if norms[0].use_running_average:
        mean = _joined([norm.mean[...] for norm in norms])
        return Normalised.of(x, mean, _joined([norm.gain() for norm in norms]), bias)
    axes, count, origin = space_axes(x), math.prod(x.shape[:-1]), _origin(x)
    values = _less(x, origin)
    share = 1 / math.prod(x.shape[1:-1])  # Applied after the sums, it could be a kernel of its own.
    means, squares = ((one * share).sum(axes) for one in (values, jnp.square(values)))
    mean, square = (total * (1 / x.shape[0]) for total in column_sums(means, squares))
    variance = square - jnp.square(mean)
    variance -= lax.stop_gradient(jnp.minimum(variance, 0))  # Only rounding makes it negative.
    shares = (jnp.split(row, len(norms)) for row in (origin + mean, variance))
    for norm, own_mean, own_variance in zip(norms, *shares, strict=True):
        norm.track(own_mean, own_variance, count)
    gain = scale * lax.rsqrt(variance + norms[0].epsilon)
    return Normalised(values, means, *for_each_row(x, gain, bias - mean * gain))


def _joined(rows: Sequence[Array]) -> Array:
    """A concatenation would keep XLA from merging the small kernels that read it."""
    size, last = len(rows[0]), len(rows) - 1
    padded = (pad_axis(row, 0, at * size, (last - at) * size) for at, row in enumerate(rows))
    return functools.reduce(jnp.add, padded)


def _less(x: Array, row: Array) -> Array:
    return x.astype(jnp.float32) - row


def _origin(x: Array) -> Float[Array, " features"]:
    """Measuring from near the mean keeps one pass exact, even for values of 1000 +- 0.1.

    Values in bfloat16 are too coarse to lie that close together.
    """
    if x.dtype == jnp.bfloat16:
        return jnp.zeros(x.shape[-1])
    middles = x[:, *(size // 2 for size in x.shape[1:-1])]
    return lax.stop_gradient(middles.mean(0, jnp.float32))
