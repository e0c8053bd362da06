"""What an encoder may say about itself. Any NNX module is an encoder without saying any of it."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

InputKind = Literal["amplitude", "complex", "picture"]
"""`complex` windows hold the real parts and then the imaginary ones. A `picture` is a heatmap."""


class Encoder(nnx.Module):
    """The base of encoders that take a key for their randomness, or have closed-form parts.

    A plain module may set the class attributes too, without deriving from this class.
    """

    input_kind: ClassVar[InputKind] = "amplitude"
    wholly_learned: ClassVar[bool] = True
    """Whether gradient descent trains every feature. If not, `learned` gives those it does."""
    fit_ignores_weights: ClassVar[bool] = False
    """Whether `fit` gives the same for any seed, so that a sweep need do it only once."""
    recipe_changes: ClassVar[Mapping[tuple[str, str], Mapping[str, Any]]] = {}
    """By the names of a method and a recipe: the values, by path, that suit this encoder."""
    shortest_input = 1
    """The fewest samples that a window may have."""
    reads_decimated = False
    """Whether it takes a `Decimated` signal in place of the full-rate one."""
    features: int
    learned_features: int
    """Needed only where the encoder is not wholly learned."""

    def __call__(self, x: Array, key: PRNGKeyArray | None = None) -> Float[Array, "batch features"]:
        """The embeddings of a batch. `key` switches dropout and augmentation on."""
        raise NotImplementedError

    def learned(self, x: Array, key: PRNGKeyArray | None = None) -> Array:
        """The part of the embedding that gradient descent trains."""
        return self(x, key)

    def fit(self, x: Array, cells: np.ndarray, groups: np.ndarray, sessions: np.ndarray) -> None:
        """Sets what has a closed form. A group is an action in a scene; a cell, one person in it.

        Where people have several sessions, a cell spans them. Otherwise `sessions` is all 0.
        """

    def fit_like(
        self, final: Self, x: Array, cells: np.ndarray, groups: np.ndarray, sessions: np.ndarray
    ) -> None:
        """`fit`, for a calibration fold. It must repeat any choice of `final` that sets a scale."""
        self.fit(x, cells, groups, sessions)


def trait(encoder: nnx.Module | type, name: str) -> Any:
    """One of `Encoder`'s class attributes, as this encoder sets it or else by default."""
    return getattr(encoder, name, getattr(Encoder, name))
