"""The one way from a capture to the windows that a model takes. A run stores it."""

from simid_jax.inputs.pipeline import Pipeline, Recording, Windows
from simid_jax.inputs.preprocessing import Preprocessing

__all__ = ["Pipeline", "Preprocessing", "Recording", "Windows"]
