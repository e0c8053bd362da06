"""How far a mean embedding lies from its person's true centre, as a squared distance.

The squared distance between two means is that between their centres plus the noise of both. So a
long capture, or many of them, brings strangers nearer too.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from simid_jax.identification.evidence import Evidence, energy, person_means

_MOST_DIRECTIONS = 128
_LARGEST_NOISE_RATIO = 1.6
_SEVERAL_WINDOWS = 1.05  # Windows that overlap more than this say nothing of their noise.


class Sample(NamedTuple):
    """Recordings, and their people as numbers from 0."""

    evidence: Evidence
    person: Int[np.ndarray, " recordings"]

    @property
    def people(self) -> int:
        """How many people there are."""
        return int(self.person.max()) + 1

    def deviations(self) -> Float[np.ndarray, "repeated features"]:
        """Recordings less their person's mean, scaled so that each holds one recording's noise."""
        points, counts = self.evidence.points, np.bincount(self.person)[self.person]
        deviations = (points - person_means(points, self.person)[self.person])[counts > 1]
        return deviations * np.sqrt(counts / (counts - 1 + 1e-9))[counts > 1, None]

    def single_window_noises(self) -> Float[np.ndarray, " repeated"]:
        """One estimate from each recording whose person has another."""
        repeated = np.bincount(self.person)[self.person] > 1
        return energy(self.deviations()) + self.evidence.scatter[repeated]


def passing_noises(evidence: Evidence) -> Float[np.ndarray, " recordings"]:
    """How much windows vary within each recording, or NaN where it is too short to tell."""
    several = evidence.windows > _SEVERAL_WINDOWS
    return np.where(several, evidence.scatter, np.nan) / (1 - 1 / evidence.windows.clip(1.01))


def typical(values: np.ndarray) -> float | None:
    """The median of those that are known."""
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else None


class Noise(NamedTuple):
    """The noise of one window, and the part of it that passes within a recording."""

    single: float
    passing: float | None

    def of(self, evidence: Evidence) -> Float[np.ndarray, " recordings"]:
        """Each recording's noise. Without a known `passing`, its own windows give that."""
        passing = np.nan_to_num(passing_noises(evidence)) if self.passing is None else self.passing
        return self.single - np.minimum(passing, self.single) * (1 - 1 / evidence.windows.clip(1))


@dataclasses.dataclass(frozen=True)
class Subspace:
    """The directions in which the training people differ, as in PLDA.

    What lies outside them is mostly noise, so it tells a noisy recording from a quiet one. Left
    alone, quiet strangers would be near to everyone, and noisy residents to no one.
    """

    centres: Float[np.ndarray, "parts features"]
    directions: Float[np.ndarray, "parts directions features"]

    @classmethod
    def of(cls, parts: Sequence[Float[np.ndarray, "means features"]]) -> Self:
        """From the means of people in each action and scene. Results are averaged over `parts`."""
        rank = min(min(map(len, parts)) - 1, parts[0].shape[1] // 4, _MOST_DIRECTIONS)
        centres = np.stack([means.mean(0) for means in parts])
        directions = [
            np.linalg.svd(means - centre, full_matrices=False)[2][:rank]
            for means, centre in zip(parts, centres, strict=True)
        ]
        return cls(centres, np.stack(directions))

    def outside(self, offsets: np.ndarray) -> np.ndarray:
        """The squared length of each offset's part outside the directions."""
        return np.mean([_outside(offsets, directions) for directions in self.directions], 0)

    def residual(self, points: np.ndarray) -> np.ndarray:
        """Each point's squared distance from the subspace."""
        parts = zip(self.centres, self.directions, strict=True)
        return np.mean([_outside(points - centre, directions) for centre, directions in parts], 0)


def _outside(offsets: np.ndarray, directions: np.ndarray) -> np.ndarray:
    return (energy(offsets) - energy(offsets @ directions.T)).clip(0)


class Residuals(NamedTuple):
    """A point's residual is expected to be `floor + share * noise`."""

    floor: float = 0.0
    share: float = 0.0

    def excess(self, residual: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """How much noisier each point is than `noise` expects. Junk earns only a bounded credit."""
        expected = self.floor + self.share * noise.clip(0) + 1e-30
        ratio = np.minimum(residual.clip(0), _LARGEST_NOISE_RATIO * expected) / expected
        return self.share * noise * (ratio - 1)
