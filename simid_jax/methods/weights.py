"""A model's weights as named NumPy arrays. Random state is not among them."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from simid_jax.errors import InputError, listing
from simid_jax.models.snapshot import Snapshot

_Module = TypeVar("_Module", bound=nnx.Module)


def _name(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def _arrays(snapshot: Snapshot) -> dict[str, Any]:
    flat = [*nnx.to_flat_state(snapshot.params), *nnx.to_flat_state(snapshot.statistics)]
    return {_name(path): array for path, leaf in flat for array in jax.tree.leaves(leaf)}


def weights_of(model: nnx.Module) -> dict[str, np.ndarray]:
    """Copies of all parameters and statistics by path, as in `encoder/stem/conv/kernel`."""
    return {name: np.array(array, order="C") for name, array in _arrays(Snapshot.of(model)).items()}


def with_weights(model: _Module, weights: Mapping[str, np.ndarray]) -> _Module:
    """A copy of a model, abstract or not, with these weights. It needs one for every name."""
    snapshot = Snapshot.of(model)
    wrong = [
        name
        for name, array in _arrays(snapshot).items()
        if name not in weights or weights[name].shape != np.shape(array)
    ]
    if wrong:
        raise InputError(f"the weights do not fit the model's config: {listing(wrong, 3)}")

    def filled(path: tuple[Any, ...], leaf: Any) -> Any:
        return jax.tree.map(lambda _: jax.device_put(weights[_name(path)]), leaf)

    return snapshot.replace(
        params=nnx.map_state(filled, snapshot.params),
        statistics=nnx.map_state(filled, snapshot.statistics),
    ).module()
