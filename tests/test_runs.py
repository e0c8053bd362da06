import dataclasses
import json
import logging
import shutil

import filelock
import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import simid_jax
from simid_jax import InputError, runs
from simid_jax.data import Split
from simid_jax.methods import ModelConfig, build
from simid_jax.options import EvaluationOptions, RuntimeOptions, TrainOptions
from simid_jax.training import Trainer, checkpoints, choose_recipe
from simid_jax.training.log import read_history

QUICK = EvaluationOptions(shots=(1,), episodes=500)
OPTIONS = TrainOptions(steps=20, calibration_folds=0)
EVERY_CALL = RuntimeOptions(checkpoint_seconds=0)


@pytest.fixture
def run(small_run, tmp_path):
    return shutil.copytree(small_run, tmp_path / "run")


def weights(workdir):
    return simid_jax.load(workdir).trained.weights


def test_a_run_folder_holds_what_it_promises(small_run):
    (result,) = json.loads((small_run / "results.json").read_text())["few_shot"]
    assert result.keys() >= {
        "shots",
        "ways",
        "episodes",
        "accuracy",
        "ci95",
        "static_control",
        "chance",
    }
    assert result["accuracy"] > result["static_control"] and result["ways"] == 6
    assert json.loads((small_run / "config.json").read_text()).keys() >= {
        "preprocessing",
        "versions",
        "format_version",
    }
    assert {"loss.png", "accuracy.png", "confusion.png"} <= {
        path.name for path in small_run.iterdir()
    }
    events = EventAccumulator(str(small_run / "log")).Reload().Scalars("loss")
    assert [event.step for event in events] == [
        entry["step"] for entry in read_history(small_run / "log")
    ]


def test_resuming_with_other_flags_or_data_is_refused(run, small_data):
    with pytest.raises(
        InputError, match=r"--steps=10 \(the run has 20\), --seed=1 \(the run has 0\)"
    ):
        runs.train(run, small_data, TrainOptions(steps=10, seed=1), QUICK)
    fewer = dataclasses.replace(small_data.split, train=small_data.split.train[np.arange(1, 144)])
    with pytest.raises(InputError, match="has changed"):
        runs.train(run, dataclasses.replace(small_data, split=fewer), evaluation=QUICK)


def test_more_steps_continue_from_the_last_checkpoint(run, small_data):
    before = read_history(run / "log")
    assert runs.train(run, small_data, TrainOptions(steps=24), QUICK)["steps"] == 24
    assert read_history(run / "log")[: len(before)] == before


def test_two_runs_cannot_write_one_folder(run, small_data):
    with filelock.FileLock(run / ".lock"), pytest.raises(InputError, match="in use by another run"):
        runs.train(run, small_data, TrainOptions(steps=24), QUICK)


def test_a_folder_of_other_things_is_not_overwritten(tmp_path, small_data):
    (tmp_path / "checkpoints/7").mkdir(parents=True)
    with pytest.raises(InputError, match="already holds checkpoints"):
        runs.train(tmp_path, small_data, OPTIONS, QUICK)


def test_a_full_disk_or_a_damaged_checkpoint_loses_only_the_newest_work(
    small_data, small_run, tmp_path, monkeypatch, caplog
):
    real_save = checkpoints.orbax.save

    def save_until_full(path, *arguments, **options):
        if int(path.name) > 10:
            raise ValueError("RESOURCE_EXHAUSTED: No space left on device")
        real_save(path, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="the disk is full"):
        patch.setattr(checkpoints.orbax, "save", save_until_full)
        runs.train(tmp_path, small_data, OPTIONS, QUICK, EVERY_CALL)
    newest = max((tmp_path / "checkpoints").iterdir(), key=lambda path: int(path.name))
    largest = max(
        (path for path in newest.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size
    )
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)

    runs.train(tmp_path, small_data, OPTIONS, QUICK)
    assert f"{newest} is damaged" in caplog.text
    np.testing.assert_equal(weights(tmp_path), weights(small_run))


def test_a_loss_that_is_not_finite_ends_the_run_and_keeps_a_good_checkpoint(small_data, tmp_path):
    options = dataclasses.replace(OPTIONS, learning_rate=1e6)
    with pytest.raises(InputError, match="stopped being finite"):
        runs.train(tmp_path, small_data, options, QUICK, EVERY_CALL)
    assert not (tmp_path / "model.safetensors").exists()
    saved = [checkpoints.orbax.load(path) for path in (tmp_path / "checkpoints").iterdir()]
    assert saved and all(
        np.isfinite(v).all() for tree in saved for k, v in tree.items() if "params" in k
    )


def test_nothing_compiles_after_the_first_step(small_data, caplog):
    train = small_data.load(small_data.split.train, "training")
    recipe = choose_recipe(TrainOptions(train_ways=4, train_shots=1, queries=3))
    trainer = Trainer(
        build(ModelConfig("prototypical", "two_stream", 90)), recipe, train.signals, train.table
    )
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        trainer.advance(1)
        assert "Compiling" in caplog.text
        caplog.clear()
        trainer.advance(3), trainer.advance(2)
    assert "Compiling" not in caplog.text


def test_profiling_writes_a_trace_and_changes_nothing(small_data, small_run, tmp_path):
    runs.train(tmp_path, small_data, OPTIONS, QUICK, RuntimeOptions(profile=True))
    assert list(tmp_path.glob("log/plugins/profile/*/*.xplane.pb"))
    np.testing.assert_equal(weights(tmp_path), weights(small_run))


def test_what_the_run_trained_on_is_never_reported_as_unseen(run, small_data, small_signals):
    train = small_data.split.train
    with pytest.raises(InputError, match="trained on every recording"):
        runs.evaluate(run, dataclasses.replace(small_data, split=Split(train, train)), QUICK)
    again = runs.Data.from_arrays(small_signals + 0.01, Split(train, train), 50)
    own_results = (run / "results.json").read_bytes()
    assert runs.evaluate(run, again, QUICK)["people_seen_in_training"] == train.people
    assert (run / "results.json").read_bytes() == own_results


def test_default_shots_are_left_out_and_requested_ones_refused(run, small_data, tmp_path):
    results = runs.evaluate(run, small_data, EvaluationOptions(episodes=100))
    assert [entry["shots"] for entry in results["few_shot"]] == [1, 2, 3, 4, 5]
    with pytest.raises(InputError, match="person 13's 6 recordings of action 1"):
        runs.train(tmp_path / "new", small_data, OPTIONS, EvaluationOptions(shots=(10,)))
    assert not (tmp_path / "new").exists()


def test_harder_tests_are_marked(run, small_data):
    ordinary = json.loads((run / "results.json").read_text())
    crossed = runs.evaluate(
        run, small_data, dataclasses.replace(QUICK, support_action="1", query_action="02")
    )
    assert crossed["crossed"] == {"support_action": "1", "query_action": "02"}
    assert crossed["few_shot"][0]["accuracy"] < ordinary["few_shot"][0]["accuracy"]
    leaky = runs.evaluate(run, small_data, dataclasses.replace(QUICK, test_in_training_mode=True))
    assert leaky["test_in_training_mode"] and not ordinary["test_in_training_mode"]
    assert leaky["few_shot"][0]["static_control"] == ordinary["few_shot"][0]["static_control"]


def test_fine_tuning_on_another_channel_count_keeps_all_but_the_stem(
    small_run, small_data, small_signals, tmp_path
):
    narrow = runs.Data.from_arrays(small_signals[..., :60], small_data.split, 50)
    options = TrainOptions(
        init_from=str(small_run), steps=1, learning_rate=1e-9, calibration_folds=0
    )
    runs.train(tmp_path, narrow, options, QUICK)
    parent, child = weights(small_run), weights(tmp_path)
    assert child["encoder/network/stem/conv/kernel"].shape[1] == 60
    inner = "encoder/network/stages/1/0/first/conv/kernel"
    np.testing.assert_allclose(child[inner], parent[inner], atol=1e-7)
