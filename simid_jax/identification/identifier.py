"""Decides whether a query is an enrolled person, a stranger or nobody."""

import statistics
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from simid_jax.identification.calibration import Calibration
from simid_jax.identification.evidence import Evidence, Space, energy
from simid_jax.identification.impostors import USUAL_SPREAD, Impostors, Strangers
from simid_jax.identification.population import UNMEASURED, ModeComparison, Population

FALSE_ACCEPT_RATE = 0.05
"""The default share of strangers' queries to accept."""
STRANGER, NOBODY = -1, -2

_MISTAKEN_FOR_EMPTY = 0.025
"""The share of strangers that may be taken for an enrolled empty room."""
_SCORES_AT_ONCE = 2**22
_UNCALIBRATED = UNMEASURED, None, False, -np.inf, 0


class Verdicts(NamedTuple):
    """For each query: its best candidates, best first, and the score that the first must pass."""

    people: Int[np.ndarray, "queries top"]
    scores: Float[np.ndarray, "queries top"]
    thresholds: Float[np.ndarray, " queries"]
    nobody: Bool[np.ndarray, " queries"]

    def named(self) -> Int[np.ndarray, " queries"]:
        """The person, or `STRANGER`, or `NOBODY`."""
        named = np.where(self.scores[:, 0] > self.thresholds, self.people[:, 0], STRANGER)
        return np.where(self.nobody, NOBODY, named)


class Identifier:
    """Enrolled recordings, their people as numbers from 0, and perhaps some of the `empty` room.

    A person's score is the log likelihood ratio of their best mode against a stranger. A scorer that
    is not a plain distance gives the scores itself, and the model only accepts or rejects its choice.
    `learned` says that the encoder was trained on some of these people.
    """

    def __init__(
        self,
        space: Space,
        calibration: Calibration | None,
        enrolled: Evidence,
        person: Int[np.ndarray, " recordings"],
        learned: bool = False,
        empty: Evidence | None = None,
    ) -> None:
        self.space = space
        noise, of_run, is_held_out, self._empty_below, _ = calibration or _UNCALIBRATED
        self.population = Population(enrolled, person, noise, is_held_out)
        self.people = self.population.people
        self._room = None
        if empty:
            self._room = Population(empty, np.zeros(len(empty), int), self.population.noise, True)
        own, single = None, self.population.noise.single
        if pairs := self.people * (self.people - 1) / 2:
            own = Impostors.of([self.population.impostors()], pairs, of_run)
        if own and not is_held_out:  # That run saw only people whom it had learned.
            of_run = None
        self.can_reject = bool(own or of_run)
        """Whether there are any impostors to set a threshold on."""
        self._strangers = [Strangers(of_run, own, single)] if self.can_reject else []
        if own and of_run and (learned or enrolled.learned.any()):
            # Training pushed these people apart, but not strangers.
            self._strangers.append(Strangers(of_run, None, single))
        gap = self._strangers[0].gap if self.can_reject else single
        # For the scores. Beside a far larger drift, a gap would be lost in rounding.
        self._gap = max(gap, USUAL_SPREAD * self.population.noise.drift)
        self._support = None
        if not space.gives_scores:
            self._support = self.population.mode_means(enrolled.embeddings)

    def judge(self, queries: Evidence, rate: float | None, top: int = 1) -> Verdicts:
        """Strangers pass at about `rate`. With None, every query passes."""
        size = max(1, _SCORES_AT_ONCE // len(self.population.owner))
        blocks = [
            self._judged(queries[start : start + size], rate, top)
            for start in range(0, len(queries), size)
        ]
        return Verdicts(*map(np.concatenate, zip(*blocks, strict=True)))

    def log_ratios(self, queries: Evidence) -> Float[np.ndarray, "queries people+2"]:
        """Against a stranger: of each person, and then in the columns `NOBODY` and `STRANGER`."""
        ratios = self._log_ratio(*self.population.compare(queries))
        people = np.take_along_axis(ratios, self.population.best_modes(ratios), 1)
        room = np.full(len(queries), -np.inf)
        if self._room:
            room = self._log_ratio(*self._room.compare(queries)).max(1)
        is_still = queries.movement < self._empty_below
        return np.c_[people, np.where(is_still, np.inf, room), np.zeros(len(queries))]

    def likely_rates(self, rate: float) -> tuple[float, float]:
        """A 90% interval for the true false-accept rate, given how few people set the threshold."""
        normal, people = statistics.NormalDist(), 1 + (2 * self._strangers[0].pairs) ** 0.5
        deviate = normal.inv_cdf(self._share(rate))
        reach = normal.inv_cdf(0.95) * ((1 + deviate**2 / 2) / people) ** 0.5
        low, high = (1 - (1 - normal.cdf(deviate + way * reach)) ** self.people for way in (-1, 1))
        return low, high

    def _share(self, rate: float) -> float:
        """A query meets every enrolled person, so each gets a share of the rate."""
        return float(np.clip(-np.expm1(np.log1p(-rate) / self.people), 1e-300, 1 - 1e-12))

    def _limit(self, variances: np.ndarray, share: float) -> np.ndarray:
        """The distance from one person that this share of strangers falls below."""
        return np.min([one.limit(variances, share) for one in self._strangers], axis=0)

    def _log_ratio(self, distances: np.ndarray, variances: np.ndarray) -> np.ndarray:
        """Of normal densities with variances `v` and `v + gap`, in as many dimensions as noise has."""
        wider = variances + self._gap
        each = np.log(wider / variances) - distances * (1 / variances - 1 / wider)
        return each / USUAL_SPREAD**2

    def _judged(self, queries: Evidence, rate: float | None, top: int) -> Verdicts:
        both, rows = self.population.compare(queries), np.arange(len(queries))
        if self._support is None:
            by_mode = self._log_ratio(*both)
        else:
            by_mode = self.space.scores(queries.embeddings, self._support)
        modes = self.population.best_modes(by_mode)
        people = _best(np.take_along_axis(by_mode, modes, 1), top)
        modes = np.take_along_axis(modes, people, 1)
        scores = np.take_along_axis(by_mode, modes, 1)
        best = ModeComparison(*(one[rows, modes[:, 0]] for one in both))
        ratio, nobody = self._log_ratio(*best), queries.movement < self._empty_below
        needed = np.full(len(rows), -np.inf)
        if rate is not None:
            limit = self._limit(best.variances, share := self._share(rate))
            # Two faint points are near each other whoever they show: by chance, their lengths apart.
            lengths = energy(queries.points) + self.population.lengths[modes[:, 0]]
            by_chance = np.exp(self._strangers[0].spread * statistics.NormalDist().inv_cdf(share))
            limit = np.minimum(limit, lengths * np.minimum(limit / best.variances, by_chance))
            needed = self._log_ratio(limit, best.variances)
        if self._room:
            distances, variances = self._room.compare(queries)
            room = self._log_ratio(distances, variances).max(1)
            is_near = (distances < self._limit(variances, _MISTAKEN_FOR_EMPTY)).any(1)
            nobody |= is_near & (room > ratio)
            needed = np.maximum(needed, room) if rate else needed
        return Verdicts(people, scores, scores[:, 0] - ratio + needed, nobody)


def _best(scores: np.ndarray, top: int) -> np.ndarray:
    """The columns of each row's highest scores, in falling order."""
    first = max(0, scores.shape[1] - top)
    columns = np.sort(np.argpartition(scores, first, axis=1)[:, first:])
    order = np.argsort(-np.take_along_axis(scores, columns, 1), kind="stable")
    return np.take_along_axis(columns, order, 1)
