"""Wi-PER81's backbones without shortcuts: its own baseline, and VGG with batch norm."""

import jax
from flax import nnx
from jaxtyping import Array, PRNGKeyArray

from simid_jax.models.initialisers import kaiming_fan_out
from simid_jax.models.layers import Conv, ConvNorm
from simid_jax.models.normalisation import BatchNorm
from simid_jax.models.pooling import max_pool

VGG16 = (2, 2, 3, 3, 3)
VGG19 = (2, 2, 4, 4, 4)
_VGG_WIDTHS = (64, 128, 256, 512, 512)


class Baseline(nnx.Module):
    def __init__(self, *, rngs: nnx.Rngs) -> None:
        self.first = Conv(3, 32, (3, 3), bias=True, rngs=rngs)
        self.second = Conv(32, 64, (3, 3), bias=True, rngs=rngs)

    def __call__(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        for conv in (self.first, self.second):
            x = jax.nn.relu(max_pool(conv(x), 2, 2))
        return x


class VGG(nnx.Module):
    """Simonyan and Zisserman, 2015. `depths` counts the convolutions before each pooling."""

    def __init__(self, depths: tuple[int, ...], *, rngs: nnx.Rngs) -> None:
        inputs = 3
        self.stages: nnx.List[nnx.List[ConvNorm]] = nnx.List()
        for depth, width in zip(depths, _VGG_WIDTHS, strict=True):
            self.stages.append(nnx.List())
            for _ in range(depth):
                conv = Conv(inputs, width, (3, 3), bias=True, init=kaiming_fan_out, rngs=rngs)
                self.stages[-1].append(ConvNorm(conv, BatchNorm(width), jax.nn.relu))
                inputs = width

    def __call__(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        for stage in self.stages:
            for layer in stage:
                x = layer(x)
            x = max_pool(x, 2, 2)
        return x
