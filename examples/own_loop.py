"""Our episodes and evaluators around a training loop of your own, on simulated data.

python examples/own_loop.py
"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from simid_jax.data import EpisodePool, Table, draw_episode
from simid_jax.data.simulator import Simulator
from simid_jax.evaluation import Embedder, evaluate_few_shot
from simid_jax.methods import episode_scores
from simid_jax.models import L2


class Spread(nnx.Module):
    """Filters what moves in a window, and measures how strong each filter's answer is."""

    def __init__(self, channels: int, *, rngs: nnx.Rngs) -> None:
        self.filters = nnx.Conv(channels, 64, kernel_size=3, use_bias=False, rngs=rngs)
        self.projection = nnx.Linear(64, 32, rngs=rngs)

    def __call__(self, windows: jax.Array) -> jax.Array:
        moving = windows - windows.mean(axis=1, keepdims=True)
        return self.projection(jnp.log(self.filters(moving).var(axis=1) + 1e-3))


def train(encoder: nnx.Module, signals: jax.Array, table: Table, steps: int) -> None:
    """Prototypical training. `signals` has one window for each row of `table`."""
    pool = EpisodePool.of(table, shots=2)
    optimiser = nnx.Optimizer(encoder, optax.adam(3e-3), wrt=nnx.Param)

    @nnx.jit
    def step(
        encoder: nnx.Module, optimiser: nnx.Optimizer, signals: jax.Array, key: jax.Array
    ) -> None:
        episode = draw_episode(key, pool, shots=2, queries=24, ways=8)

        def loss(encoder: nnx.Module) -> jax.Array:
            scores = episode_scores(L2(), encoder(signals[episode.rows(pool)]), episode)
            return optax.softmax_cross_entropy_with_integer_labels(scores, episode.label).mean()

        optimiser.update(encoder, nnx.grad(loss)(encoder))

    for key in jax.random.split(jax.random.key(0), steps):
        step(encoder, optimiser, signals, key)


def main() -> tuple[float, float]:
    """The one-shot accuracy on 8 new people, before and after training on 16 others."""
    simulator = Simulator(people=24, actions=2, takes=6, length=64)
    signals, table = simulator.recordings(), simulator.table()
    held_out = table.person.astype(int) > 16
    encoder = Spread(signals.shape[-1], rngs=nnx.Rngs(0))

    def accuracy() -> float:
        (result,) = evaluate_few_shot(Embedder(encoder)(signals[held_out]), table[held_out])
        return result["accuracy"]

    before = accuracy()
    train(encoder, jnp.asarray(signals[~held_out]), table[~held_out], steps=200)
    return before, accuracy()


if __name__ == "__main__":
    print("One-shot accuracy on new people: {:.0%} untrained, {:.0%} trained".format(*main()))
