"""A module as a pytree of plain arrays, with its random state made afresh whenever it is used."""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import PRNGKeyArray


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def _is_random(path: tuple[Any, ...], leaf: Any) -> bool:
    return isinstance(leaf, nnx.RngState) or any(map(_is_key, jax.tree.leaves(leaf)))


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["params", "statistics"],
    meta_fields=["graph", "random_structure", "random_shapes"],
)
@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Calling it calls the module and changes nothing, so it works under every transformation.

    It holds no PRNG key, which neither NumPy nor a checkpoint could store.
    """

    params: Any
    statistics: Any
    """All other state, such as a batch norm's running mean."""
    graph: Any
    random_structure: Any
    random_shapes: tuple[jax.ShapeDtypeStruct, ...]

    @classmethod
    def of(cls, module: nnx.Module) -> Self:
        """The module's present weights and mode."""
        graph, *states = nnx.split(module, _is_random, nnx.Param, ...)
        random, params, statistics = states
        leaves, structure = jax.tree.flatten(random)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        # Flattening copies the variables, which the module may go on to change.
        params, statistics = jax.tree.map(lambda leaf: leaf, (params, statistics))
        return cls(params, statistics, graph, structure, shapes)

    def replace(self, **state: Any) -> Self:
        """The same module with other `params` or `statistics`."""
        return dataclasses.replace(self, **state)

    def module(self, key: PRNGKeyArray | None = None) -> Any:
        """A new module. Each of its random streams starts from its own share of `key`."""

        def fresh(index: int, like: jax.ShapeDtypeStruct) -> jax.Array:
            if not _is_key(like):
                return jnp.zeros(like.shape, like.dtype)
            own = jax.random.fold_in(jax.random.key(0) if key is None else key, index)
            return jax.random.split(own, like.shape)

        leaves = [fresh(index, like) for index, like in enumerate(self.random_shapes)]
        random = jax.tree.unflatten(self.random_structure, leaves)
        return nnx.merge(self.graph, random, self.params, self.statistics, copy=True)

    def __call__(self, *arguments: Any) -> Any:
        return self.module()(*arguments)
