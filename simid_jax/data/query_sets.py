"""Test episodes with several queries of each person, as most few-shot papers draw them."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from simid_jax.data.episodes import GOLDEN_RATIO, mixed, random_bits
from simid_jax.data.session_episodes import keeps_action
from simid_jax.data.table import GALLERY, PROBE, Table, number
from simid_jax.errors import InputError

_SHUFFLE_ROUNDS = 24


class EpisodeRows(NamedTuple):
    """An episode as rows of its table."""

    person: Int[Array, " ways"]
    """Indices into `table.people`."""
    support: Int[Array, "ways shots"]
    queries: Int[Array, " queries"]
    label: Int[Array, " queries"]
    """Each query's way, or `ways` and above for a stranger."""
    present: Bool[Array, " ways"] | None = None
    """False for a way that is padding. None says that there is none."""


class _Cells(NamedTuple):
    """One person in one group. Each has a range of support, less a hole, and a range of queries."""

    person: Int[np.ndarray, " cells"]
    first: Int[np.ndarray, " cells"]
    count: Int[np.ndarray, " cells"]  # type: ignore[assignment]
    hole_first: Int[np.ndarray, " cells"]
    hole_count: Int[np.ndarray, " cells"]
    query_first: Int[np.ndarray, " cells"]
    query_count: Int[np.ndarray, " cells"]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["support_rows", "query_rows", "cells", "group_first", "group_count"],
    meta_fields=["ways", "queries_each", "strangers", "dirichlet", "disjoint"],
)
@dataclasses.dataclass(frozen=True)
class QuerySetPool:
    """A table's recordings, arranged for episodes in which every way has several queries."""

    support_rows: Int[np.ndarray, " support"]
    query_rows: Int[np.ndarray, " queries"]
    cells: _Cells
    group_first: Int[np.ndarray, " groups"]
    """A group's cells are adjacent."""
    group_count: Int[np.ndarray, " groups"]
    ways: int
    queries_each: int
    strangers: int
    dirichlet: float | None
    disjoint: bool
    """Whether roles or sessions keep support and queries apart. If not, they share their range."""

    @classmethod
    def of(
        cls,
        table: Table,
        shots: int,
        ways: int | None,
        queries_each: int,
        strangers: int = 0,
        dirichlet: float | None = None,
    ) -> Self:
        """Refuses a request that the table cannot meet. `ways` defaults to all that it allows.

        Across sessions, an episode's queries are all from one session, and no support is. It takes
        only people who have enough queries in that session.
        """
        support_rows, query_rows, cells, group = _arranged(table)
        if table.has_sessions:
            kept = cells.query_count >= queries_each
            kept &= np.bincount(group, kept)[group] >= (ways or 2) + strangers
            if not kept.any():
                raise InputError(
                    f"no session has {(ways or 2) + strangers} people with {queries_each} "
                    "recordings each to ask about; lower --queries_each or --ways"
                )
            cells, group = _Cells(*(column[kept] for column in cells)), group[kept]
        _, first, counts = np.unique(group, return_index=True, return_counts=True)
        ways = ways or max(2, int(counts.min()) - strangers)
        if ways + strangers > counts.min():
            group_rows = query_rows[cells.query_first[group == group[first[counts.argmin()]]]]
            raise InputError(
                f"an episode needs {ways + strangers} people, but only {counts.min()} have "
                f"recordings{table.describe(group_rows)}; lower --ways"
                + (" or --strangers" if strangers else "")
            )
        support_rows, query_rows, cells, first, counts = jax.tree.map(
            np.int32, (support_rows, query_rows, cells, first, counts)
        )
        disjoint = table.has_sessions or bool((table.role == PROBE).any())
        pool = cls(
            support_rows,
            query_rows,
            cells,
            first,
            counts,
            ways,
            queries_each,
            strangers,
            dirichlet,
            disjoint,
        )
        pool._check_counts(table, shots)
        return pool

    def _check_counts(self, table: Table, shots: int) -> None:
        cells = self.cells
        short = (self._shots_left() < shots) | (cells.query_count < self.queries_each)
        if short.any():
            at = short.argmax()
            rows = self.query_rows[cells.query_first[at] :][: cells.query_count[at]]
            held = f"{len(rows)} recordings{table.describe(rows)}"
            if self.disjoint:
                held += f" to ask about and {cells.count[at]} for support"
            raise InputError(
                f"--shots={shots} and --queries_each={self.queries_each} are too many for person "
                f"{table.person[rows[0]]}, who has {held}"
            )

    def _shots_left(self) -> np.ndarray:
        return self.cells.count - (0 if self.disjoint else self.queries_each)

    @property
    def most_shots(self) -> int:
        """The most shots that every person can supply beside their queries."""
        return int(self._shots_left().min())

    @property
    def queries(self) -> int:
        """How many an episode has, with those of strangers."""
        return (self.ways + self.strangers) * self.queries_each

    def episode_rows(self, key: PRNGKeyArray, shots: int, used_shots: Array) -> EpisodeRows:
        """One group, some of its people, and distinct recordings of each, all drawn uniformly.

        Only the first `used_shots` columns of the support count. Queries repeat only where the
        Dirichlet gives someone more than they have.
        """
        people = self.ways + self.strangers
        bits = random_bits(key, 2 + 2 * people)
        group = (bits[0] % np.uint32(len(self.group_first))).astype(jnp.int32)
        chosen = _shuffled(jnp.arange(people), jnp.asarray(self.group_count)[group], bits[1])
        chosen += jnp.asarray(self.group_first)[group]
        cells = jax.tree.map(lambda column: jnp.asarray(column)[chosen], self.cells)

        supporter, nth_shot = np.indices((self.ways, shots)).reshape(2, -1)
        owner: Array | np.ndarray
        nth: Array | np.ndarray
        if self.dirichlet is None:
            owner, nth = np.indices((people, self.queries_each)).reshape(2, -1)
        else:
            owner, nth = self._unbalanced(jax.random.fold_in(key, 1), self.dirichlet)
            nth %= cells.query_count[owner] - (0 if self.disjoint else used_shots)
        # Out of order, so that a query's place cannot help a scorer that sees them all.
        order = np.random.default_rng(0).permutation(self.queries)
        owner, nth = owner[order], nth[order]

        # Where support and queries share a range, they take opposite ends of the same shuffle.
        support_seeds, query_seeds = bits[2:].reshape(2, people)
        query_seeds = query_seeds if self.disjoint else support_seeds
        support = _shuffled(nth_shot, cells.count[supporter], support_seeds[supporter])
        support += cells.first[supporter]
        support += jnp.where(support >= cells.hole_first[supporter], cells.hole_count[supporter], 0)
        count = cells.query_count[owner]
        queries = cells.query_first[owner] + _shuffled(count - 1 - nth, count, query_seeds[owner])
        return EpisodeRows(
            person=cells.person[: self.ways],
            support=jnp.asarray(self.support_rows)[support].reshape(self.ways, shots),
            queries=jnp.asarray(self.query_rows)[queries],
            label=jnp.asarray(owner),
        )

    def _unbalanced(self, key: PRNGKeyArray, concentration: float) -> tuple[Array, Array]:
        """Whose each query is, and which of theirs. Strangers keep their equal shares."""
        known = self.ways * self.queries_each
        shares = jax.random.dirichlet(key, jnp.full(self.ways, concentration, jnp.float32))
        starts = jnp.round(known * (shares.cumsum() - shares)).astype(jnp.int32).at[0].set(0)
        starts = jnp.append(starts, known + self.queries_each * jnp.arange(self.strangers))
        places = jnp.arange(self.queries)
        owner = (places[:, None] >= starts[None]).sum(1) - 1
        return owner, places - starts[owner]


def _arranged(table: Table) -> tuple[np.ndarray, np.ndarray, _Cells, np.ndarray]:
    """Rows of support and of queries, the cells that point into them, and each cell's group."""
    person, session, is_probe = number(table.person), number(table.session), table.role == PROBE
    supports = np.flatnonzero(~is_probe)
    if table.has_sessions:
        asked, action = np.flatnonzero(table.role != GALLERY), 1 + number(table.action)
        # All support is listed twice: under its action, and under 0 for queries that take any.
        wanted, offered = action * keeps_action(table), np.r_[action[supports], 0 * supports]
        supports = np.tile(supports, 2)
    else:
        asked = np.flatnonzero(is_probe) if is_probe.any() else supports
        wanted, session = table.groups(), 0 * session
        offered = wanted[supports]
    people, sessions = int(person.max()) + 1, int(session.max()) + 1

    def keys(kind: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return (kind.astype(np.int64) * people + person[rows]) * sessions + session[rows]

    support_keys = keys(offered, supports)
    order = np.argsort(support_keys, kind="stable")
    supports, support_keys = supports[order], support_keys[order]
    group = number(wanted[asked], session[asked])
    cell = group.astype(np.int64) * people + person[asked]
    order = np.argsort(cell, kind="stable")
    asked, group = asked[order], group[order]
    query_first = np.flatnonzero(np.diff(cell[order], prepend=-1))

    one = asked[query_first]
    own = keys(wanted[one], one)
    start = own - session[one]
    first, stop, hole, hole_stop = np.searchsorted(
        support_keys, [start, start + sessions, own, own + table.has_sessions]
    )
    count, query_count = stop - first - (hole_stop - hole), np.diff(query_first, append=len(asked))
    cells = _Cells(person[one], first, count, hole, hole_stop - hole, query_first, query_count)
    return supports, asked, cells, group[query_first]


def _shuffled(places: Array | np.ndarray, count: Array, seed: Array) -> Array:
    """What some places hold in a random order of `count` things, without ordering the others.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). Each round pairs the places
    up around a random pivot, and a hash of each pair says whether its two swap.
    """

    def swap(done: Array, places: Array) -> Array:
        key = mixed(seed + done.astype(jnp.uint32) * GOLDEN_RATIO)
        pivot = ((key >> 9).astype(jnp.int32).astype(jnp.float32) * step).astype(jnp.int32)
        partner = jnp.where(pivot < places, pivot - places + count, pivot - places)
        swaps = mixed(key + jnp.maximum(places, partner).astype(jnp.uint32)) >> 31 == 1
        return jnp.where(swaps, partner, places)

    step = count.astype(jnp.float32) / 2**23
    return jax.lax.fori_loop(0, _SHUFFLE_ROUNDS, swap, jnp.asarray(places), unroll=2)
