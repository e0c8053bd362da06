"""A run's folder: `config.json`, and `model.safetensors` once training has finished."""

import contextlib
import dataclasses
import importlib.metadata
import platform
from collections.abc import Iterator
from typing import Any, Self

import filelock
import jax
import numpy as np
import safetensors.numpy
from etils import epath
from flax import nnx

import simid_jax
from simid_jax import devices
from simid_jax.errors import InputError, listing
from simid_jax.evaluation.open_set import Calibration
from simid_jax.files import absolute, is_remote, read_json, write_atomically, write_json
from simid_jax.methods import Method, ModelConfig, build
from simid_jax.signal.preprocessing import Preprocessing

FORMAT_VERSION = 1
CONFIG, MODEL, RESULTS = "config.json", "model.safetensors", "results.json"
_OUR_NAMES = (MODEL, RESULTS, "checkpoints", "log", "evaluations")


def _versions() -> dict[str, str]:
    libraries = {
        name: importlib.metadata.version(name) for name in ("jax", "flax", "optax", "numpy")
    }
    return {"simid_jax": simid_jax.__version__, "python": platform.python_version()} | libraries


def check_format(path: epath.PathLike, version: object, newest: int) -> None:
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by simid-jax")
    if version > newest:
        raise InputError(f"{path} has format version {version}; upgrade simid-jax to open it")


@dataclasses.dataclass(frozen=True)
class RunConfig:
    model: ModelConfig
    preprocessing: Preprocessing
    recipe: dict[str, Any] | None = None
    """None for an imported run."""
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The data flags that it was trained with."""
    data_digest: str = ""
    simulated: bool = False
    split: str = ""
    trained_people: list[str] | None = None
    """None where that is not known."""
    versions: dict[str, str] = dataclasses.field(default_factory=_versions)
    format_version: int = FORMAT_VERSION

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        model, preprocessing = (
            ModelConfig(**stored["model"]),
            Preprocessing(**stored["preprocessing"]),
        )
        parsed: dict[str, Any] = {"model": model, "preprocessing": preprocessing}
        return cls(**stored | parsed)


@dataclasses.dataclass(frozen=True)
class Trained:
    """What training leaves. It is one file, so its parts always belong together."""

    weights: dict[str, np.ndarray]
    steps: int = 0
    fingerprints: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.uint64))
    """Of the recordings that it learned from."""
    calibration: Calibration | None = None


def weights_of(model: nnx.Module) -> dict[str, np.ndarray]:
    flat = nnx.to_flat_state(nnx.state(model))
    return {"/".join(map(str, path)): np.array(value[...], order="C") for path, value in flat}


def abstract_model(config: ModelConfig) -> Method:
    """The model with shapes in place of weights."""
    return nnx.eval_shape(lambda: build(config))


def with_weights(model: Method, weights: dict[str, np.ndarray]) -> Method:
    graph, state = nnx.split(model)
    flat = dict(nnx.to_flat_state(state))
    named = {"/".join(map(str, path)): value for path, value in flat.items()}
    wrong = [
        name
        for name, value in named.items()
        if name not in weights or weights[name].shape != value.get_value().shape
    ]
    if wrong:
        raise InputError(f"the weights do not fit {CONFIG}: {listing(wrong, 3)}")
    for name, value in named.items():
        value.set_value(jax.device_put(weights[name]))
    return nnx.merge(graph, state)


class RunFolder:
    def __init__(self, workdir: epath.PathLike) -> None:
        self.path = absolute(workdir)

    def exists(self) -> bool:
        return self.path.is_dir() and (self.path / CONFIG).exists()

    def check_unused(self) -> None:
        """Refuses a place where a new run would overwrite something."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--workdir={self.path} is a file")
        for name in (CONFIG, *_OUR_NAMES):
            if (self.path / name).exists():
                raise InputError(f"--workdir={self.path} already holds {name}; choose another")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Creates the folder and locks it. The system frees the lock if the process dies."""
        with contextlib.ExitStack() as stack:
            if devices.is_lead():
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    if not is_remote(self.path):
                        stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
                except filelock.Timeout:
                    raise InputError(f"--workdir={self.path} is in use by another run") from None
            yield

    def read_config(self) -> RunConfig:
        if not self.exists():
            raise InputError(f"{self.path} is not a run: it has no {CONFIG}")
        path = self.path / CONFIG
        stored = read_json(path)
        check_format(
            path, stored.get("format_version") if isinstance(stored, dict) else None, FORMAT_VERSION
        )
        try:
            return RunConfig.from_json(stored)
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from error

    def write_config(self, config: RunConfig) -> None:
        write_json(self.path / CONFIG, dataclasses.asdict(config))

    def is_trained(self) -> bool:
        return (self.path / MODEL).exists()

    def read_trained(self) -> Trained:
        path = self.path / MODEL
        if not self.is_trained():
            raise InputError(f"{self.path} has not finished training; `simid train` resumes it")
        try:
            tensors = safetensors.numpy.load(path.read_bytes())
            steps, fingerprints = int(tensors["steps"][0]), tensors["fingerprints"]
        except (safetensors.SafetensorError, KeyError) as error:
            raise InputError(
                f"{path} is damaged; remove it and `simid train` writes it again"
            ) from error

        def section(prefix: str) -> dict[str, np.ndarray]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        gaps = dict(sorted((int(size), values) for size, values in section("calibration/").items()))
        return Trained(
            section("weights/"), steps, fingerprints, Calibration(gaps) if gaps else None
        )

    def write_trained(self, trained: Trained) -> None:
        gaps = trained.calibration.gaps if trained.calibration else {}
        tensors = {"steps": np.array([trained.steps]), "fingerprints": trained.fingerprints}
        tensors |= {f"weights/{name}": value for name, value in trained.weights.items()}
        tensors |= {f"calibration/{size}": values for size, values in gaps.items()}
        write_atomically(self.path / MODEL, safetensors.numpy.save(tensors))
