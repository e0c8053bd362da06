"""The one training loop: resume, step, validate, save, and stop cleanly when told to."""

import contextlib
import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from etils import epath

from simid_jax import devices
from simid_jax.errors import InputError
from simid_jax.methods.base import Method
from simid_jax.options import RuntimeOptions
from simid_jax.training.checkpoints import Checkpoints
from simid_jax.training.log import TrainingLog, read_history
from simid_jax.training.step import State
from simid_jax.training.trainer import Trainer

Validator = Callable[[Method], Mapping[str, Any]]
"""From a model to its validation figures, which include `rank1` and `map`."""

_SECONDS_PER_CALL = 4.0
_LOG_ENTRIES = 100
_PROFILED_STEPS = 3

_log = logging.getLogger(__name__)


class Interrupted(SystemExit):
    """Training saved its state on a signal. The exit status is 128 plus the signal's number."""


class _Best(NamedTuple):
    """The weights with the highest validation Rank-1, and among equals the highest mAP."""

    figures: np.ndarray
    state: State


@contextlib.contextmanager
def _catching_signals() -> Iterator[list[int]]:
    caught: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = [signal.signal(number, lambda number, _: caught.append(number)) for number in numbers]
    try:
        yield caught
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)


def advance_in_calls(trainer: Trainer, boundary: int | None = None) -> Iterator[float]:
    """Trains to the end in calls of about four seconds, and yields each call's mean loss.

    No call runs past a multiple of `boundary`. How steps fall into calls does not change them.
    """
    total, steps = trainer.recipe.steps, 1
    boundary, longest = boundary or total, max(total // _LOG_ENTRIES, min(10, total // 10), 1)
    while (done := trainer.steps_done) < total:
        steps = min(steps, longest, total - done, boundary - done % boundary)
        started = time.perf_counter()
        loss = trainer.advance(steps)
        if not math.isfinite(loss):
            raise _diverged(trainer)
        (steps,) = devices.largest(
            1 + int(_SECONDS_PER_CALL * steps / (time.perf_counter() - started))
        )
        yield loss


def _diverged(trainer: Trainer) -> InputError:
    return InputError(
        f"the loss stopped being finite by step {trainer.steps_done}; the last good checkpoint is "
        "kept. Try a lower --learning_rate in a new --workdir"
    )


def train(
    trainer: Trainer,
    workdir: epath.Path,
    runtime: RuntimeOptions,
    validator: Validator | None = None,
    earlier: epath.Path | None = None,
) -> Method:
    """Returns the last model or, with a validator, the best.

    Until `workdir` has a checkpoint, it continues from those in `earlier`, which it leaves alone.
    """
    checkpoints, total = Checkpoints(workdir / "checkpoints"), trainer.recipe.steps
    every = trainer.recipe.validate_every if validator else None
    best = _Best(np.full(2, -1.0), _weights(trainer)) if every else None
    origin = earlier if earlier and not checkpoints.steps() else workdir
    if restored := Checkpoints(origin / "checkpoints").restore(
        {"state": trainer.state, "best": best}
    ):
        step, stored = restored
        trainer.restore(stored["state"], step)
        best = stored["best"]
        _log.info("Resuming from step %d.", step)

    with contextlib.ExitStack() as stack:
        log = None
        if devices.is_lead():
            log = TrainingLog(
                workdir / "log", read_history(origin / "log"), trainer.steps_done, total
            )
            stack.callback(log.close)
        caught, saved_at = stack.enter_context(_catching_signals()), time.monotonic()
        if runtime.profile:
            _profile(trainer, workdir / "log")
        for loss in advance_in_calls(trainer, every):
            step, figures = trainer.steps_done, {"loss": loss}
            if validator and best and every and (step % every == 0 or step == total):
                ranks = validator(trainer.model())
                figures |= {f"validation_{name}": value for name, value in ranks.items()}
                if (ranks["rank1"], ranks["map"]) > tuple(best.figures):
                    best = _Best(np.array([ranks["rank1"], ranks["map"]]), _weights(trainer))
            if log:
                log.record(step, figures)
            overdue = time.monotonic() - saved_at >= runtime.checkpoint_seconds
            signal_number, due = devices.largest(max(caught, default=0), overdue or step == total)
            if signal_number or due:
                state = devices.to_host(trainer.state)
                if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state[:2])):
                    raise _diverged(trainer)
                if log:
                    log.flush()
                checkpoints.save(step, {"state": state, "best": best})
                saved_at = time.monotonic()
            if signal_number:
                _log.warning("Saved step %d. The same command resumes.", step)
                raise Interrupted(128 + signal_number)
    if caught:  # It came during the last save.
        raise Interrupted(128 + max(caught))
    return trainer.model(best.state if best else None)


def _weights(trainer: Trainer) -> State:
    return devices.to_host(trainer.state._replace(optimiser=None))


def _profile(trainer: Trainer, directory: epath.Path) -> None:
    """Traces a few compiled steps, then puts the state back."""
    state, step = devices.to_host(trainer.state), trainer.steps_done
    trainer.advance(1)
    with jax.profiler.trace(str(directory), create_perfetto_trace=True):
        trainer.advance(_PROFILED_STEPS)
    trainer.restore(state, step)
