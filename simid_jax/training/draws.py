"""Batches and keys for many steps at once. Drawn step by step, each would cost dozens of kernels."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from simid_jax.methods.base import Batch, Sampler

STEPS_IN_A_DRAW = 64


class Draw(NamedTuple):
    """All that is random in `STEPS_IN_A_DRAW` steps in a row. Each array has a row for each step."""

    batch: Batch
    key: PRNGKeyArray


def draw(sampler: Sampler, seed: Array, first: Array) -> Draw:
    """For the steps from `first`. Those of step n depend only on the seed and n."""

    def of_step(step: Array) -> Draw:
        root = jax.random.key(seed)
        batch = sampler(jax.random.fold_in(root, 2 * step))
        return Draw(batch, jax.random.fold_in(root, 2 * step + 1))

    return jax.vmap(of_step)(first + jnp.arange(STEPS_IN_A_DRAW))


class Draws:
    """Keeps the latest draw of some seeds, since a call may take fewer steps than that holds."""

    def __init__(self, draw: Callable[[np.int32], Draw]) -> None:
        self._draw = functools.lru_cache(maxsize=1)(draw)

    def over(self, start: int, stop: int, most: int) -> Iterator[tuple[Draw, np.int32, np.int32]]:
        """Each draw that those steps need, with a start and a stop in it up to `most` apart."""
        while start < stop:
            first = start - start % STEPS_IN_A_DRAW
            end = min(stop, start + most, first + STEPS_IN_A_DRAW)
            yield self._draw(np.int32(first)), np.int32(start - first), np.int32(end - first)
            start = end
