"""Answers episodes that are listed as rows, by gathering their embeddings on all devices.

It serves episodes with many queries, and embeddings that are too large for the memory.
"""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from simid_jax import devices
from simid_jax.data.episodes import EpisodePool
from simid_jax.data.query_sets import EpisodeRows, QuerySetPool
from simid_jax.errors import InputError
from simid_jax.evaluation.answering import nth_episode
from simid_jax.evaluation.embedding import InPlace, LazyRows, for_evaluation
from simid_jax.evaluation.progress import even_spans
from simid_jax.models.episode_scorers.base import folded, inner
from simid_jax.models.scorers import L2, Scorer
from simid_jax.models.snapshot import Snapshot

_ROWS_PER_BLOCK = 2**20
_MOST_THREADS = 16

_Shared = tuple[Snapshot, Array | InPlace | None]
"""The scorer and all embeddings, prepared or in place. Without those, episodes hold their own."""


class KeptScores(NamedTuple):
    """What is kept of some episodes' scores."""

    way: Int[Array, "episodes queries"]
    auroc: Float[Array, " episodes"] | None
    """None without strangers."""
    has_nan: Bool[Array, " episodes"]


def _on_each_device(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Every device holds the first argument whole, and its share of the second."""
    return jax.shard_map(
        function,
        mesh=devices.mesh(),
        in_specs=(devices.whole().spec, devices.divided().spec),
        out_specs=devices.divided().spec,
        check_vma=False,
    )


@functools.partial(jax.jit, static_argnames=["shots", "ways"])
def draw_episodes(
    shared: tuple[EpisodePool | QuerySetPool, Array, Array],
    indices: Int[Array, " episodes"],
    shots: int,
    ways: int | None,
) -> EpisodeRows:
    """The compiled program that lists episodes. `shared` is the pool, the seed and the used shots."""

    def draw(shared: tuple[Any, Array, Array], index: Array) -> EpisodeRows:
        pool, seed, used_shots = shared
        key = jax.random.key(seed)
        if isinstance(pool, QuerySetPool):
            return pool.episode_rows(jax.random.fold_in(key, index), shots, used_shots)
        one = nth_episode(key, index, pool, shots, ways, used_shots)
        support, query = (pool.rows[one.group, side] for side in (one.support, one.query))
        return EpisodeRows(one.person, support, query, one.label, one.present)

    return _on_each_device(jax.vmap(draw, (None, 0)))(shared, indices)


def episode_blocks(
    pool: EpisodePool | QuerySetPool,
    shots: int,
    most_shots: int,
    ways: int,
    episodes: int,
    seed: int,
) -> Iterator[EpisodeRows]:
    """The episodes on the host, about a million rows at a time. All shot counts share a program."""
    queries = pool.queries if isinstance(pool, QuerySetPool) else 1
    size = _even_size(episodes, _ROWS_PER_BLOCK // (ways * most_shots + queries))
    shared = devices.replicate((pool, np.int32(seed), np.int32(shots)))
    for start in range(0, episodes, size):
        indices = devices.shard(np.arange(start, start + size, dtype=np.int32))
        drawn = draw_episodes(shared, indices, most_shots, ways)
        block = _rows_of(jax.tree.map(devices.gather, drawn), slice(min(size, episodes - start)))
        # Episodes of the same people then follow each other, and find them in the CPU's cache.
        order = np.lexsort(np.sort(block.person, axis=1)[:, :4].T[::-1])
        yield _rows_of(block._replace(support=block.support[..., :shots]), order)


def _rows_of(tree: Any, index: slice | np.ndarray) -> Any:
    return jax.tree.map(lambda part: part[index], tree)


def _even_size(total: int, most: int) -> int:
    """The size of equal parts of at most `most`, so that the last needs little padding."""
    return -(-total // -(-total // max(1, most)))


def auroc(confidence: Float[Array, " queries"], is_known: Bool[Array, " queries"]) -> Array:
    """How often an enrolled person's query is more confident than a stranger's. A tie counts half."""
    first, second = confidence[:, None], confidence[None]
    wins = jnp.where(first > second, 1.0, jnp.where(first == second, 0.5, 0.0))
    return wins.mean(where=is_known[:, None] & ~is_known[None])


def _ranks_by_prototype(scorer: Scorer) -> bool:
    return isinstance(scorer, L2) and scorer.is_weighted_distance and not scorer.averages_distances


def _nearness(scorer: L2, support: Array, queries: Array) -> Float[Array, "queries ways"]:
    """Minus the distance, but for a term of each query's own. It reads the queries only once."""
    prototypes = folded(jnp.add, support, axis=1)[:, 0] / support.shape[1]
    offsets = scorer.weights(queries.shape[1])[None] * (prototypes - prototypes[:1])
    midpoints = (offsets * (prototypes + prototypes[:1])).sum(1, keepdims=True) / 2
    return (inner(offsets, queries) - midpoints).T


def _best_ways(scores: Float[Array, "ways queries"]) -> tuple[Array, Array]:
    """`max` and `argmax` as a knockout, which a CPU vectorises. The first way wins a tie."""
    ways = jnp.broadcast_to(jnp.arange(len(scores))[:, None], scores.shape)
    while len(scores) > 1:
        if len(scores) % 2:  # The last meets itself.
            scores, ways = (jnp.concatenate([one, one[-1:]]) for one in (scores, ways))
        wins = scores[1::2] > scores[::2]
        scores, ways = (jnp.where(wins, one[1::2], one[::2]) for one in (scores, ways))
    return scores[0], ways[0]


@jax.jit
@jax.default_matmul_precision("highest")
def _prepared(scorer: Snapshot, embeddings: Array) -> Array:
    return scorer.module().prepare(embeddings)


@jax.default_matmul_precision("highest")
def score_on_a_device(
    shared: _Shared, episodes: EpisodeRows, at_once: int, has_strangers: bool
) -> KeptScores:
    """One device's share of `score_episodes`."""
    snapshot, stored = shared

    def score_one(episode: EpisodeRows) -> KeptScores:
        scorer, sides = snapshot.module(), (episode.support, episode.queries)
        if stored is None:
            support, queries = map(scorer.prepare, sides)
        elif isinstance(stored, InPlace):
            support, queries = (scorer.prepare(stored.rows(rows)) for rows in sides)
        else:
            support, queries = (
                stored.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
                for rows in sides
            )
        if _ranks_by_prototype(scorer) and not has_strangers and episode.present is None:
            scores = _nearness(scorer, support, queries)
        else:
            scores = scorer.score_episode(support, queries, episode.present)
        if scores.shape != (expected := (len(queries), len(support))):
            raise InputError(
                f"{type(scorer).__name__} gave scores of shape {scores.shape}, but "
                f"[queries, ways] is {expected}"
            )
        best, way = _best_ways(scores.T)
        area = auroc(best, episode.label < len(support)) if has_strangers else None
        return KeptScores(way, area, jnp.isnan(scores).any())

    return jax.lax.map(score_one, episodes, batch_size=at_once if at_once > 1 else None)


def score_episodes(
    shared: _Shared, episodes: EpisodeRows, at_once: int, has_strangers: bool
) -> KeptScores:
    """The compiled program that scores episodes, so many `at_once` on each device."""
    score = functools.partial(score_on_a_device, at_once=at_once, has_strangers=has_strangers)
    return _on_each_device(score)(shared, episodes)


@functools.cache
def _score_program(platform: str) -> Any:
    options = devices.compiler_options()
    if platform == "cpu":
        # Each core has its own call, so dividing a kernel or a sum only costs time.
        dividing = "cpu-parallel-task-assigner,tree_reduction_rewriter"
        options = options | {"xla_disable_hlo_passes": dividing}
    return jax.jit(score_episodes, static_argnums=(2, 3), compiler_options=options)


class Gatherer:
    """One scorer on one set of embeddings. If it `streams` them, only each episode's rows are read.

    The host does that, unless they `fit` the memory and the device can read them in place.
    """

    def __init__(
        self, scorer: Scorer, embeddings: LazyRows, streams: bool, fit: bool, has_strangers: bool
    ) -> None:
        self._name, self._has_strangers = type(scorer).__name__, has_strangers
        self._iterates, self._features = scorer.iterates, embeddings.features
        snapshot = devices.replicate(Snapshot.of(for_evaluation(scorer)))
        if streams:
            stored = devices.replicate(embeddings.in_place() if fit else None)
        else:
            stored = devices.replicate(embeddings.whole())
            if type(scorer).prepare is not Scorer.prepare:
                stored = _prepared(snapshot, stored)
        self._shared, self._streamed = (snapshot, stored), embeddings if stored is None else None

    def __call__(self, block: EpisodeRows) -> KeptScores:
        """The answers on the host. It refuses scores that are NaN."""
        total, (ways, shots) = len(block.person), block.support.shape[1:]
        values = (ways * shots + block.queries.shape[1]) * self._features
        # A CPU is quickest while an episode stays in its cache, and an accelerator with very many.
        in_flight, per_call = (2**16, 2**25) if devices.on_cpu() else (2**27, 2**29)
        if self._iterates:
            in_flight = max(in_flight, 2**18)
        if self._streamed is not None:
            per_call = 2**23
        share = _even_size(-(-total // jax.device_count()), per_call // values)
        at_once = _even_size(share, in_flight // values)
        size = -(-share // at_once) * at_once * jax.device_count()
        program = _score_program(devices.platform())

        def answer(start: int) -> KeptScores:
            part = _rows_of(block, np.arange(start, start + size).clip(max=total - 1))
            if (rows := self._streamed) is not None:
                part = part._replace(support=rows[part.support], queries=rows[part.queries])
            shares = jax.tree.map(devices.shard, part)
            answered = program(self._shared, shares, at_once, self._has_strangers)
            return jax.tree.map(devices.gather, answered)

        parts = _in_threads(answer, f"{shots}-shot episodes", total, size)
        answered = jax.tree.map(lambda *own: np.concatenate(own)[:total], *parts)
        if answered.has_nan.any():
            raise InputError(f"the scorer {self._name} gave scores that are NaN")
        return answered


def _in_threads(
    answer: Callable[[int], KeptScores], task: str, total: int, size: int
) -> list[KeptScores]:
    """A call keeps one core or one accelerator busy, so several run at once.

    The processes of a job must all make their calls in one order, and so make them one by one.
    """
    threads = min(os.cpu_count() or 1, _MOST_THREADS) if devices.on_cpu() else 2
    workers = concurrent.futures.ThreadPoolExecutor(threads if jax.process_count() == 1 else 1)
    try:
        answers = workers.map(answer, range(0, total, size))
        return [next(answers) for _ in even_spans(task, total, size)]
    finally:
        workers.shutdown(cancel_futures=True)
