"""Wi-PER81's signature generator: an image backbone and two linear layers."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.models.layers import Dense, Encoder, dropout, subkey


class SignatureNetwork(Encoder):
    """`map_shape` is the height, width and channels that the backbone gives for a heatmap."""

    features = 256

    def __init__(
        self,
        backbone: Callable[[Array, PRNGKeyArray | None], Array],
        map_shape: tuple[int, int, int],
        dropout_rate: float = 0.5,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        self.backbone, self.map_shape, self.dropout_rate = backbone, map_shape, dropout_rate
        # Its rows are in channels-last order, which saves transposing every feature map.
        self.first = Dense(math.prod(map_shape), self.features, rngs=rngs)
        self.second = Dense(self.features, self.features, rngs=rngs)

    def __call__(
        self, x: Float[Array, "batch 128 172 3"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch 256"]:
        x = self.backbone(x, subkey(key, 0)).reshape(x.shape[0], -1)
        for index, layer in enumerate((self.first, self.second), start=1):
            x = dropout(jax.nn.relu(layer(x)), self.dropout_rate, subkey(key, index))
        return x.astype(jnp.float32)
