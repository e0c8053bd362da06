"""One mesh over every device of every host, along which batches and episodes are divided."""

import functools
import math
import pickle
import socket
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from simid_jax.runtime import buckets
from simid_jax.runtime.files import absolute, cache_folder, is_remote

AXIS = "batch"
ALIGNMENT = 64
"""JAX's CPU backend uses an array without copying it if it starts at a multiple of so many bytes."""
_WORTH_A_REQUEST_SECONDS = 0.2


def use_compilation_cache(workdir: str | None = None) -> None:
    """Keeps compiled programs in $JAX_COMPILATION_CACHE_DIR, or else in the user's cache.

    Only process 0 writes them, so a `workdir` in a bucket takes them instead, for every host to read.
    """
    default = absolute(workdir) / "compiled" if workdir and is_remote(workdir) else cache_folder()
    folder = jax.config.values["jax_compilation_cache_dir"] or str(default)
    least_seconds = _WORTH_A_REQUEST_SECONDS if is_remote(folder) else 0.0
    if folder.startswith(buckets.SCHEME):
        folder = buckets.name_for_other_libraries(folder)
        # XLA would open its own caches in that folder, without our client.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", least_seconds)


@functools.cache
def mesh() -> Mesh:
    """All devices along one axis. `jax.make_mesh` refuses several slices, or several GPU hosts."""
    return Mesh(np.array(jax.devices()), (AXIS,), axis_types=(AxisType.Auto,))


def whole(over: Mesh | AbstractMesh | None = None) -> NamedSharding:
    """A copy on every device."""
    return NamedSharding(over or mesh(), PartitionSpec())


def divided(over: Mesh | None = None) -> NamedSharding:
    """The first axis divided among the devices."""
    return NamedSharding(over or mesh(), PartitionSpec(AXIS))


def replicate(tree: Any) -> Any:
    """Puts a copy on every device. Every process must pass the same values."""

    def place(leaf: Any) -> jax.Array:
        if jax.process_count() == 1:
            return jax.device_put(leaf, whole())
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            return leaf
        return jax.make_array_from_process_local_data(whole(), np.asarray(leaf), np.shape(leaf))

    return jax.tree.map(place, tree)


def shard(array: np.ndarray, length: int = 0) -> jax.Array:
    """Divides the first axis among the devices, after padding it to `length` and to an even share."""
    share = -(-max(length, len(array)) // jax.device_count())

    def part(index: Any) -> np.ndarray:
        start = index[0].start or 0
        rows = array[start : start + share]
        if len(rows) == share:
            return rows
        return np.concatenate([rows, array[-1:].repeat(share - len(rows), axis=0)])

    shape = (share * jax.device_count(), *array.shape[1:])
    return jax.make_array_from_callback(shape, divided(), part)


def aligned_empty(shape: tuple[int, ...]) -> np.ndarray:
    """Float32 that has the `ALIGNMENT`."""
    buffer = np.empty(math.prod(shape) + ALIGNMENT // 4, np.float32)
    return buffer[-buffer.ctypes.data % ALIGNMENT // 4 :][: math.prod(shape)].reshape(shape)


def gather(array: jax.Array) -> np.ndarray:
    """The whole of a divided array, on every host."""
    if array.is_fully_addressable:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)


def to_host(tree: Any) -> Any:
    """Copies, so that donating the originals cannot change them."""
    return jax.tree.map(np.array, tree)


def memory_bytes() -> int | None:
    """Of one device. None for a CPU, whose devices share the host's memory."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def platform() -> str:
    """`cpu`, `gpu` or `tpu`. Every choice that depends on the kind of device asks here."""
    return jax.default_backend()


def on_cpu() -> bool:
    """Whether there is no accelerator."""
    return platform() == "cpu"


def compiler_options(kind: str | None = None) -> dict[str, Any]:
    """For programs that run a network, on this platform or on another `kind`."""
    tuned: dict[str, dict[str, Any]] = {
        "cpu": {"xla_cpu_prefer_vector_width": 512},
        # On an H100, searching for Triton products is slow to compile and no quicker than cuBLAS.
        "gpu": {"xla_gpu_enable_triton_gemm": False},
    }
    return tuned.get(kind or platform(), {})


def is_lead() -> bool:
    """Whether this is the one process that writes and prints."""
    return jax.process_index() == 0


def from_every_process(value: Any) -> list[Any]:
    """What each process passed, in their order."""
    if jax.process_count() == 1:
        return [value]
    content = pickle.dumps(value)
    padded = np.frombuffer(content.ljust(largest(len(content))[0], b"\0"), np.uint8)
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


@functools.cache
def processes_on_this_host() -> int:
    """Of this job, which share the host's memory. All must make their first call together."""
    host = socket.gethostname()
    return from_every_process(host).count(host)


def from_lead(tree: Any) -> Any:
    """Process 0's arrays, on every process. The others pass arrays of the same shapes."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


def largest(*values: int) -> list[int]:
    """Each value's maximum over the processes, so that all take the same decision."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def barrier() -> None:
    """Waits until every process has come this far."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("barrier")
