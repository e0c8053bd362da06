"""How fast a recording varies, whichever channels it shows in."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from simid_jax.models.layers.statistics import Cells, Used, WhitenedMean, exact_dot

_MOST_CHANNELS, _MOST_CYCLES = 48, 128
_FLOOR, _RIDGE = 1e-6, 0.1


def log_spectrum(x: Float[Array, "batch time channels"], bands: int) -> Float[Array, "batch bands"]:
    """The log of each band's share of a channel's variance, averaged over channels.

    Bands are evenly spaced in log frequency, from one cycle a window. A matrix product stands in
    for the FFT, which not every export format has.
    """
    x = x[..., :: -(-x.shape[-1] // _MOST_CHANNELS)]  # Neighbouring subcarriers say the same.
    x = jax.lax.optimization_barrier(x)  # Or each pass below would read all channels.
    moving, length = x - x.mean(1, keepdims=True), x.shape[1]
    energy = jnp.square(moving).sum(1) + 1e-10
    cycles = np.arange(1, np.clip(length // 2, 1, _MOST_CYCLES) + 1)
    angles = 2 * np.pi * cycles[:, None] * np.arange(length) / length
    waves = np.r_[np.cos(angles), np.sin(angles)] * np.hanning(length) * (2 / length) ** 0.5
    centres, step = np.linspace(0, np.log(cycles[-1]), bands, retstep=True)
    centres = np.exp(centres)
    filters = (1 - np.abs(cycles[:, None] - centres) / np.fmax(1, centres * step)).clip(0)
    power = jnp.square(exact_dot(moving.mT, waves.T.astype(np.float32)))
    shares, pooling = (power / energy[..., None]).sum(1), np.r_[filters, filters] / x.shape[2]
    return jnp.log(exact_dot(shares, pooling.astype(np.float32)) + _FLOOR)


class Spectrum(nnx.Module):
    """`log_spectrum`, whitened. Tempo outlasts a change of room or day, which moves the channels."""

    def __init__(self, bands: int) -> None:
        self.features, self.whitened = bands, WhitenedMean(bands, _RIDGE)

    def fit(self, x: Float[Array, "batch time channels"], cells: Cells, used: Used) -> Array:
        """Sets the whitening from training recordings, and returns their summaries."""
        self.whitened.fit(spectra := log_spectrum(x, self.features)[:, None], cells, used)
        return self.whitened(spectra)

    def __call__(self, x: Float[Array, "batch time channels"]) -> Float[Array, "batch bands"]:
        return self.whitened(log_spectrum(x, self.features)[:, None])
