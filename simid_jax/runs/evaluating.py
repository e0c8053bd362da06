"""Evaluating a finished run, on its own test data or on other data."""

import hashlib
import json
import logging
from typing import Any

import numpy as np
from etils import epath

from simid_jax import devices, settings
from simid_jax.data.sessions import Tests
from simid_jax.data.table import ELSEWHERE
from simid_jax.deploy.model import TrainedModel, load
from simid_jax.errors import InputError
from simid_jax.files import read_json, write_json
from simid_jax.options import DataOptions, EvaluationOptions, MemoryOptions
from simid_jax.report import run_files
from simid_jax.runs.data import TESTING, Data
from simid_jax.runs.measuring import measure, table_under_test
from simid_jax.runs.opening import open_for_run
from simid_jax.runs.recordings import Recordings
from simid_jax.runs.shelf import Shelf
from simid_jax.storage.results import LEFT_OUT, Results, Scores
from simid_jax.storage.run_folder import RESULTS, RunFolder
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
    test = shelf.load(data, table_under_test(data, options), TESTING, model.trained.seen)
    tests = Tests.of(test.table)
    scores = measure(model, data, test, tests, shelf.static(data, test), options)
    results = _described(model, data, test, options, scores)
    details = [
        run_files.Details.taken_from(entries, test.table[part.rows])
        for part, entries in zip(
            tests[:2], (results["few_shot"], results.get("across_sessions")), strict=True
        )
        if part and entries
    ]
    if devices.is_lead():
        assert model.folder
        directory = _results_directory(model.folder, results, may_be_first)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            left_out = [*data.split.left_out, *test.left_out]
            if files := run_files.write_left_out(left_out, directory, keeps_training=True):
                _log.info("%s lists %s files that were left out.", LEFT_OUT, f"{len(files):,}")
            run_files.write_test(results, details, directory, options.figures)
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


def _described(
    model: TrainedModel, data: Data, test: Recordings, options: EvaluationOptions, scores: Scores
) -> Results:
    config, known, table = model.config, model.config.trained_people, test.table
    own = table.role != ELSEWHERE
    table = table[own]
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
        gallery_seen_in_training=int(test.learned[own].sum()),
        test_data=test.digest(),
        test_options=_episodes(options),
        **scores,
    )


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
