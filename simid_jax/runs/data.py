"""What a run reads: a source, a split of it, and the pipeline that its captures go through."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Inexact

from simid_jax.data import omissions
from simid_jax.data.protocols import fit_for_episodes
from simid_jax.data.sessions import testable
from simid_jax.data.table import ELSEWHERE, Split, Table
from simid_jax.errors import InputError
from simid_jax.inputs import Pipeline, Preprocessing
from simid_jax.options import DataOptions
from simid_jax.runs.reading import read_in_shares
from simid_jax.runs.recordings import Recordings
from simid_jax.runs.sources import Source
from simid_jax.runs.sources.arrays import Arrays
from simid_jax.storage import Seen, format1

TESTING = "testing"
_ALONE = "having no second recording or person to compare with"


@dataclasses.dataclass(frozen=True)
class Data:
    """Data that is open and split. `from_arrays` makes it from plain arrays."""

    source: Source
    split: Split
    pipeline: Pipeline

    @classmethod
    def from_arrays(
        cls,
        signals: Inexact[np.ndarray, "recordings time channels"],
        split: Split,
        sample_rate: float | None = None,
        preprocessing: Preprocessing | None = None,
    ) -> Self:
        """Unfiltered recordings in memory, in the order of the table that `split` came from.

        They are amplitudes or complex CSI. A run that is tested on them uses its own preprocessing.
        """
        if np.ndim(signals) != 3:
            raise InputError(
                f"signals has shape {np.shape(signals)}, not [recordings, time, channels]"
            )
        if (last := max([*split.train.row, *split.test.row], default=0)) >= len(signals):
            raise InputError(f"the split has a row {last}, and there are {len(signals)} signals")
        _, length, channels = np.shape(signals)
        source = Arrays(DataOptions(sample_rate=sample_rate), signals)
        preprocessing = preprocessing or Preprocessing.simid(length, channels, sample_rate)
        return cls(source, split, Pipeline(preprocessing, source.reading()))

    def under(self, preprocessing: Preprocessing) -> Self:
        """The same recordings, preprocessed in another way."""
        return dataclasses.replace(self, pipeline=Pipeline(preprocessing, self.pipeline.reading))

    def load(
        self, table: Table, side: str, seen: Seen | None = None, memory_gb: float | None = None
    ) -> Recordings:
        """Reads a table's recordings, without repeats. One that is in `seen` may only be gallery."""
        left_out: list[omissions.Omission] = []

        def leave_out(rows: Table, reason: str) -> None:
            own = rows[rows.role != ELSEWHERE]
            left_out.extend(omissions.omitted(own, f"from {side}, {reason}"))

        def usable_in(rows: Table) -> np.ndarray:
            usable = testable(rows) if side == TESTING else fit_for_episodes(rows, side)
            leave_out(rows[~usable], _ALONE)
            return usable

        table, seen = table[usable_in(table)], seen or Seen()
        learned = self._among_format1_windows(table, seen)
        read, signals = read_in_shares(self.source, self.pipeline, table, learned, seen, memory_gb)
        reasons = np.array([one.reason for one in read])
        if (table.role[reasons == ""] == ELSEWHERE).all():
            raise InputError(f"the run was trained on every recording given for {side}")
        for reason in dict.fromkeys(filter(None, reasons)):
            leave_out(table[reasons == reason], reason)
        kept = [one for one in read if not one.reason]
        recordings = Recordings(
            signals=signals,
            starts=np.concatenate([one.starts for one in kept]),
            owner=np.arange(len(kept)).repeat([len(one.starts) for one in kept]),
            table=table[reasons == ""],
            static=np.stack([one.static for one in kept]),
            digests=np.array([one.digest for one in kept], np.uint64),
            learned=np.array([one.learned for one in kept]),
            marks=[one.marks for one in kept],
        )
        if not (usable := usable_in(recordings.table)).all():
            recordings = recordings.where(usable)
        omissions.report(left_out, recordings.table.people, side)
        return dataclasses.replace(recordings, left_out=left_out)

    def static(self, recordings: Recordings) -> np.ndarray:
        """Each recording's time-averaged amplitude, as the static control takes it."""
        if not self.source.control:
            return recordings.static
        found = self.source.windows(Pipeline(self.source.control), recordings.table)
        return np.stack([one[0].static for one in found if one])

    def format1_fingerprints(self, table: Table, preprocessing: Preprocessing) -> np.ndarray:
        """What a run of format 1 with this preprocessing knew each recording by."""
        pipeline = Pipeline(preprocessing, self.pipeline.reading)
        return format1.fingerprints(pipeline, self.source.parts(table), table.origin)

    def _among_format1_windows(self, table: Table, seen: Seen) -> np.ndarray:
        among = np.zeros(len(table), bool)
        for preprocessing, known in seen.format1_windows.items():
            among |= np.isin(self.format1_fingerprints(table, preprocessing), known)
        return among
