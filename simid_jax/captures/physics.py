"""What is true of any radio channel, and so shows whether a file has been read rightly."""

import numpy as np
from jaxtyping import Complex, Float

NOISE, SIGNAL = 0.4, 0.6
"""Bounds on `likeness`. Real captures gave at least 0.6, and empty bands about 0.12."""


def likeness(csi: Complex[np.ndarray, "packets subcarriers"]) -> Float[np.ndarray, " packets"]:
    """Near 1 if the phase turns steadily from each subcarrier to the next, and near 0 for noise."""
    turns = csi[:, 1:] * csi[:, :-1].conj()
    turns *= 1 / (np.abs(turns) + 1e-9)
    return np.abs(turns.mean(1))


def is_noise_among_signal(likenesses: Float[np.ndarray, " packets"]) -> np.ndarray:
    """The packets that are noise, in a file whose usual packet is not."""
    return (likenesses < NOISE) & (np.median(likenesses) > SIGNAL)
