"""Reads a table's recordings, each on one process, and tells every process what was found."""

from typing import Any, NamedTuple

import jax
import numpy as np

from simid_jax import devices
from simid_jax.data.table import ELSEWHERE, GALLERY, Table, number
from simid_jax.inputs import Pipeline
from simid_jax.runs.recordings import WindowBuffer
from simid_jax.runs.sources import Source
from simid_jax.sharing import SharedWindows
from simid_jax.spilling import most_bytes_in_memory
from simid_jax.storage import Seen

_REPEATS = "repeating another recording"


class Read(NamedTuple):
    """All of a recording but its windows."""

    reason: str
    """Why it is left out, if it is. The other fields then mean nothing."""
    starts: np.ndarray = np.zeros(0)
    static: np.ndarray = np.zeros(0)
    digest: int = 0
    marks: np.ndarray = np.zeros(0)
    learned: bool = False


def read_in_shares(
    source: Source,
    pipeline: Pipeline,
    table: Table,
    learned: np.ndarray,
    seen: Seen,
    memory_gb: float | None,
) -> tuple[list[Read], Any]:
    """An entry for each row, and the windows of those that are kept.

    Captures are dealt out in turn, so that any few people or actions are spread evenly too.
    """
    holder = number(table.row) % jax.process_count()
    mine = holder == jax.process_index()
    own, signals = _read(source, pipeline, table[mine], learned[mine], seen, memory_gb)
    if jax.process_count() == 1:
        return own, signals
    shares = [iter(share) for share in devices.from_every_process(own)]
    read = [next(shares[process]) for process in holder]
    counts, digests = [len(one.starts) for one in read], set()
    for index, one in enumerate(read):
        if not one.reason:
            read[index] = Read(_REPEATS) if one.digest in digests else one
            digests.add(one.digest)
    holder, place = holder.repeat(counts), np.zeros(sum(counts), int)
    for process in range(jax.process_count()):
        place[holder == process] = np.arange((holder == process).sum())
    kept = np.repeat([not one.reason for one in read], counts)
    return read, SharedWindows(signals, holder[kept], place[kept])


def _read(
    source: Source,
    pipeline: Pipeline,
    table: Table,
    learned: np.ndarray,
    seen: Seen,
    memory_gb: float | None,
) -> tuple[list[Read], Any]:
    signals = WindowBuffer(
        len(table), pipeline.preprocessing.shape, most_bytes_in_memory(memory_gb)
    )
    read, digests = [], set()
    for index, found in enumerate(source.windows(pipeline, table) if len(table) else ()):
        if found is None:
            read.append(Read("being too short between gaps"))
            continue
        windows, fingerprint = found
        is_learned = bool(learned[index]) or fingerprint.is_among(seen.marks)
        if is_learned and table.role[index] not in (GALLERY, ELSEWHERE):
            read.append(Read("as the run trained on the same packets"))
        elif fingerprint.digest in digests:
            read.append(Read(_REPEATS))
        else:
            digests.add(digest := fingerprint.digest)
            signals.add(windows.signals)
            marks = fingerprint.marks().copy()  # A view would keep all of its runs.
            read.append(Read("", windows.starts, windows.static, digest, marks, is_learned))
    return read, signals.filled()
