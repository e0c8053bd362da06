"""The threshold: the distance that only a given share of strangers falls below.

A stranger's distance is log-normal around `v + gap`, and the gap depends on who the two people are.
Impostors give a sample of gaps. The fewer people they are, the more it leans on a log-normal prior.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from simid_jax.identification.evidence import means_by

USUAL_SPREAD, _PRIOR_DISTANCES = 0.2, 10
"""The prior standard deviation of a log distance that is all noise, and what that prior is worth."""
_GAP_SPREAD, _PRIOR_PAIRS = 0.5, 6
"""The prior standard deviation of a log gap, and how many pairs of people that prior is worth."""
_TRANSFER = 0.1
"""What one of a run's pairs says about look-alikes. Other models measured it, maybe elsewhere."""

_EDGES = np.r_[0, np.geomspace(1e-5, 0.05, 14), np.linspace(0.1, 1, 10)]
LEVELS, _LEVEL_WEIGHTS = (_EDGES[1:] + _EDGES[:-1]) / 2, np.diff(_EDGES)
"""The quantiles of the gap that are kept. They are dense where people are most alike."""
_NORMAL, _NORMAL_WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_HALVINGS, _KNOTS_IN_AN_OCTAVE = 16, 2
_TINY = 1e-20


class Trials(NamedTuple):
    """Recordings as if they were a stranger's, each against one other person."""

    distances: Float[np.ndarray, " trials"]
    variances: Float[np.ndarray, " trials"]
    pair: Int[np.ndarray, " trials"]
    """From 0. It is equal for the recordings of one mode against one person."""


class Impostors(NamedTuple):
    """What some people's distances from each other say about strangers."""

    gaps: Float[np.ndarray, " levels"]
    """At the `LEVELS`. Noise can make one negative."""
    pairs: float
    """How many pairs of people they are worth."""
    recordings: float
    """The harmonic mean of how many lie behind a gap."""
    spread: float = USUAL_SPREAD

    @classmethod
    def of(cls, groups: Sequence[Trials], pairs: float, prior: Self | None = None) -> Self:
        """The spread is that of the near side alone. A noisy recording can lie very far."""
        gaps, shares, squares = [], [], []
        for distances, variances, pair in groups:
            logs, counts = np.log(distances / variances), np.bincount(pair)[pair]
            usual = _medians_by(logs, pair)[pair]
            gaps.append(np.expm1(usual) * means_by(variances, pair)[pair])
            shares.append(1 / counts)
            nearer = (logs - usual).clip(max=0) / _steadying(np.exp(usual))
            squares.append((2 * nearer**2 * counts / (counts - 1).clip(1))[counts > 1])
        believed = np.full(_PRIOR_DISTANCES, prior.spread if prior else USUAL_SPREAD)
        spread = np.concatenate([believed**2, *squares]).mean() ** 0.5
        recordings = 1 / np.concatenate(shares).mean()
        return cls(np.quantile(np.concatenate(gaps), LEVELS), pairs, recordings, spread)


class Strangers:
    """How far a new person lies from an enrolled one, from a run's impostors, a gallery's, or both.

    The prior gap is `noise`, that of one window.
    """

    def __init__(self, of_run: Impostors | None, own: Impostors | None, noise: float) -> None:
        measured = [one for one in (of_run, own) if one]
        self.spread, self.pairs = measured[-1].spread, sum(one.pairs for one in measured)
        least, pairs = self.spread * noise + _TINY, np.array([one.pairs for one in measured])
        medians = np.array([np.interp(0.5, LEVELS, one.gaps) for one in measured]).clip(least)
        # A few people may be far apart by chance, so the others can lower their gap but not raise it.
        pooled = np.average(np.log([*medians, noise + _TINY]), weights=[*pairs, _PRIOR_PAIRS])
        self.gap = float(min(medians[-1], np.exp(pooled)))

        pairs = pairs * [1 if one is own else _TRANSFER for one in measured]
        shares, trust = pairs / pairs.sum(), pairs.sum() / (pairs.sum() + _PRIOR_PAIRS)
        # A kernel estimate: drawn toward the median, and smoothed by Silverman's rule.
        gaps = np.stack([one.gaps for one in measured])
        drawn = self.gap * (gaps.clip(0) / medians[:, None]) ** trust**0.5
        kernel = np.exp(_GAP_SPREAD * (1 - trust) ** 0.2 * _NORMAL)
        self._gaps = np.where(gaps[..., None] > least, drawn[..., None] * kernel, gaps[..., None])
        self._weights = np.outer(np.outer(shares, _LEVEL_WEIGHTS), _NORMAL_WEIGHTS)
        self._weights /= self._weights.sum()

        # The gaps already hold the modes' share of the noise, which must not count twice.
        held = trust * shares @ [1 / (one.recordings + 1) for one in measured]
        self._fresh_spread = self.spread * (1 - held) ** 0.5

    def limit(self, variances: np.ndarray, share: float) -> np.ndarray:
        """The distance that this share of them falls below, for each amount of noise."""
        from scipy.special import ndtr  # It is slow to import.

        places = np.log2(variances) * _KNOTS_IN_AN_OCTAVE
        knots = np.unique(np.floor(places)[..., None] + [0, 1])
        noises = np.exp2(knots / _KNOTS_IN_AN_OCTAVE)[:, None]
        ratios = (1 + self._gaps.ravel() / noises).clip(USUAL_SPREAD)  # A log needs over 0.
        logs, spreads = np.log(noises * ratios), self._fresh_spread * _steadying(ratios)
        low, high = (logs - 8 * spreads).min(1), (logs + 8 * spreads).max(1)
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            is_over = ndtr((middle[:, None] - logs) / spreads) @ self._weights.ravel() > share
            low, high = np.where(is_over, low, middle), np.where(is_over, middle, high)
        return np.exp(np.interp(places, knots, low))


def _medians_by(values: np.ndarray, group: Int[np.ndarray, " rows"]) -> np.ndarray:
    counts, in_order = np.bincount(group), values[np.lexsort((values, group))]
    first = counts.cumsum() - counts
    return (in_order[first + (counts - 1) // 2] + in_order[first + counts // 2]) / 2


def _steadying(ratio: np.ndarray) -> np.ndarray:
    """How much less a log distance varies at `ratio` times the noise, as a noncentral chi-square's."""
    ratio = ratio.clip(1)
    return np.sqrt(2 * ratio - 1) / ratio
