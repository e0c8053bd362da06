"""One loop for all methods: recipes, the compiled step, checkpoints and the log."""

from simid_jax.training.recipes import Recipe, choose_recipe
from simid_jax.training.trainer import Trainer

__all__ = ["Recipe", "Trainer", "choose_recipe"]
