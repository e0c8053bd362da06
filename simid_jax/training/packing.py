"""Many small arrays as a few flat buffers, so that one kernel updates them all."""

import collections
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

Packed = dict[str, list[Any]]
"""The buffers of each kind."""

# A larger array keeps a kernel busy by itself, and is not worth copying in and out.
_MOST_VALUES = 2**17


class Packing:
    """Packs trees that are shaped as `like` is, on the host or in a program.

    Leaves share a buffer if `kind` gives them one name, from their path and value. Those that it calls
    `ALONE` stay as they are. A buffer has several axes if its leaves have.
    """

    ALONE = "alone"

    def __init__(self, like: Any, kind: Callable[[tuple[Any, ...], Any], str]) -> None:
        with_paths, self._structure = jax.tree.flatten_with_path(like)
        self._shapes = [np.shape(leaf) for _, leaf in with_paths]
        self._orders: list[list[int]] = []
        groups: dict[tuple[str, Hashable], list[int]] = collections.defaultdict(list)
        for place, (path, leaf) in enumerate(with_paths):
            name, shape = kind(path, leaf), np.shape(leaf)
            self._orders.append([*range(len(shape))] if name == self.ALONE else _axis_order(shape))
            if name == self.ALONE or math.prod(shape) > _MOST_VALUES:
                groups[name, place].append(place)
            else:  # Vectors, matrices and convolutions' kernels are kept apart.
                groups[name, (leaf.dtype, np.clip(len(shape), 1, 3))].append(place)
        self._buffers: dict[str, list[list[int]]] = {}
        for (name, _), places in groups.items():
            self._buffers.setdefault(name, []).append(places)

    def pack(self, tree: Any) -> Packed:
        """The buffers that hold a tree's leaves."""
        leaves = jax.tree.leaves(tree)
        return {
            name: [
                _joined([_turned(leaves[at], self._orders[at]) for at in places])
                for places in buffers
            ]
            for name, buffers in self._buffers.items()
        }

    def unpack(self, packed: Packed) -> Any:
        """The inverse of `pack`."""
        leaves: list[Any] = [None] * len(self._shapes)
        for name, buffers in self._buffers.items():
            for places, buffer in zip(buffers, packed[name], strict=True):
                shapes = [[self._shapes[at][axis] for axis in self._orders[at]] for at in places]
                for at, leaf in zip(places, _split(buffer, shapes), strict=True):
                    leaves[at] = _turned(leaf, np.argsort(self._orders[at]).tolist())
        return jax.tree.unflatten(self._structure, leaves)


def _axis_order(shape: tuple[int, ...]) -> list[int]:
    """Outputs first where a GPU wants them so: in a convolution's kernel, and a gate's narrowing one."""
    is_narrowing = len(shape) == 2 and shape[1] < shape[0] and math.prod(shape) <= _MOST_VALUES
    axes = [*range(len(shape))]
    return axes[-1:] + axes[:-1] if len(shape) > 2 or is_narrowing else axes


def _turned(leaf: Any, order: list[int]) -> Any:
    return leaf if order == sorted(order) else leaf.transpose(order)


def _joined(leaves: list[Any]) -> Any:
    if len(leaves) == 1:
        return leaves[0]
    flat = leaves[0].__array_namespace__().concatenate([leaf.ravel() for leaf in leaves])
    return flat[None] if leaves[0].ndim > 1 else flat


def _split(buffer: Any, shapes: list[list[int]]) -> list[Any]:
    if len(shapes) == 1:
        return [buffer]
    flat, bounds = buffer.ravel(), np.cumsum([0, *map(math.prod, shapes)]).tolist()
    return [flat[bounds[at] : bounds[at + 1]].reshape(shape) for at, shape in enumerate(shapes)]
