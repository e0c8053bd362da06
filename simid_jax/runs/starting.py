"""The weights that training starts from: fresh ones, or an earlier run's."""

import dataclasses
import logging
from typing import Self

from simid_jax import catalogue
from simid_jax.errors import InputError, listing
from simid_jax.methods import Method, ModelConfig, Recipe, weights_of, with_weights
from simid_jax.runs.recordings import Recordings
from simid_jax.storage import RunConfig, RunFolder, Trained
from simid_jax.training.trainer import fit_statistics

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Parent:
    """The run that `--init_from` names."""

    config: RunConfig
    trained: Trained

    @classmethod
    def load(cls, workdir: str | None) -> Self | None:
        """None for None."""
        if workdir is None:
            return None
        folder = RunFolder(workdir)
        return cls(folder.read_config(), folder.read_trained())


def starting_model(
    config: ModelConfig, recipe: Recipe, recordings: Recordings, parent: Parent | None
) -> Method:
    """A parent gives every weight that keeps its shape. Closed-form parts are fitted afresh."""
    model = catalogue.build(config, recipe)
    if parent:
        fresh = weights_of(model)
        inherited = {
            name: value
            for name, value in parent.trained.weights.items()
            if name in fresh and fresh[name].shape == value.shape
        }
        if not any(name.startswith("encoder/") for name in inherited):
            raise InputError(
                f"--init_from has no encoder weights that fit --method={config.method.name}"
            )
        if len(inherited) < len(fresh):
            _log.info(
                "Starting afresh, for their shape: %s", listing(sorted(fresh.keys() - inherited))
            )
        model = with_weights(model, fresh | inherited)
    fit_statistics(model, recordings.signals, recordings.window_table())
    return model
