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
from typing import Any, TypeVar

from simid_jax.captures.capture import MOST_BYTES
from simid_jax.errors import InputError

Result = TypeVar("Result")
_MOST_MEMORY = 8 * MOST_BYTES
_SECONDS, _SECONDS_A_MEGABYTE = 20, 2
_ENVIRONMENT = {"HDF5_PLUGIN_PRELOAD": "::", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

_lock = threading.Lock()
_workers: dict[int, subprocess.Popen[bytes]] = {}  # By our process id, since a fork needs its own.


def isolated(kind: str, parse: Callable[..., Result], content: bytes, *arguments: Any) -> Result:
    """`parse(content, *arguments)`. Any failure is reported as a damaged file of that `kind`."""
    with _lock:
        worker = _worker()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump((parse, content, arguments), worker.stdin, pickle.HIGHEST_PROTOCOL)
            worker.stdin.flush()
            result, error = pickle.load(worker.stdout)
        except (EOFError, OSError, pickle.UnpicklingError) as failure:
            _stop()
            raise InputError(f"it is a damaged {kind} file: its reader did not finish") from failure
        except BaseException:
            _stop()
            raise
        if isinstance(error, str):
            _stop()  # The library may have been left in a bad state.
            raise InputError(f"it is a damaged {kind} file: {error}")
    if error:
        raise error
    return result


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
    worker = _workers.get(os.getpid())
    if worker is None or worker.poll() is not None:
        _stop()
        worker = _workers[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        )
    return worker


@atexit.register
def _stop() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with contextlib.suppress(OSError), worker:
            worker.kill()
