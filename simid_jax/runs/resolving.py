"""From a user's choices and the data to a run's whole config. This happens once, and writes nothing."""

import dataclasses

from etils import epath

from simid_jax.config.choices import MAY_MOVE, Choices
from simid_jax.config.planning import fit_to_data, plan_training
from simid_jax.config.tree import RunConfig
from simid_jax.data import households
from simid_jax.data.table import Split, Table, natural_order
from simid_jax.errors import InputError
from simid_jax.options import DataOptions, EvaluationOptions
from simid_jax.runs.data import Data
from simid_jax.runs.measuring import check_test
from simid_jax.runs.opening import with_data_flags
from simid_jax.runs.recordings import Recordings
from simid_jax.runs.resuming import continued
from simid_jax.runs.run import Run
from simid_jax.runs.shelf import Shelf
from simid_jax.runs.sources import SOURCES, choose_source
from simid_jax.runs.sources.former import format1_fingerprints
from simid_jax.runs.starting import Parent
from simid_jax.storage.migrations import format1
from simid_jax.storage.run_folder import RunFolder


def resolve(
    workdir: epath.PathLike, choices: Choices, shelf: Shelf, opened: Data | None = None
) -> Run:
    """A new run, or the one in `workdir`. Whatever cannot work is refused here, the test included.

    `opened` is data that the caller has opened already, in place of the data flags.
    """
    if opened and (flags := [*choices.data().given(), *choices.section("dataset")]):
        raise InputError(f"{flags[0]} cannot be set for data that is already open")
    folder = RunFolder(workdir)
    if folder.exists():
        return _stored(folder, choices, shelf, opened)
    folder.check_unused()
    return _new(folder, choices, shelf, opened)


def check_names(choices: Choices, opened: Data | None = None) -> None:
    """Refuses wrong names and settings, as far as that needs no data."""
    source = opened.source if opened else choose_source(*_source_choice(choices))[0]
    init_from = _init_from(choices)
    parent = RunFolder(init_from).read_config().model if init_from else None
    plan_training(choices, source.training_defaults(), parent)
    choices.test()


def has_trained_on(config: RunConfig, data: Data, recordings: Recordings) -> bool:
    """Whether these are the very recordings that a run was trained on."""
    if not config.data_digest.startswith(format1.DIGEST_PREFIX):
        return config.data_digest == recordings.digest()
    fingerprints = format1_fingerprints(data.source, data.pipeline, recordings.table)
    return config.data_digest == format1.digest(fingerprints, recordings.table)


def _new(folder: RunFolder, choices: Choices, shelf: Shelf, opened: Data | None) -> Run:
    template, test, parent = choices.template, choices.test(), Parent.load(_init_from(choices))
    ancestors = [one for one in (template, parent and parent.config) if one]
    descends_from_0_2 = any(one.descends_from_0_2 for one in ancestors)
    if opened:
        source, dataset = opened.source, {}
    else:
        reads_as_0_2 = bool(template and template.pipeline.preprocessing.reads_as_0_2)
        source, part = shelf.source(*_source_choice(choices), reads_as_0_2, descends_from_0_2)
        dataset = part.to_json()

    # The parts and the recipe.
    plan = plan_training(
        choices, source.training_defaults(), parent.config.model if parent else None
    )
    inherited = parent.config.pipeline.preprocessing if parent and not template else None
    if inherited and "recipe.unit_gain" not in choices.values:  # Its weights expect this input.
        recipe = dataclasses.replace(plan.recipe, unit_gain=inherited.unit_gain)
        plan = dataclasses.replace(plan, recipe=recipe)

    # The input pipeline.
    changes = choices.section("preprocessing")
    if template:
        usual = template.pipeline.preprocessing
        if "recipe.unit_gain" not in choices.values:
            changes = {"unit_gain": usual.unit_gain} | changes
    elif opened:
        usual = opened.pipeline.preprocessing
    else:
        usual = shelf.usual_preprocessing(source, plan.input_kind == "complex")
        if inherited and inherited.selection:  # Its weights expect these channels.
            names = "channels", "selection", "any_receivers"
            usual = dataclasses.replace(usual, **{name: getattr(inherited, name) for name in names})
    if inherited:  # Its weights expect a spectrogram only if it had one.
        offered = usual.spectrogram_from if inherited.spectrogram_bins else None
        usual = dataclasses.replace(usual, spectrogram_from=offered)
    preprocessing = usual.for_encoder(plan.input_kind, plan.recipe.unit_gain, changes)

    # The data, and the sizes that follow from it.
    validates = bool(plan.recipe.validate_every)
    data = opened.under(preprocessing) if opened else shelf.data(source, preprocessing, validates)
    recordings, validation = _training_side(shelf, data, test, validates)
    model, recipe = fit_to_data(
        plan,
        recordings.window_table(),
        preprocessing.shape,
        full_length=preprocessing.length,
        step=preprocessing.step,
        spectrogram_bins=preprocessing.spectrogram_bins,
        sample_rate=preprocessing.sample_rate,
        across_sessions=_tests_another_session(data.split),
        is_household=households.is_household(data.split),
    )
    people = [*recordings.table.people, *(validation.table.people if validation else [])]
    earlier = parent.config.trained_people if parent else []
    config = RunConfig(
        model=model,
        pipeline=data.pipeline,
        recipe=recipe,
        data=source.options,
        dataset=dataset,
        test=test,
        data_digest=recordings.digest(),
        simulated=source.simulated,
        split=data.split.description,
        trained_people=None if earlier is None else natural_order([*earlier, *people]),
        descends_from_0_2=descends_from_0_2,
    )
    return Run(folder, config.with_current_code(), choices, data, recordings, validation, parent)


def _stored(folder: RunFolder, choices: Choices, shelf: Shelf, opened: Data | None) -> Run:
    config = continued(folder, choices)
    assert config.recipe
    preprocessing, validates = config.pipeline.preprocessing, bool(config.recipe.validate_every)
    if opened:
        data = opened.under(preprocessing)
        if data.pipeline.reading.sample_rate != (rate := config.pipeline.reading.sample_rate):
            raise InputError(
                f"{folder.path} was trained with --sample_rate={rate}; use a new --workdir"
            )
    elif not config.data.dataset:
        raise InputError(f"{folder.path} was trained on arrays, and resumes only on those")
    else:
        moved = {flag: path for flag, path in choices.data().given().items() if flag in MAY_MOVE}
        options = dataclasses.replace(config.data, **moved)
        source, _ = shelf.source(
            options, config.dataset, preprocessing.reads_as_0_2, config.descends_from_0_2
        )
        data = shelf.data(source, preprocessing, validates)
        config = dataclasses.replace(config, data=source.options)
    config = dataclasses.replace(config, test=(test := choices.test(config))).with_current_code()
    recordings, validation = _training_side(shelf, data, test, validates)
    if not has_trained_on(config, data, recordings):
        raise InputError(f"the training data of {folder.path} has changed; use a new --workdir")
    finished = folder.read_trained().steps if folder.is_trained() else None
    assert config.recipe
    is_complete = finished is not None and finished >= config.recipe.steps
    parent = None if is_complete else Parent.load(config.recipe.init_from)
    return Run(
        *(folder, config, choices, data, recordings, validation, parent),
        is_new=False,
        finished_steps=finished,
    )


def _tests_another_session(split: Split) -> bool:
    """Whether anyone is to be named in a session that is not the one of their support."""
    everything = Table.joined([split.test, *filter(None, [split.elsewhere])])
    return everything.with_protocol().has_sessions


def _init_from(choices: Choices) -> str | None:
    recipe = choices.template and choices.template.recipe
    return choices.values.get("recipe.init_from", recipe.init_from if recipe else None)


def _source_choice(choices: Choices) -> tuple[DataOptions, dict[str, object]]:
    """The data flags, and the source's own settings."""
    options, changes = choices.data(), choices.section("dataset")
    if not (template := choices.template):
        return options, changes
    if not template.data.dataset:
        raise InputError("--config is of a run on arrays; pass those to `simid_jax.train` again")
    if options.dataset and SOURCES.part(options.dataset).name != template.data.dataset:
        raise InputError(
            f"--config is of a run on --dataset={template.data.dataset}, and not another"
        )
    return with_data_flags(template.data, options), {**template.dataset, **changes}


def _training_side(
    shelf: Shelf, data: Data, test: EvaluationOptions, validates: bool
) -> tuple[Recordings, Recordings | None]:
    check_test(data, test)
    validation = data.split.validation if validates else None
    recordings = shelf.load(data, data.split.train, "training")
    return recordings, shelf.load(data, validation, "validation") if validation else None
