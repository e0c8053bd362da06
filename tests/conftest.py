"""Tests run on four CPU devices."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from simid_jax import devices, runs
from simid_jax.data import Split
from simid_jax.data.simulator import Simulator
from simid_jax.options import EvaluationOptions, TrainOptions

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", int(os.environ.get("SIMID_TEST_DEVICES", 4)))
devices.use_compilation_cache()

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("SIMID_EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SMALL = Simulator(people=18, actions=2, takes=6, length=64, sample_rate=50, stance_jitter=0.004)


@pytest.fixture
def strict_dtypes():
    """Not for tests that train: Optax itself promotes types."""
    with jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("SIMID_SHARED"):
        pytest.skip("SIMID_SHARED does not name the folder of real data and reference outputs")
    return Path(os.environ["SIMID_SHARED"]).absolute()


@pytest.fixture(scope="session")
def materialise(shared):
    spec = importlib.util.spec_from_file_location(
        "materialise", shared / "reference/materialise.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def small_signals():
    return SMALL.recordings()


@pytest.fixture(scope="session")
def small_data(small_signals):
    """Simulated: 12 people to train on, and 6 to test on."""
    table = SMALL.table()
    held_out = table.person.astype(int) > 12
    split = Split(table[~held_out], table[held_out], description="people 13 to 18")
    return runs.Data.from_arrays(small_signals, split, SMALL.sample_rate)


@pytest.fixture(scope="session")
def small_run(small_data, tmp_path_factory):
    """A finished and calibrated run of the default recipe. Tests must not change it."""
    workdir = tmp_path_factory.mktemp("small") / "run"
    runs.train(
        workdir, small_data, TrainOptions(steps=20), EvaluationOptions(shots=(1,), episodes=500)
    )
    return workdir


@pytest.fixture
def simid(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, and returns its exit status, output and messages."""
    from simid_jax.cli.main import main

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["simid", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        output, messages = capsys.readouterr()
        status = stop.value.code
        if isinstance(status, str):
            status, messages = 1, messages + status + "\n"
        return subprocess.CompletedProcess(arguments, status, output, messages)

    return run
