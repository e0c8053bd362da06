"""Evaluating a finished run, on its own test data or on other data."""

import contextlib
import dataclasses
import hashlib
import logging
from typing import Any

import numpy as np
from etils import epath

from simid_jax import devices
from simid_jax.data.episodes import EpisodePool
from simid_jax.data.protocols import crossed, fit_for_episodes
from simid_jax.data.table import PROBE, Table
from simid_jax.deploy.model import TrainedModel, load
from simid_jax.deploy.run_folder import RESULTS, RunFolder
from simid_jax.errors import InputError
from simid_jax.evaluation.few_shot import DEFAULT_SHOTS, evaluate_few_shot
from simid_jax.evaluation.fine_tuning import evaluate_fine_tuning
from simid_jax.evaluation.open_set import evaluate_open_set
from simid_jax.evaluation.predictors import in_training_mode
from simid_jax.evaluation.retrieval import evaluate_retrieval
from simid_jax.files import write_json
from simid_jax.methods.classifier import Classifier
from simid_jax.options import DataOptions, EvaluationOptions
from simid_jax.report.plots import plot_results
from simid_jax.runs.data import Data, Recordings
from simid_jax.runs.sources import open_test_data

_CROSSING = ("support_scene", "query_scene", "support_action", "query_action")

_log = logging.getLogger(__name__)


def evaluate(
    workdir: epath.PathLike,
    data: DataOptions | Data = DataOptions(),
    options: EvaluationOptions = EvaluationOptions(),
) -> dict[str, Any]:
    """Writes `results.json` and plots, and returns the results.

    A test other than the run's own goes into a folder under `evaluations/`.
    """
    model = load(workdir)
    if not isinstance(data, Data):
        data = open_test_data(data, model.config)
    test = data.load(table_under_test(data, options), "testing", seen=model.trained.fingerprints)
    results = _describe(model, data, test, options) | _measure(model, data, test, options)
    confusions = [entry.pop("confusion") for entry in results["few_shot"]]
    if devices.is_lead():
        directory = _results_directory(RunFolder(workdir).path, model, data, options)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            write_json(directory / RESULTS, results)
            plot_results(results, confusions[0], directory)
            _log.info("Results and plots are in %s", directory)
        except PermissionError:
            _log.warning("%s is read-only, so the results were not saved.", directory)
    return results


def table_under_test(data: Data, options: EvaluationOptions) -> Table:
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


def _describe(
    model: TrainedModel, data: Data, test: Recordings, options: EvaluationOptions
) -> dict[str, Any]:
    config, trained_people, table = model.config, model.config.trained_people, test.table
    seen = None if trained_people is None else [p for p in table.people if p in trained_people]
    return {
        "dataset": data.options.dataset or "arrays",
        "simulated": data.options.dataset == "simulated",
        "trained_on_simulated": config.simulated,
        "split": data.split.description,
        "crossed": {name: value for name, value in options.given().items() if name in _CROSSING},
        "method": config.model.method,
        "encoder": config.model.encoder,
        "scorer": config.model.scorer,
        "recipe": config.recipe["name"] if config.recipe else "imported",
        "steps": model.trained.steps,
        "test_in_training_mode": options.test_in_training_mode,
        "test_recordings": len(table),
        "test_people": table.people,
        "people_seen_in_training": seen,
        "gallery_seen_in_training": int(
            np.isin(test.fingerprints, model.trained.fingerprints).sum()
        ),
    }


def _measure(
    model: TrainedModel, data: Data, test: Recordings, options: EvaluationOptions
) -> dict[str, Any]:
    method, table, shots = model.module, test.table, usable_shots(test.table, options)
    static, seed = data.static(test), options.episode_seed

    def few_shot(embeddings: Any) -> list[dict[str, Any]]:
        return evaluate_few_shot(
            embeddings,
            table,
            method.scorer,
            shots=shots,
            episodes=options.episodes,
            ways=options.ways,
            seed=seed,
            static=static,
        )

    if isinstance(method, Classifier) and (options.test_in_training_mode or options.ways):
        raise InputError("a classifier is tested on all people by fine-tuning, not on episodes")
    if options.test_in_training_mode:
        return {
            "few_shot": few_shot(in_training_mode(method, test.signals, EpisodePool.of(table, 1)))
        }
    embeddings = model.embed(test.signals)
    results: dict[str, Any] = {
        "few_shot": evaluate_fine_tuning(
            embeddings, table, method.hidden_widths, shots, static, seed
        )
        if isinstance(method, Classifier)
        else few_shot(embeddings)
    }
    if np.any(data.split.test.role == PROBE):
        results["retrieval"] = evaluate_retrieval(embeddings, table, static)
    if method.scorer.pairwise:
        calibration = model.trained.calibration
        with contextlib.suppress(InputError):  # It takes two captures of each person.
            results["open_set"] = evaluate_open_set(embeddings, table, method.scorer, calibration)
    return results


def _results_directory(
    workdir: epath.Path, model: TrainedModel, data: Data, options: EvaluationOptions
) -> epath.Path:
    ordinary = dataclasses.replace(
        EvaluationOptions(), shots=options.shots, episodes=options.episodes, ways=options.ways
    )
    ordinary = dataclasses.replace(ordinary, episode_seed=options.episode_seed)
    own = data.split.description == model.config.split and all(
        getattr(data.options, name) == model.config.data.get(name) for name in ("dataset", "source")
    )
    if own and options == ordinary:
        return workdir
    test = repr((data.options, data.split.description, options)).encode()
    name = f"{data.options.dataset or 'arrays'}-{hashlib.sha256(test).hexdigest()[:8]}"
    return workdir / "evaluations" / name
