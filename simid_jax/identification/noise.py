"""How far a mean embedding lies from its person's true centre, as a squared distance.

The squared distance between two means is that between their centres plus the noise of both. So a
long capture, or many of them, brings strangers nearer too.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from simid_jax.data.table import number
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

    @property
    def sitting(self) -> Int[np.ndarray, " recordings"]:
        """A number for each person in each of their sessions."""
        session = self.evidence.session
        return number(self.person, session) if session.any() else self.person

    def sittings(self, values: np.ndarray) -> tuple[np.ndarray, Int[np.ndarray, " sittings"]]:
        """The mean of the values in each sitting, and whose it is."""
        sitting = self.sitting
        return person_means(values, sitting), self.person[np.unique(sitting, True)[1]]

    def means(self) -> Float[np.ndarray, "people features"]:
        """Each person's point, with their sessions weighed equally."""
        means, owner = self.sittings(self.evidence.points)
        return means if len(means) == self.people else person_means(means, owner)

    def mean_noise(self, noise: np.ndarray, drift: float) -> Float[np.ndarray, " people"]:
        """Of `means`. Drift averages out over sessions, and not over the recordings of one."""
        _, owner = self.sittings(noise)
        return mean_noise(mean_noise(noise, self.sitting) + drift, owner)

    def others(self, noise: np.ndarray, drift: float) -> tuple[np.ndarray, np.ndarray]:
        """For each recording, the mean of its person's other sessions, or else other recordings.

        The second array is the noise of their difference, beyond the recording's own `noise`.
        """
        points, sitting = self.evidence.points, self.sitting
        within, within_noise = _mean_of_the_others(points, noise, sitting)
        means, owner = self.sittings(points)
        across, across_noise = _mean_of_the_others(means, mean_noise(noise, sitting) + drift, owner)
        returns = np.bincount(owner)[self.person] > 1
        return (
            np.where(returns[:, None], across[sitting], within),
            np.where(returns, across_noise[sitting] + drift, within_noise),
        )

    def deviations(self) -> Float[np.ndarray, "repeated features"]:
        """Recordings less their sitting's mean, scaled so that each holds one recording's noise."""
        return _deviations(self.evidence.points, self.sitting)

    def single_window_noises(self) -> Float[np.ndarray, " repeated"]:
        """One estimate from each recording whose sitting has another."""
        sitting = self.sitting
        return energy(self.deviations()) + self.evidence.scatter[np.bincount(sitting)[sitting] > 1]

    def drifts(self, noise: np.ndarray) -> Float[np.ndarray, " sittings"]:
        """One estimate from each sitting whose person has another, beyond the recordings' `noise`."""
        means, owner = self.sittings(self.evidence.points)
        explained = person_means(mean_noise(noise, self.sitting), owner)[owner]
        return energy(_deviations(means, owner)) - explained[np.bincount(owner)[owner] > 1]


def mean_noise(noise: np.ndarray, owner: Int[np.ndarray, " rows"]) -> np.ndarray:
    """The noise of the mean of each owner's rows."""
    return person_means(noise, owner) / np.bincount(owner)


def _deviations(points: np.ndarray, owner: np.ndarray) -> np.ndarray:
    counts = np.bincount(owner)[owner]
    deviations = (points - person_means(points, owner)[owner])[counts > 1]
    return deviations * np.sqrt(counts / (counts - 1 + 1e-9))[counts > 1, None]


def _mean_of_the_others(
    points: np.ndarray, noise: np.ndarray, owner: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    counts = np.bincount(owner)[owner].astype(points.dtype)
    others = (counts - 1).clip(1)
    sums = person_means(points, owner)[owner] * counts[:, None]
    noises = person_means(noise, owner)[owner] * counts
    return (sums - points) / others[:, None], (noises - noise) / others**2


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
    drift: float = 0.0
    """What a session adds to all of its recordings. `single` is without it."""

    def of(self, evidence: Evidence) -> Float[np.ndarray, " recordings"]:
        """Each recording's noise within its session. Without a known `passing`, its windows give that."""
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
