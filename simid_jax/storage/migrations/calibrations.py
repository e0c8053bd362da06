"""A calibration of format 2, as the model that decides today takes it."""

import numpy as np

from simid_jax.identification import Calibration
from simid_jax.identification.impostors import LEVELS, Impostors
from simid_jax.identification.population import Noise

_WINDOWS_AGAINST_PEOPLE = 1


def from_format2(tensors: dict[str, np.ndarray]) -> Calibration:
    """It has the same variances, and quantiles of impostors' distances. It did not measure movement."""
    levels, logs, variance, people = (
        tensors[f"tails/{name}"][_WINDOWS_AGAINST_PEOPLE]
        for name in ("levels", "log_distances", "noise", "people")
    )
    is_held_out = "centres" in tensors
    pairs = people * (people - 1) / (4 if is_held_out else 2)  # People met within one of two folds.
    gaps = np.exp(np.interp(LEVELS, levels, logs)) - variance
    impostors = Impostors(gaps, float(pairs), recordings=1)
    single, passing, drift = tensors["noise"].tolist()
    return Calibration(
        Noise(single or np.nan, passing, drift), impostors, is_held_out, np.nan, int(people)
    )
