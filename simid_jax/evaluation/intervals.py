"""95% intervals that allow for a finite set of test recordings."""

import math

import numpy as np
from jaxtyping import Float, Int

_Z = 1.959964
_RESAMPLES = 1000


def effective_count(
    weights: Float[np.ndarray, " recordings"], origins: Int[np.ndarray, " recordings"], draws: float
) -> float:
    """How many independent queries `draws` weighted draws from the recordings are worth.

    Kish's effective size, with the windows of one capture counted as one. However many episodes
    there are, it stays below the number of captures.
    """
    shares = np.bincount(origins, weights) / weights.sum()
    return 1 / (float(np.square(shares).sum()) + 1 / draws)


def sessions_worth(
    queries: Float[np.ndarray, " recordings"],
    right: Float[np.ndarray, " recordings"],
    session: Int[np.ndarray, " recordings"],
    origins: Int[np.ndarray, " recordings"],
    draws: float = math.inf,
) -> float:
    """How many independent queries a test is worth whose independent units are its sessions.

    As in Korn and Graubard (1998), it is the count that has the variance between sessions, lowered
    by Student's t. It lies between the number of sessions and that of the captures.
    """
    from scipy.special import stdtrit

    least, most = (effective_count(queries, unit, draws) for unit in (session, origins))
    asked, hits = (np.bincount(session, values) / queries.sum() for values in (queries, right))
    rate, count = hits.sum(), np.count_nonzero(asked)
    if count < 2 or (variance := np.square(hits - rate * asked).sum()) < 1e-18:
        return min(least, most)
    worth = (
        rate * (1 - rate) / variance * (count - 1) / count * (_Z / stdtrit(count - 1, 0.975)) ** 2
    )
    return float(min(max(worth, least), most))


def wilson(rate: float, count: float) -> list[float]:
    """Wilson's score interval for a rate seen in `count` independent trials."""
    centre = rate + _Z**2 / (2 * count)
    reach = _Z * math.sqrt(rate * (1 - rate) / count + _Z**2 / (4 * count**2))
    low, high = ((centre + side * reach) / (1 + _Z**2 / count) for side in (-1, 1))
    return [max(0.0, min(low, rate)), min(1.0, max(high, rate))]


def bootstrap_weights(people: int) -> Int[np.ndarray, "resamples people"]:
    """How often each person is drawn in each resample, in a byte each."""
    random, chances = np.random.default_rng(0), np.full(people, 1 / people)
    return np.stack(
        [random.multinomial(people, chances).astype(np.uint8) for _ in range(_RESAMPLES)]
    )


def central_95(resampled: Float[np.ndarray, " resamples"]) -> list[float]:
    """The interval that leaves 2.5% of the resamples on each side."""
    return np.quantile(resampled, [0.025, 0.975]).tolist()
