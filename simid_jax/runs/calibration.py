"""Finds how strangers score, with models that did not learn from them. Test people take no part."""

import dataclasses
import logging

import numpy as np

from simid_jax import devices
from simid_jax.data.protocols import people_folds
from simid_jax.errors import InputError
from simid_jax.evaluation.embedding import Embedder
from simid_jax.evaluation.open_set import Calibration, by_capture, impostor_gaps
from simid_jax.methods import Method
from simid_jax.runs.data import Recordings
from simid_jax.runs.starting import Parent, starting_model
from simid_jax.training.log import progress_bar
from simid_jax.training.loop import advance_in_calls
from simid_jax.training.recipes import Recipe
from simid_jax.training.trainer import Trainer

FEWEST_PEOPLE_IN_A_FOLD = 6

_log = logging.getLogger(__name__)


def calibrate(
    model: Method,
    recipe: Recipe,
    recordings: Recordings,
    parent: Parent | None,
    placement: str | None,
) -> Calibration | None:
    """Trains the recipe again without each fold of people, and scores that fold's people."""
    folds, table = recipe.calibration_folds, recordings.table
    if not folds or not model.scorer.pairwise:
        return None
    learned_before = parent.config.trained_people if parent else None
    new, needed = ~np.isin(table.person, learned_before or [""]), folds * FEWEST_PEOPLE_IN_A_FOLD
    try:
        if (people := len(table[new].people)) < needed:
            raise InputError(f"that takes {needed} training people, and there are {people}")
        fold_of = np.full(len(table), -1)
        fold_of[new] = people_folds(table[new], folds)
        gaps = [
            _held_out_gaps(model, recipe, recordings, fold_of == fold, parent, placement)
            for fold in range(folds)
        ]
    except InputError as error:
        _log.info("No threshold for strangers was calibrated: %s.", error)
        return None
    return Calibration.of(gaps)


def _held_out_gaps(
    final: Method,
    recipe: Recipe,
    recordings: Recordings,
    held_out: np.ndarray,
    parent: Parent | None,
    placement: str | None,
) -> dict[int, np.ndarray]:
    learning = recordings.where(~held_out)
    recipe = dataclasses.replace(
        recipe,
        steps=max(1, round(recipe.steps * (1 - held_out.mean()))),
        sampling=final.within_data(recipe.sampling, learning.table),
    )
    model = starting_model(final.config, recipe.seed, learning, parent)
    trainer = Trainer(model, recipe, learning.signals, learning.table, placement)
    with progress_bar("Calibrating", recipe.steps, shown=devices.is_lead()) as bar:
        for _ in advance_in_calls(trainer):
            bar.update(trainer.steps_done - bar.n)
    model = trainer.model()
    del trainer, learning
    signals, table, _ = recordings.where(held_out)
    unseen, seen = (
        impostor_gaps(one.scorer, *by_capture(Embedder(one)(signals), table))
        for one in (model, final)
    )
    # The two models need not share a scale. Closed-form parts shrink the recordings that they were
    # fitted to and inflate others, so the final model's scale on strangers lies between these two.
    # Where it is larger, that may come from having learned these people, and is not followed.
    return {
        size: gaps * np.sqrt(min(1, np.median(seen[size]) / max(np.median(gaps), 1e-30)))
        for size, gaps in unseen.items()
    }
