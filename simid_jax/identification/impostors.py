"""Distances between different people, and the distance that only a given share falls below."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from simid_jax.identification.evidence import energy

_QUANTILES = 64
_TAIL = 0.25
_FITTED_LEVELS = 12
_PEOPLE_THAT_A_GUESS_IS_WORTH = 3
# Deviations of the log distance where noise is all of it and where it is none, as on three data sets.
_USUAL_SPREADS = (0.25, 0.75)
_SLOPES = (0.2, 1.2)

probit = np.vectorize(statistics.NormalDist().inv_cdf)


class Points(NamedTuple):
    """Recordings or people, with the noise that their amount of evidence leads one to expect."""

    points: Float[np.ndarray, "n features"]
    noise: Float[np.ndarray, " n"]
    excess: Float[np.ndarray, " n"]
    """How much noisier than that each seems to be."""


def distances(first: Points, second: Points) -> Float[np.ndarray, "first second"]:
    """Squared distances, as they would be if every point had just its expected noise."""
    centre = second.points.mean(0)
    ours, theirs = first.points - centre, second.points - centre
    own = (energy(ours) - first.excess)[:, None] + (energy(theirs) - second.excess)
    return own - 2 * ours @ theirs.T


def own_distances(own: Points, rest: Points) -> Float[np.ndarray, " recordings"]:
    """From each recording to the mean of its person's others, over the noise of the two."""
    distance = energy(own.points - rest.points) - own.excess - rest.excess
    return distance / (own.noise + rest.noise + 1e-30)


class Pairs(NamedTuple):
    """For pairs of different people: their distance, and the noise that is part of it."""

    distance: np.ndarray
    noise: np.ndarray

    @classmethod
    def between(cls, first: Points, second: Points, differ: np.ndarray) -> Self:
        """The pairs that the [first, second] mask `differ` selects."""
        return cls(distances(first, second)[differ], (first.noise[:, None] + second.noise)[differ])

    @classmethod
    def joined(cls, parts: Sequence["Pairs"]) -> Self:
        """All of `parts` as one sample."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


@dataclasses.dataclass(frozen=True)
class Tail:
    """The low end of impostor distances at one amount of noise."""

    levels: Float[np.ndarray, " quantiles"]
    log_distances: Float[np.ndarray, " quantiles"]
    noise: float
    people: int

    @classmethod
    def of(cls, pairs: Pairs, people: int) -> Self:
        """Keeps quantiles that crowd toward the smallest distances."""
        levels = np.geomspace(0.5 / len(pairs.distance), 0.75, _QUANTILES)
        floor = 1e-3 * max(np.median(pairs.distance), 1e-27)
        logs = np.quantile(np.log(pairs.distance.clip(floor)), levels, method="hazen")
        return cls(levels, logs, float(pairs.noise.mean()), people)

    def observed(self, level: float) -> float:
        """The sample's own quantile."""
        return float(np.exp(np.interp(level, self.levels, self.log_distances)))

    def predicted(self, share: float, usual: float | None = None) -> float:
        """The distance that this share of new people's pairs will fall below.

        It fits a log-normal tail. With few people the slope leans on the `usual` one, and the result is
        a prediction bound: their own pairs say little about the nearest stranger.
        """
        lowest = max(min(share, 0.02), self.levels[0])
        highest = np.clip(max(_TAIL, share, 6 / self.people**2), 2 * lowest, 0.75)
        levels = np.geomspace(lowest, highest, _FITTED_LEVELS)
        normal, logs = probit(levels), np.interp(levels, self.levels, self.log_distances)
        if usual is None:
            noisy = min(1.0, self.noise / self.observed(0.5))
            usual = noisy * _USUAL_SPREADS[0] + (1 - noisy) * _USUAL_SPREADS[1]
        trust = 1 / (1 + (_PEOPLE_THAT_A_GUESS_IS_WORTH / (self.people - 1)) ** 3)
        slope = max(np.polyfit(normal, logs, 1)[0], usual / 10) ** trust * usual ** (1 - trust)
        widened = probit(share) * np.sqrt(1 + 1 / (self.people - 1))
        return float(np.exp(logs.mean() + slope * (widened - normal.mean())))


class Limit(NamedTuple):
    """The largest distance to accept, at some rising amounts of noise."""

    distances: np.ndarray
    noises: np.ndarray

    def at(self, noise: np.ndarray) -> np.ndarray:
        """Linear between and beyond them. Toward no noise, it falls at most in proportion."""
        rise, run = self.distances[-1] - self.distances[0], self.noises[-1] - self.noises[0]
        slope = np.clip(rise / run, *_SLOPES) if run > 0 else 1.0
        within = np.clip(noise, self.noises[0], self.noises[-1])
        line = np.interp(within, self.noises, self.distances) + slope * (noise - within)
        share = np.clip((noise + 1e-30) / (self.noises[0] + 1e-30), 0, 1)
        return np.maximum(line, self.distances[0] * share * (line < self.distances[0]))
