"""A finished run, ready to embed captures or to move into other JAX code."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Array, Float

from simid_jax.captures import Capture, read_capture
from simid_jax.captures.pictures import is_picture, read_picture
from simid_jax.deploy.run_folder import RunConfig, RunFolder, Trained, abstract_model, with_weights
from simid_jax.errors import InputError
from simid_jax.evaluation.embedding import Embedder, check_finite, embed_batch
from simid_jax.methods import Method
from simid_jax.options import CaptureOptions
from simid_jax.signal.heatmaps import picture_to_input

Recording = str | os.PathLike[str] | np.ndarray | Capture
"""A file, a capture that was read from one, or unprocessed CSI as [packets, channels]."""

_WINDOWS_AT_ONCE = 256


class TrainedModel:
    """`module` is an NNX module in evaluation mode. `apply(params, windows)` is the same, pure."""

    def __init__(self, config: RunConfig, trained: Trained) -> None:
        self.config, self.trained = config, trained
        self.preprocessing = config.preprocessing
        self.module: Method = with_weights(abstract_model(config.model), trained.weights)
        self.module.eval()
        self._graph = nnx.graphdef(self.module)
        self.params, self._statistics = nnx.state(self.module, nnx.Param, ...)

    def apply(
        self, params: Any, windows: Float[Array, "batch time channels"]
    ) -> Float[Array, "batch features"]:
        return embed_batch(nnx.merge(self._graph, params, self._statistics, copy=True), windows)

    @functools.cached_property
    def embed(self) -> Embedder:
        """Call it on any number of preprocessed windows."""
        return Embedder(self.module)

    @functools.cached_property
    def identity(self) -> str:
        """Equal for two runs only if they give the same embeddings."""
        digest = hashlib.sha256(repr(dataclasses.astuple(self.preprocessing)).encode())
        for name in sorted(self.trained.weights):
            digest.update(self.trained.weights[name].data)
        return digest.hexdigest()

    def windows(
        self, recording: Recording, options: CaptureOptions = CaptureOptions()
    ) -> Float[np.ndarray, "windows ..."]:
        """The run's own preprocessing of one recording."""
        if isinstance(recording, np.ndarray | jax.Array):
            return self.preprocessing(np.asarray(recording))
        if not isinstance(recording, Capture):
            if is_picture(recording):
                if self.config.model.method != "siamese_heatmap":
                    raise InputError(f"{recording} is a picture, which only heatmap models take")
                return picture_to_input(read_picture(recording))[None]
            recording = read_capture(
                recording, options, self.preprocessing.channels, self._time_axis
            )
        return self.preprocessing(recording.csi, recording.timestamps, recording.name)

    def embed_recordings(
        self, recordings: Sequence[Recording], options: CaptureOptions = CaptureOptions()
    ) -> Float[np.ndarray, "recordings features"]:
        """One row for each recording: the mean embedding of the windows that cover it."""
        rows: list[np.ndarray] = []
        waiting: list[np.ndarray] = []

        def flush() -> None:
            ends = np.cumsum([len(windows) for windows in waiting])
            embeddings = np.split(self.embed(np.concatenate(waiting)), ends[:-1])
            rows.extend(windows.mean(0) for windows in embeddings)
            waiting.clear()

        if not len(recordings):
            raise InputError("no recordings were given")
        for windows in (self.windows(recording, options) for recording in recordings):
            full = sum(map(len, waiting)) >= _WINDOWS_AT_ONCE
            if waiting and (full or windows.shape[1:] != waiting[0].shape[1:]):
                flush()
            waiting.append(windows)
        flush()
        check_finite(embeddings := np.stack(rows))
        return embeddings

    @property
    def _time_axis(self) -> int | None:
        return self.config.data.get("time_axis")


def load(workdir: epath.PathLike) -> TrainedModel:
    """Opens a finished or imported run."""
    folder = RunFolder(workdir)
    return TrainedModel(folder.read_config(), folder.read_trained())
