"""Embeds each recording once, in evaluation mode, on all devices."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int
from numpy.lib.stride_tricks import as_strided

from simid_jax import devices
from simid_jax.data.table import Table
from simid_jax.errors import InputError
from simid_jax.evaluation.progress import even_spans
from simid_jax.models.precision import configure
from simid_jax.models.snapshot import Snapshot
from simid_jax.models.tuned.platforms import is_for_gpu
from simid_jax.runtime.sharing import shard_rows
from simid_jax.runtime.spilling import most_bytes_in_memory

_Module = TypeVar("_Module", bound=nnx.Module)

_BATCHES_IN_FLIGHT = 2
_VALUES_CHECKED_AT_ONCE = 2**18


def embed_batch(encoder: Callable[[Array], Array], batch: Array) -> Array:
    """Calls an encoder with float32 products at full precision on every platform."""
    # Accelerators would otherwise round float32 products to 10 or 7 bits.
    with jax.default_matmul_precision("highest"):
        return encoder(batch)


def for_evaluation(
    module: _Module, precision: str = "float32", platform: str | None = None
) -> _Module:
    """A view of the same weights, in evaluation mode."""
    view = Snapshot.of(module).module()
    view.eval()
    configure(view, precision, platform)
    return view


def _rounded_up(count: int) -> int:
    """To four significant bits, so that few sizes are ever compiled and little is padding."""
    unit = 1 << max(0, count.bit_length() - 4)
    return -(-count // unit) * unit


def _batch_size(count: int) -> int:
    """A CPU is quickest while a batch's activations stay in its cache."""
    return min((16 if devices.on_cpu() else 128) * jax.device_count(), _rounded_up(count))


def flattened(tree: Any, platform: str) -> tuple[list[Any], "_OnLeaves"]:
    """A module's arrays as the platform reads them, and a function that embeds a batch with those.

    Walking a module costs more than embedding one recording, so it is done once.
    """
    leaves, structure = jax.tree.flatten(tree)
    is_turned = is_for_gpu(platform)  # cuDNN would transpose each kernel in every call.
    leaves = [
        np.moveaxis(np.asarray(a), -1, 0) if is_turned and np.ndim(a) > 2 else a for a in leaves
    ]
    return leaves, _OnLeaves(structure, is_turned)


@dataclasses.dataclass(frozen=True)
class _OnLeaves:
    structure: Any
    is_turned: bool

    def __call__(self, leaves: list[Any], batch: Array) -> Array:
        leaves = [jnp.moveaxis(a, 0, -1) if self.is_turned and a.ndim > 2 else a for a in leaves]
        return embed_batch(jax.tree.unflatten(self.structure, leaves), batch)


def _program(embed: _OnLeaves) -> Any:
    on_each_device = jax.shard_map(
        lambda leaves, batch: embed(leaves, batch),
        mesh=devices.mesh(),
        in_specs=(devices.whole().spec, devices.divided().spec),
        out_specs=devices.divided().spec,
        check_vma=False,
    )
    return jax.jit(on_each_device, compiler_options=devices.compiler_options())


_program_of_module = functools.lru_cache(maxsize=8)(_program)


class Embedder:
    """Wraps an NNX module, or any JAX function from a batch of recordings to embeddings.

    Modules that differ only in their weights share one compiled program.
    """

    def __init__(self, encoder: Callable[[Array], Array], precision: str = "float32") -> None:
        if is_module := isinstance(encoder, nnx.Module):
            tree: object = Snapshot.of(for_evaluation(encoder, precision, devices.platform()))
        else:
            tree = jax.tree_util.Partial(encoder)
        leaves, embed = flattened(tree, devices.platform())
        self._leaves = devices.replicate(leaves)
        self._program = (_program_of_module if is_module else _program)(embed)

    def compile(self, count: int, window_shape: tuple[int, ...]) -> None:
        """Compiles ahead of time what a call on `count` float32 recordings will run."""
        size = -(-_batch_size(count) // jax.device_count()) * jax.device_count()
        batch = jax.ShapeDtypeStruct((size, *window_shape), np.float32, sharding=devices.divided())
        self._program.lower(self._leaves, batch).compile()

    def __call__(self, signals: Float[np.ndarray, "n ..."]) -> Float[np.ndarray, "n features"]:
        """Embeddings in float32, for any number of recordings."""
        if not len(signals):
            raise InputError("there are no recordings to embed")
        size = _batch_size(len(signals))
        pending: collections.deque[Array] = collections.deque()
        done = []
        for span in even_spans("Embedding", len(signals), size):
            batch = shard_rows(signals, span, size)
            pending.append(self._program(self._leaves, batch))
            if len(pending) > _BATCHES_IN_FLIGHT:
                done.append(devices.gather(pending.popleft())[:size])
        embeddings = np.concatenate(done + [devices.gather(part)[:size] for part in pending])
        return embeddings[: len(signals)].astype(np.float32, copy=False)


class InPlace(NamedTuple):
    """The rows of an array, end to end."""

    values: Float[np.ndarray, " values"]
    first: Int[np.ndarray, ""]
    """Where the first row starts."""
    no_rows: Float[np.ndarray, "0 features"]
    """It carries their length into a compiled program."""

    def rows(self, rows: Int[Array, "..."]) -> Float[Array, "... features"]:
        """Gathers those, on a device."""
        features = self.no_rows.shape[1]
        axes = jax.lax.GatherDimensionNumbers((rows.ndim,), (), (0,))
        starts = (self.first + rows * features)[..., None]
        return jax.lax.gather(self.values, starts, axes, (features,), mode="promise_in_bounds")


class LazyRows:
    """Some rows of an array that may lie on disk. Indexing reads them, in float32."""

    def __init__(self, array: np.ndarray, rows: Int[np.ndarray, " rows"] | None = None) -> None:
        is_whole = rows is None or np.array_equal(rows, np.arange(len(array)))
        self._array, self._rows = array, None if is_whole else rows
        self.features: int = array.shape[1]

    def __len__(self) -> int:
        return len(self._array if self._rows is None else self._rows)

    def __getitem__(self, index: Int[np.ndarray, "..."]) -> Float[np.ndarray, "... features"]:
        rows = index if self._rows is None else self._rows[index]
        if self._array.dtype != np.float32 or not self._array.flags.c_contiguous:
            return self._array[rows].astype(np.float32, copy=False)
        into = devices.aligned_empty((*rows.shape, self.features))
        return np.take(self._array, rows, axis=0, out=into, mode="clip")

    def whole(self) -> Float[np.ndarray, "rows features"]:
        """A copy of all of them."""
        return self[np.arange(len(self))]

    def in_place(self) -> InPlace | None:
        """All of them without a copy, if the device is this host's CPU and can read them as they are."""
        array = self._array
        is_plain = array.dtype == np.float32 and array.flags.c_contiguous and array.flags.aligned
        if not (is_plain and self._rows is None and array.size < 2**31 - devices.ALIGNMENT):
            return None
        if not devices.on_cpu() or jax.process_count() > 1:
            return None
        # The view starts at the boundary before the array. What lies between is never gathered.
        before = array.ctypes.data % devices.ALIGNMENT
        boundary = as_strided(array, (2,), (-before,))[1:]
        values = as_strided(boundary, (before // 4 + array.size,), (4,), writeable=False)
        return InPlace(
            values, np.array(before // 4, np.int32), np.zeros((0, self.features), np.float32)
        )


def most_bytes_resident(memory_gb: float | None) -> int:
    """How large embeddings may be to stay on each device, beside a prepared copy."""
    return min(most_bytes_in_memory(memory_gb), (devices.memory_bytes() or 2**62) // 3)


def check_finite(embeddings: np.ndarray) -> None:
    """Refuses embeddings that hold NaN or infinity. It reads a block at a time."""
    size = max(1, _VALUES_CHECKED_AT_ONCE // embeddings.shape[-1])
    blocks = (embeddings[start : start + size] for start in range(0, len(embeddings), size))
    if bad := sum(int((~np.isfinite(block).all(-1)).sum()) for block in blocks):
        raise InputError(f"the embeddings of {bad:,} recordings are not finite")


def checked_embeddings(embeddings: Any, table: Table) -> np.ndarray:
    """The embeddings as an array, if they are finite and there is one for each row of the table."""
    embeddings = np.asarray(embeddings)
    if embeddings.ndim != 2 or not embeddings.size:
        raise InputError(
            f"the embeddings have shape {embeddings.shape}, not [recordings, features]"
        )
    if not np.can_cast(embeddings.dtype, np.float64, "same_kind"):
        raise InputError(f"the embeddings are of type {embeddings.dtype}, not real numbers")
    if len(embeddings) != len(table):
        raise InputError(f"{len(embeddings)} embeddings do not match {len(table)} labels")
    check_finite(embeddings)
    return embeddings
