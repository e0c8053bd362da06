"""Simulated CSI amplitudes from a small multipath model. No person was recorded."""

import dataclasses
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from simid_jax.data.simulator import Simulator
from tfds_builders.base import Builder, Example, digest_of, tensor
from tfds_builders.views import SPLIT

_SIMULATORS = {
    "small": Simulator(),
    "sessions": Simulator(actions=2, takes=4, sessions=6),
    "xrf55": Simulator(people=30, actions=2, takes=12, receivers=3, length=1000, sample_rate=200),
}
_LABELS = ("scene", "person", "action", "take")


class Simulated(Builder):
    """`small` is quick to train on, `sessions` drifts, and `xrf55` has that data set's shape."""

    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=name) for name in _SIMULATORS]  # noqa: RUF012

    @property
    def simulator(self) -> Simulator:
        """What makes this config's recordings."""
        return _SIMULATORS[self.builder_config.name]

    @property
    def _names(self) -> tuple[str, ...]:
        return (*_LABELS, "session") if self.simulator.sessions > 1 else _LABELS

    def _features(self) -> dict[str, Any]:
        shape = self.simulator.length, self.simulator.channels
        return {"amplitude": tensor(shape, np.float32)} | dict.fromkeys(self._names, np.int32)

    def _source_digest(self) -> str:
        return digest_of(dataclasses.astuple(self.simulator))

    def _shard_iterators_per_split(self, dl_manager: Any) -> dict[str, Any]:
        def make(labels: tuple[int, ...]) -> tuple[Example, list[int]]:
            example: Example = dict(zip(self._names, labels, strict=True))
            return example | {"amplitude": self.simulator.recording(*labels)}, list(labels)

        return {SPLIT: self._shards(self.simulator.labels(), make, size=128)}
