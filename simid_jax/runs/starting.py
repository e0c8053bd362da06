"""The weights that training starts from: fresh ones, or an earlier run's."""

import dataclasses
import logging
from typing import Self

from simid_jax.deploy.run_folder import RunConfig, RunFolder, Trained, weights_of, with_weights
from simid_jax.errors import InputError, listing
from simid_jax.methods import METHODS, Method, ModelConfig, build
from simid_jax.options import TrainOptions
from simid_jax.runs.data import Recordings
from simid_jax.training.trainer import fit_statistics

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Parent:
    """The run that `--init_from` names."""

    config: RunConfig
    trained: Trained

    @classmethod
    def load(cls, workdir: str) -> Self:
        folder = RunFolder(workdir)
        return cls(folder.read_config(), folder.read_trained())

    @staticmethod
    def inherit(options: TrainOptions) -> TrainOptions:
        """Takes the method, encoder and scorer from the parent, where the user named none."""
        if not options.init_from:
            return options
        model = RunFolder(options.init_from).read_config().model
        method = options.method or model.method
        if (options.encoder or model.encoder).casefold() != model.encoder:
            raise InputError(
                f"--encoder={options.encoder} differs from --init_from's {model.encoder}"
            )
        scorer = options.scorer or (model.scorer if "scorer" in METHODS[method].flags else None)
        return dataclasses.replace(options, method=method, encoder=model.encoder, scorer=scorer)


def starting_model(
    config: ModelConfig, seed: int, recordings: Recordings, parent: Parent | None
) -> Method:
    """A parent gives every weight that keeps its shape. Closed-form parts are fitted afresh."""
    model = build(config, seed)
    model.check_length(recordings.signals.shape[1])
    if parent:
        fresh = weights_of(model)
        inherited = {
            name: value
            for name, value in parent.trained.weights.items()
            if name in fresh and fresh[name].shape == value.shape
        }
        if not any(name.startswith("encoder/") for name in inherited):
            raise InputError(
                f"--init_from has no encoder weights that fit --method={config.method}"
            )
        if len(inherited) < len(fresh):
            _log.info(
                "Starting afresh, for their shape: %s", listing(sorted(fresh.keys() - inherited))
            )
        model = with_weights(model, fresh | inherited)
    fit_statistics(model, recordings.signals, recordings.table)
    return model
