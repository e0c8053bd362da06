"""The simulator as a source."""

from collections.abc import Iterator

import numpy as np

from simid_jax.captures import Capture
from simid_jax.data.table import Table
from simid_jax.inputs.extents import Extent
from simid_jax.options import CaptureOptions
from simid_jax.runs.sources.base import SPLIT_FLAGS
from simid_jax.runs.sources.prepared import Prepared


class Simulated(Prepared):
    """Simulated amplitudes. No person was recorded."""

    builder_name = "Simulated"
    flags = ("builder_config", *SPLIT_FLAGS)
    simulated = True

    def table(self) -> Table:
        return self.builder.simulator.table()

    def captures(self, rows: np.ndarray) -> Iterator[Capture]:
        for example in self.builder.examples(rows):
            yield Capture(example["amplitude"], "array", name="a simulated recording")

    def reading(self) -> CaptureOptions:
        return CaptureOptions(sample_rate=self.builder.simulator.sample_rate)

    def extents(self, table: Table) -> list[Extent]:
        simulator = self.builder.simulator
        return [Extent(simulator.length, simulator.channels)] * len(table)
