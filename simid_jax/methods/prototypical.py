"""SimID: a Prototypical Network (Snell et al., 2017) with a learned similarity."""

import dataclasses

import optax
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from simid_jax.data.episodes import Episode, EpisodePool, draw_episode
from simid_jax.data.table import Table
from simid_jax.methods.base import Batch, Method, ModelConfig, Sampler, Sampling
from simid_jax.models.scorers import ReleasedSim, Scorer, Sim


def episode_scores(
    scorer: Scorer, embeddings: Array, episode: Episode, key: PRNGKeyArray | None = None
) -> Float[Array, "queries ways"]:
    """Eq. 3 and 4. `embeddings` are in the order of `episode.rows`."""
    embeddings = scorer.prepare(embeddings)
    support = embeddings[: episode.support.size].reshape(*episode.support.shape, -1)
    queries = embeddings[episode.support.size :]
    return scorer(queries, scorer.prototype(support), episode.present, key)


class Prototypical(Method):
    flags = ("scorer", "train_shots", "train_ways", "queries")

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        if config.scorer == "sim":
            self.scorer = Sim(self.encoder.features, config.scorer_starts_as_distance, rngs=rngs)
        elif config.scorer == "sim_released":
            self.scorer = ReleasedSim(self.encoder.features, rngs=rngs)

    @classmethod
    def within_data(cls, sampling: Sampling, table: Table) -> Sampling:
        pool = EpisodePool.of(table, shots=1)
        shots = min(sampling.shots, pool.most_shots)
        ways = sampling.ways and min(sampling.ways, pool.person.shape[1])
        spare = pool.most_queries(shots, ways) if sampling.distinct_queries else sampling.queries
        return dataclasses.replace(
            sampling, shots=shots, ways=ways, queries=min(sampling.queries, spare)
        )

    def sampler(self, table: Table, sampling: Sampling) -> Sampler:
        pool = EpisodePool.of(table, sampling.shots)

        def sample(key: PRNGKeyArray) -> Batch:
            episode = draw_episode(
                key,
                pool,
                sampling.shots,
                sampling.queries,
                sampling.ways,
                sampling.distinct_queries,
            )
            return Batch(episode.rows(pool), episode)

        return sample

    def loss(
        self, signals: Array, targets: Episode, sampling: Sampling, key: PRNGKeyArray
    ) -> Array:
        """Eq. 6, over the number of queries."""
        scores = episode_scores(self.scorer, self.learned(signals, key), targets)
        return optax.softmax_cross_entropy_with_integer_labels(scores, targets.label).mean()
