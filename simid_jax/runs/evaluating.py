"""Evaluating a finished run, on its own test data or on other data."""

import functools
import hashlib
import json
import logging
from typing import Any

import numpy as np
from etils import epath

from simid_jax import devices, settings
from simid_jax.data.episodes import EpisodePool
from simid_jax.data.protocols import crossed, fit_for_episodes
from simid_jax.data.table import PROBE, Table
from simid_jax.deploy.model import TrainedModel, load
from simid_jax.errors import InputError
from simid_jax.evaluation.few_shot import DEFAULT_SHOTS, evaluate_few_shot
from simid_jax.evaluation.fine_tuning import evaluate_fine_tuning
from simid_jax.evaluation.predictors import in_training_mode
from simid_jax.evaluation.retrieval import evaluate_retrieval
from simid_jax.files import read_json, write_json
from simid_jax.identification.evidence import mean_embeddings
from simid_jax.identification.open_set import evaluate_open_set
from simid_jax.options import DataOptions, EvaluationOptions, MemoryOptions
from simid_jax.report import run_files
from simid_jax.runs.data import Data
from simid_jax.runs.opening import open_for_run
from simid_jax.runs.recordings import Recordings
from simid_jax.runs.shelf import Shelf
from simid_jax.storage.results import Results, Scores
from simid_jax.storage.run_folder import RESULTS, RunFolder
from simid_jax.threads import one_thread
from simid_jax.training.log import read_history

_CROSSING = ("support_scene", "query_scene", "support_action", "query_action")

_log = logging.getLogger(__name__)


def evaluate(
    workdir: epath.PathLike,
    data: DataOptions | Data = DataOptions(),
    options: EvaluationOptions = EvaluationOptions(),
    memory: MemoryOptions = MemoryOptions(),
) -> Results:
    """Tests a run, saves the results and plots, and returns the results.

    Only the run's own test writes `results.json`. Any other gets a folder under `evaluations/`.
    """
    model = load(workdir)
    is_usual = data == DataOptions() and _episodes(options) == _episodes(EvaluationOptions())
    return test_run(
        model, open_for_run(data, model.config), options, Shelf(memory.memory_gb), is_usual
    )


def test_run(
    model: TrainedModel, data: Data, options: EvaluationOptions, shelf: Shelf, may_be_first: bool
) -> Results:
    """With `may_be_first`, this becomes the run's own test if its model has had none."""
    test = shelf.load(data, table_under_test(data, options), "testing", model.trained.seen)
    scores = _measure(model, data, test, shelf.static(data, test), options)
    results = _described(model, data, test, options, scores)
    confusions = [entry.pop("confusion") for entry in results["few_shot"]]
    outcomes = {entry["shots"]: entry.pop("outcomes") for entry in results["few_shot"]}
    if devices.is_lead():
        assert model.folder
        directory = _results_directory(model.folder, results, may_be_first)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            run_files.write_predictions(test.table, outcomes, directory)
            run_files.write_figures(results, confusions[0], directory, options.figures)
            if history := read_history(directory / "log"):
                path = directory / f"loss.{options.figures}"
                run_files.plot_training(history, path, model.config.simulated)
            write_json(directory / RESULTS, results)  # Last, so that it vouches for the rest.
            _log.info("Results and plots are in %s", directory)
        except OSError as error:
            _log.warning("The results were not saved in %s: %s.", directory, error.strerror)
    devices.largest(0)
    return results


def stored_results(folder: RunFolder, steps: int, options: EvaluationOptions) -> Results | None:
    """The run's own results, if they are of this many steps and of these options."""
    own = _own_results(folder)
    is_current = own.get("steps") == steps and own.get("test_options") == _episodes(options)
    return own if is_current and (folder.path / f"accuracy.{options.figures}").exists() else None


def _own_results(folder: RunFolder) -> Any:
    try:
        return read_json(folder.path / RESULTS)
    except (FileNotFoundError, InputError):
        return {}


def _episodes(options: EvaluationOptions) -> dict[str, object]:
    return {name: value for name, value in settings.to_json(options).items() if name != "figures"}


def table_under_test(data: Data, options: EvaluationOptions) -> Table:
    """The split's test side, with the roles that `options` give it."""
    scenes = options.support_scene, options.query_scene
    return crossed(data.split.test, scenes, (options.support_action, options.query_action))


def usable_shots(table: Table, options: EvaluationOptions, quiet: bool = False) -> tuple[int, ...]:
    """Leaves out default shot counts that the data cannot meet. Refuses any that were asked for."""
    table = table[fit_for_episodes(table, "testing", quiet)]
    pool = EpisodePool.of(table, max(options.shots or [1]), options.ways)
    shots = options.shots or tuple(count for count in DEFAULT_SHOTS if count <= pool.most_shots)
    if not options.shots and shots != DEFAULT_SHOTS and not quiet:
        left_out = ", ".join(str(count) for count in DEFAULT_SHOTS[len(shots) :])
        _log.info("Left out %s shots: the test data allows %d at most.", left_out, pool.most_shots)
    return tuple(dict.fromkeys(shots))


def _described(
    model: TrainedModel, data: Data, test: Recordings, options: EvaluationOptions, scores: Scores
) -> Results:
    config, known, table = model.config, model.config.trained_people, test.table
    people = np.array(table.people)
    return Results(
        dataset=str(data.source.options.dataset or "arrays"),
        data_name=data.source.name(),
        simulated=data.source.simulated,
        trained_on_simulated=config.simulated,
        split=data.split.description,
        crossed={name: value for name, value in options.given().items() if name in _CROSSING},
        method=config.model.method.name,
        encoder=config.model.encoder.name,
        scorer=config.model.scorer.name,
        recipe=config.recipe.name if config.recipe else "imported",
        steps=model.trained.steps,
        test_in_training_mode=options.test_in_training_mode,
        test_recordings=len(table),
        test_people=table.people,
        people_seen_in_training=None if known is None else people[np.isin(people, known)].tolist(),
        gallery_seen_in_training=int(test.learned.sum()),
        test_data=test.digest(),
        test_options=_episodes(options),
        **scores,
    )


def _measure(
    model: TrainedModel,
    data: Data,
    test: Recordings,
    static: np.ndarray,
    options: EvaluationOptions,
) -> Scores:
    method, table, shots = model.module, test.table, usable_shots(test.table, options)
    seed = options.episode_seed
    few_shot = functools.partial(
        evaluate_few_shot,
        table=table,
        scorer=method.scorer,
        shots=shots,
        episodes=options.episodes,
        ways=options.ways,
        seed=seed,
        static=static,
    )
    if method.tested_by_fine_tuning and (options.test_in_training_mode or options.ways):
        raise InputError("a classifier is tested on all people by fine-tuning, not on episodes")
    if options.test_in_training_mode:
        counts = np.bincount(
            test.owner
        )  # An episode is one batch, of each recording's middle window.
        middles = (
            test.signals[counts.cumsum() - (counts + 1) // 2] if counts.max() > 1 else test.signals
        )
        predictor = in_training_mode(method, middles, EpisodePool.of(table, 1))
        return Scores(few_shot=few_shot(predictor))
    windows = model.embed(test.signals)
    embeddings = mean_embeddings(test.embedded(windows))
    scores = Scores(
        few_shot=evaluate_fine_tuning(embeddings, table, method.hidden_widths, shots, static, seed)
        if method.tested_by_fine_tuning
        else few_shot(embeddings)
    )
    if data.split.ranks_probes and np.any(data.split.test.role == PROBE):
        scores["retrieval"] = evaluate_retrieval(embeddings, table, static)
    make = functools.partial(model.identifier, learned=model.knows(table.people))
    with one_thread():
        open_set = evaluate_open_set(model.space, make, *test.by_capture(windows))
    if open_set:
        scores["open_set"] = open_set
    return scores


def _results_directory(folder: RunFolder, results: Results, may_be_first: bool) -> epath.Path:
    def test_of(one: Any) -> str:
        return json.dumps([one.get(name) for name in ("test_data", "test_options", "split")])

    own = _own_results(folder)
    is_plain = not (results["crossed"] or results["test_in_training_mode"])
    is_first = may_be_first and is_plain and own.get("steps") != results["steps"]
    if is_first or test_of(own) == test_of(results):
        return folder.path
    name = "".join(letter if letter.isalnum() else "_" for letter in results["dataset"])
    mark = hashlib.sha256(test_of(results).encode()).hexdigest()[:8]
    return folder.path / "evaluations" / f"{name}-{mark}"
