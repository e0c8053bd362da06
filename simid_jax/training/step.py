"""The training step as pure functions: many steps in one compiled program."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax import devices
from simid_jax.data.table import Table
from simid_jax.methods.base import Batch, Method
from simid_jax.methods.recipe import Recipe
from simid_jax.models.precision import configure
from simid_jax.models.snapshot import Snapshot
from simid_jax.sharing import Scattered
from simid_jax.training.optimisers import optimiser

# Beyond any index that a loss would fold into the step's key.
_STOCK_STREAMS = 2**31 - 1


class State(NamedTuple):
    """All that a checkpoint holds. Random state is left out, since it follows from the step."""

    params: Any
    statistics: Any
    optimiser: Any


class Numbers(NamedTuple):
    """The fields of a recipe that are arguments of the compiled step, so that runs can share it."""

    seed: Any
    learning_rate: Any
    weight_decay: Any

    @classmethod
    def of(cls, recipe: Recipe) -> "Numbers":
        """A recipe's own."""
        rates = np.float32(recipe.learning_rate), np.float32(recipe.weight_decay)
        return cls(np.int32(recipe.seed), *rates)


class Step:
    """Step n's batch and dropout depend only on the seed and n, so a resumed run repeats exactly.

    A batch is divided among the devices of `mesh`, if there is one.
    """

    def __init__(
        self, model: Method, recipe: Recipe, table: Table, mesh: Mesh | None, platform: str
    ) -> None:
        model = nnx.clone(model)
        model.train()
        configure(model, recipe.precision, platform)
        self._initial = Snapshot.of(model)
        self._sampler, self._sampling = model.sampler(table, recipe.sampling), recipe.sampling
        self._recipe, self._mesh = recipe, mesh
        # Left alone, a TPU multiplies float32 in bfloat16, and a GPU in TF32.
        self._products = "highest" if recipe.precision == "float32" and platform != "cpu" else None

    def initial_state(self) -> State:
        """The model's weights as they were given, and a fresh optimiser."""
        params, statistics = self._initial.params, self._initial.statistics
        return State(params, statistics, optimiser(self._recipe).init(params))

    def state_of(self, model: Method) -> State:
        """The same on the host, for any model of this structure. Every optimiser starts at zero."""
        weights, shapes = Snapshot.of(model), self._state_shapes.optimiser
        fresh = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        return State(devices.to_host(weights.params), devices.to_host(weights.statistics), fresh)

    @functools.cached_property
    def _state_shapes(self) -> State:
        return jax.eval_shape(self.initial_state)

    def model(self, params: Any, statistics: Any, key: PRNGKeyArray | None = None) -> Method:
        """The model in training mode. `key` seeds the streams that stock layers hold."""
        return self._initial.replace(params=params, statistics=statistics).module(key)

    def sample(self, seed: Array, step: Array) -> Batch:
        """The batch of one step."""
        return self._sampler(jax.random.fold_in(jax.random.key(seed), 2 * step))

    def update(
        self, state: State, signals: Array, batch: Batch, numbers: Numbers, step: Array
    ) -> tuple[State, Float[Array, ""]]:
        """One step on a batch's signals, which may have padding after them, and its loss."""
        signals = signals[: len(batch.rows)]
        if self._mesh:  # Uneven shares are allowed, and batch norm still sees the whole batch.
            signals = jax.lax.with_sharding_constraint(signals, devices.divided(self._mesh))
        key = jax.random.fold_in(jax.random.key(numbers.seed), 2 * step + 1)

        def objective(params: Any) -> tuple[Array, Any]:
            model = self.model(params, state.statistics, jax.random.fold_in(key, _STOCK_STREAMS))
            loss = model.loss(signals, batch.targets, self._sampling, key)
            return loss, Snapshot.of(model).statistics

        own = optimiser(dataclasses.replace(self._recipe, **numbers._asdict()))
        with jax.default_matmul_precision(self._products):
            (loss, statistics), grads = jax.value_and_grad(objective, has_aux=True)(state.params)
            updates, optimiser_state = own.update(grads, state.optimiser, state.params)
        return State(optax.apply_updates(state.params, updates), statistics, optimiser_state), loss

    def one(
        self, state: State, data: Array | Scattered, numbers: Numbers, step: Array
    ) -> tuple[State, Float[Array, ""]]:
        """One step on data that is on the device, and its loss."""
        batch = self.sample(numbers.seed, step)
        if isinstance(data, Scattered):
            signals = data.take(batch.rows)
        else:
            signals = data.at[batch.rows].get(mode="promise_in_bounds")
        return self.update(state, signals, batch, numbers, step)

    def many(
        self, state: State, data: Array | Scattered, numbers: Numbers, start: Array, stop: Array
    ) -> tuple[State, Float[Array, ""]]:
        """Steps `start` to `stop` on data that is on the device, and their summed loss.

        The bounds are arguments, so no number of steps compiles again.
        """

        def add_step(step: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
            state, loss = self.one(carry[0], data, numbers, step)
            return state, carry[1] + loss

        return jax.lax.fori_loop(start, stop, add_step, (state, jnp.zeros(())))
