"""Runs a parser in a second process, which is kept for the next file.

The C code of HDF5 and of SciPy's MATLAB reader can crash, loop or take all memory on a damaged file.
"""

import atexit
import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from simid_jax.captures.capture import MOST_BYTES
from simid_jax.errors import InputError

Result = TypeVar("Result")
_MOST_MEMORY = 8 * MOST_BYTES
_SECONDS, _SECONDS_A_MEGABYTE = 10, 2
_ENVIRONMENT = {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[bytes]] = {}  # By our process id, since a fork needs its own.


def isolated(kind: str, parse: Callable[..., Result], content: bytes, *arguments: Any) -> Result:
    """`parse(content, *arguments)`. Any failure is reported as a damaged file of that `kind`."""
    with _lock:
        # An earlier file may have left the process in a bad state, which is not this one's fault.
        was_used = os.getpid() in _workers
        answer = _asked(parse, content, arguments)
        if not answer and was_used:
            answer = _asked(parse, content, arguments)
    result, error = answer or (None, "its reader did not finish")
    if isinstance(error, str):
        raise InputError(f"it is a damaged {kind} file: {error}")
    if error:
        raise error
    return cast(Result, result)


def _asked(*question: Any) -> tuple[Any, Exception | str | None] | None:
    """None if the process ends first."""
    worker = _worker()
    assert worker.stdin and worker.stdout
    try:
        pickle.dump(question, worker.stdin, pickle.HIGHEST_PROTOCOL)
        worker.stdin.flush()
        return pickle.load(worker.stdout)
    except (EOFError, OSError, pickle.UnpicklingError):
        _stop()
        return None
    except BaseException:
        _stop()
        raise


def serve() -> None:
    """The second process. It ends when the first closes its input."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, _MOST_MEMORY)):
        with contextlib.suppress(ValueError, OSError):  # It may be lower already.
            resource.setrlimit(limit, (most, most))
    with contextlib.suppress(EOFError):
        while True:
            pickle.dump(_answer(*pickle.load(sys.stdin.buffer)), answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()


def _answer(parse: Callable[..., Any], content: bytes, arguments: tuple[Any, ...]) -> Any:
    signal.setitimer(signal.ITIMER_PROF, _SECONDS + _SECONDS_A_MEGABYTE * len(content) / 1e6)
    try:
        return parse(content, *arguments), None
    except (InputError, ImportError) as error:
        return None, error
    except Exception as error:  # These libraries raise a dozen types for a damaged file.
        return None, str(error) or type(error).__name__


def _worker() -> subprocess.Popen[bytes]:
    if os.getpid() not in _workers:
        _workers[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
    return _workers[os.getpid()]


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with contextlib.suppress(OSError), worker:
            worker.kill()
