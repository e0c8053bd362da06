"""Windows that start anywhere in a capture, cut from two stored windows that follow each other."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.data.table import Table


def with_following(table: Table) -> Callable[[Array], Array]:
    """Puts after each row the next window of its capture or, where there is none, itself again."""
    windows = list(zip(table.origin, table.window, strict=True))
    index = {window: row for row, window in enumerate(windows)}
    following = np.array(
        [index.get((origin, at + 1), row) for row, (origin, at) in enumerate(windows)], np.int32
    )
    return lambda rows: jnp.stack([rows, jnp.asarray(following)[rows]], axis=1).ravel()


def random_crops(
    signals: Float[Array, "2*batch time channels"], key: PRNGKeyArray
) -> Float[Array, "batch time channels"]:
    """One window from each pair of rows that `with_following` gave."""
    _, length, channels = signals.shape
    joined = signals.reshape(-1, 2 * length, channels)
    starts = jax.random.randint(key, (len(joined),), 0, length)
    return jax.vmap(lambda x, start: jax.lax.dynamic_slice_in_dim(x, start, length))(joined, starts)
