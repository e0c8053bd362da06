"""DenseNet121 (Huang et al., 2017), over time for SimID and over images for Wi-PER81."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.models.decimated import Decimated
from simid_jax.models.initialisers import kaiming_fan_in
from simid_jax.models.layers import Conv, ConvNorm, Encoder, global_mean
from simid_jax.models.normalisation import BatchNorm
from simid_jax.models.pooling import average_pool, max_pool

_STEM_WIDTH, _GROWTH, _BOTTLENECK = 64, 32, 128
_LAYERS_PER_BLOCK = (6, 12, 24, 16)


class NormConv(nnx.Module):
    """DenseNet's order: norm, ReLU, convolution."""

    def __init__(self, inputs: int, outputs: int, taps: tuple[int, ...], rngs: nnx.Rngs) -> None:
        self.norm = BatchNorm(inputs)
        self.conv = Conv(inputs, outputs, taps, init=kaiming_fan_in, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.conv(jax.nn.relu(self.norm(x)))


class DenseLayer(nnx.Module):
    def __init__(self, inputs: int, axes: int, rngs: nnx.Rngs) -> None:
        self.bottleneck = NormConv(inputs, _BOTTLENECK, (1,) * axes, rngs)
        self.grow = NormConv(_BOTTLENECK, _GROWTH, (3,) * axes, rngs)

    def __call__(self, x: Array) -> Array:
        return jnp.concatenate([x, self.grow(self.bottleneck(x))], axis=-1)


class DenseNetTrunk(nnx.Module):
    """Everything up to and including the last norm, over one or two axes."""

    def __init__(self, channels: int, axes: int, *, rngs: nnx.Rngs) -> None:
        width = _STEM_WIDTH
        stem = Conv(channels, width, (7,) * axes, 2, init=kaiming_fan_in, rngs=rngs)
        self.stem = ConvNorm(stem, BatchNorm(width), jax.nn.relu)
        self.blocks: nnx.List[nnx.List[DenseLayer]] = nnx.List()
        self.transitions: nnx.List[NormConv] = nnx.List()
        for index, layers in enumerate(_LAYERS_PER_BLOCK):
            if index:
                self.transitions.append(NormConv(width, width // 2, (1,) * axes, rngs))
                width //= 2
            self.blocks.append(
                nnx.List([DenseLayer(width + at * _GROWTH, axes, rngs) for at in range(layers)])
            )
            width += layers * _GROWTH
        self.norm = BatchNorm(width)
        self.features = width

    def __call__(self, x: Array | Decimated, key: PRNGKeyArray | None = None) -> Array:
        y = max_pool(self.stem(x), 3, 2)
        for index, block in enumerate(self.blocks):
            if index:
                y = average_pool(self.transitions[index - 1](y), 2)
            for layer in block:
                y = layer(y)
        return self.norm(y)


class DenseNet(Encoder):
    """SimID's encoder: the 1-D trunk, ReLU, and the mean over time."""

    reads_decimated = True
    shortest_input = 29

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        self.trunk = DenseNetTrunk(channels, axes=1, rngs=rngs)
        self.features = self.trunk.features

    def feature_map(self, x: Array | Decimated) -> Float[Array, "batch positions features"]:
        return jax.nn.relu(self.trunk(x))

    def __call__(
        self, x: Float[Array, "batch time channels"] | Decimated, key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch features"]:
        return global_mean(self.feature_map(x))
