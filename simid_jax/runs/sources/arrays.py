"""Recordings that are already in memory."""

import numpy as np
from jaxtyping import Inexact

from simid_jax.options import DataOptions
from simid_jax.runs.sources.base import Source


class Arrays(Source):
    """It has no table, since it always comes with a split."""

    def __init__(self, options: DataOptions, signals: Inexact[np.ndarray, "n time channels"]):
        super().__init__(options)
        self._signals = signals

    def capture(self, row: int) -> np.ndarray:
        return self._signals[row]
