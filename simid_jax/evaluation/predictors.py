"""Three ways to score an episode. Each is a pytree that maps an episode to [queries, ways]."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from simid_jax.data.episodes import Episode, EpisodePool
from simid_jax.evaluation.embedding import for_evaluation
from simid_jax.methods.base import Method
from simid_jax.methods.prototypical import episode_scores
from simid_jax.models.scorers import L2, Scorer, squared_distances
from simid_jax.models.snapshot import Snapshot

_LARGEST_TABLE = 2**26
_SCORES_AT_ONCE = 2**22


class Predictor(NamedTuple):
    """A function from an episode to its scores, holding the arrays that it needs."""

    score: Partial
    values_per_recording: int
    """How much an episode holds for each of its recordings, which bounds episodes at once."""


def from_embeddings(scorer: Scorer, embeddings: np.ndarray, pool: EpisodePool) -> Predictor:
    """Look-ups in a table of distances, if the scorer allows that and the table is small enough."""
    scorer = for_evaluation(scorer)
    groups, positions = pool.rows.shape
    fits = groups * positions**2 <= _LARGEST_TABLE
    if isinstance(scorer, L2) and scorer.is_weighted_distance and fits:
        table = _distance_table(scorer, embeddings, pool.rows)
        return Predictor(Partial(_look_up, table, np.float32(not scorer.averages_distances)), 8)
    return gathering(scorer, embeddings, pool)


def gathering(scorer: Scorer, embeddings: np.ndarray, pool: EpisodePool) -> Predictor:
    """The scorer's own scores, on embeddings gathered for each episode."""
    snapshot = Snapshot.of(for_evaluation(scorer))
    return Predictor(Partial(_gather, snapshot, embeddings, pool), embeddings.shape[1])


def in_training_mode(model: Method, signals: np.ndarray, pool: EpisodePool) -> Predictor:
    """Embeds each episode afresh as one batch, with that batch's own statistics."""
    view = for_evaluation(model, platform=jax.default_backend())
    view.set_attributes(use_running_average=False, raise_if_not_found=False)  # Dropout stays off.
    return Predictor(Partial(_embed_afresh, Snapshot.of(view), signals, pool), 16 * signals[0].size)


@jax.jit
def _distance_table(
    scorer: L2, embeddings: Array, rows: Int[Array, "groups positions"]
) -> Float[Array, "groups positions positions"]:
    weights = scorer.weights(embeddings.shape[1])[None]
    return jax.vmap(lambda x: squared_distances(x, x, weights))(scorer.prepare(embeddings)[rows])


def _look_up(table: Array, spread_weight: Array, episode: Episode) -> Array:
    """|q - mean s|^2 is the mean of |q - s|^2, less the sum over pairs of |s - s'|^2 / shots^2."""
    positions, shots = table.shape[1], episode.support.shape[1]

    def distance(first: Array, second: Array) -> Array:
        flat = (episode.group * positions + first) * positions + second
        return table.ravel().at[flat].get(mode="promise_in_bounds", wrap_negative_indices=False)

    scores = -distance(episode.query[:, None, None], episode.support[None]).mean(-1)
    if shots > 1:
        first, second = np.triu_indices(shots, 1)
        spread = distance(episode.support[:, first], episode.support[:, second]).sum(-1) / shots**2
        scores += spread_weight * spread[None]
    return jnp.where(episode.present[None], scores, -jnp.inf)


def _gather(scorer: Snapshot, embeddings: Array, pool: EpisodePool, episode: Episode) -> Array:
    return episode_scores(scorer.module(), embeddings[episode.rows(pool)], episode)


def _embed_afresh(snapshot: Snapshot, signals: Array, pool: EpisodePool, episode: Episode) -> Array:
    model = snapshot.module()  # The running statistics that it updates are thrown away.
    return episode_scores(model.scorer, model(signals[episode.rows(pool)]), episode)


def classify(
    queries: Float[np.ndarray, "queries features"],
    support: Float[np.ndarray, "ways shots features"],
    scorer: Scorer | None = None,
) -> Int[np.ndarray, " queries"]:
    """Each query's best way, a block of queries at a time."""
    scorer = L2() if scorer is None else for_evaluation(scorer)
    prototypes = _prototypes(scorer, support)
    size = min(len(queries), max(1, _SCORES_AT_ONCE // max(prototypes.shape)))
    # The last block overlaps the one before, so that every block has the same shape.
    ways = np.empty(len(queries), np.int32)
    for start in np.minimum(np.arange(0, len(queries), size), len(queries) - size):
        ways[start : start + size] = _best_way(scorer, prototypes, queries[start : start + size])
    return ways


@jax.jit
def _prototypes(scorer: Scorer, support: Array) -> Array:
    return scorer.prototype(scorer.prepare(support))


@jax.jit
def _best_way(scorer: Scorer, prototypes: Array, queries: Array) -> Array:
    return scorer(scorer.prepare(queries), prototypes).argmax(1)
