"""Encoders for two systems of SimID's Table 8. Neither was released, so both are reconstructions."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.models.layers import Conv, ConvNorm, Dense, Encoder, SqueezeExcite, global_mean
from simid_jax.models.normalisation import BatchNorm
from simid_jax.models.pooling import max_pool
from simid_jax.models.resnet import ResNet, ResNetConfig

_RESNET18 = ResNetConfig(blocks_per_stage=2, widths=(64, 128, 256, 512), squeeze_excite=False)


class MultiScaleCNN(Encoder):
    """WiAi-ID: parallel convolutions of widths 1, 5 and 7, then four plain blocks."""

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        def block(inputs: int, width: int, taps: int) -> ConvNorm:
            return ConvNorm(Conv(inputs, width, (taps,), rngs=rngs), BatchNorm(width), jax.nn.relu)

        self.branches = nnx.List([block(channels, 32, taps) for taps in (1, 5, 7)])
        self.blocks = nnx.List(
            [block(96, 128, 3), block(128, 128, 3), block(128, 256, 3), block(256, 256, 3)]
        )
        self.features = 256

    def __call__(
        self, x: Float[Array, "batch time channels"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch 256"]:
        x = jnp.concatenate([branch(x) for branch in self.branches], axis=-1)
        for block in self.blocks:
            x = block(max_pool(x, 3, 2))
        return global_mean(x)


class DualAttention(Encoder):
    """WiDual: a ResNet18 whose feature map is gated over time and over channels, then joined."""

    reads_decimated = True

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        self.trunk = ResNet(channels, _RESNET18, rngs=rngs)
        width = self.trunk.features
        self.time_gate = Conv(width, 1, (3,), bias=True, rngs=rngs)
        self.channel_gate = SqueezeExcite(Dense(width, 32, rngs=rngs), Dense(32, width, rngs=rngs))
        self.features = 2 * width

    def __call__(
        self, x: Float[Array, "batch time channels"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch 1024"]:
        y = self.trunk.feature_map(x)
        gated = (y * jax.nn.sigmoid(self.time_gate(y)), self.channel_gate(y))
        return jnp.concatenate([global_mean(part) for part in gated], axis=-1)
