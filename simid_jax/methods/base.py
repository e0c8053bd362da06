"""What the training loop and the evaluators need from a method."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from flax import nnx
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simid_jax.data.table import Table
from simid_jax.errors import InputError
from simid_jax.models.catalogue import SERIES_ENCODERS, Catalogue
from simid_jax.models.decimated import Decimated
from simid_jax.models.layers import Encoder
from simid_jax.models.scorers import L2, Scorer


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Enough to build a model's shapes again."""

    method: str
    encoder: str
    channels: int
    scorer: str | None = None
    people: int = 0
    """Classes in training, for methods with a classifier."""
    actions: int = 0
    full_length: int | None = None
    """If set, the encoder works at this length, and shorter input is decimated by `step`."""
    step: int = 1
    scorer_starts_as_distance: bool = False


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The size and kind of a training batch. Each method reads the fields that it has."""

    shots: int = 4
    ways: int | None = None
    queries: int = 128
    batch_size: int = 128
    as_published: bool = False
    """Draws batches as the authors do, with no augmentation."""
    distinct_queries: bool = True


class Batch(NamedTuple):
    rows: Int[Array, "..."]
    """Indices into the training table."""
    targets: Any


Sampler = Callable[[PRNGKeyArray], Batch]


class Method(nnx.Module):
    """An encoder and a scorer, with the batches and the loss that train them."""

    encoders: ClassVar[Catalogue] = SERIES_ENCODERS
    flags: ClassVar[tuple[str, ...]] = ("batch_size",)
    """Which of the method-specific training options it reads."""
    scorer: Scorer

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.encoder: Encoder = self.encoders[config.encoder](config.channels, rngs)
        self.scorer = L2()

    def __call__(
        self, signals: Float[Array, "batch time channels"], key: PRNGKeyArray | None = None
    ) -> Float[Array, "batch features"]:
        """Embeddings, before any normalising that the scorer does."""
        return self.encoder(self.inputs(signals), key)

    def learned(self, signals: Array, key: PRNGKeyArray) -> Array:
        return self.encoder.learned(self.inputs(signals), key)

    def check_length(self, length: int) -> None:
        if (self.config.full_length or length) < self.encoder.shortest_input:
            raise InputError(
                f"--encoder={self.config.encoder} needs {self.encoder.shortest_input} samples, "
                f"and the recordings have {length}"
            )

    def inputs(self, signals: Array) -> Any:
        length = self.config.full_length
        if length is None or length == signals.shape[1]:
            return signals
        decimated = Decimated(signals, length, self.config.step)
        return decimated if self.encoder.reads_decimated else decimated.restore()

    @classmethod
    def within_data(cls, sampling: Sampling, table: Table) -> Sampling:
        """The nearest sampling that the table can supply."""
        return sampling

    def sampler(self, table: Table, sampling: Sampling) -> Sampler:
        raise NotImplementedError

    def loss(
        self, signals: Array, targets: Any, sampling: Sampling, key: PRNGKeyArray
    ) -> Float[Array, ""]:
        """`signals` are those of a batch's rows."""
        raise NotImplementedError
