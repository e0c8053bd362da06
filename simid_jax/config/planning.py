"""From a user's choices to a model's parts and its recipe, and from those to what the data allows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from simid_jax import catalogue, devices
from simid_jax.config import settings
from simid_jax.config.choices import Choices, spelling
from simid_jax.config.parts import Part
from simid_jax.data.episodes import EpisodePool
from simid_jax.data.table import Table
from simid_jax.errors import InputError, typed
from simid_jax.methods.config import ModelConfig, Shapes
from simid_jax.methods.recipe import Defaults, Recipe
from simid_jax.models.encoders.base import InputKind, trait

_DEFAULT_RECIPE = "fast"
_MOST_RECORDINGS_FOR_STEPS = 40_000
_SIZES = {
    "shots": "support recordings of each person in an episode",
    "ways": "people in an episode",
    "queries": "queries in an episode",
    "batch_size": "recordings in a batch",
}
_NOT_ABOUT_TRAINING = {"seed", "precision", "calibration_folds", "unit_gain"}


@dataclasses.dataclass(frozen=True)
class SourceDefaults:
    """What a source of data says about training on it."""

    method: str | type = "prototypical"
    picture_method: str | type | None = None
    """Takes the place of `method` where the encoder can take pictures, or it lacks the recipe."""
    recipe_changes: Mapping[tuple[str, str], Mapping[str, Any]] = dataclasses.field(
        default_factory=dict
    )
    """By the names of a method and a recipe: values by path, which the user's own override."""
    encoder_changes: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    """Likewise, by the name of an encoder."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The part of a run's config that is known before any data is read."""

    method: Part
    encoder: Part
    scorer: Part
    recipe: Recipe
    choices: Choices

    @property
    def input_kind(self) -> InputKind:
        """What the encoder needs of the input pipeline. Pictures are rendered from amplitudes."""
        return trait(self.encoder.kind, "input_kind")


def plan_training(
    choices: Choices, source: SourceDefaults | None = None, parent: ModelConfig | None = None
) -> Plan:
    """The parts and the recipe that were chosen. `parent` is the model of `--init_from`."""
    if template := choices.template:
        assert template.recipe
        if others := other_parts(choices, template.model, template.recipe):
            raise InputError(
                f"--config cannot be repeated with {', '.join(others)}, since its settings are those "
                "of its own parts; change the command in that run's command.txt instead"
            )
        model = template.model
        usual = Plan(model.method, model.encoder, model.scorer, template.recipe, choices)
    else:
        usual = _by_default(choices, source or SourceDefaults(), parent)
    for size in _chosen_sizes(choices):
        if size not in usual.method.kind.sampling_fields:
            raise InputError(f"{_flag(size)} does not apply to --method={usual.method.name}")
    return Plan(
        method=usual.method.override(choices.section("method"), "method"),
        encoder=usual.encoder.override(choices.section("encoder"), "encoder"),
        scorer=usual.scorer.override(choices.section("scorer"), "scorer"),
        recipe=settings.override(usual.recipe, choices.section("recipe"), "recipe"),
        choices=choices,
    )


def other_parts(choices: Choices, model: ModelConfig, recipe: Recipe) -> dict[str, str]:
    """Each part or recipe that was chosen and is not the run's: in words, and its section."""
    stored = {
        registry.role: part.name
        for registry, part in (
            (catalogue.METHODS, model.method),
            (catalogue.encoders_for(model.method), model.encoder),
            (catalogue.SCORERS, model.scorer),
        )
        if (choice := choices.name(registry.role)) and not registry.stands_for(choice, part)
    }
    if (choices.name("recipe") or recipe.name).casefold() != recipe.name.casefold():
        stored["recipe"] = recipe.name
    return {
        f"--{section}={typed(choices.name(section))} (the run has {name})": section
        for section, name in stored.items()
    }


def _by_default(choices: Choices, source: SourceDefaults, parent: ModelConfig | None) -> Plan:
    """The parts that were named, with the settings that they have unless the user changes them."""
    recipe_name = choices.name("recipe") or _DEFAULT_RECIPE
    method = _method(choices, recipe_name, source, parent)
    if recipe_name not in method.kind.recipes:
        known = ", ".join(method.kind.recipes)
        raise InputError(f"--method={method.name} has only --recipe={known}")
    defaults: Defaults = method.kind.recipes[recipe_name]
    scorer = _scorer(choices, defaults, parent if parent and parent.method == method else None)
    encoder = _encoder(choices, defaults, method, scorer, parent)
    if not parent:
        encoder = encoder.override(source.encoder_changes.get(encoder.name, {}), "encoder")
    catalogue.check_compatible(method, encoder, scorer)
    recipe = dataclasses.replace(
        defaults.recipe,
        name=recipe_name,
        precision="float32" if devices.on_cpu() else "bfloat16",
        unit_gain=defaults.recipe.unit_gain and not method.kind.takes_pictures,
        full_rate=parent.shapes.full_length is not None if parent else defaults.recipe.full_rate,
    )
    suited = {
        **trait(encoder.kind, "recipe_changes").get((method.name, recipe_name), {}),
        **source.recipe_changes.get((method.name, recipe_name), {}),
    }
    return Plan(method, encoder, scorer, settings.override(recipe, suited, "recipe"), choices)


def _method(
    choices: Choices, recipe_name: str, source: SourceDefaults, parent: ModelConfig | None
) -> Part:
    choice, encoder = choices.name("method"), choices.name("encoder")
    if parent and (not choice or catalogue.METHODS.stands_for(choice, parent.method)):
        return parent.method
    method = catalogue.METHODS.part(choice or source.method)
    if choice or not source.picture_method:
        return method
    if recipe_name not in method.kind.recipes or (encoder and catalogue.can_take_pictures(encoder)):
        return catalogue.METHODS.part(source.picture_method)
    return method


def _scorer(choices: Choices, defaults: Defaults, same_method: ModelConfig | None) -> Part:
    choice = choices.name("scorer")
    if same_method and (not choice or catalogue.SCORERS.stands_for(choice, same_method.scorer)):
        return same_method.scorer
    return catalogue.SCORERS.part(choice or defaults.scorer)


def _encoder(
    choices: Choices, defaults: Defaults, method: Part, scorer: Part, parent: ModelConfig | None
) -> Part:
    choice, encoders = choices.name("encoder"), catalogue.encoders_for(method)
    if parent:
        if choice and not encoders.stands_for(choice, parent.encoder):
            raise InputError(
                f"--encoder={typed(choice)} differs from --init_from's {parent.encoder.name}"
            )
        return parent.encoder
    if choice:
        return encoders.part(choice)
    encoder = encoders.part(defaults.encoder)
    if not trait(encoder.kind, "wholly_learned") and catalogue.has_weights(scorer):
        return encoders.part(method.kind.learned_encoder)
    of_training = choices.section("recipe").keys() - _NOT_ABOUT_TRAINING
    of_network = choices.section("encoder").keys() & {*trait(encoder.kind, "network_settings")}
    if of_training or of_network:
        return encoder
    return encoder.override(trait(encoder.kind, "untrained_settings"), "encoder")


def _chosen_sizes(choices: Choices) -> list[str]:
    return [size for size in _SIZES if f"recipe.sampling.{size}" in choices.values]


def _flag(size: str) -> str:
    return spelling(f"recipe.sampling.{size}")


def fit_to_data(
    plan: Plan,
    table: Table,
    window: tuple[int, int],
    *,
    full_length: int | None = None,
    step: int = 1,
    spectrogram_bins: int = 0,
    sample_rate: float | None = None,
    across_sessions: bool = False,
    is_household: bool = False,
) -> tuple[ModelConfig, Recipe]:
    """Lowers the default sizes that the training table cannot meet. Refuses sizes that were chosen.

    `window` is a stored window's samples and channels. If those were decimated, they are every
    `step`-th of `full_length`, at `sample_rate`. The other keywords are as in `Shapes`.
    """
    recipe, wanted, chosen = plan.recipe, plan.recipe.sampling, _chosen_sizes(plan.choices)
    if "shots" in chosen or "ways" in chosen:  # Its refusal names the person who has too few.
        shots = wanted.shots if "shots" in chosen else 1
        EpisodePool.of(table, shots, wanted.ways if "ways" in chosen else None)
    possible = plan.method.kind.within_data(wanted, table)
    for size in chosen:
        if (asked := getattr(wanted, size)) != (most := getattr(possible, size)):
            raise InputError(
                f"{_flag(size)}={asked} is too many: the training data allows {most} {_SIZES[size]}"
            )
    steps = recipe.steps
    is_settled = plan.choices.template or "recipe.steps" in plan.choices.values
    if recipe.steps_grow_with_data and not is_settled:
        recordings = min(len(table), _MOST_RECORDINGS_FOR_STEPS)
        steps *= max(1, round(recordings / recipe.recordings_for_steps))
    length, channels = window
    frame_rate = sample_rate and sample_rate / (1 if recipe.full_rate else step)
    shapes = Shapes(
        channels=channels,
        length=length,
        people=len(table.people),
        actions=len(set(table.action)),
        full_length=(full_length or length) if recipe.full_rate else None,
        step=step,
        spectrogram_bins=spectrogram_bins,
        frame_rate=frame_rate if spectrogram_bins else None,
        across_sessions=across_sessions,
        is_household=is_household,
    )
    config = ModelConfig(plan.method, plan.encoder, plan.scorer, shapes)
    return config, dataclasses.replace(recipe, sampling=possible, steps=steps)


def batch_in_words(model: ModelConfig, recipe: Recipe) -> str:
    """The sizes that a step takes, as far as the method reads them."""
    sizes = {size: getattr(recipe.sampling, size) for size in model.method.kind.sampling_fields}
    return " ".join(f"{_flag(size)}={count}" for size, count in sizes.items() if count)
