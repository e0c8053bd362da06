"""Few-shot accuracy over many episodes, on all devices."""

import functools
import numbers
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from simid_jax import catalogue, devices
from simid_jax.data.episodes import EpisodePool
from simid_jax.data.query_sets import EpisodeRows, QuerySetPool
from simid_jax.data.session_episodes import pool_for_test
from simid_jax.data.table import GALLERY, Table, number
from simid_jax.errors import InputError
from simid_jax.evaluation import intervals
from simid_jax.evaluation.answering import common_width, tally_episodes
from simid_jax.evaluation.embedding import LazyRows, checked_embeddings, most_bytes_resident
from simid_jax.evaluation.gathering import Gatherer, episode_blocks
from simid_jax.evaluation.predictors import Predictor, from_embeddings
from simid_jax.evaluation.results import FewShotResult
from simid_jax.evaluation.tally import Tally, summarise
from simid_jax.models.scorers import L2, Scorer
from simid_jax.options import EvaluationOptions

DEFAULT_SHOTS = (1, 2, 3, 4, 5, 10)
"""The shot counts of SimID's tables."""

_MOST_ROWS_KEPT = 2**24
_SMALL_BYTES = 2**28
_READS_WORTH_A_COPY = 4


def evaluate_few_shot(
    embeddings: Float[np.ndarray, "recordings features"] | Predictor,
    table: Table | Sequence[Any] | np.ndarray,
    scorer: Scorer | type | str | None = None,
    *,
    shots: int | Sequence[int] = 1,
    episodes: int = 5000,
    ways: int | None = None,
    queries_each: int | None = None,
    dirichlet: float | None = None,
    strangers: int | None = None,
    seed: int = 0,
    static: Float[np.ndarray, "recordings channels"] | None = None,
    memory_gb: float | None = None,
) -> list[FewShotResult]:
    """One result for each shot count. `table` is a `Table`, or a plain label for each embedding.

    An episode has one query, as in SimID's section 3.3, or else `queries_each` of every way.
    `dirichlet` makes the ways' shares of those unequal. `strangers` adds people who have queries
    and no support, and gives the AUROC. `scorer` is a scorer or its name, and by default `l2`.

    `static` holds each recording's time-averaged amplitude, for the static control. If people
    have several sessions, no support is from the query's. `table.within_sessions()` undoes that.
    Embeddings beyond a third of `memory_gb` are read as needed, so they may be a `numpy.memmap`.
    """
    counts = tuple(np.ravel(shots).tolist())
    whole: dict[str, Sequence[object]]
    whole = {"episodes": [episodes], "ways": [ways], "queries_each": [queries_each]}
    for name, given in (whole | {"shots": counts or [shots], "strangers": [strangers]}).items():
        for value in given:
            if value is not None and not isinstance(value, numbers.Integral):
                raise InputError(f"--{name}={value!r} is not a whole number")
    options = EvaluationOptions(
        shots=counts,
        episodes=episodes,
        ways=ways,
        episode_seed=seed,
        queries_each=queries_each,
        dirichlet=dirichlet,
        strangers=strangers,
    )
    table = table if isinstance(table, Table) else Table.exact(table)
    if not isinstance(embeddings, Predictor):
        embeddings = checked_embeddings(embeddings, table)
        scorer = catalogue.scorer_for_test(scorer or L2(), embeddings.shape[1])
    control = None if static is None else LazyRows(checked_embeddings(static, table))
    test = FewShotTest(table, options, control, memory_gb)
    values = embeddings if isinstance(embeddings, Predictor) else LazyRows(embeddings)
    return test.results(test.answer(values, scorer if isinstance(scorer, Scorer) else L2()))


def check_episode_options(options: EvaluationOptions) -> None:
    """Refuses those that only apply to episodes with many queries, if there is one query."""
    for name in ("dirichlet", "strangers"):
        if getattr(options, name) and not options.queries_each:
            raise InputError(f"--{name} needs --queries_each, such as --queries_each=15")


def check_scorer(scorer: Scorer | type[Scorer], options: EvaluationOptions) -> None:
    """Refuses a transductive scorer for episodes with one query."""
    if scorer.is_transductive and not options.queries_each:
        kind = scorer if isinstance(scorer, type) else type(scorer)
        raise InputError(
            f"{kind.__name__} is transductive: it learns from an episode's queries together. Give "
            "--queries_each, such as --queries_each=15"
        )


def pool_for(table: Table, options: EvaluationOptions, shots: int) -> EpisodePool | QuerySetPool:
    """What the episodes of these options are drawn from. It refuses what the table cannot meet."""
    check_episode_options(options)
    if not options.queries_each:
        return pool_for_test(table, shots, options.ways)
    return QuerySetPool.of(
        table, shots, options.ways, options.queries_each, options.strangers or 0, options.dirichlet
    )


class ScorerAnswers(NamedTuple):
    """What one scorer answered, with a tally for each shot count."""

    tallies: list[Tally]
    is_transductive: bool


class FewShotTest:
    """Episodes on one table, prepared once for any number of embeddings and scorers.

    `answer` uses the devices, so every process must call it. `results` then needs only the host.
    """

    def __init__(
        self,
        table: Table,
        options: EvaluationOptions,
        static: LazyRows | None = None,
        memory_gb: float | None = None,
    ) -> None:
        self.table, self.options = table.with_protocol(table.fixed_protocol), options
        self.shots = options.shots or DEFAULT_SHOTS
        self._pool = pool = pool_for(self.table, options, max(self.shots))
        self._static, self._memory_gb = static, memory_gb
        self._person, self._people = number(table.person), table.people
        self._control: list[Tally] | None = None
        self._blocks: dict[int, list[EpisodeRows]] = {}
        if isinstance(pool, QuerySetPool):
            ways, queries = np.array([pool.ways]), pool.queries
        else:
            ways, queries = np.minimum(pool.people_per_group, options.ways or len(table)), 1
        self._ways, self._chance = int(ways.max()), float(np.mean(1 / ways))
        self._rows_drawn = options.episodes * sum(self._ways * n + queries for n in self.shots)

    def answer(self, embeddings: LazyRows | Predictor, scorer: Scorer) -> ScorerAnswers:
        """Scores every episode. The first call also scores the static control."""
        check_scorer(scorer, self.options)
        if self._control is None and self._static is not None:
            self._control = self._tallies(self._static, L2())
        return ScorerAnswers(self._tallies(embeddings, scorer), scorer.is_transductive)

    def _tallies(self, embeddings: LazyRows | Predictor, scorer: Scorer) -> list[Tally]:
        pool, options = self._pool, self.options
        tallies = [Tally(self._person, self._people) for _ in self.shots]
        if isinstance(embeddings, LazyRows):
            size = 4 * len(embeddings) * embeddings.features
            fit = size <= most_bytes_resident(self._memory_gb)
            is_sparse = self._rows_drawn < _READS_WORTH_A_COPY * len(embeddings)
            streams = not fit or (size > _SMALL_BYTES and is_sparse)
            if streams or isinstance(pool, QuerySetPool):
                gatherer = Gatherer(scorer, embeddings, streams, fit, bool(options.strangers))
                for shots, tally in zip(self.shots, tallies, strict=True):
                    for block in self._episodes(shots):
                        answered = gatherer(block)
                        tally.add_episodes(block, np.asarray(answered.way), answered.auroc)
                return tallies
            embeddings = from_embeddings(scorer, embeddings.whole(), pool, options.ways)
        if not isinstance(pool, EpisodePool):
            raise InputError("--queries_each needs stored embeddings")
        predictor = embeddings._replace(score=devices.replicate(embeddings.score))
        width = common_width(predictor, self.shots, options.episodes, self._ways)
        for shots, tally in zip(self.shots, tallies, strict=True):
            episodes, ways, seed = options.episodes, options.ways, options.episode_seed
            tally_episodes(predictor, tally, pool, shots, episodes, ways, seed, width=width)
        return tallies

    def _episodes(self, shots: int) -> Iterable[EpisodeRows]:
        """They are kept for the next embeddings, unless they are very many."""

        def draw() -> Iterator[EpisodeRows]:
            episodes, seed = self.options.episodes, self.options.episode_seed
            return episode_blocks(self._pool, shots, max(self.shots), self._ways, episodes, seed)

        if self._rows_drawn > _MOST_ROWS_KEPT:
            return draw()
        if shots not in self._blocks:
            self._blocks[shots] = list(draw())
        return self._blocks[shots]

    def results(self, answers: ScorerAnswers) -> list[FewShotResult]:
        """One for each shot count, with intervals and each person's figures."""
        controls: Sequence[Tally | None] = self._control or [None] * len(self.shots)
        results = []
        for shots, tally, control in zip(self.shots, answers.tallies, controls, strict=True):
            by_episode = np.concatenate(tally.by_episode) if self.options.queries_each else None
            result = summarise(
                tally,
                control,
                shots=shots,
                ways=self._ways,
                episodes=self.options.episodes,
                evidence=self._evidence(tally, by_episode),
                chance=self._chance,
            )
            result["protocol"] = self.table.protocol.to_json()
            result["transductive"] = answers.is_transductive
            if by_episode is not None:
                self._add_many_queries(result, tally, by_episode)
            results.append(result)
        return results

    def _add_many_queries(self, result: FewShotResult, tally: Tally, rates: np.ndarray) -> None:
        options = self.options
        assert options.queries_each
        result["queries_each"], result["by_episode"] = int(options.queries_each), rates
        result["episodes_ci95"] = intervals.over_episodes(rates)
        if options.dirichlet:
            result["dirichlet"] = float(options.dirichlet)
        if options.strangers:
            areas = np.concatenate(tally.aurocs).astype(float)
            area = float(areas.mean())
            result["strangers"], result["auroc"] = int(options.strangers), area
            result["auroc_ci95"] = intervals.wilson(area, self._auroc_evidence(tally, areas))

    def _evidence(self, tally: Tally, by_episode: np.ndarray | None) -> float:
        """How many independent queries the test is worth."""
        draws = (
            self.options.episodes if by_episode is None else intervals.episodes_worth(by_episode)
        )
        if self.table.has_sessions:
            session = number(self.table.session)
            return intervals.units_worth(tally.queries, tally.right, session, self._captures, draws)
        return 1 / (1 / self._captures_worth + 1 / draws)

    def _auroc_evidence(self, tally: Tally, areas: np.ndarray) -> float:
        """An AUROC varies no more than a rate does in as many trials as its smaller side has."""
        if self.table.has_sessions:
            units = intervals.effective_count(tally.queries, number(self.table.session), np.inf)
        else:
            units = self._captures_worth
        return 1 / (1 / units + 1 / intervals.episodes_worth(areas))

    @functools.cached_property
    def _captures(self) -> np.ndarray:
        return self.table.captures()

    @functools.cached_property
    def _captures_worth(self) -> float:
        """A group, one of its people, and one of their recordings are each uniform."""
        groups, can_query = self.table.groups(), self.table.role != GALLERY
        cells = number(groups, self._person)
        group_of = np.zeros(cells.max() + 1, int)
        group_of[cells] = groups
        people = np.bincount(group_of)
        chances = can_query / (people[groups] * np.bincount(cells, can_query)[cells])
        return intervals.captures_worth(self.table, chances, np.inf)
