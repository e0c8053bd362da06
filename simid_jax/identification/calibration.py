"""What a run measures for its galleries: the priors of their model, and how much people move."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from simid_jax.identification.impostors import Impostors
from simid_jax.identification.population import Noise, Population, shrunk

_STILLEST_SHARE = 0.02
"""The quantile of people's movement. Under half of it, a room counts as empty."""


class Calibration(NamedTuple):
    """A few dozen numbers, and nothing about any one person."""

    noise: Noise
    impostors: Impostors
    is_held_out: bool
    """Whether it was measured with models that had not learned those people."""
    empty_below: float
    """The movement under which nobody is there. Minus infinity if none is, and NaN if not measured."""
    people: int
    """How many it was measured on."""

    @classmethod
    def of(
        cls, folds: Sequence[Sequence[Population]], is_held_out: bool, movement: np.ndarray
    ) -> Self:
        """A fold has a population for each action. `movement` is that of each training recording."""
        groups = [group for fold in folds for group in fold]
        noise = Noise(*map(shrunk, np.transpose([group.noise for group in groups])))
        people = np.array([max(group.people for group in fold) for fold in folds])
        impostors = Impostors.of([one.impostors() for one in groups], people @ (people - 1) / 2)
        stillest = float(np.quantile(np.nan_to_num(movement), _STILLEST_SHARE))
        empty_below = stillest / 2 if stillest > 0 else -np.inf  # At 0, some people stand still.
        return cls(noise, impostors, is_held_out, empty_below, int(people.sum()))

    def toward(self, learned: Sequence[Population]) -> Self:
        """On the final model's scale, given the people whom that `learned`.

        Overfitting makes those too quiet, and the people of a fold, whose model had less data, too
        noisy. New people lie between, and too high a guess would let strangers in.
        """
        quiet = shrunk(np.array([group.noise.single for group in learned]))
        scale = min(1.0, quiet / self.noise.single) ** 0.5
        impostors = self.impostors._replace(gaps=scale * self.impostors.gaps)
        return self._replace(noise=Noise(*(scale * one for one in self.noise)), impostors=impostors)

    def to_tensors(self) -> dict[str, np.ndarray]:
        """Named arrays that `from_tensors` reads."""
        named = self._asdict() | {"gaps": self.impostors.gaps, "impostors": self.impostors[1:]}
        return {name: np.array(value, float, ndmin=1) for name, value in named.items()}

    @classmethod
    def from_tensors(cls, tensors: dict[str, np.ndarray]) -> Self:
        """The inverse of `to_tensors`."""
        impostors = Impostors(tensors["gaps"], *tensors["impostors"].tolist())
        is_held_out, empty_below, people = (tensors[name].item() for name in cls._fields[2:])
        noise = Noise(*tensors["noise"].tolist())
        return cls(noise, impostors, bool(is_held_out), empty_below, int(people))
