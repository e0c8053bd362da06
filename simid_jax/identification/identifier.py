"""Decides who a query is, or that it is a stranger, against people who are held in memory."""

import functools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from simid_jax.data.table import number
from simid_jax.identification.calibration import USUAL_REACH, Calibration
from simid_jax.identification.evidence import Evidence, Space, energy, person_means
from simid_jax.identification.impostors import Limit, Pairs, Points, Tail, mean_noise, probit
from simid_jax.identification.noise import Noise, Residuals, Sample, passing_noises, typical

FALSE_ACCEPT_RATE = 0.05
"""The default share of strangers' queries to accept."""

_RECORDINGS_THAT_CALIBRATION_IS_WORTH = 20
# By how much, as a log, distances differ between the calibration's models and place and these.
_MISMATCH = 0.17
_DEVIATIONS_BY_CHANCE = 2.5
_PEOPLE_TO_OVERRULE = 6  # Fewer may all differ much by chance, so they can only tighten the limit.
_MOST_PEOPLE_COMPARED, _MOST_RECORDINGS_COMPARED = 1024, 2048
_SCORES_AT_ONCE = 2**24
# How far the limit moves toward people's own reach, from beyond it and from short of it.
_CAUTION, _LENIENCE = 0.35, 0.05
_BOLD_SPREAD, _BOLD_REACH = 0.35, 1.6
_UNMEASURED_GROWTH = 0.3


class Verdicts(NamedTuple):
    """For each query: its best candidates, best first, and the score that the first must pass."""

    people: Int[np.ndarray, "queries top"]
    scores: Float[np.ndarray, "queries top"]
    thresholds: Float[np.ndarray, " queries"]

    def named(self) -> Int[np.ndarray, " queries"]:
        """The person, or -1 for a stranger."""
        return np.where(self.scores[:, 0] > self.thresholds, self.people[:, 0], -1)


class Identifier:
    """Enrolled recordings, and their people as numbers from 0.

    The scorer says who is most alike. The distance to that person must then be shorter than
    strangers reach with the same amount of noise. The run's calibration predicts that limit, and the
    enrolled people, each taken as a stranger to the rest, correct it for the place and the day.
    `learned` says that the model was trained on some of them.
    """

    def __init__(
        self,
        space: Space,
        calibration: Calibration | None,
        enrolled: Evidence,
        person: Int[np.ndarray, " recordings"],
        learned: bool = False,
    ) -> None:
        self.space, self.calibration = space, calibration
        self._learned = learned or bool(enrolled.learned.any())
        self._enrolled = Sample(enrolled, person)
        self._compared = _at_most(self._enrolled)
        self.noise = self._measured_noise()
        means = person_means(enrolled.points, person)
        expected = mean_noise(self._recording_noise(enrolled), person)
        self._residuals = self._measured_residuals(means, expected)
        self._centre = means.mean(0)
        self._people = self._points(means, expected)
        self._lengths = energy(self._people.points) - self._people.excess
        self._limits: dict[float, tuple[Limit, Limit | None]] = {}

    @property
    def people(self) -> int:
        """How many are enrolled."""
        return len(self._lengths)

    @property
    def can_reject(self) -> bool:
        """Whether there is anything to set a threshold from."""
        return self.calibration is not None or self.people > 1

    def judge(self, queries: Evidence, rate: float | None, top: int = 1) -> Verdicts:
        """Strangers pass at about `rate`, or less. With None, every query passes."""
        blocks = [self._judged(block, rate, top) for block in self._blocks(queries)]
        return Verdicts(*map(np.concatenate, zip(*blocks, strict=True)))

    def likely_rates(self, rate: float) -> tuple[float, float]:
        """Where the true false-accept rate probably lies, given how few people set the threshold.

        It is a 90% interval for a normal quantile estimated from that many people.
        """
        people = self.people + (self.calibration.people if self.calibration else 0)
        if self.calibration and not self._rests_on_held_out_people:  # They are the same ones.
            people = max(self.people, self.calibration.people)
        z = float(probit(self._share(rate)))
        reach = 1.645 * np.sqrt((1 + z**2 / 2) / people)
        low, high = (
            1 - (1 - statistics.NormalDist().cdf(z + side * reach)) ** self.people
            for side in (-1, 1)
        )
        return low, high

    def _share(self, rate: float) -> float:
        """A query meets every enrolled person, so each gets a share of the rate."""
        return float(np.clip(-np.expm1(np.log1p(-rate) / self.people), 1e-300, 1 - 1e-12))

    def _blocks(self, queries: Evidence) -> Iterator[Evidence]:
        size = max(1, _SCORES_AT_ONCE // self.people)
        return (queries[start : start + size] for start in range(0, len(queries), size))

    def _judged(self, queries: Evidence, rate: float | None, top: int) -> Verdicts:
        own = self._points(queries.points, self._query_noise(queries))
        distance = own.points @ self._people.points.T
        distance *= -2
        distance += self._lengths
        distance += (energy(own.points) - own.excess)[:, None]
        if self.space.gives_scores:
            # Without this, whoever has the most recordings would be nearest to everyone.
            handicap = self._people.noise - self._people.noise.mean()
            scores = (self.space.scorer.ceiling + handicap) - distance
        else:
            scores = self.space.scores(queries.embeddings, self._prototypes)
        people = _best(scores, top)
        scores, best = np.take_along_axis(scores, people, 1), people[:, 0]
        if rate is None:
            return Verdicts(people, scores, np.full(len(best), -np.inf))
        allowed = self._allowed(own.noise + self._people.noise[best], rate)
        return Verdicts(people, scores, scores[:, 0] + distance[range(len(best)), best] - allowed)

    def _allowed(self, noise: np.ndarray, rate: float) -> np.ndarray:
        if rate not in self._limits:
            share = self._share(rate)
            is_household = self.calibration and not self._rests_on_held_out_people
            bold = self._limit(share, _BOLD_SPREAD) if is_household else None
            self._limits[rate] = self._limit(share), bold
        limit, bold = self._limits[rate]
        allowed = limit.at(noise).clip(1e-30)
        if self.noise.single <= 0:
            return allowed
        # Beyond people's own reach, a stricter limit costs few names. Short of it, every name is
        # lost quickly, and the prediction bound errs on the strict side.
        reach = (self.calibration.own_reach if self.calibration else USUAL_REACH) * noise
        lenience = _LENIENCE if self._rests_on_held_out_people else 0.0
        allowed = allowed * (reach.clip(0) / allowed) ** np.where(
            allowed > reach, _CAUTION, lenience
        )
        if bold is None:
            return allowed
        # A few people's prediction bound is wide, and may shut them out though no one is near.
        return np.maximum(allowed, np.minimum(bold.at(noise), _BOLD_REACH * noise))

    @property
    def _rests_on_held_out_people(self) -> bool:
        return bool(self.calibration and self.calibration.subspace)

    def _limit(self, share: float, usual: float | None = None) -> Limit:
        pairs, people = self._own_pairs, self._compared.people
        if not len(pairs.distance):
            assert self.calibration
            return self.calibration.limit(share, usual)
        if not self.calibration:
            tail = Tail.of(pairs, people)
            return Limit(np.array([tail.predicted(share, usual)]), np.array([tail.noise]))
        limit, spread = (
            self.calibration.limit(share, usual),
            self.calibration.spread(pairs.noise.mean()),
        )
        relative = Pairs(pairs.distance / limit.at(pairs.noise), pairs.noise)
        shift = np.log(Tail.of(relative, people).predicted(share, usual or spread))
        if self._learned:  # The model pushed these people apart, and will not do so for strangers.
            shift = min(shift, 0.0)
        ours, theirs = spread**2 / (people - 1), _MISMATCH**2 + spread**2 / self.calibration.people
        # Beyond what chance explains, the calibration does not fit this place.
        if shift < 0 or people >= _PEOPLE_TO_OVERRULE:
            theirs += max(0.0, shift**2 - _DEVIATIONS_BY_CHANCE**2 * (ours + theirs))
        factor = np.exp(shift * theirs / (ours + theirs))
        # Pairs with little noise tell how near people are, and nothing about noisier queries.
        change = (factor - 1) * np.minimum(limit.distances, limit.at(pairs.noise.mean()))
        return Limit(limit.distances + change, limit.noises)

    @functools.cached_property
    def _own_pairs(self) -> Pairs:
        """Each enrolled person's recordings, as a stranger's queries against everyone else."""
        evidence, person = self._compared
        expected = self._recording_noise(evidence)
        people = self._points(person_means(evidence.points, person), mean_noise(expected, person))
        differ = person[:, None] != np.arange(len(people.noise))
        if self.calibration:
            differ &= ~evidence.learned[:, None]
        return Pairs.between(self._points(evidence.points, expected), people, differ)

    @functools.cached_property
    def _prototypes(self) -> np.ndarray:
        evidence, person = self._enrolled
        return self.space.prototypes(evidence.embeddings, person)

    def _points(self, points: np.ndarray, noise: np.ndarray) -> Points:
        subspace = self.calibration.subspace if self.calibration else None
        excess = self._residuals.excess(subspace.residual(points) if subspace else noise, noise)
        return Points(points - self._centre, noise.astype(np.float32), excess.astype(np.float32))

    def _measured_noise(self) -> Noise:
        evidence = self._compared.evidence
        sample = self._compared
        if self.calibration and evidence.learned.any():
            if evidence.learned.all():
                return self.calibration.noise
            evidence = evidence[~evidence.learned]
            sample = Sample(evidence, number(sample.person[~sample.evidence.learned]))
        repeats, passing = sample.single_window_noises(), typical(passing_noises(evidence))
        if not self.calibration:
            return Noise(typical(repeats) or passing or 0.0, passing)
        single, calibrated_passing = self.calibration.noise
        if (measured := typical(repeats)) and evidence.windows.all():
            spare = len(evidence) - sample.people
            single += (measured - single) * spare / (spare + _RECORDINGS_THAT_CALIBRATION_IS_WORTH)
        return Noise(single, calibrated_passing if passing is None else passing)

    def _measured_residuals(self, means: np.ndarray, noise: np.ndarray) -> Residuals:
        """A new room or day moves everyone off the subspace, and that is not noise."""
        if not (self.calibration and self.calibration.subspace):
            return Residuals()
        floor, share = self.calibration.residuals
        own = np.quantile(self.calibration.subspace.residual(means) - share * noise, 0.25)
        return Residuals(max(floor, float(own)), share)

    def _recording_noise(self, evidence: Evidence) -> np.ndarray:
        if evidence.windows.all() or not self.calibration:
            return self.noise.of(evidence)
        return np.where(evidence.windows > 0, self.noise.of(evidence), self._unknown_noise)

    @functools.cached_property
    def _unknown_noise(self) -> float:
        """Of recordings whose length is not known. Too low a figure errs on the safe side."""
        assert self.calibration
        (evidence, _), subspace = self._compared, self.calibration.subspace
        noise = typical(energy(self._compared.deviations()))
        if noise is None and subspace:
            noise = np.median(subspace.residual(evidence.points)) - self.calibration.residuals.floor
        return float(np.clip(noise or 0.0, 0, self.noise.single))

    def _query_noise(self, queries: Evidence) -> np.ndarray:
        if self.calibration:
            return self.noise.of(queries)
        if self.noise.single <= 0:  # Nothing tells the noise, apart from what a query averaged out.
            return -queries.scatter
        # How the limit grows for queries that are noisier than the enrolled was never measured.
        noise, usual = self.noise.of(queries), np.median(self.noise.of(self._compared.evidence))
        return np.minimum(noise, usual + _UNMEASURED_GROWTH * (noise - usual))


def _at_most(sample: Sample) -> Sample:
    """A fixed choice of people and recordings, whose pairs fit in memory."""
    random = np.random.default_rng(0)
    people = random.permutation(sample.people)[:_MOST_PEOPLE_COMPARED]
    rows = np.flatnonzero(np.isin(sample.person, people))
    if len(rows) > _MOST_RECORDINGS_COMPARED:
        rows = rows[np.argsort(sample.person[rows], kind="stable")]
        take = np.arange(len(rows)) - np.searchsorted(sample.person[rows], sample.person[rows])
        rows = rows[take < _MOST_RECORDINGS_COMPARED // len(people)]
    return Sample(sample.evidence[rows], number(sample.person[rows]))


def _best(scores: np.ndarray, top: int) -> np.ndarray:
    """The columns of each row's highest scores, in falling order."""
    if top == 1:
        return scores.argmax(1)[:, None]
    first = max(0, scores.shape[1] - top)
    columns = np.sort(np.argpartition(scores, first, axis=1)[:, first:])
    order = np.argsort(-np.take_along_axis(scores, columns, 1), kind="stable")
    return np.take_along_axis(columns, order, 1)
