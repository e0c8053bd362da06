"""The longest distance at which a query is taken for an enrolled person.

Its constants were chosen on training people of three real data sets, and on simulated people.
"""

import numpy as np

from simid_jax.identification.calibration import USUAL_REACH, Calibration
from simid_jax.identification.impostors import Limit, Pairs, Tail

# By how much, as a log, distances differ between the calibration's models and place and these.
_MISMATCH = 0.17
_DEVIATIONS_BY_CHANCE = 2.5
_FEWEST_PEOPLE_TO_TRUST = 6  # Fewer may all be far apart by chance.
# How far the limit moves toward people's own reach, from beyond it and from short of it.
_CAUTION, _LENIENCE = 0.35, 0.05
_HOUSEHOLD_SPREAD, _HOUSEHOLD_REACH = 0.25, 1.6
# The nearest pairs are the quieter ones, so the limit falls by less than the noise.
_HOUSEHOLD_SLOPE = 0.8
# A query this many times nearer than a few people are to each other is no stranger.
_FAR_WITHIN = 30


def corrected(
    calibration: Calibration, pairs: Pairs, people: int, share: float, learned: bool
) -> Limit:
    """The calibration's limit, moved toward that of the enrolled people as far as they are surer."""
    limit, spread = calibration.limit(share), calibration.spread(pairs.noise.mean())
    relative = Pairs(pairs.distance / limit.at(pairs.noise), pairs.noise)
    shift = np.log(Tail.of(relative, people).predicted(share, spread))
    if learned:  # The model pushed these people apart, and will not do so for strangers.
        shift = min(shift, 0.0)
    elif people < _FEWEST_PEOPLE_TO_TRUST:
        shift = min(shift, max(0.0, shift - np.log(_FAR_WITHIN)))
    ours, theirs = spread**2 / (people - 1), _MISMATCH**2 + spread**2 / calibration.people
    # Beyond what chance explains, the calibration does not fit this place.
    theirs += max(0.0, shift**2 - _DEVIATIONS_BY_CHANCE**2 * (ours + theirs))
    factor = np.exp(shift * theirs / (ours + theirs))
    # Pairs with little noise tell how near people are, and nothing about noisier queries.
    change = (factor - 1) * np.minimum(limit.distances, limit.at(pairs.noise.mean()))
    return Limit(limit.distances + change, limit.noises)


def of_the_enrolled(
    pairs: Pairs, people: int, share: float, household: Calibration | None
) -> Limit:
    """From the enrolled people alone. It is less wary with a calibration on the `household`,
    since `within_household_reach` then bounds it.
    """
    tail = Tail.of(pairs, people)
    if not household:
        return Limit(np.array([tail.predicted(share)]), np.array([tail.noise]))
    # What outlasts a session has few features, and distances in those vary more.
    measured = household.spread(tail.noise) if household.noise.drift else 0.0
    distance = tail.predicted(share, max(_HOUSEHOLD_SPREAD, measured))
    noiseless = max(0.0, distance - _HOUSEHOLD_SLOPE * tail.noise)
    return Limit(np.array([noiseless, distance]), np.array([0.0, tail.noise]))


def toward_own_reach(
    limit: np.ndarray, noise: np.ndarray, calibration: Calibration | None
) -> np.ndarray:
    """Beyond the reach of people's own queries, a stricter limit costs few names.

    Short of it names are lost quickly, and a calibration's prediction bound errs on the strict side.
    """
    reach = (calibration.own_reach if calibration else USUAL_REACH) * noise.clip(0)
    pull = np.where(limit > reach, _CAUTION, _LENIENCE if calibration else 0.0)
    return limit * (reach / limit) ** pull


def within_household_reach(limit: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """A few people may all be far apart by chance, which says nothing of the nearest stranger."""
    noise = noise.clip(0)
    reach = np.maximum(_HOUSEHOLD_REACH * noise, limit / _FAR_WITHIN)
    return np.minimum(np.minimum(limit, np.sqrt(limit * noise)), reach)
