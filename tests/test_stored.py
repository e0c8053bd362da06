"""What a released version stored must open in every later one. Never rewrite `tests/stored`.

Its files come from simulated data: `signals.npy`, and for `xrf55` one recording of uniform noise.
The weights repeat a short pattern, so that the archive stays small.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import simid_jax
from simid_jax import runs
from simid_jax.data import Split, Table
from simid_jax.options import EvaluationOptions, TrainOptions
from tfds_builders import Xrf55

PERSON = np.arange(14).repeat(4)


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "stored/format1.tar.xz", tmp_path, filter="data")
    return tmp_path


def test_a_run_and_its_gallery(stored):
    signals, model = np.load(stored / "signals.npy"), simid_jax.load(stored / "run")
    np.testing.assert_allclose(
        model.embed_recordings(signals[-2:]), np.load(stored / "embeddings.npy"), atol=1e-3
    )
    gallery = simid_jax.Gallery(model, stored / "gallery")
    assert gallery.people() == {"p12": 2, "p13": 1}
    assert [answer.person for answer in gallery.identify(signals[[48, 52]])] == ["p12", "p13"]


def test_a_checkpoint_resumes(stored, caplog):
    table = Table.of(PERSON)
    data = runs.Data.from_arrays(
        np.load(stored / "signals.npy"), Split(table[PERSON < 12], table[PERSON >= 12])
    )
    with caplog.at_level("INFO", "simid_jax"):
        runs.train(stored / "run", data, TrainOptions(steps=3), EvaluationOptions(shots=(1,)))
    assert "Resuming from step 2" in caplog.text


def test_prepared_data(stored):
    builder = Xrf55(data_dir=stored / "tfds")
    builder.download_and_prepare()
    (example,) = builder.as_data_source("cp_train")
    assert example["person"] == 1 and example["amplitude"].mean() == pytest.approx(0.5, abs=0.03)
