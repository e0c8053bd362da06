"""One file for each method: how it samples a batch, its loss, and its recipes."""

from simid_jax.methods.base import Batch, Method, Sampler
from simid_jax.methods.config import ModelConfig, Shapes
from simid_jax.methods.prototypical import episode_scores
from simid_jax.methods.recipe import Defaults, Recipe, Sampling, fast_recipe
from simid_jax.methods.weights import weights_of, with_weights

__all__ = [
    "Batch",
    "Defaults",
    "Method",
    "ModelConfig",
    "Recipe",
    "Sampler",
    "Sampling",
    "Shapes",
    "episode_scores",
    "fast_recipe",
    "weights_of",
    "with_weights",
]
