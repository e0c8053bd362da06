"""A study: many runs over seeds and settings, and a ranking that never looks at their tests."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from simid_jax import devices
from simid_jax.data.validation import most_folds, validation_split
from simid_jax.deploy.model import load
from simid_jax.errors import InputError
from simid_jax.files import absolute, write_json
from simid_jax.options import DataOptions, EvaluationOptions, RuntimeOptions, TrainOptions
from simid_jax.report.studies import write_ranking
from simid_jax.runs.data import Data
from simid_jax.runs.evaluating import stored_results, test_run
from simid_jax.runs.grids import Grid, Request, Setting, folder_name, recorded, settings_of
from simid_jax.runs.jobs import Job, check_request, prepare_job
from simid_jax.runs.shelf import Shelf
from simid_jax.runs.training import train_jobs
from simid_jax.storage import RunFolder
from simid_jax.storage.results import SWEEP, VALIDATION, Ranked, Results, Study, StudyRun, decisive

_USUAL_FOLDS = 3
_DATA_SECTIONS = ("preprocessing.", "reading.", "data.", "dataset.")

_log = logging.getLogger(__name__)


class _Member(NamedTuple):
    workdir: epath.Path
    seed: int
    setting: Setting
    request: Request


class _Outcome(NamedTuple):
    results: Results | None
    error: str | None
    data: Data


def sweep(
    workdir: epath.PathLike,
    data: DataOptions | Data = DataOptions(),
    options: TrainOptions = TrainOptions(),
    evaluation: EvaluationOptions = EvaluationOptions(),
    runtime: RuntimeOptions = RuntimeOptions(),
    *,
    seeds: Sequence[int] | None = None,
    grid: Grid | Sequence[Grid] | None = None,
    folds: int | None = None,
) -> Study:
    """Trains and tests an ordinary run for each seed and setting, or resumes them.

    Several settings are ranked on a third of the training side. `folds` cross-validates over that
    many parts instead, and 0 ranks nothing. A run that fails has an `error`, and stops no other.
    """
    root = absolute(workdir)
    if RunFolder(root).exists() or (root.exists() and not root.is_dir()):
        raise InputError(f"--workdir={root} is a single run or a file, and not a sweep's folder")
    if seeds is not None and options.seed is not None:
        raise InputError("give --seeds or --seed, not both")
    if folds == 1 or (folds or 0) < 0:
        raise InputError("--folds must be 0, or 2 or more")
    base, chosen = Request(data, options, evaluation), settings_of(grid)
    members = [
        _Member(
            root / folder_name(one) / f"seed{seed}", seed, one, base.changed(one | {"seed": seed})
        )
        for one in chosen
        for seed in dict.fromkeys(map(int, seeds or [options.seed or 0]))
    ]
    for member in members:
        check_request(member.request.data, member.request.options)
    outcomes = _run_all(members, runtime, folds)
    ranking = []
    if folds or (folds is None and len(chosen) > 1):
        ranking = _ranking(root, members, outcomes, runtime, folds)
    study = Study(
        runs=[
            StudyRun(
                workdir=str(member.workdir),
                seed=member.seed,
                settings=recorded(member.setting),
                results=outcome.results,
                error=outcome.error,
            )
            for member, outcome in zip(members, outcomes, strict=True)
        ],
        ranking=ranking,
    )
    if devices.is_lead():
        runs = [{k: v for k, v in run.items() if k != "results"} for run in study["runs"]]
        write_json(root / SWEEP, {"runs": runs, "ranking": ranking})
        write_ranking(study, root, evaluation.figures)
    return study


def _run_all(
    members: Sequence[_Member], runtime: RuntimeOptions, folds: int | None = None
) -> list[_Outcome]:
    """Members that read the same recordings train together, and those are read once."""
    shelf, outcomes = Shelf(runtime.memory_gb), dict[int, _Outcome]()
    batch: dict[int, Job] = {}

    def finish_batch() -> None:
        errors = train_jobs(list(batch.values()), runtime)
        for (index, job), error in zip(batch.items(), errors, strict=True):
            outcomes[index] = _tested(job, members[index].request.evaluation, shelf, error)
        batch.clear()

    for index in sorted(range(len(members)), key=lambda index: _data_key(members[index])):
        job = prepare_job(members[index].workdir, *members[index].request, shelf)
        if folds:
            validation_split(job.data.split, 1, folds)  # Too many are refused before any training.
        if batch and job.recordings is not next(iter(batch.values())).recordings:
            finish_batch()
        batch[index] = job
    if batch:
        finish_batch()
    return [outcomes[index] for index in range(len(members))]


def _data_key(member: _Member) -> str:
    data, options, _ = member.request
    paths = {p: v for p, v in member.request.paths().items() if p.startswith(_DATA_SECTIONS)}
    split = data.split.description if isinstance(data, Data) else data
    return repr((split, paths, options.recipe, options.method, options.encoder))


def _tested(
    job: Job, options: EvaluationOptions, shelf: Shelf, error: InputError | None
) -> _Outcome:
    try:
        if error:
            raise error
        results = stored_results(job.folder, job.recipe.steps, options)
        results = results or test_run(load(job.folder.path), job.data, options, shelf, True)
    except InputError as failure:
        _log.warning("%s failed: %s", job.folder.path, failure)
        return _Outcome(None, str(failure), job.data)
    return _Outcome(results, None, job.data)


def _ranking(
    root: epath.Path,
    members: Sequence[_Member],
    outcomes: Sequence[_Outcome],
    runtime: RuntimeOptions,
    folds: int | None,
) -> list[Ranked]:
    """The best setting first. One that failed on any part or seed comes last."""
    if (
        len({(o.data.split.description, len(o.data.split.test)) for o in outcomes}) > 1
        and not folds
    ):
        _log.info("The settings are not ranked, since they are tested on different data.")
        return []
    count = folds or max(2, min(_USUAL_FOLDS, *(most_folds(o.data.split) for o in outcomes)))
    parts = range(1, count + 1) if folds else [count]
    try:
        checks = [_on_fold(root, member, part, count) for member in members for part in parts]
        results = [outcome.results for outcome in _run_all(checks, runtime)]
    except InputError as error:
        if folds:
            raise
        _log.warning("The settings are not ranked: %s.", error)
        return []
    scores: dict[str, list[float | None]] = {}
    for check, one in zip(checks, results, strict=True):
        accuracy = float(np.mean([entry["accuracy"] for entry in decisive(one)])) if one else None
        scores.setdefault(folder_name(check.setting), []).append(accuracy)
    held_out = list(dict.fromkeys(one["split"] for one in results if one))
    ranking = [
        Ranked(
            settings=recorded(setting),
            accuracy=None if None in scores[name] else float(np.mean(np.array(scores[name]))),
            accuracies=scores[name],
            held_out=held_out,
        )
        for name, setting in {folder_name(one.setting): one.setting for one in members}.items()
    ]
    return sorted(
        ranking, key=lambda ranked: -1 if (a := ranked["accuracy"]) is None else a, reverse=True
    )


def _on_fold(root: epath.Path, member: _Member, fold: int, folds: int) -> _Member:
    data, options, evaluation = member.request
    if isinstance(data, Data):
        data = dataclasses.replace(data, split=validation_split(data.split, fold, folds))
    else:
        data = dataclasses.replace(data, validation_fold=f"{fold}/{folds}")
    paths = member.request.paths()
    paths.pop("recipe.calibration_folds", None)
    request = Request(
        data,
        dataclasses.replace(options, calibration_folds=0, set=paths),
        EvaluationOptions(episodes=evaluation.episodes, episode_seed=evaluation.episode_seed),
    )
    place = root / VALIDATION / folder_name(member.setting) / f"fold{fold}of{folds}"
    return member._replace(workdir=place / f"seed{member.seed}", request=request)
