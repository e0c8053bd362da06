"""The recipes `paper`, `released` and `fast` for each method, and how flags change them."""

import dataclasses
import logging
from typing import Any, Self

from simid_jax import devices
from simid_jax.data.episodes import EpisodePool
from simid_jax.data.table import Table
from simid_jax.errors import InputError, one_of
from simid_jax.methods import METHODS, Sampling
from simid_jax.models import HEATMAP_ENCODERS
from simid_jax.options import TrainOptions

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Every choice that training makes."""

    name: str
    method: str
    encoder: str
    steps: int
    learning_rate: float
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    scorer: str | None = None
    one_cycle: bool = False
    decay_every: int | None = None
    """Multiplies the rate by 0.8 this often, down to 1e-6."""
    weight_decay: float = 0.0
    scorer_l2: float = 0.0
    clip_norm: float | None = None
    """For the encoder and the scorer, each alone."""
    sums_queries: bool = False
    never_zeroes_gradients: bool = False
    validate_every: int | None = None
    """If set, the checkpoint with the best validation Rank-1 is kept in place of the last."""
    precision: str = "float32"
    seed: int = 0
    calibration_folds: int = 0
    init_from: str | None = None

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return dataclasses.replace(cls(**stored), sampling=Sampling(**stored["sampling"]))

    def as_flags(self) -> dict[str, Any]:
        """The value of each of `TrainOptions`' fields."""
        sampled = {flag: getattr(self.sampling, name) for flag, name in _SAMPLING_FLAGS.items()}
        return vars(self) | sampled | {"recipe": self.name}


_SAMPLING_FLAGS = {
    "train_shots": "shots",
    "train_ways": "ways",
    "queries": "queries",
    "batch_size": "batch_size",
}
_AS_PUBLISHED = Sampling(as_published=True)
_RELATION_EPISODE = Sampling(shots=10, ways=8, queries=48)
_HEATMAP_EPOCH = 5126  # 164,025 pairs, 32 a step.

_PUBLISHED = {
    recipe.method: recipe
    for recipe in (
        Recipe(
            "", "prototypical", "se_resnet10", 20_000, 0.1, _AS_PUBLISHED, "sim", sums_queries=True
        ),
        Recipe("", "siamese", "se_resnet10", 15_000, 0.1, Sampling(batch_size=256)),
        Recipe(
            *("", "relation", "se_resnet10", 2000, 0.01, _RELATION_EPISODE),
            decay_every=200,
            scorer_l2=0.01,
            clip_norm=0.5,
        ),
        Recipe("", "widff_id", "densenet121", 5000, 1e-3),
        Recipe("", "wiai_id", "multi_scale_cnn", 5000, 1e-3),
        Recipe("", "widual", "dual_attention", 5000, 1e-3),
        Recipe(
            *("", "siamese_heatmap", "baseline_dropout", 50 * _HEATMAP_EPOCH, 5e-4),
            sampling=Sampling(batch_size=64, as_published=True),
            validate_every=_HEATMAP_EPOCH,
        ),
    )
}

_FAST = {
    recipe.method: dataclasses.replace(
        recipe, one_cycle=True, weight_decay=0.05, calibration_folds=2
    )
    for recipe in (
        Recipe("", "prototypical", "two_stream", 400, 3e-3, Sampling(ways=32), "l2"),
        Recipe("", "siamese", "se_resnet10", 600, 1e-3),
        Recipe("", "relation", "se_resnet10", 600, 3e-3, _RELATION_EPISODE),
        Recipe("", "widff_id", "densenet121", 600, 2e-3),
        Recipe("", "wiai_id", "multi_scale_cnn", 600, 2e-3),
        Recipe("", "widual", "dual_attention", 600, 2e-3),
        Recipe(
            *("", "siamese_heatmap", "baseline_dropout", 2000, 7e-4, Sampling(batch_size=64)),
            validate_every=250,
        ),
        Recipe("", "cosine_softmax", "packet_mlp", 1000, 3e-3),
    )
}
_RECORDINGS_FOR_FAST_STEPS = 4000


def choose_recipe(
    options: TrainOptions, dataset: str | None = None, protocol: str | None = None
) -> Recipe:
    """The named recipe with the user's changes, before any data is read."""
    name = options.recipe or "fast"
    is_ours = name == "fast" and (options.encoder or "").casefold() not in HEATMAP_ENCODERS
    on_wi_per81 = "cosine_softmax" if is_ours else "siamese_heatmap"
    method = options.method or (on_wi_per81 if dataset == "wi_per81" else "prototypical")
    recipe = (_FAST if name == "fast" else _PUBLISHED).get(method)
    if recipe is None:
        raise InputError(f"--method={method} is ours and has only --recipe=fast")
    if method == "prototypical" and name != "fast" and protocol == "cacp":
        recipe = dataclasses.replace(recipe, decay_every=100)
    if method == "prototypical" and name == "released":
        recipe = dataclasses.replace(
            recipe,
            scorer="sim_released",
            sampling=dataclasses.replace(recipe.sampling, distinct_queries=False),
            sums_queries=False,
            never_zeroes_gradients=True,
        )
    if method == "siamese_heatmap":  # Two more such networks would triple a long training.
        recipe = dataclasses.replace(recipe, calibration_folds=0)
    precision = "float32" if devices.on_cpu() else "bfloat16"
    return _with_flags(dataclasses.replace(recipe, name=name, precision=precision), options)


def _with_flags(recipe: Recipe, options: TrainOptions) -> Recipe:
    given, method = options.given(), METHODS[recipe.method]
    for flag in given.keys() & {*_SAMPLING_FLAGS, "scorer"} - {*method.flags}:
        raise InputError(f"--{flag} does not apply to --method={recipe.method}")
    if options.calibration_folds == 1:
        raise InputError("--calibration_folds must be 0, or 2 or more")
    if options.encoder:
        given["encoder"] = one_of("--encoder", options.encoder, method.encoders)
    # A learned scorer needs an encoder that trains all of its features.
    learned_scorer = options.scorer not in (None, "l2")
    if learned_scorer and given.setdefault("encoder", "se_resnet10") in (
        "two_stream",
        "packet_mlp",
    ):
        raise InputError(f"--encoder={given['encoder']} takes only --scorer=l2")
    sampled = {name: given.pop(flag) for flag, name in _SAMPLING_FLAGS.items() if flag in given}
    given.pop("recipe", None)
    return dataclasses.replace(
        recipe, **given, sampling=dataclasses.replace(recipe.sampling, **sampled)
    )


def fit_to_data(recipe: Recipe, options: TrainOptions, table: Table) -> Recipe:
    """Lowers defaults that the data cannot meet, and says so. Refuses what the user asked for."""
    wanted = recipe.sampling
    if options.train_shots or options.train_ways:
        EpisodePool.of(table, options.train_shots or 1, options.train_ways)
    possible = METHODS[recipe.method].within_data(wanted, table)
    for flag, name in _SAMPLING_FLAGS.items():
        before, after = getattr(wanted, name), getattr(possible, name)
        if before == after:
            continue
        if getattr(options, flag):
            raise InputError(f"--{flag}={before} does not fit every episode; {after} does")
        _log.info("Training with --%s=%d: the data cannot supply %d.", flag, after, before)
    steps = recipe.steps
    if recipe.name == "fast" and not options.steps:
        steps *= min(10, max(1, round(len(table) / _RECORDINGS_FOR_FAST_STEPS)))
    return dataclasses.replace(recipe, sampling=possible, steps=steps)
