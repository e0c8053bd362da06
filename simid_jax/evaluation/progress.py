"""Long work in short device calls, so that it shows progress and Ctrl-C is heard between them."""

import time
from collections.abc import Iterator

from tqdm import tqdm

from simid_jax import devices

_QUIET_SECONDS = 2.0
_MICROSECONDS_PER_CALL = 250_000
_FASTEST_GROWTH = 16


def _bar(task: str, total: int) -> tqdm:
    return tqdm(
        desc=task,
        total=total,
        unit="",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        mininterval=1,
        leave=False,
        disable=not devices.is_lead(),
    )


def even_spans(task: str, total: int, size: int) -> Iterator[slice]:
    """Cuts `total` items into spans of `size`, of which the last may be shorter."""
    if total <= size:  # Making a bar would delay a single identification.
        yield slice(0, total)
        return
    with _bar(task, total) as bar:
        for start in range(0, total, size):
            stop = min(start + size, total)
            yield slice(start, stop)
            bar.update(stop - start)


def timed_spans(task: str, total: int, unit: int) -> Iterator[slice]:
    """Cuts `total` items into multiples of `unit` that each take about a quarter of a second.

    The caller waits for one span's work before it asks for the next. All processes cut alike.
    """
    start, units = 0, 1
    with _bar(task, total) as bar:
        while start < total:
            stop, began = min(start + units * unit, total), time.perf_counter()
            yield slice(start, stop)
            (microseconds,) = devices.largest(int(1e6 * min(time.perf_counter() - began, 60)) + 1)
            units = max(1, int(units * min(_FASTEST_GROWTH, _MICROSECONDS_PER_CALL / microseconds)))
            bar.update(stop - start)
            start = stop
