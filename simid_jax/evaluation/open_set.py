"""Telling strangers from enrolled people: the threshold, and how it fares on test people."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from simid_jax.data.episodes import EpisodePool, draw_episode
from simid_jax.data.table import Table, number
from simid_jax.evaluation.embedding import for_evaluation
from simid_jax.methods.prototypical import episode_scores
from simid_jax.models.scorers import Scorer

FALSE_ACCEPT_RATE = 0.05
_ENROLMENT_SIZES = (1, 4, 16)
_MOST_WAYS = 64
_TRIALS = 200
_QUANTILES = 4096
_TAIL = 0.02


def by_capture(embeddings: np.ndarray, table: Table) -> tuple[np.ndarray, Table]:
    """Averages each capture's windows, as enrolling or identifying its file does."""
    captures = number(table.origin, table.role)
    sums = np.zeros((captures.max() + 1, embeddings.shape[1]), np.float32)
    np.add.at(sums, captures, embeddings)
    first = np.unique(captures, return_index=True)[1]
    return sums / np.bincount(captures)[:, None].astype(np.float32), table[first]


@functools.partial(jax.jit, static_argnames=["shots", "ways"])
def _trial_scores(
    scorer: Scorer, embeddings: Array, pool: EpisodePool, shots: int, ways: int
) -> tuple[Float[Array, "trials queries ways"], Array]:
    def trial(key: Array) -> tuple[Array, Array]:
        episode = draw_episode(key, pool, shots, queries=ways, ways=ways)
        scores = episode_scores(scorer, embeddings[episode.rows(pool)], episode)
        return scores, episode.label[:, None] == jnp.arange(ways)[None]

    return jax.lax.map(trial, jax.random.split(jax.random.key(0), _TRIALS))


def _trials(
    scorer: Scorer, embeddings: np.ndarray, pool: EpisodePool, shots: int
) -> tuple[np.ndarray, np.ndarray]:
    """Scores of queries against enrolled people, and which are the same person."""
    ways = min(_MOST_WAYS, int(pool.people_per_group.min()))
    scores, same = _trial_scores(for_evaluation(scorer), embeddings, pool, shots, ways)
    return np.asarray(scores), np.asarray(same)


def impostor_gaps(scorer: Scorer, embeddings: np.ndarray, table: Table) -> dict[int, np.ndarray]:
    """By recordings enrolled: how far one person's scores against another fall short of perfect."""
    pool = EpisodePool.of(table, shots=1)
    gaps = {}
    for shots in (size for size in _ENROLMENT_SIZES if size <= pool.most_shots):
        scores, same = _trials(scorer, embeddings, pool, shots)
        gaps[shots] = scorer.ceiling - scores[~same]
    return gaps


@dataclasses.dataclass(frozen=True)
class Calibration:
    """Evenly spaced quantiles of the impostor gaps, for each enrolment size."""

    gaps: dict[int, Float[np.ndarray, " quantiles"]]

    @classmethod
    def of(cls, folds: list[dict[int, np.ndarray]]) -> "Calibration":
        """Takes the hardest fold at each quantile, since new people may resemble any of them."""
        sizes = sorted(set.intersection(*(set(fold) for fold in folds)))
        levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
        return cls(
            {size: np.min([np.quantile(f[size], levels) for f in folds], 0) for size in sizes}
        )

    def widest_gaps(self, recordings: np.ndarray, false_accept_rate: float) -> np.ndarray:
        """The gap to accept for each enrolled person, given how many recordings each has.

        A query meets every enrolled person, so each gets a share of the false-accept rate.
        """
        each = 1 - (1 - false_accept_rate) ** (1 / len(recordings))
        sizes = np.array(list(self.gaps))
        nearest = np.abs(np.log(recordings[:, None] / sizes)).argmin(1)
        return np.array([_lower_quantile(gaps, each) for gaps in self.gaps.values()])[nearest]


def _lower_quantile(gaps: np.ndarray, rate: float) -> float:
    """Small distances follow a power law, which Hill's estimate extends past the sample."""
    tail = gaps[: int(_TAIL * len(gaps)) + 1]
    if rate >= _TAIL or tail[0] <= 0:
        return float(np.quantile(gaps, rate))
    return float(tail[-1] * (rate / _TAIL) ** np.log(tail[-1] / tail[:-1]).mean())


def evaluate_open_set(
    embeddings: np.ndarray, table: Table, scorer: Scorer, calibration: Calibration | None = None
) -> dict[str, Any]:
    """Enrols a random half of the people from one capture each. The other half are strangers."""
    embeddings, table = by_capture(embeddings, table)
    scores, same = _trials(scorer, embeddings, EpisodePool.of(table, shots=1), shots=1)
    ways = scores.shape[-1]
    half = np.random.default_rng(0).random((_TRIALS, 1, ways)).argsort()[..., : ways // 2]
    scores, same = (np.take_along_axis(array, half, -1) for array in (scores, same))
    gap, stranger = scorer.ceiling - scores.max(-1), ~same.any(-1)
    right = np.take_along_axis(same, scores.argmax(-1)[..., None], -1)[..., 0]

    def at(widest: float) -> dict[str, float]:
        return {
            "false_accept_rate": float((gap < widest)[stranger].mean()),
            "identification_rate": float(((gap < widest) & right)[~stranger].mean()),
        }

    ones = np.ones(ways // 2)
    return {
        "enrolled": ways // 2,
        "strangers": ways - ways // 2,
        "stated_false_accept_rate": FALSE_ACCEPT_RATE,
        "calibrated": at(calibration.widest_gaps(ones, FALSE_ACCEPT_RATE)[0])
        if calibration
        else None,
        "threshold_set_on_test": at(np.quantile(gap[stranger], FALSE_ACCEPT_RATE, method="lower")),
    }
