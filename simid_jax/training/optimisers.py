"""A recipe's learning-rate schedule and optimiser."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from simid_jax.methods.recipe import Recipe


def schedule(recipe: Recipe) -> optax.Schedule:
    """The learning rate at each step. The recipe's rate may be traced."""
    rate = recipe.learning_rate
    if recipe.one_cycle:
        warmup = max(1, int(recipe.steps * recipe.warmup_share))
        shape = optax.warmup_cosine_decay_schedule(1 / 25, 1.0, warmup, recipe.steps + 1)
        return lambda step: rate * shape(step)
    if recipe.decay_every:
        shape = optax.exponential_decay(
            1.0, recipe.decay_every, recipe.decay_factor, staircase=True
        )
        return lambda step: jnp.maximum(rate * shape(step), 1e-6)
    return optax.constant_schedule(rate)


def part_of(path: tuple[Any, ...], recipe: Recipe) -> str:
    """`scorer` for a weight that the optimiser treats apart as the scorer's, or else `rest`."""
    is_apart = path[0].key == "scorer" and (recipe.clip_norm or recipe.scorer_l2)
    return "scorer" if is_apart else "rest"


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
