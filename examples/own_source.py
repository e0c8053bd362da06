"""A source of your own: recordings of one length, all in one .npz file with their labels.

From this folder:

    simid train --workdir=runs/own --imports=own_source --dataset=own_source:OneArchive \
        --source=recordings.npz --sample_rate=50 --set=dataset.labels=subject
"""

import numpy as np

from simid_jax import InputError
from simid_jax.data import Table
from simid_jax.options import DataOptions
from simid_jax.runs import Source


class OneArchive(Source):
    """`signals` names the array of [recordings, packets, channels], and `labels` that of people."""

    def __init__(self, options: DataOptions, signals: str = "csi", labels: str = "person") -> None:
        super().__init__(options)
        if options.source is None:
            raise InputError("OneArchive needs --source")
        with np.load(options.source) as archive:  # Read once, so that later changes do not show.
            for name in {signals, labels} - set(archive.files):
                raise InputError(f"{options.source} has no array named {name}")
            self._signals, self._people = archive[signals], archive[labels]

    def table(self) -> Table:
        return Table.of(self._people)

    def capture(self, row: int) -> np.ndarray:
        return self._signals[row]
