"""Divides a long recording where the person, or what they do, clearly changes."""

import numpy as np
from jaxtyping import Float, Int

from simid_jax.identification.evidence import energy

# Cutting one person's windows in two removes about one window's noise from their scatter.
_NOISES_TO_CUT = 2.5
_USUAL_MARGINS_TO_SWITCH = 1.3
_LONGEST_SEGMENT = 128
_WINDOWS_TO_MEASURE_NOISE = 5


def clear_changes(points: Float[np.ndarray, "windows features"], noise: float) -> list[int]:
    """The cuts that leave the least scatter within runs of windows, at a price for each cut.

    This is optimal partitioning. `noise` is one window's, and neighbours raise it if they differ more.
    """
    if len(points) >= _WINDOWS_TO_MEASURE_NOISE:
        noise = max(noise, float(np.median(energy(np.diff(points, axis=0)))) / 2)
    if len(points) < 2 or noise <= 0:
        return []
    sums = np.zeros((len(points) + 1, points.shape[1]))
    np.cumsum(points - points.mean(0), axis=0, out=sums[1:])
    cost, last_cut = np.zeros(len(sums)), np.zeros(len(sums), int)
    for stop in range(1, len(sums)):
        starts = np.arange(max(0, stop - _LONGEST_SEGMENT), stop)
        # A run's scatter is its windows' energy, the same for every division, less this.
        explained = energy(sums[stop] - sums[starts]) / (stop - starts)
        options = cost[starts] - explained + _NOISES_TO_CUT * noise
        cost[stop], last_cut[stop] = options.min(), starts[options.argmin()]
    return _traced_back(last_cut)[1:-1]


def changes_of_candidate(
    people: Int[np.ndarray, "windows top"], scores: Float[np.ndarray, "windows top"]
) -> list[int]:
    """Where the best candidate changes for several windows in a row, by Viterbi's algorithm.

    This sees changes that `clear_changes` cannot, since only one direction tells two people apart.
    """
    if scores.shape[1] < 2 or (usual := np.median(scores[:, 0] - scores[:, 1])) <= 0:
        return []
    # A window votes at most once against anyone, however wild it is.
    against = ((scores[:, :1] - scores) / usual).clip(max=1)
    candidates = np.unique(people[:, 0])
    cost, began = np.zeros(len(candidates)), np.zeros(len(candidates), int)
    last_change = np.zeros(len(people) + 1, int)
    for window, (own, votes) in enumerate(zip(people, against, strict=True)):
        switches = cost > cost.min() + _USUAL_MARGINS_TO_SWITCH
        cost[switches], began[switches] = cost.min() + _USUAL_MARGINS_TO_SWITCH, window
        cost += 1 - (candidates[:, None] == own) @ (1 - votes)
        last_change[window + 1] = began[cost.argmin()]
    return _traced_back(last_change)[1:-1]


def _traced_back(last_cut: np.ndarray) -> list[int]:
    cuts = [len(last_cut) - 1]
    while cuts[-1]:
        cuts.append(int(last_cut[cuts[-1]]))
    return cuts[::-1]
