"""PyTorch's initial values, drawn on the host. JAX would compile a program for each shape."""

import math
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

Initialiser = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
"""From a generator and a kernel's shape to its values."""


def constant(value: float, *shape: int) -> Array:
    """A float32 array of one value."""
    return jax.device_put(np.full(shape, value, np.float32))


def uniform(bound: float) -> Initialiser:
    """Uniform from `-bound` to `bound`."""
    return lambda random, shape: random.uniform(-bound, bound, shape)


def normal(deviation: float) -> Initialiser:
    """Normal around zero."""
    return lambda random, shape: random.normal(0, deviation, shape)


def kaiming_fan_in(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Normal with variance 2 / fan-in (He et al., 2015)."""
    return random.normal(0, math.sqrt(2 * shape[-1] / math.prod(shape)), shape)


def kaiming_fan_out(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Normal with variance 2 / fan-out (He et al., 2015)."""
    return random.normal(0, math.sqrt(2 * shape[-2] / math.prod(shape)), shape)


def draw(initialiser: Initialiser, key: PRNGKeyArray, shape: tuple[int, ...]) -> Array:
    """The same values for a key, whether or not the caller is being traced."""

    def on_host(seed: np.ndarray | Array) -> np.ndarray:
        return initialiser(np.random.default_rng(np.asarray(seed)), shape).astype(np.float32)

    seed = jax.random.key_data(key)
    if isinstance(seed, jax.core.Tracer):
        result = jax.ShapeDtypeStruct(shape, np.float32)
        return jax.pure_callback(on_host, result, seed, vmap_method="sequential")
    return jax.device_put(on_host(seed))
