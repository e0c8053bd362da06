"""An encoder of your own, from stock Flax layers: a strided convolution and a GRU.

From this folder:

    simid train --workdir=runs/gru --imports=gru --encoder=gru:Gru --set=encoder.width=96
"""

import jax
from flax import nnx


class Gru(nnx.Module):
    """Maps [batch, time, channels] to [batch, features]. Its keyword defaults are its settings."""

    def __init__(
        self,
        channels: int,
        *,
        rngs: nnx.Rngs,
        width: int = 64,
        stride: int = 4,
        features: int = 64,
        dropout: float = 0.1,
    ) -> None:
        # Amplitudes are large and vary little, which the fast variance would round away.
        self.standardise = nnx.BatchNorm(channels, momentum=0.9, use_fast_variance=False, rngs=rngs)
        self.shorten = nnx.Conv(channels, width, kernel_size=stride, strides=stride, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.recurrence = nnx.RNN(nnx.GRUCell(width, width, rngs=rngs))
        self.projection = nnx.Linear(width, features, rngs=rngs)

    def __call__(self, windows: jax.Array) -> jax.Array:
        steps = self.dropout(nnx.relu(self.shorten(self.standardise(windows))))
        return self.projection(self.recurrence(steps).mean(axis=1))
