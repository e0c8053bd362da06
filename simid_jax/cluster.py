"""The processes of one job: how they find each other, and how one's failure ends them all."""

import contextlib
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
from jax._src import distributed  # The job's key-value store has no public name.

from simid_jax import devices
from simid_jax.errors import EXPECTED, InputError, one_line
from simid_jax.options import ClusterOptions

_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+")
_FAILURE = "simid/failure"
_POLL_SECONDS = 0.5


def join(options: ClusterOptions) -> None:
    """Call before any other use of JAX. Nothing looks for a cluster unless `options` ask."""
    # That service would swallow SIGTERM. Training saves on the signal by itself.
    jax.config.update("jax_enable_preemption_service", False)
    by_hand = (options.coordinator, options.processes, options.process_id)
    if by_hand == (None, 1, None):
        return
    if any(value is not None for value in by_hand):
        _join_by_hand(*by_hand)
    elif options.detect_cluster:
        try:
            jax.distributed.initialize()
        except ValueError as error:
            raise InputError(
                f"--detect_cluster found no TPU slice or Slurm job: {error}"
            ) from error
    elif not jax.distributed.is_initialized():
        _check_alone()
    if jax.process_count() > 1 and devices.platform() == "gpu":
        # XLA divides a program's autotuning among the processes. One that finds the program in its
        # cache never does its share, and the others wait for it. If each tuned alone, they could
        # order their collectives differently, and wait for each other there.
        jax.config.update("jax_enable_compilation_cache", False)


def _join_by_hand(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    if coordinator is None or processes is None or process_id is None:
        raise InputError("--coordinator, --processes and --process_id go together")
    if not re.fullmatch(r".+:\d+", coordinator):
        raise InputError(f"--coordinator={coordinator} is not HOST:PORT")
    if process_id >= processes:
        raise InputError(f"--process_id={process_id} is outside 0 to {processes - 1}")
    # On process 0, its own name may stand for an address that the others cannot reach. So it listens
    # on all of its addresses, as JAX does by default, unless the job is on this host alone.
    only_address = coordinator if _LOOPBACK.fullmatch(coordinator) else None
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        coordinator_bind_address=only_address,
        cluster_detection_method="deactivate",
    )


def _check_alone() -> None:
    for name in _TASK_COUNTS:
        if (count := int(os.environ.get(name) or 1)) > 1:
            raise InputError(
                f"this is one of {count} tasks (${name}); "
                "add --detect_cluster to join them, or --processes=1 to run alone"
            )
    if (count := jax.process_count()) > 1:  # A TPU's runtime knows its slice by itself.
        raise InputError(f"this is one of {count} hosts of a slice; add --detect_cluster on each")


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """An error within this, on any process, ends every process with its cause and status 1.

    The others may be waiting in a collective, which no exception can interrupt.
    """
    if not jax.distributed.is_initialized():
        yield
        return
    store: Any = distributed.global_state.client
    process = distributed.global_state.process_id
    finished, ending = threading.Event(), threading.Lock()

    def first_failure() -> str | None:
        try:
            return store.key_value_try_get(_FAILURE)
        except jax.errors.JaxRuntimeError:  # There is none, or process 0 has gone.
            return None

    def end(cause: str) -> NoReturn:
        ending.acquire()
        print(f"simid: {cause}", file=sys.stderr, flush=True)
        if process == 0:  # It keeps the store, from which the others have yet to read the cause.
            time.sleep(4 * _POLL_SECONDS)
        os._exit(1)  # An orderly exit would wait for them.

    def watch() -> None:
        while not finished.wait(_POLL_SECONDS):
            if cause := first_failure():
                end(cause)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if earlier := first_failure():  # This error only follows from that one.
            end(earlier)
        if not isinstance(error, (*EXPECTED, KeyboardInterrupt)):
            traceback.print_exc()
        cause = f"process {process}: {one_line(error)}"
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another was first.
            store.key_value_set(_FAILURE, cause)
        end(cause)
    finally:
        finished.set()
        watcher.join()
