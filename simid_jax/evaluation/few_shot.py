"""Few-shot accuracy over many episodes, in constant memory, on all devices."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PRNGKeyArray

from simid_jax import devices
from simid_jax.data.episodes import Episode, EpisodePool, draw_episode
from simid_jax.data.table import GALLERY, Table, number
from simid_jax.errors import InputError
from simid_jax.evaluation.embedding import check_finite
from simid_jax.evaluation.intervals import effective_count, wilson
from simid_jax.evaluation.predictors import Predictor, from_embeddings
from simid_jax.evaluation.results import FewShotResult, PersonResult
from simid_jax.models.scorers import L2, Scorer

DEFAULT_SHOTS = (1, 2, 3, 4, 5, 10)
"""The shot counts of SimID's tables."""


def nth_episode(
    key: PRNGKeyArray, index: Array | int, pool: EpisodePool, shots: int, ways: int | None
) -> Episode:
    """Each episode has its own key, so chunk size and device count cannot change it."""
    return draw_episode(jax.random.fold_in(key, index), pool, shots, ways=ways)


@functools.partial(jax.jit, static_argnames=["shots", "ways", "people", "chunk", "sharding"])
def count_predictions(
    scores: tuple[Partial, ...],
    pool: EpisodePool,
    seed: Array,
    episodes: Array,
    *,
    shots: int,
    ways: int | None,
    people: int,
    chunk: int,
    sharding: NamedSharding,
) -> Int[Array, "predictors people people"]:
    """The compiled program behind `confusions`, which scores `chunk` episodes at a time."""
    key = jax.random.key(seed)

    def outcome(index: Array) -> Array:
        episode = nth_episode(key, index, pool, shots, ways)
        predicted = jnp.stack([episode.person[score(episode)[0].argmax()] for score in scores])
        cell = episode.person[episode.label[0]] * people + predicted
        return cell + jnp.arange(len(scores)) * people**2

    def add_chunk(count: Array, totals: Array) -> Array:
        indices = jax.lax.with_sharding_constraint(count * chunk + jnp.arange(chunk), sharding)
        wanted = (indices < episodes).astype(jnp.int32)
        return totals.at[jax.vmap(outcome)(indices)].add(wanted[:, None])

    totals = jnp.zeros(len(scores) * people**2, jnp.int32)
    totals = jax.lax.fori_loop(0, -(-episodes // chunk), add_chunk, totals)
    return jax.lax.with_sharding_constraint(totals, devices.whole(sharding.mesh)).reshape(
        -1, people, people
    )


def confusions(
    predictors: Sequence[Predictor],
    pool: EpisodePool,
    shots: int,
    episodes: int,
    ways: int | None = None,
    seed: int = 0,
    chunk: int | None = None,
) -> Int[np.ndarray, "predictors true predicted"]:
    """A confusion matrix for each predictor, all on the same episodes."""
    if chunk is None:
        recordings = (ways or pool.person.shape[1]) * shots + 1
        values = recordings * max(predictor.values_per_recording for predictor in predictors)
        share = max(1, 2 ** (19 if devices.on_cpu() else 27) // values)
        chunk = min(share * jax.device_count(), 1 << (episodes - 1).bit_length())
    scores = tuple(predictor.score for predictor in predictors)
    counts = count_predictions(
        *devices.replicate((scores, pool, np.int32(seed), np.int32(episodes))),
        shots=shots,
        ways=ways,
        people=int(np.max(pool.person)) + 1,
        chunk=chunk,
        sharding=devices.divided(),
    )
    return np.asarray(counts, np.int64)


def evaluate_few_shot(
    embeddings: Float[np.ndarray, "recordings features"] | Predictor,
    table: Table,
    scorer: Scorer | None = None,
    *,
    shots: Sequence[int] = (1,),
    episodes: int = 5000,
    ways: int | None = None,
    seed: int = 0,
    static: Float[np.ndarray, "recordings channels"] | None = None,
) -> list[FewShotResult]:
    """One result for each shot count. An episode has one query, as in SimID's section 3.3.

    `static` holds each recording's time-averaged amplitude, for the static control.
    """
    pool = EpisodePool.of(table, max(shots), ways)

    def predictor(values: np.ndarray | Predictor, scorer: Scorer) -> Predictor:
        if not isinstance(values, Predictor):
            values = np.asarray(values, np.float32)
            if len(values) != len(table):
                raise InputError(f"{len(values)} embeddings do not match {len(table)} labels")
            check_finite(values)
            values = from_embeddings(scorer, values, pool)
        return values._replace(score=devices.replicate(values.score))

    predictors = [predictor(embeddings, scorer or L2())]
    if static is not None:
        predictors.append(predictor(static, L2()))
    episode_ways = np.minimum(pool.people_per_group, ways or len(table))
    evidence = effective_count(_query_probabilities(table), number(table.origin), episodes)
    results = []
    for count in shots:
        confusion, *control = confusions(predictors, pool, count, episodes, ways, seed)
        results.append(
            summarise(
                confusion,
                control,
                table.people,
                shots=count,
                ways=int(episode_ways.max()),
                episodes=episodes,
                evidence=evidence,
                chance=float(np.mean(1 / episode_ways)),
            )
        )
    return results


def _query_probabilities(table: Table) -> np.ndarray:
    """In proportion: a group, one of its people, and one of their recordings are each uniform."""
    groups, cells, can_query = table.groups(), table.cells(), table.role != GALLERY
    people = np.bincount(groups[np.unique(cells, return_index=True)[1]])
    return can_query / (people[groups] * np.bincount(cells, can_query)[cells])


def summarise(
    confusion: np.ndarray,
    control: Sequence[np.ndarray],
    people: Sequence[str],
    *,
    shots: int,
    ways: int,
    episodes: int,
    evidence: float,
    chance: float,
) -> FewShotResult:
    """Figures from a confusion matrix, and from the static control's if there is one.

    `evidence` is how many independent queries the test is worth.
    """
    total, right = confusion.sum(), confusion.diagonal()
    true, predicted = confusion.sum(1), confusion.sum(0)

    def of_person(at: int) -> PersonResult:
        return PersonResult(
            person=people[at],
            queries=int(true[at]),
            accuracy=float(1 - (true[at] + predicted[at] - 2 * right[at]) / total),
            precision=float(right[at] / max(predicted[at], 1)),
            recall=float(right[at] / max(true[at], 1)),
            f1=float(2 * right[at] / max(true[at] + predicted[at], 1)),
        )

    accuracy = float(right.sum() / total)
    return FewShotResult(
        shots=shots,
        ways=ways,
        episodes=episodes,
        accuracy=accuracy,
        ci95=wilson(accuracy, evidence),
        static_control=float(np.trace(control[0]) / total) if control else None,
        chance=chance,
        people=[of_person(at) for at in range(len(people))],
        confusion=confusion,
    )
