"""Many runs as one compiled program. Each device has its own, and nothing passes between them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from simid_jax import devices
from simid_jax.data.table import Table
from simid_jax.methods.base import Method
from simid_jax.methods.recipe import Recipe
from simid_jax.training.step import Numbers, State, Step
from simid_jax.training.trainer import may_loop

_SHARE_OF_MEMORY = 0.8
# Beyond this the kernels are no longer small, and a kill or a divergence wastes more.
_MOST_ON_A_DEVICE = 32


def stack_size(runs: int, most_on_a_device: int, device_count: int) -> int:
    """The size of the fewest equal stacks that hold the runs, so that one program serves them all."""
    stacks = math.ceil(runs / (max(1, most_on_a_device) * device_count))
    return math.ceil(runs / stacks / device_count) * device_count


def runs_that_fit(device_bytes: int, data_bytes: int, run_bytes: int) -> int:
    """How many runs one device can hold beside its copy of the data."""
    room = _SHARE_OF_MEMORY * device_bytes - data_bytes
    return int(np.clip(room // max(run_bytes, 1), 1, _MOST_ON_A_DEVICE))


class Stack:
    """Trains runs that differ only in their `Numbers` and their weights. It works as `Trainer` does."""

    def __init__(
        self,
        model: Method,
        recipe: Recipe,
        signals: Float[np.ndarray, "recordings time channels"],
        table: Table,
        runs: int,
        on_each_device: int | None = None,
    ) -> None:
        self.recipe, self.steps_done = recipe, 0
        self.step = Step(model, recipe, table, None, devices.platform())
        self._data, self._loops = devices.replicate(signals[:]), may_loop(model)
        self._program = self.program(self.step, self._loops)
        most = on_each_device or self._most_on_a_device(runs, signals.nbytes)
        self.size = stack_size(runs, most, jax.device_count())

    @staticmethod
    def program(step: Step, loops: bool = True) -> Any:
        """From stacked states, the data, stacked numbers and two step counts, to states and losses."""

        def one_run(*arguments: Any) -> tuple[State, Array]:
            return step.many(*arguments) if loops else step.one(*arguments[:-1])

        def on_a_device(states: State, data: Array, numbers: Numbers, *bounds: Array) -> Any:
            if len(numbers.seed) > 1:
                return jax.vmap(lambda s, n: one_run(s, data, n, *bounds))(states, numbers)
            # Under `vmap`, even a single run's convolutions would become grouped ones.
            state, own = jax.tree.map(lambda leaf: leaf[0], (states, numbers))
            return jax.tree.map(lambda leaf: leaf[None], one_run(state, data, own, *bounds))

        divided, whole = devices.divided().spec, devices.whole().spec
        on_all = jax.shard_map(
            on_a_device,
            mesh=devices.mesh(),
            in_specs=(divided, whole, divided, whole, whole),
            out_specs=divided,
            check_vma=False,
        )
        return jax.jit(on_all, donate_argnums=0, compiler_options=devices.compiler_options())

    def start(self, states: Sequence[State], recipes: Sequence[Recipe], steps_done: int) -> None:
        """Takes up to `size` runs that have all done as many steps. Copies fill the spare places."""
        self._runs, self.steps_done = len(states), steps_done
        self._states = _stacked(states, self.size)
        self._numbers = _stacked([Numbers.of(recipe) for recipe in recipes], self.size)

    def advance_each(self, steps: int) -> Float[np.ndarray, " runs"]:
        """Takes that many steps, and returns each run's mean loss."""
        start, stop, total = self.steps_done, self.steps_done + steps, 0.0
        for first in [start] if self._loops else range(start, stop):
            bounds = np.int32(first), np.int32(stop)
            self._states, losses = self._program(self._states, self._data, self._numbers, *bounds)
            total += devices.gather(losses)
        self.steps_done = stop
        return np.asarray(total)[: self._runs] / steps

    def states(self) -> list[State]:
        """Each run's state, on every host."""
        whole = devices.to_host(jax.tree.map(devices.gather, self._states))
        return [jax.tree.map(lambda leaf, at=at: leaf[at, ...], whole) for at in range(self._runs)]

    def _most_on_a_device(self, runs: int, data_bytes: int) -> int:
        """A CPU's cores are kept busy by one run, and its stacked convolutions are slower."""
        if not (memory := devices.memory_bytes()) or runs <= jax.device_count():
            return 1

        def one_each(leaf: Any) -> jax.ShapeDtypeStruct:
            shape = (jax.device_count(), *leaf.shape)
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=devices.divided())

        shapes = jax.eval_shape(lambda: (self.step.initial_state(), Numbers.of(self.recipe)))
        states, numbers = jax.tree.map(one_each, shapes)
        lowered = self._program.lower(states, self._data, numbers, np.int32(0), np.int32(0))
        used = lowered.compile().memory_analysis()
        most = runs_that_fit(
            memory, data_bytes, used.temp_size_in_bytes + 2 * used.output_size_in_bytes
        )
        return -devices.largest(-most)[0]


def _stacked(trees: Sequence[Any], size: int) -> Any:
    return jax.tree.map(lambda *leaves: devices.shard(np.stack(leaves), size), *trees)
