"""Measures how strangers score, with models that did not learn from them. No test person is used."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from simid_jax import devices
from simid_jax.data.protocols import comparable, people_folds
from simid_jax.data.table import Table, number
from simid_jax.deploy.model import TrainedModel
from simid_jax.errors import InputError
from simid_jax.evaluation.embedding import Embedder, check_finite
from simid_jax.identification import Calibration, Space
from simid_jax.identification.calibration import Fold
from simid_jax.identification.evidence import mean_embeddings, person_means
from simid_jax.identification.noise import Subspace
from simid_jax.methods import Method
from simid_jax.options import DataOptions, RuntimeOptions
from simid_jax.runs.data import Data
from simid_jax.runs.opening import open_for_run
from simid_jax.runs.recordings import Captures, Recordings, by_capture
from simid_jax.runs.starting import Parent
from simid_jax.runs.tasks import Task, train_tasks
from simid_jax.storage import RunFolder
from simid_jax.threads import one_thread

_FEWEST_PEOPLE_IN_A_FOLD = 4
_USUAL_FOLDS = 2
_MOST_RECORDINGS = 4096

_log = logging.getLogger(__name__)


def calibrate(
    workdir: epath.PathLike,
    data: DataOptions | Data = DataOptions(),
    runtime: RuntimeOptions = RuntimeOptions(),
) -> Calibration:
    """Gives a finished run its threshold for strangers, from its own training data or from `data`.

    Its weights, its results and its galleries stay as they are.
    """
    folder = RunFolder(workdir)
    config, _ = folder.read_config(), folder.read_trained()
    if config.recipe is None:
        raise InputError(f"{folder.path} was imported; fine-tune it in a new run with --init_from")
    data = open_for_run(data, config)
    recordings = data.load(
        data.split.train or data.split.test, "calibration", None, runtime.memory_gb
    )
    recipe, parent = config.recipe, Parent.load(config.recipe.init_from)
    recipe = dataclasses.replace(recipe, calibration_folds=recipe.calibration_folds or _USUAL_FOLDS)
    devices.largest(0)  # Every process has looked at the folder before one writes to it.
    with folder.writing():
        stored = {path: folder.read_trained(path) for path in [*folder.earlier_models(), None]}
        tasks = [
            Task(config.model, dataclasses.replace(recipe, steps=trained.steps), parent)
            for trained in stored.values()
        ]
        models = [TrainedModel(config, trained).module for trained in stored.values()]
        measured = calibrations(tasks, models, recordings, runtime)
        for (path, trained), calibration in zip(stored.items(), measured, strict=True):
            if isinstance(calibration, InputError):
                raise calibration
            if devices.is_lead():
                folder.write_trained(dataclasses.replace(trained, calibration=calibration), path)
        if devices.is_lead():
            folder.write_config(config)
        devices.largest(0)
    assert isinstance(calibration, Calibration)
    return calibration


def calibrations(
    tasks: Sequence[Task],
    models: Sequence[Method | InputError],
    recordings: Recordings,
    runtime: RuntimeOptions,
) -> list[Calibration | InputError | None]:
    """Trains each task again without each fold of people, and measures on that fold.

    Tasks with the same folds train them together. A task that failed keeps its error.
    """
    found: list[Any] = [model if isinstance(model, InputError) else None for model in models]
    alike: dict[tuple[int, str | None], list[int]] = {}
    for index, task in enumerate(tasks):
        if (count := task.recipe.calibration_folds) and not found[index]:
            alike.setdefault((count, task.recipe.init_from), []).append(index)
    for (count, _), indices in alike.items():
        folds = _people_folds(recordings.table, count, tasks[indices[0]].parent)
        if not folds:
            _log.info("The threshold for strangers will come from the enrolled people.")
        by_fold = []
        for held_out in folds:
            learning = recordings.where(~held_out)
            own = [
                _on_fold(tasks[index], models[index], learning, 1 - held_out.mean())
                for index in indices
            ]
            by_fold.append(train_tasks(own, learning, runtime, "Calibrating"))
        for place, index in enumerate(indices):
            fold_models = [trained[place] for trained in by_fold]
            try:
                with one_thread():
                    found[index] = _measured(models[index], fold_models, folds, recordings)
            except InputError as error:
                found[index] = error
    return found


def _people_folds(table: Table, folds: int, parent: Parent | None) -> list[np.ndarray]:
    """A mask of each fold's recordings. There are none where people are too few for that."""
    learned_before = parent.config.trained_people if parent else None
    new = ~np.isin(table.person, learned_before or [""])
    folds = min(folds, len(table[new].people) // _FEWEST_PEOPLE_IN_A_FOLD)
    if folds < 2:
        return []
    fold_of = np.full(len(table), -1)
    fold_of[new] = people_folds(table[new], folds)
    masks = [fold_of == fold for fold in range(folds)]
    usable = all(comparable(table[mask]).any() and comparable(table[~mask]).all() for mask in masks)
    return masks if usable else []


def _on_fold(task: Task, final: Method | InputError, learning: Recordings, share: float) -> Task:
    """The task for a share of its recordings, which it passes over as often."""
    recipe = dataclasses.replace(
        task.recipe,
        steps=max(1, round(task.recipe.steps * share)),
        sampling=task.config.method.kind.within_data(task.recipe.sampling, learning.window_table()),
    )
    assert isinstance(final, Method)
    return Task(task.config, recipe, task.parent, final=final)


def _measured(
    final: Method | InputError,
    models: Sequence[Method | InputError],
    folds: Sequence[np.ndarray],
    recordings: Recordings,
) -> Calibration:
    """From each fold's model, or without folds from the final one's own recordings."""
    sample = _sample(recordings.table)
    recordings = recordings if sample.all() else recordings.where(sample)

    def embedded(model: Method | InputError) -> tuple[Space, Captures]:
        if isinstance(model, InputError):
            raise model
        check_finite(embeddings := Embedder(model)(recordings.signals))
        own = by_capture(recordings.embedded(embeddings), recordings.table, recordings.learned)
        return Space(model.scorer), own

    space, captures = embedded(final)
    if not folds:
        return Calibration.of([_fold(space, None, captures, np.ones(len(captures.table), bool))])
    measured, parts = [], []
    for model, mask in zip(models, folds, strict=True):
        own_space, own = embedded(model)
        held_out = np.isin(captures.table.origin, recordings.table.origin[mask[sample]])
        subspace = Subspace.of([_cell_means(own_space, own, ~held_out)])
        measured.append(_fold(own_space, subspace, own, held_out))
        parts.append(_cell_means(space, captures, ~held_out))
    return Calibration.of(measured, Subspace.of(parts))


def _sample(table: Table) -> np.ndarray:
    """A mask of whole groups, as many as it takes to measure on."""
    groups = table.groups()
    order = np.random.default_rng(0).permutation(groups.max() + 1)
    sizes = np.bincount(groups)[order]
    sample = np.isin(groups, order[sizes.cumsum() - sizes < _MOST_RECORDINGS])
    return sample if len(table[sample].people) == len(table.people) else np.ones_like(sample)


def _cell_means(space: Space, captures: Captures, rows: np.ndarray) -> np.ndarray:
    points = space.points(mean_embeddings(captures.embedded)[rows])
    return person_means(points, number(captures.table.cells()[rows]))


def _fold(space: Space, subspace: Subspace | None, captures: Captures, rows: np.ndarray) -> Fold:
    recordings = [captures.embedded[at] for at in np.flatnonzero(rows)]
    person, group = number(captures.table.person), captures.table.groups()
    session = 1 + number(captures.table.session)[rows] if captures.table.has_sessions else 0
    return Fold(space, subspace, recordings, person[rows], group[rows], session)
