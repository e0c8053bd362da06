"""A recipe's learning-rate schedule and optimiser."""

from typing import Any

import jax
import optax

from simid_jax.methods.recipe import Recipe


def schedule(recipe: Recipe) -> optax.Schedule:
    """The learning rate at each step."""
    rate = recipe.learning_rate
    if recipe.one_cycle:
        warmup = max(1, int(recipe.steps * recipe.warmup_share))
        return optax.warmup_cosine_decay_schedule(rate / 25, rate, warmup, recipe.steps + 1)
    if recipe.decay_every:
        return optax.exponential_decay(
            rate, recipe.decay_every, recipe.decay_factor, staircase=True, end_value=1e-6
        )
    return optax.constant_schedule(rate)


def _in_scorer(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[0].key == "scorer", params)


def _outside_scorer(params: Any) -> Any:
    return jax.tree.map(lambda inside: not inside, _in_scorer(params))


def optimiser(recipe: Recipe) -> optax.GradientTransformation:
    """AdamW, after whatever the released code does to its gradients."""
    parts = []
    if recipe.sums_queries:
        parts.append(optax.scale(recipe.sampling.queries))
    if recipe.never_zeroes_gradients:
        parts.append(optax.trace(decay=1.0))
    if recipe.clip_norm:
        clip = optax.clip_by_global_norm(recipe.clip_norm)
        parts += [optax.masked(clip, _in_scorer), optax.masked(clip, _outside_scorer)]
    if recipe.scorer_l2:
        parts.append(optax.add_decayed_weights(recipe.scorer_l2, _in_scorer))
    adamw = optax.adamw(
        schedule(recipe),
        weight_decay=recipe.weight_decay,
        mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
    )
    return optax.chain(*parts, adamw)
