"""An encoder of your own, from stock Flax layers: a small transformer over patches of time.

From this folder:

    simid train --workdir=runs/transformer --imports=transformer --encoder=transformer:Transformer
"""

import jax
import jax.numpy as jnp
from flax import nnx


class Block(nnx.Module):
    """Self-attention and a two-layer network, each after a layer norm and beside a shortcut."""

    def __init__(self, width: int, heads: int, dropout: float, *, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            heads, width, dropout_rate=dropout, decode=False, rngs=rngs
        )
        self.network = nnx.Sequential(
            nnx.LayerNorm(width, rngs=rngs),
            nnx.Linear(width, 2 * width, rngs=rngs),
            nnx.relu,
            nnx.Linear(2 * width, width, rngs=rngs),
            nnx.Dropout(dropout, rngs=rngs),
        )

    def __call__(self, tokens: jax.Array) -> jax.Array:
        tokens += self.attention(self.attention_norm(tokens))
        return tokens + self.network(tokens)


def positions(count: int, width: int) -> jax.Array:
    """[count, width]: sines and cosines of each token's place, so any length of window works."""
    angles = jnp.arange(count)[:, None] / 100 ** jnp.linspace(0, 1, width)
    return jnp.where(jnp.arange(width) % 2 == 0, jnp.sin(angles), jnp.cos(angles))


class Transformer(nnx.Module):
    """Maps [batch, time, channels] to [batch, width]. Its keyword defaults are its settings."""

    def __init__(
        self,
        channels: int,
        *,
        rngs: nnx.Rngs,
        width: int = 48,
        depth: int = 2,
        heads: int = 2,
        patch: int = 10,
        dropout: float = 0.1,
    ) -> None:
        # Amplitudes are large and vary little, which the fast variance would round away.
        self.standardise = nnx.BatchNorm(channels, momentum=0.9, use_fast_variance=False, rngs=rngs)
        self.patches = nnx.Conv(channels, width, kernel_size=patch, strides=patch, rngs=rngs)
        self.blocks = nnx.Sequential(
            *(Block(width, heads, dropout, rngs=rngs) for _ in range(depth))
        )
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, windows: jax.Array) -> jax.Array:
        tokens = self.patches(self.standardise(windows))
        tokens += positions(*tokens.shape[1:])
        return self.norm(self.blocks(tokens)).mean(axis=1)
