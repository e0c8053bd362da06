"""Starting or resuming a run."""

import dataclasses
import hashlib
import logging
from typing import Any

import numpy as np
from etils import epath

from simid_jax import devices
from simid_jax.data.table import Table, natural_order
from simid_jax.deploy.run_folder import RunConfig, RunFolder, Trained, weights_of
from simid_jax.errors import InputError
from simid_jax.evaluation.embedding import Embedder
from simid_jax.evaluation.retrieval import rank_figures
from simid_jax.files import absolute
from simid_jax.methods import Method, ModelConfig
from simid_jax.options import DataOptions, EvaluationOptions, RuntimeOptions, TrainOptions
from simid_jax.report.plots import plot_loss
from simid_jax.runs.calibration import calibrate
from simid_jax.runs.data import Data, Recordings
from simid_jax.runs.evaluating import evaluate, table_under_test, usable_shots
from simid_jax.runs.sources import open_data, with_defaults
from simid_jax.runs.starting import Parent, starting_model
from simid_jax.training import loop
from simid_jax.training.log import read_history
from simid_jax.training.recipes import Recipe, choose_recipe, fit_to_data
from simid_jax.training.trainer import Trainer

_MAY_MOVE = ("source", "data_dir", "manifest")

_log = logging.getLogger(__name__)


def train(
    workdir: epath.PathLike,
    data: DataOptions | Data = DataOptions(),
    options: TrainOptions = TrainOptions(),
    evaluation: EvaluationOptions = EvaluationOptions(),
    runtime: RuntimeOptions = RuntimeOptions(),
) -> dict[str, Any]:
    """Trains or resumes, then evaluates. Returns what `results.json` holds."""
    if options.init_from:
        options = dataclasses.replace(options, init_from=str(absolute(options.init_from)))
    folder = RunFolder(workdir)
    stored = folder.read_config() if folder.exists() else None
    flags = data.options if isinstance(data, Data) else data
    if stored:
        recipe, flags = _resumed(folder, stored, options, flags)
    else:
        folder.check_unused()
        flags = flags if isinstance(data, Data) else with_defaults(flags)
        options = Parent.inherit(options)
        recipe = choose_recipe(options, flags.dataset, flags.protocol)
    if not isinstance(data, Data):
        data = open_data(flags, recipe, stored.preprocessing if stored else None)
    # A test that cannot be run is refused now, not after the training.
    usable_shots(table_under_test(data, evaluation), evaluation, quiet=True)
    _train(folder, stored, data, recipe, options, runtime)
    return evaluate(workdir, data, evaluation)


def _resumed(
    folder: RunFolder, stored: RunConfig, options: TrainOptions, flags: DataOptions
) -> tuple[Recipe, DataOptions]:
    if stored.recipe is None:
        raise InputError(f"{folder.path} was imported; fine-tune it in a new run with --init_from")
    recipe, before = Recipe.from_json(stored.recipe), DataOptions(**stored.data)
    then = recipe.as_flags() | vars(before)
    changed = [
        f"--{flag}={_typed(value)} (the run has {_typed(then[flag])})"
        for flag, value in (options.given() | flags.given()).items()
        if flag not in _MAY_MOVE
        and _typed(value).casefold() != _typed(then[flag]).casefold()
        and not (flag == "steps" and value > recipe.steps)
    ]
    if changed:
        raise InputError(
            f"cannot resume {folder.path} with {', '.join(changed)}; use a new --workdir"
        )
    recipe = dataclasses.replace(recipe, steps=options.steps or recipe.steps)
    return recipe, with_defaults(dataclasses.replace(before, **flags.given()))


def _typed(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _train(
    folder: RunFolder,
    stored: RunConfig | None,
    data: Data,
    recipe: Recipe,
    options: TrainOptions,
    runtime: RuntimeOptions,
) -> None:
    recordings = data.load(data.split.train, "training")
    digest = _digest(recordings)
    if stored and stored.data_digest != digest:
        raise InputError(f"the training data of {folder.path} has changed; use a new --workdir")
    if stored and folder.is_trained() and folder.read_trained().steps == recipe.steps:
        _log.info("Training is already complete.")
        return

    parent = Parent.load(recipe.init_from) if recipe.init_from else None
    if not stored:
        recipe = fit_to_data(recipe, options, recordings.table)
    config = dataclasses.replace(
        stored or _new_config(data, recipe, recordings.table, digest, parent),
        recipe=dataclasses.asdict(recipe),
        data=data.options.given(),
    )
    model = starting_model(config.model, recipe.seed, recordings, parent)
    validation = data.split.validation if recipe.validate_every else None
    validating = data.load(validation, "validation") if validation else None
    _log.info(
        "Training %s (%s, recipe %s) on %s recordings of %d people.",
        *(recipe.method, recipe.encoder, recipe.name),
        *(f"{len(recordings.table):,}", len(recordings.table.people)),
    )
    devices.largest(0)  # Every process has looked at the folder before one writes to it.
    with folder.writing():
        if devices.is_lead():
            if not stored:
                folder.check_unused()  # Another run may have taken it while the data loaded.
            folder.write_config(config)
        model = loop.train(
            Trainer(model, recipe, recordings.signals, recordings.table, runtime.placement),
            folder.path,
            runtime,
            _validator(model, validating) if validating else None,
        )
        calibration = calibrate(model, recipe, recordings, parent, runtime.placement)
        seen = [recordings.fingerprints, *([parent.trained.fingerprints] if parent else [])]
        if devices.is_lead():
            trained = Trained(weights_of(model), recipe.steps, np.concatenate(seen), calibration)
            folder.write_trained(trained)
            plot_loss(read_history(folder.path / "log"), folder.path / "loss.png", config.simulated)
        devices.largest(0)


def _digest(recordings: Recordings) -> str:
    table = recordings.table
    labels = "\n".join([*table.person, *table.action, *table.scene]).encode()
    return hashlib.sha256(recordings.fingerprints.tobytes() + labels).hexdigest()


def _new_config(
    data: Data, recipe: Recipe, table: Table, digest: str, parent: Parent | None
) -> RunConfig:
    steps = data.preprocessing
    full_rate = parent.config.model.full_length if parent else recipe.name != "fast"
    model = ModelConfig(
        method=recipe.method,
        encoder=recipe.encoder,
        channels=steps.shape[1],
        scorer=recipe.scorer,
        people=len(table.people),
        actions=len(set(table.action)),
        full_length=steps.length if full_rate else None,
        step=steps.step,
        scorer_starts_as_distance=recipe.name == "fast",
    )
    earlier = parent.config.trained_people if parent else []
    return RunConfig(
        model,
        steps,
        data_digest=digest,
        simulated=data.options.dataset == "simulated",
        split=data.split.description,
        trained_people=None if earlier is None else natural_order([*earlier, *table.people]),
    )


def _validator(model: Method, recordings: Recordings) -> loop.Validator:
    embedder = Embedder(model)

    def validate(current: Method) -> dict[str, float]:
        embedder.use_weights(current)
        return rank_figures(embedder(recordings.signals), recordings.table)

    return validate
