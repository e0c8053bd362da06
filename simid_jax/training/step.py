"""The training step as pure functions: many steps in one compiled program."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float

from simid_jax import devices
from simid_jax.data.table import Table
from simid_jax.methods.base import Batch, Method
from simid_jax.models.layers import configure
from simid_jax.training.optimisers import optimiser
from simid_jax.training.recipes import Recipe


class State(NamedTuple):
    params: Any
    statistics: Any
    optimiser: Any


class Step:
    """Step n's batch and dropout depend only on the seed and n, so a resumed run repeats exactly."""

    def __init__(self, model: Method, recipe: Recipe, table: Table, mesh: Mesh, platform: str):
        model = nnx.clone(model)
        model.train()
        configure(model, recipe.precision, platform)
        self.graph, *self._initial = nnx.split(model, nnx.Param, ...)
        self._sampler, self._sampling = model.sampler(table, recipe.sampling), recipe.sampling
        self._optimiser, self._mesh = optimiser(recipe), mesh

    def initial_state(self) -> State:
        params, statistics = self._initial
        return State(params, statistics, self._optimiser.init(params))

    def sample(self, seed: Array, step: Array) -> Batch:
        return self._sampler(jax.random.fold_in(jax.random.key(seed), 2 * step))

    def update(
        self, state: State, signals: Array, batch: Batch, seed: Array, step: Array
    ) -> tuple[State, Float[Array, ""]]:
        # Uneven shares are allowed here, and batch norm still sees the whole batch.
        signals = jax.lax.with_sharding_constraint(
            signals[: len(batch.rows)], devices.divided(self._mesh)
        )
        key = jax.random.fold_in(jax.random.key(seed), 2 * step + 1)

        def objective(params: Any) -> tuple[Array, Any]:
            model = nnx.merge(self.graph, params, state.statistics, copy=True)
            loss = model.loss(signals, batch.targets, self._sampling, key)
            return loss, nnx.state(model, nnx.Not(nnx.Param))

        (loss, statistics), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
        updates, optimiser_state = self._optimiser.update(grads, state.optimiser, state.params)
        return State(optax.apply_updates(state.params, updates), statistics, optimiser_state), loss

    def many(
        self, state: State, data: Array, seed: Array, start: Array, stop: Array
    ) -> tuple[State, Float[Array, ""]]:
        """Steps `start` to `stop` on data that is on the device, and their summed loss.

        The bounds are arguments, so no number of steps compiles again.
        """

        def one(step: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            batch = self.sample(seed, step)
            signals = data.at[batch.rows].get(mode="promise_in_bounds")
            state, loss = self.update(carry[0], signals, batch, seed, step)
            return state, carry[1] + loss

        return jax.lax.fori_loop(start, stop, one, (state, jnp.zeros(())))
