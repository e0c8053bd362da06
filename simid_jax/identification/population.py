"""The model: PLDA with spherical covariances, in which a person has several modes.

    window = mode's centre + session's drift + recording's noise + window's noise

So a query's squared distance from the mean of its own mode is about `v`, the sum of the variances
that have not averaged out on either side. From another person's mode it is about `v + gap`.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from simid_jax.data.table import number
from simid_jax.identification.evidence import Evidence, energy, means_by
from simid_jax.identification.impostors import Trials
from simid_jax.identification.modes import find_modes

_PRIOR_SAMPLES = 10
"""How many recordings or sessions a prior variance is worth."""
_PASSING_SHARE = 0.9
"""The share of `single` that is taken to be `passing`, until a long recording measures that."""
_MOST_IMPOSTOR_PAIRS = 2**20
_TINY = 1e-20


class Noise(NamedTuple):
    """The variance components, as mean squared distances. NaN where nothing has measured one."""

    single: float = np.nan
    """Of one window, from the centre of its mode in its session."""
    passing: float = np.nan
    """The part of `single` that averages out over a recording's windows."""
    drift: float = np.nan
    """Of a session, which adds it to all of its recordings."""

    def within_session(self, evidence: Evidence) -> Float[np.ndarray, " recordings"]:
        """Of each recording's mean."""
        passing = _PASSING_SHARE * self.single if np.isnan(self.passing) else self.passing
        return self.single - min(passing, self.single) * (1 - 1 / evidence.windows.clip(1))


UNMEASURED = Noise()


class ModeComparison(NamedTuple):
    """Queries against modes."""

    distances: np.ndarray
    """Squared."""
    variances: np.ndarray
    """`v`: what they would be on average if the query were of that mode."""


class Population:
    """The model, fitted to recordings of people who are numbered from 0.

    `prior` is the noise that a run measured. If that was on held-out people, it is worth
    `_PRIOR_SAMPLES`. If not, it only fills in what these recordings cannot show.
    """

    def __init__(
        self,
        evidence: Evidence,
        person: Int[np.ndarray, " recordings"],
        prior: Noise = UNMEASURED,
        is_held_out: bool = False,
    ) -> None:
        self.evidence, self.person, self.people = evidence, person, int(person.max()) + 1
        sitting = number(person, evidence.session)
        self.mode = find_modes(
            evidence.points, person, sitting, evidence.learned, np.nan_to_num(prior.single)
        )
        self.owner = person[np.unique(self.mode, return_index=True)[1]]
        """Each mode's person, in rising order."""
        # A cell is one mode in one session. A mode's cells weigh equally.
        self._cell = number(self.mode, sitting)
        first = np.unique(self._cell, return_index=True)[1]
        self._cell_mode, self._cell_session = self.mode[first], evidence.session[first]
        self._origin = evidence.points.mean(0)  # Distances near the origin lose the fewest digits.
        self._cells = means_by(evidence.points, self._cell) - self._origin
        # An encoder makes what it learned look quieter than a query will, so others count first.
        self._counted = ~evidence.learned | evidence.learned.all()
        self._fit_noise(prior, _PRIOR_SAMPLES if is_held_out else 0)
        self._modes = self._modes_of(np.ones(len(first), bool))
        self.lengths = energy(self._modes[0] + self._origin)
        """Each mode's, squared."""

    def mode_means(self, values: np.ndarray) -> np.ndarray:
        """The mean of each mode's rows, with its sessions weighed equally."""
        return means_by(means_by(values, self._cell), self._cell_mode)

    def compare(self, queries: Evidence) -> ModeComparison:
        """[queries, modes], for queries from a new session."""
        return self._compare(queries, *self._modes)

    def best_modes(self, scores: np.ndarray) -> Int[np.ndarray, "queries people"]:
        """Each person's mode with the highest of these [queries, modes] scores."""
        modes = np.arange(len(self.owner))
        if len(modes) == self.people:
            return np.broadcast_to(modes, scores.shape)
        first = np.searchsorted(self.owner, np.arange(self.people))
        is_best = scores == np.maximum.reduceat(scores, first, axis=1)[:, self.owner]
        return np.maximum.reduceat(modes * is_best, first, axis=1)

    def impostors(self) -> Trials:
        """Recordings as if they were a stranger's, against the nearest mode of every other person.

        If any such pair is from different sessions, only those count.
        """
        rows = np.random.default_rng(0).permutation(np.flatnonzero(self._counted))
        rows, parts = rows[: _MOST_IMPOSTOR_PAIRS // len(self.owner) + 1], []
        returns = np.bincount(self._cell_mode) > 1
        for session in np.unique(self.evidence.session[rows]):
            own = rows[self.evidence.session[rows] == session]
            is_apart = self._cell_session != session  # A query will be from a new session too.
            modes = self._modes_of(is_apart | ~returns[self._cell_mode])
            both = self._compare(self.evidence[own], *modes)
            best = self.best_modes(both.variances - both.distances)
            others = self.person[own, None] != np.arange(self.people)
            apart = np.isin(best, self._cell_mode[is_apart])[others]
            pair = (self.mode[own, None] * self.people + np.arange(self.people))[others]
            parts.append([*(np.take_along_axis(one, best, 1)[others] for one in both), pair, apart])
        trials = np.concatenate(parts, axis=1)
        distances, variances, pair, _ = trials[:, trials[-1] == trials[-1].max()]
        return Trials(distances, variances, number(pair.astype(int)))

    def _modes_of(self, cells: Bool[np.ndarray, " cells"]) -> tuple[np.ndarray, ...]:
        """Each mode's mean over these cells, its squared length, and its noise."""
        means = means_by(self._cells[cells], mode := self._cell_mode[cells])
        return means, energy(means), _noise_of_means(self._cell_noise[cells], mode)

    def _compare(self, queries: Evidence, *modes: np.ndarray) -> ModeComparison:
        (means, lengths, noise), points = modes, queries.points - self._origin
        distances = energy(points)[:, None] + lengths - 2 * points @ means.T
        own = (self.noise.within_session(queries) + self.noise.drift).astype(np.float32)
        variances = (self._scale * (own[:, None] + noise)).clip(_TINY)
        return ModeComparison(distances.clip(_TINY), variances)

    def _fit_noise(self, prior: Noise, worth: float) -> None:
        evidence, counted = self.evidence, self._counted
        averaged = 1 - 1 / np.where(evidence.windows > 1, evidence.windows, np.nan)
        passing = shrunk((evidence.scatter / averaged)[counted], prior.passing, worth)
        singles = _squared_deviations(evidence.points, self._cell) + evidence.scatter
        single = np.fmax(shrunk(singles[counted], prior.single, worth), passing)
        if np.isnan(single):  # Nothing tells noise from people, so each gets half of the variance.
            single = np.median(energy(self._cells)) / 2 or 1.0  # One recording has no scale.
        noise = Noise(float(single), passing)
        of_cells = _noise_of_means(noise.within_session(evidence), self._cell)
        drifts = _squared_deviations(self._cells, self._cell_mode) - of_cells
        self.noise = noise._replace(drift=float(np.fmax(shrunk(drifts, prior.drift, worth), 0)))
        self._cell_noise = (of_cells + self.noise.drift).astype(np.float32)

        # Some actions vary more than others. Each mode's scale is drawn toward that of all.
        usual = np.where(counted, shrunk(singles[counted]), shrunk(singles[~counted]))
        logs = np.log(singles.clip(_TINY) / usual.clip(_TINY))
        sums, counts = (np.bincount(self.mode, x) for x in (np.nan_to_num(logs), ~np.isnan(logs)))
        self._scale = np.exp(sums / (counts + _PRIOR_SAMPLES)).astype(np.float32)


def shrunk(samples: np.ndarray, prior: float = np.nan, worth: float = 0.0) -> float:
    """The samples' median, drawn toward a prior that counts as `worth` samples. NaN is unknown."""
    if not len(known := samples[~np.isnan(samples)]):
        return prior
    median = float(np.median(known))
    return median if np.isnan(prior) else median + (prior - median) * worth / (worth + len(known))


def _squared_deviations(points: np.ndarray, group: Int[np.ndarray, " rows"]) -> np.ndarray:
    """Each row's unbiased estimate of its group's variance, or NaN if it is alone."""
    counts = np.bincount(group)[group]
    others = np.where(counts > 1, counts - 1, np.nan)
    return energy(points - means_by(points, group)[group]) * counts / others


def _noise_of_means(noise: np.ndarray, group: Int[np.ndarray, " rows"]) -> np.ndarray:
    return means_by(noise, group) / np.bincount(group).astype(noise.dtype)
