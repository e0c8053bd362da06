"""Decides who a query is, or that it is a stranger, against people who are held in memory."""

import functools
import statistics
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from simid_jax.data.table import number
from simid_jax.identification import limits
from simid_jax.identification.calibration import Calibration
from simid_jax.identification.evidence import Evidence, Space, energy
from simid_jax.identification.impostors import (
    Limit,
    Pairs,
    Points,
    own_distances,
    probit,
)
from simid_jax.identification.noise import Noise, Residuals, Sample, passing_noises, typical

FALSE_ACCEPT_RATE = 0.05
"""The default share of strangers' queries to accept."""

_RECORDINGS_THAT_CALIBRATION_IS_WORTH = 20
_RECORDINGS_THAT_LEARNED_ONES_ARE_WORTH = 2
_SESSIONS_THAT_CALIBRATION_IS_WORTH = 10
_MOST_PEOPLE_COMPARED, _MOST_RECORDINGS_COMPARED = 1024, 2048
_SCORES_AT_ONCE = 2**24
_LASTING_SHARE = 0.45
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

    A person's sessions weigh equally, and a query is taken to be from a new one.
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
        self._held_out = calibration if calibration and calibration.subspace else None
        # With too few people to hold any out, the calibration saw only what the model had learned.
        self._household = bool(calibration and not self._held_out)
        self._learned = learned or bool(enrolled.learned.any())
        self._enrolled = Sample(enrolled, person)
        self._compared = _at_most(self._enrolled)
        self.noise = self._measured_noise()
        self.noise = self.noise._replace(drift=self._measured_drift())
        means = self._enrolled.means()
        expected = self._enrolled.mean_noise(self._recording_noise(enrolled), self.noise.drift)
        self._residuals = self._measured_residuals(means, expected)
        self._centre = means.mean(0)
        self._people = self._points(means, expected)
        self._lengths = energy(self._people.points) - self._people.excess
        self._limits: dict[float, Limit] = {}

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
        people = self.people + (self._held_out.people if self._held_out else 0)
        z = float(probit(self._share(rate)))
        reach = 1.645 * np.sqrt((1 + z**2 / 2) / max(people, 2))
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
        own = self._points(queries.points, self._query_noise(queries) + self.noise.drift)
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
            self._limits[rate] = self._limit(self._share(rate))
        limit = self._limits[rate].at(noise).clip(1e-30)
        if self.noise.single <= 0 or (self._household and not self._knows_own_reach):
            return limit
        if self._household:
            # People drift from what they enrolled, and a longer query does not average that out.
            return limits.within_household_reach(
                limit, np.maximum(noise, _LASTING_SHARE * self._usual_noise)
            )
        return limits.toward_own_reach(limit, noise, self._held_out)

    def _limit(self, share: float) -> Limit:
        pairs, people = self._own_pairs(), self._compared.people
        if self.calibration and not len(pairs.distance):
            return self.calibration.limit(share)
        if self._held_out:
            return limits.corrected(self._held_out, pairs, people, share, self._learned)
        is_bounded = self._household and self._knows_own_reach
        return limits.of_the_enrolled(
            pairs, people, share, self.calibration if is_bounded else None
        )

    @functools.cached_property
    def _usual_noise(self) -> float:
        """Of a query like the enrolled recordings, and of a person."""
        recording = np.median(self._recording_noise(self._compared.evidence))
        return float(recording + self.noise.drift + np.median(self._people.noise))

    @property
    def _knows_own_reach(self) -> bool:
        """Learned recordings alone give too short a reach, which errs on the safe side."""
        return bool(len(self._fresh_repeats) or self._compared.evidence.learned.any())

    def _own_pairs(self) -> Pairs:
        """Each enrolled person's recordings, as a stranger's queries against everyone else."""
        evidence, person = self._compared
        expected, drift = self._recording_noise(evidence), self.noise.drift
        people = self._points(self._compared.means(), self._compared.mean_noise(expected, drift))
        differ = person[:, None] != np.arange(len(people.noise))
        if self._held_out or not evidence.learned.all():
            differ &= ~evidence.learned[:, None]
        return Pairs.between(self._points(evidence.points, expected + drift), people, differ)

    @functools.cached_property
    def _fresh_repeats(self) -> np.ndarray:
        """The recordings that the model was not fitted to, and whose person has another."""
        evidence, person = self._compared
        return np.flatnonzero(~evidence.learned & (np.bincount(person)[person] > 1))

    @functools.cached_property
    def _prototypes(self) -> np.ndarray:
        evidence, person = self._enrolled
        sittings = self._enrolled.sittings(evidence.embeddings)
        if len(sittings[1]) > self.people:
            return self.space.prototypes(*sittings)
        return self.space.prototypes(evidence.embeddings, person)

    def _points(self, points: np.ndarray, noise: np.ndarray) -> Points:
        subspace = self.calibration.subspace if self.calibration else None
        excess = self._residuals.excess(subspace.residual(points) if subspace else noise, noise)
        return Points(points - self._centre, noise.astype(np.float32), excess.astype(np.float32))

    def _measured_noise(self) -> Noise:
        evidence, person = self._compared
        fresh = evidence[~evidence.learned]
        passing = typical(passing_noises(fresh))
        if not self.calibration:
            return Noise(typical(self._compared.single_window_noises()) or passing or 0.0, passing)
        single, usual_passing, _ = self.calibration.noise
        if self._household:
            factor = self._noise_of_new_over_learned(self.calibration.noise)
            # A long recording's later part was not learned, and its windows show the real noise.
            single = max(factor * single, typical(passing_noises(evidence)) or 0.0)
            return Noise(single, passing or (usual_passing and factor * usual_passing))
        if len(fresh) and fresh.windows.all():
            sample = Sample(fresh, number(person[~evidence.learned]))
            spare, measured = (
                len(fresh) - len(set(sample.sitting)),
                typical(sample.single_window_noises()),
            )
            trust = spare / (spare + _RECORDINGS_THAT_CALIBRATION_IS_WORTH)
            single += trust * ((measured or single) - single)
        return Noise(single, passing or usual_passing)

    def _measured_drift(self) -> float:
        usual = self.calibration.noise.drift if self.calibration else 0.0
        drifts = self._compared.drifts(self._recording_noise(self._compared.evidence))
        if (measured := typical(drifts)) is None:
            return usual
        trust = len(drifts) / (len(drifts) + _SESSIONS_THAT_CALIBRATION_IS_WORTH) if usual else 1
        return usual + trust * (max(measured, 0.0) - usual)

    def _noise_of_new_over_learned(self, of_learned: Noise) -> float:
        """A model of few recordings makes those look several times quieter than any others."""
        if not (count := len(self._fresh_repeats)):
            return 1.0
        evidence = self._compared.evidence
        noise, none = of_learned.of(evidence), np.zeros(len(evidence))
        rest = Points(*self._compared.others(noise, of_learned.drift), none)
        ratios = own_distances(Points(evidence.points, noise, none), rest)[self._fresh_repeats]
        return float(
            np.median(ratios) ** (count / (count + _RECORDINGS_THAT_LEARNED_ONES_ARE_WORTH))
        )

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
        if self._held_out:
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
