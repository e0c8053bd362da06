"""What the conventional systems share: they train as classifiers of the training people."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Int, PRNGKeyArray

from simid_jax.data.table import Table, number
from simid_jax.methods.base import Batch, Method, ModelConfig, Sampler, Sampling
from simid_jax.models.layers import Dense


class Labels(NamedTuple):
    person: Int[Array, " batch"]
    action: Int[Array, " batch"]


def cross_entropy(logits: Array, labels: Array) -> Array:
    logits = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class Head(nnx.Module):
    """Linear layers of these widths, with ReLU between them."""

    def __init__(self, *widths: int, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List(
            [Dense(widths[at], widths[at + 1], rngs=rngs) for at in range(len(widths) - 1)]
        )

    def __call__(self, x: Array) -> Array:
        for index, layer in enumerate(self.layers):
            x = layer(jax.nn.relu(x) if index else x)
        return x


class Classifier(Method):
    """Tested by fine-tuning the identity head on a few recordings of each test person."""

    hidden_widths: tuple[int, ...] = ()

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.identity = Head(self.encoder.features, *self.hidden_widths, config.people, rngs=rngs)

    def sampler(self, table: Table, sampling: Sampling) -> Sampler:
        person, action = number(table.person), number(table.action)

        def sample(key: PRNGKeyArray) -> Batch:
            rows = jax.random.randint(key, (sampling.batch_size,), 0, len(table))
            return Batch(rows, Labels(jnp.asarray(person)[rows], jnp.asarray(action)[rows]))

        return sample

    def loss(self, signals: Array, targets: Labels, sampling: Sampling, key: PRNGKeyArray) -> Array:
        features = self(signals, key)
        identity_loss = cross_entropy(self.identity(features), targets.person)
        return identity_loss + self.action_loss(features, targets.action)

    def action_loss(self, features: Array, action: Array) -> Array | float:
        return 0.0
