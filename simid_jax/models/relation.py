"""The Relation Network's learned comparison (Sung et al., 2018), as SimID released it."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.models.densenet import DenseNet
from simid_jax.models.initialisers import constant, kaiming_fan_out, normal
from simid_jax.models.layers import Conv, ConvNorm, Dense, Encoder, dropout, subkey
from simid_jax.models.normalisation import BatchNorm
from simid_jax.models.pooling import max_pool
from simid_jax.models.resnet import ResNet
from simid_jax.models.scorers import Present, Scorer

_POSITIONS, _WIDTH = 8, 64
_PAIRS_AT_ONCE = 2**14


def _pooling_matrix(length: int) -> np.ndarray:
    """[8, length]: the means that PyTorch's adaptive average pooling takes."""
    bounds = np.arange(_POSITIONS + 1)[:, None] * length / _POSITIONS
    inside = (np.arange(length) >= np.floor(bounds[:-1])) & (
        np.arange(length) < np.ceil(bounds[1:])
    )
    return (inside / inside.sum(1, keepdims=True)).astype(np.float32)


class RelationEncoder(Encoder):
    """A trunk's feature map, narrowed to 8 positions of 64 channels and flattened."""

    features = _POSITIONS * _WIDTH
    reads_decimated = True

    def __init__(self, trunk: ResNet | DenseNet, *, rngs: nnx.Rngs) -> None:
        self.trunk, self.shortest_input = trunk, trunk.shortest_input
        narrow = Conv(trunk.features, _WIDTH, (1,), rngs=rngs)
        self.narrow = ConvNorm(narrow, BatchNorm(_WIDTH), jax.nn.relu)

    def __call__(self, x: Array, key: PRNGKeyArray | None = None) -> Float[Array, "batch 512"]:
        y = self.narrow(self.trunk.feature_map(x)).astype(jnp.float32)
        return jnp.einsum("pt,btc->bpc", _pooling_matrix(y.shape[1]), y).reshape(-1, self.features)


class RelationScorer(Scorer):
    """Scores in 0 to 1 from a small network on the prototype's and the query's maps, joined."""

    ceiling = 1.0

    def __init__(self, *, rngs: nnx.Rngs) -> None:
        def block(inputs: int) -> ConvNorm:
            conv = Conv(inputs, _WIDTH, (3,), bias=True, init=kaiming_fan_out, rngs=rngs)
            return ConvNorm(conv, BatchNorm(_WIDTH), jax.nn.relu)

        def linear(inputs: int, outputs: int) -> Dense:
            layer = Dense(inputs, outputs, init=normal(0.01), rngs=rngs)
            layer.bias = nnx.Param(constant(1, outputs))
            return layer

        self.first, self.second = block(2 * _WIDTH), block(_WIDTH)
        self.hidden, self.output = linear(_WIDTH, 8), linear(8, 1)

    def compare(
        self, queries: Array, prototypes: Array, present: Present, key: PRNGKeyArray | None
    ) -> Array:
        if not self.first.norm.use_running_average:
            return self._relate(queries, prototypes, key)
        return jax.lax.map(
            lambda query: self._relate(query[None], prototypes, None)[0],
            queries,
            batch_size=max(1, _PAIRS_AT_ONCE // len(prototypes)),
        )

    def _relate(self, queries: Array, prototypes: Array, key: PRNGKeyArray | None) -> Array:
        pairs = jnp.broadcast_arrays(prototypes, queries[:, None])
        x = jnp.concatenate([side.reshape(-1, _POSITIONS, _WIDTH) for side in pairs], axis=-1)
        x = max_pool(dropout(self.first(x), 0.5, subkey(key, 0)), 4, 4)
        x = max_pool(dropout(self.second(x), 0.5, subkey(key, 1)), 2, 2)
        logits = self.output(jax.nn.relu(self.hidden(x[:, 0]))).astype(jnp.float32)
        return jax.nn.sigmoid(logits).reshape(len(queries), len(prototypes))
