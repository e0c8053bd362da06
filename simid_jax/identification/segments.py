"""Divides a long recording where the person, or what they do, clearly changes."""

import itertools

import numpy as np
from jaxtyping import Float

from simid_jax.identification.evidence import energy

# Cutting one person's windows in two removes about one window's noise from their scatter.
_NOISES_TO_CUT = 2.5
_LONGEST_SEGMENT = 128
_WINDOWS_TO_MEASURE_NOISE = 5


def segments(points: Float[np.ndarray, "windows features"], noise: float) -> list[tuple[int, int]]:
    """Runs of windows, as start and stop, with the least scatter plus a price for each cut.

    This is optimal partitioning. `noise` is one window's, and neighbours raise it if they differ more.
    """
    if len(points) >= _WINDOWS_TO_MEASURE_NOISE:
        noise = max(noise, float(np.median(energy(np.diff(points, axis=0)))) / 2)
    if len(points) < 2 or noise <= 0:
        return [(0, len(points))]
    sums = np.zeros((len(points) + 1, points.shape[1]))
    np.cumsum(points - points.mean(0), axis=0, out=sums[1:])
    cost, last_cut = np.zeros(len(sums)), np.zeros(len(sums), int)
    for stop in range(1, len(sums)):
        starts = np.arange(max(0, stop - _LONGEST_SEGMENT), stop)
        # A run's scatter is its windows' energy, the same for every division, less this.
        explained = energy(sums[stop] - sums[starts]) / (stop - starts)
        options = cost[starts] - explained + _NOISES_TO_CUT * noise
        cost[stop], last_cut[stop] = options.min(), starts[options.argmin()]
    cuts = [len(points)]
    while cuts[-1]:
        cuts.append(int(last_cut[cuts[-1]]))
    return list(itertools.pairwise(reversed(cuts)))
