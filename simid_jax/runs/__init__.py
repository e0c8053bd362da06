"""One run, from options to results. This is the only part that imports `tfds_builders`."""

from simid_jax.runs.data import Data
from simid_jax.runs.evaluating import evaluate
from simid_jax.runs.training import train

__all__ = ["Data", "evaluate", "train"]
