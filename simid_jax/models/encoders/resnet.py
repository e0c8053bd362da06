"""SimID's 1-D residual networks."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.models.bounds import bounded
from simid_jax.models.encoders.base import Encoder
from simid_jax.models.layers.arrays import unfused
from simid_jax.models.layers.basic import (
    Conv,
    ConvNorm,
    Dense,
    SqueezeExcite,
    global_mean,
    rectified,
    side_by_side,
)
from simid_jax.models.layers.decimated import Decimated
from simid_jax.models.layers.normalisation import BatchNorm, InstanceNorm, RunningNorm


@dataclasses.dataclass(frozen=True)
class ResNetConfig:
    """The defaults are SE-ResNet10's."""

    blocks_per_stage: int = bounded(1, least=1)
    widths: tuple[int, ...] = bounded((128, 128, 256, 512), least=1, fewest=1)
    """Of each stage. The stem has the first."""
    squeeze_excite: bool = True
    squeeze_reduction: int = bounded(16, least=1)
    norm: Literal["batch", "instance"] = "batch"


SE_RESNET10 = ResNetConfig()
"""SimID's main encoder."""
SE_RESNET18 = ResNetConfig(blocks_per_stage=2)
"""Twice as deep."""
RESNET10 = ResNetConfig(squeeze_excite=False, norm="instance")
"""Without gates, and with instance norm as in SimID's code."""

_NORMS: dict[str, type[RunningNorm]] = {"batch": BatchNorm, "instance": InstanceNorm}


class _ResidualBlock(nnx.Module):
    def __init__(
        self, inputs: int, width: int, stride: int, config: ResNetConfig, rngs: nnx.Rngs
    ) -> None:
        def conv_norm(inputs: int, taps: int, stride: int) -> ConvNorm:
            return ConvNorm(
                Conv(inputs, width, (taps,), stride, rngs=rngs), _NORMS[config.norm](width)
            )

        narrow = max(1, width // config.squeeze_reduction)
        self.first = conv_norm(inputs, 3, stride)
        self.second = conv_norm(width, 3, 1)
        self.gate = (
            SqueezeExcite(
                Dense(width, narrow, bias=False, rngs=rngs),
                Dense(narrow, width, bias=False, rngs=rngs),
            )
            if config.squeeze_excite
            else None
        )
        self.shortcut = conv_norm(inputs, 1, stride) if (stride, inputs) != (1, width) else None

    def __call__(self, x: Array) -> Array:
        if self.shortcut:
            first, shortcut = side_by_side(self.first, self.shortcut, x)
        else:
            first, shortcut = self.first.deferred(x).rectified(), x.astype(jnp.float32)
        second = self.second.deferred(first.astype(x.dtype))
        if self.gate:
            second = second.times(self.gate.factors(second.result_means()))
        return rectified((second.result() + shortcut).astype(x.dtype))


class ResNet(Encoder):
    """A stem that quarters the rate, then stages that halve it, then the mean over time."""

    reads_decimated = True

    def __init__(
        self, channels: int, config: ResNetConfig = SE_RESNET10, *, rngs: nnx.Rngs
    ) -> None:
        inputs = config.widths[0]
        self.stem = ConvNorm(
            Conv(channels, inputs, (7,), 2, rngs=rngs), _NORMS[config.norm](inputs)
        )
        self.stages: nnx.List[nnx.List[_ResidualBlock]] = nnx.List()
        for stage, width in enumerate(config.widths):
            self.stages.append(nnx.List())
            for block in range(config.blocks_per_stage):
                stride = 2 if stage and not block else 1
                self.stages[-1].append(_ResidualBlock(inputs, width, stride, config, rngs))
                inputs = width
        self.features = inputs

    def condense(self, x: Array | Decimated) -> Array | Decimated:
        """In the type that the stem multiplies in."""
        return jax.tree.map(lambda array: array.astype(self.stem.conv.compute_dtype), x)

    def feature_map(self, x: Array | Decimated) -> Float[Array, "batch positions features"]:
        """The features before the mean over time."""
        y = self.stem.deferred(x).pooled(3, 2, self.stem.conv.compute_dtype)
        for stage in self.stages:
            for block in stage:
                y = block(y)
        return y

    def __call__(
        self, x: Float[Array, "batch time channels"] | Decimated, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch features"]:
        # A CPU would fuse the last gate into the mean, which is several times slower.
        return global_mean(unfused(self.feature_map(x), self.stem.conv.platform))
