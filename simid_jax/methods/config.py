"""All that is needed to build a model again, apart from its weights."""

import dataclasses
from typing import Any

from simid_jax.config import settings
from simid_jax.config.parts import Part
from simid_jax.models.bounds import bounded


@dataclasses.dataclass(frozen=True)
class Shapes:
    """What follows from the data."""

    channels: int = bounded(least=1)
    length: int | None = bounded(None, least=1)
    """The samples in a window. Only an encoder that does not state its `features` needs it."""
    people: int = bounded(0, least=0)
    """Classes in training, for methods with a classifier."""
    actions: int = bounded(0, least=0)
    full_length: int | None = bounded(None, least=1)
    """If set, the encoder works at this length, and a shorter window is decimated by `step`."""
    step: int = bounded(1, least=1)
    spectrogram_bins: int = bounded(0, least=0)
    """How many of the channels, the last ones, are a Doppler spectrogram."""
    frame_rate: float | None = bounded(None, least=1)
    """The spectrogram's frames a second."""
    across_sessions: bool = False
    """Whether the test names people in other sessions, even if training has only one."""
    is_household: bool = False
    """Whether the model is for its few training people, whose training recordings will be enrolled."""


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Three parts and their shapes. `simid_jax.catalogue` reads it from JSON, and builds it."""

    method: Part
    encoder: Part
    scorer: Part
    shapes: Shapes

    def to_json(self) -> dict[str, Any]:
        """Four of the keys of a run's `config.json`."""
        return {
            "method": self.method.to_json(),
            "encoder": self.encoder.to_json(),
            "scorer": self.scorer.to_json(),
            "shapes": settings.to_json(self.shapes),
        }
