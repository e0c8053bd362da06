"""A model in training: its state on the devices, and its data wherever that fits."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Float

from simid_jax import devices
from simid_jax.data.table import Table, number, rank_within
from simid_jax.methods.base import Method
from simid_jax.methods.recipe import Recipe
from simid_jax.models.encoders.base import Encoder
from simid_jax.sharing import SharedWindows, shard_rows
from simid_jax.training.step import Numbers, State, Step

_SHARE_OF_MEMORY_FOR_DATA = 0.5
_MOST_FITTED_VALUES = 2**26
_FEWEST_TAKES_FITTED = 8


def choose_placement(data_bytes: int, device_bytes: int | None, device_count: int) -> str:
    """`device_bytes` is None for a CPU, whose devices share the host's memory."""
    if device_bytes is None:
        return "replicated" if device_count == 1 else "sharded"
    room = _SHARE_OF_MEMORY_FOR_DATA * device_bytes
    if data_bytes <= room:
        return "replicated"
    return "sharded" if data_bytes <= room * device_count else "streamed"


def fit_statistics(
    model: Method, signals: np.ndarray, table: Table, final: Method | None = None
) -> None:
    """Fits the encoder's closed-form parts, on a sample of whole cells where the data is large.

    `final` is the model that this one is a calibration fold of.
    """
    if not isinstance(model.encoder, Encoder) or type(model.encoder).fit is Encoder.fit:
        return
    cells = table.cells()
    # Whole groups where there are several, so that their people can be compared.
    random, groups = np.random.default_rng(0), table.groups()
    shuffled = number(random.permutation(groups.max() + 1)[groups], cells)
    sessions = number(table.session) if table.has_sessions else np.zeros(len(table), int)
    size = (model.config.shapes.full_length or signals.shape[1]) * signals.shape[2]
    most = np.clip(_MOST_FITTED_VALUES // size, 256, 4096)
    # A few takes of every sitting say more about sessions than all takes of a few.
    is_late = rank_within(number(cells, sessions), np.arange(len(table))) * sessions.any()
    is_late = is_late >= max(_FEWEST_TAKES_FITTED, most // (number(cells, sessions).max() + 1))
    rows = np.lexsort((shuffled, is_late))[:most]
    x = model.inputs(jax.device_put(signals[rows]))
    fit = functools.partial(model.encoder.fit_like, final.encoder) if final else model.encoder.fit
    fit(x, shuffled[rows], groups[rows], sessions[rows])


def may_loop(model: Method) -> bool:
    """Whether steps go in one program. There, a CPU's own convolutions have far slower gradients."""
    layers = (layer for _, layer in nnx.iter_modules(model))
    is_stock = any(isinstance(layer, nnx.Conv | nnx.ConvTranspose) for layer in layers)
    return not devices.on_cpu() or (isinstance(model.encoder, Encoder) and not is_stock)


class Trainer:
    """Trains one model on plain arrays, on all devices. Every process passes the same arguments."""

    size = 1
    """How many runs it trains at once."""

    def __init__(
        self,
        model: Method,
        recipe: Recipe,
        signals: Float[np.ndarray, "recordings time channels"],
        table: Table,
        placement: str | None = None,
    ) -> None:
        memory = devices.memory_bytes()
        self.placement = placement or choose_placement(signals.nbytes, memory, jax.device_count())
        self.recipe, self.steps_done = recipe, 0
        self.step = Step(model, recipe, table, devices.mesh(), devices.platform())
        self._loops = may_loop(model)
        self.start([self.step.state_of(model)], [recipe], 0)

        whole = devices.whole()
        self._sample = jax.jit(self.step.sample, out_shardings=whole)
        tuning = devices.compiler_options()
        self._update, self._one, self._many = (
            jax.jit(program, donate_argnums=0, out_shardings=whole, compiler_options=tuning)
            for program in (self.step.update, self.step.one, self.step.many)
        )
        self._data: Any = signals
        if self.placement == "replicated":
            self._data = devices.replicate(signals[:])
        elif self.placement == "sharded":
            held = self._data
            self._data = (
                held.scattered() if isinstance(held, SharedWindows) else devices.shard(held)
            )

    def start(self, states: Sequence[State], recipes: Sequence[Recipe], steps_done: int) -> None:
        """Takes up a run after `steps_done` steps. Its recipe may differ in its `Numbers`."""
        (state,), (recipe,) = states, recipes
        self.state: State = devices.replicate(devices.to_host(state))
        self._numbers, self.steps_done = Numbers.of(recipe), steps_done

    def states(self) -> list[State]:
        """A copy of the run's state on the host."""
        return [devices.to_host(self.state)]

    def advance_each(self, steps: int) -> np.ndarray:
        """`advance`, as a stack of one run gives it."""
        return np.array([self.advance(steps)])

    def advance(self, steps: int) -> float:
        """Takes that many steps and returns their mean loss. Only then does the host wait."""
        start, stop = self.steps_done, self.steps_done + steps
        if self.placement == "streamed":
            total = self._stream(start, stop)
        elif not self._loops:
            total = sum(self._take_one(step) for step in range(start, stop))
        else:
            bounds = np.int32(start), np.int32(stop)
            self.state, total = self._many(self.state, self._data, self._numbers, *bounds)
        self.steps_done = stop
        return float(total) / steps

    def working_bytes(self) -> int:
        """The scratch memory of the compiled step, beyond the data and the state."""
        lowered = self._many.lower(self.state, self._data, self._numbers, np.int32(0), np.int32(0))
        analysis: Any = lowered.compile().memory_analysis()
        return int(analysis.temp_size_in_bytes)

    def _take_one(self, step: int) -> float:
        self.state, loss = self._one(self.state, self._data, self._numbers, np.int32(step))
        return float(loss)

    def _stream(self, start: int, stop: int) -> float:
        """The host gathers each batch while the device works on the one before."""
        losses = []
        batch = self._sample(self._numbers.seed, np.int32(start))
        for step in range(start, stop):
            upcoming = self._sample(self._numbers.seed, np.int32(step + 1))
            signals = shard_rows(self._data, np.asarray(batch.rows))
            self.state, loss = self._update(
                self.state, signals, batch, self._numbers, np.int32(step)
            )
            losses.append(loss)
            jax.block_until_ready(losses[-2:-1])  # Or waiting batches would fill the memory.
            batch = upcoming
        return sum(map(float, losses))

    def model(self) -> Method:
        """A copy of the model as it stands."""
        params, statistics, _ = self.state
        return self.step.model(*devices.to_host((params, statistics)))
