"""Ranks a gallery for blocks of probes on all devices. A tie always counts against the model.

Only the places of a probe's matches matter. So the wrong entries ahead of each are counted, and the
gallery is never sorted.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from simid_jax import devices
from simid_jax.data.table import GALLERY, PROBE, Table, number
from simid_jax.errors import InputError
from simid_jax.evaluation.progress import even_spans

TIED_DECIMALS = 12
"""Cosines this close tie, so equal signatures do in whatever order a float64 product sums."""
BLANK_SCORE = -2.0
"""An all-zero signature has no direction, so it comes last for its own person."""

_MOST_COMPARED_IN_TURN = 8
_CHANNELS_PER_PASS = 16
_MOST_PROBES_PER_CALL = 1024
_COUNTING_WORK = 256  # Counting a pair takes about as long as this many features of its product.


@dataclasses.dataclass(frozen=True)
class Sides:
    """A table's probes and gallery as its rows, each ordered by person."""

    probes: Int[np.ndarray, " probes"]
    gallery: Int[np.ndarray, " gallery"]
    person: Int[np.ndarray, " probes"]
    """Numbers the people who have probes."""
    first_match: Int[np.ndarray, " probes"]
    """Where in `gallery` the entries of the probe's own person start."""
    matches: Int[np.ndarray, " probes"]
    """How many of those there are."""

    @classmethod
    def of(cls, table: Table) -> Self:
        """Refuses a table that has nothing to rank."""
        person = number(table.person)
        order = np.argsort(person, kind="stable")
        probes, gallery = (order[table.role[order] == role] for role in (PROBE, GALLERY))
        first = np.searchsorted(person[gallery], person[probes])
        matches = np.searchsorted(person[gallery], person[probes], "right") - first
        if not matches.all() or (matches == len(gallery)).all():
            raise InputError("retrieval needs probes of several people, each with a gallery entry")
        among_probes = np.unique(person[probes], return_inverse=True)[1]
        return cls(probes, gallery, among_probes, first, matches)


class Ranked(NamedTuple):
    """What is kept of the scores of a block of probes."""

    ranks: Int[np.ndarray, "probes matches"]
    """The place of each match from 1, best first. Padding is 0."""
    right_pairs: Int[np.ndarray, "probes thresholds+1"] | None
    """Column k counts the probe's matches that reach exactly k of the thresholds."""
    wrong_pairs: Int[np.ndarray, "probes thresholds+1"] | None
    """Likewise for other people's entries."""


def directions(embeddings: Float[np.ndarray, "n features"]) -> Float[np.ndarray, "n features"]:
    """Rows of unit length in float64. Rows of zeros stay so."""
    rows = embeddings.astype(np.float64)
    lengths = np.sqrt(np.einsum("nf,nf->n", rows, rows))
    rows /= np.where(lengths > 0, lengths, 1)[:, None]
    return rows


def _manhattan(probe: Array, gallery: Float[Array, "channels gallery"]) -> Array:
    """Channel by channel, so that equal entries get equal sums, with no array of differences."""

    def add(total: Array, channel: tuple[Array, Array]) -> tuple[Array, None]:
        return total + jnp.abs(channel[0] - channel[1]), None

    start = jnp.zeros_like(gallery[0])
    return jax.lax.scan(add, start, (probe, gallery), unroll=_CHANNELS_PER_PASS)[0]


def _histogram(scores: Array, edges: Array, counted: Bool[Array, " scores"]) -> Array:
    """Entry k is how many of the counted scores reach exactly k of the rising edges."""
    # Bisection over a power of two needs no bounds, and is much quicker than `jnp.searchsorted`.
    depth = len(edges).bit_length()
    padded = jnp.pad(edges, (1, 2**depth - len(edges) - 1), constant_values=jnp.inf)
    reached = jnp.zeros(len(scores), jnp.int32)
    for bit in reversed(range(depth)):
        further = reached + 2**bit
        edge = padded.at[further].get(mode="promise_in_bounds", wrap_negative_indices=False)
        reached = jnp.where(scores >= edge, further, reached)
    bins = jnp.zeros(len(edges) + 1, jnp.int32).at[reached]
    return bins.add(
        counted.astype(jnp.int32), mode="promise_in_bounds", wrap_negative_indices=False
    )


def _count_reaching(scores: Array, edges: Array, counted: Bool[Array, " scores"]) -> Array:
    """How many of the counted scores reach each of the rising edges."""
    if len(edges) <= _MOST_COMPARED_IN_TURN:
        return jnp.stack([(counted & (scores >= edge)).sum(dtype=jnp.int32) for edge in edges])
    return jax.lax.cumsum(_histogram(scores, edges, counted)[1:], reverse=True)


def _rank_one(
    scores: Float[Array, " gallery"],
    blank: Bool[Array, " gallery"],
    first: Array,
    count: Array,
    thresholds: Array | None,
    most_matches: int,
    tolerance: float,
) -> tuple[Array | None, ...]:
    """A row of `Ranked`, for a probe whose `count` matches start at `first` in the gallery."""
    positions, nth = (jnp.arange(n, dtype=jnp.int32) for n in (len(scores), most_matches))
    own, is_match = first + jnp.minimum(nth, count - 1), nth < count
    wrong = (positions < first) | (positions >= first + count)
    matches = jnp.where(blank[own], BLANK_SCORE, scores[own])
    rising = jnp.sort(jnp.where(is_match, matches, -jnp.inf), stable=False)
    ahead = _count_reaching(scores, rising - tolerance, wrong)[::-1]
    ranks = jnp.where(is_match, ahead + nth + 1, 0)
    if thresholds is None:
        return ranks, None, None
    edges = thresholds - tolerance
    return ranks, _histogram(matches, edges, is_match), _histogram(scores, edges, wrong)


@functools.partial(jax.jit, static_argnames=["most_matches", "by_cosine", "at_once", "mesh"])
def rank_block(
    probes: tuple[Array, Array, Array],
    gallery: Float[Array, "features gallery"],
    blank: Bool[Array, " gallery"],
    thresholds: Array | None,
    *,
    most_matches: int,
    by_cosine: bool,
    at_once: int,
    mesh: Mesh,
) -> tuple[Array | None, ...]:
    """The compiled program behind `rank`. Each probe comes with its first match and their count."""
    tolerance = 10.0**-TIED_DECIMALS if by_cosine else 0.0

    def rank_share(probes: tuple[Array, ...], shared: tuple[Any, ...]) -> tuple[Array | None, ...]:
        gallery, blank, thresholds = shared

        def rank_one(row: tuple[Array, ...]) -> tuple[Array | None, ...]:
            scores, probe, first, count = row
            either_blank = (blank | (probe == 0).all()) & by_cosine
            return _rank_one(
                scores, either_blank, first, count, thresholds, most_matches, tolerance
            )

        def rank_group(group: tuple[Array, ...]) -> tuple[Array | None, ...]:
            values = group[0]
            scores = (
                values @ gallery if by_cosine else -jax.vmap(_manhattan, (0, None))(values, gallery)
            )
            # A CPU counts five times as fast while one probe's scores stay in its cache.
            together = None if _is_cpu(mesh) else at_once
            return jax.lax.map(rank_one, (scores, *group), batch_size=together)

        groups = tuple(part.reshape(-1, at_once, *part.shape[1:]) for part in probes)
        return jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), jax.lax.map(rank_group, groups))

    on_each_device = jax.shard_map(
        rank_share,
        mesh=mesh,
        in_specs=(devices.divided().spec, devices.whole().spec),
        out_specs=devices.divided().spec,
        check_vma=False,
    )
    return on_each_device(probes, (gallery, blank, thresholds))


def _ranking_mesh() -> Mesh:
    """All devices. A TPU has no float64, so there each process ranks everything on its CPU."""
    if devices.platform() != "tpu":
        return devices.mesh()
    everywhere = devices.mesh()
    host = np.array(jax.local_devices(backend="cpu")[:1])
    return Mesh(host, everywhere.axis_names, axis_types=everywhere.axis_types)


def _is_cpu(mesh: Mesh) -> bool:
    return devices.on_cpu() or mesh != devices.mesh()


def _placed(array: np.ndarray, sharding: jax.sharding.Sharding) -> Array:
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])


def _block_sizes(sides: Sides, features: int, mesh: Mesh) -> tuple[int, int]:
    """The probes that a device scores at once, and those of a call of a fraction of a second."""
    work, at_once = (2**33, 64) if _is_cpu(mesh) else (2**37, 256)
    most = min(work // (len(sides.gallery) * (features + _COUNTING_WORK)), _MOST_PROBES_PER_CALL)
    needed = -(-len(sides.probes) // mesh.size)
    at_once = max(1, min(at_once, most, needed))
    groups = max(1, min(most // at_once, -(-needed // at_once)))
    return at_once, groups * at_once * mesh.size


def _on_host(block: tuple[Array | None, ...], probes: int) -> Ranked:
    return Ranked(*jax.tree.map(lambda part: devices.gather(part)[:probes], block))


def rank(
    values: Float[np.ndarray, "recordings features"],
    sides: Sides,
    thresholds: Float[np.ndarray, " thresholds"] | None = None,
    by_cosine: bool = True,
) -> Iterator[tuple[slice, Ranked]]:
    """Yields spans of `sides.probes` with their ranks, by cosine or else by Manhattan distance.

    With rising `thresholds`, it also counts the pairs that reach them.
    """

    def prepared(rows: np.ndarray) -> np.ndarray:
        if by_cosine:
            return directions(values[rows])
        return values[rows].astype(np.promote_types(values.dtype, np.float32), copy=False)

    mesh = _ranking_mesh()
    # Float32 cannot order the nearly parallel signatures of an untrained or collapsed network.
    with jax.enable_x64():
        gallery = prepared(sides.gallery)
        gallery, *shared = jax.tree.map(
            lambda array: _placed(array, devices.whole(mesh)),
            (gallery.T, ~gallery.any(1), thresholds),
        )
    at_once, size = _block_sizes(sides, values.shape[1], mesh)
    most_matches = int(sides.matches.max())
    for span in even_spans("Ranking", len(sides.probes), size):
        rows = np.arange(span.start, span.start + size).clip(
            max=span.stop - 1
        )  # The last one pads.
        own = (column[rows].astype(np.int32) for column in (sides.first_match, sides.matches))
        with jax.enable_x64():
            block = rank_block(
                tuple(
                    _placed(part, devices.divided(mesh))
                    for part in (prepared(sides.probes[rows]), *own)
                ),
                gallery,
                *shared,
                most_matches=most_matches,
                by_cosine=by_cosine,
                at_once=at_once,
                mesh=mesh,
            )
        yield span, _on_host(block, span.stop - span.start)
