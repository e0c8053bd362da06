"""Sweeps, their validation, and comparisons of runs."""

import csv
import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
from conftest import NARROW, QUICK, QUICK_FLAGS, SMALL, TINY, TINY_FLAGS, answer_of

import simid_jax
from simid_jax import InputError, runs
from simid_jax.data import Split, Table
from simid_jax.data.protocols import held_out_split, wi_per81_split
from simid_jax.data.validation import validation_split
from simid_jax.options import RuntimeOptions
from simid_jax.runs.grids import folder_name, parse_grid, settings_of
from simid_jax.training.learner import Learner

RATES = {"learning_rate": [1e-6, 0.03]}
LONGER = dataclasses.replace(TINY, steps=40)
FOLDER = "--dataset=folder", "--source=captures", "--pattern={person}/{action}{take}.csv"


def weights(workdir):
    return simid_jax.load(workdir).trained.weights


@pytest.fixture(scope="module")
def study(small_data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep")
    return workdir, runs.sweep(workdir, small_data, LONGER, QUICK, seeds=[0, 1], grid=RATES)


@pytest.mark.parametrize("stack", [None, 2])
def test_a_member_is_the_run_trained_alone(small_data, tmp_path, stack):
    grid = {"learning_rate": [0.01, 0.03], "recipe.weight_decay": [0.0, 3.0]}
    found = runs.sweep(
        tmp_path,
        small_data,
        TINY,
        QUICK,
        RuntimeOptions(stack=stack),
        seeds=[0, 7],
        grid=grid,
        folds=0,
    )
    last = found["runs"][-1]
    assert (last["seed"], last["settings"]) == (
        7,
        {"learning_rate": 0.03, "recipe.weight_decay": 3},
    )
    alone = dataclasses.replace(TINY, seed=7, learning_rate=0.03, set=["recipe.weight_decay=3"])
    runs.train(tmp_path / "alone", small_data, alone, QUICK)
    # The bias has no gradient under a distance, so Adam turns its rounding into steps.
    kernels = [weights(run["workdir"])["encoder/linear/kernel"] for run in found["runs"]]
    np.testing.assert_allclose(
        kernels[-1], weights(tmp_path / "alone")["encoder/linear/kernel"], atol=2e-3
    )
    assert all(np.abs(kernel - kernels[-1]).max() > 5e-3 for kernel in kernels[:-1])


def test_default_members_share_their_fit_and_calibrate_as_alone(small_data, small_run, tmp_path):
    found = runs.sweep(tmp_path, small_data, NARROW, QUICK, seeds=[1, 0])
    member, alone = (simid_jax.load(path) for path in (found["runs"][1]["workdir"], small_run))
    for name in ("encoder/static/whitening", "encoder/covariance/projection", "encoder/weights"):
        np.testing.assert_array_equal(member.trained.weights[name], alone.trained.weights[name])
    ours, theirs = (
        np.array(model.trained.calibration.impostors.gaps[-8:]) for model in (member, alone)
    )
    np.testing.assert_allclose(ours, theirs, rtol=0.02)
    windows = alone.windows(SMALL.recording(1, 30, 1, 1))
    np.testing.assert_allclose(member.embed(windows), alone.embed(windows), atol=0.03)


def test_the_ranking_comes_from_the_training_side_alone(study, small_data, small_signals, tmp_path):
    workdir, found = study
    assert [one["settings"]["learning_rate"] for one in found["ranking"]] == [0.03, 1e-6]
    assert found["ranking"][0]["held_out"] == ["validation: people 9, 10, 11, 12"]
    assert json.loads((workdir / "sweep.json").read_text())["ranking"] == found["ranking"]
    assert (workdir / "validation.png").exists() and (workdir / "validation.csv").exists()
    scrambled = small_signals.copy()
    scrambled[144:] = np.random.default_rng(0).permutation(scrambled[144:])
    other = runs.Data.from_arrays(scrambled, small_data.split, SMALL.sample_rate)
    again = runs.sweep(tmp_path, other, LONGER, QUICK, seeds=[0, 1], grid=RATES)
    assert again["ranking"] == found["ranking"]
    assert again["runs"][2]["results"]["few_shot"] != found["runs"][2]["results"]["few_shot"]


def test_a_validation_part_follows_the_rule_of_the_test():
    person, action, take = np.indices((9, 5, 4)).reshape(3, -1) + 1
    table = Table.of(person, action=action, take=take)

    def parts(folds=3, **held_out):
        split = held_out_split(table, **held_out)
        found = [validation_split(split, fold + 1, folds) for fold in range(folds)]
        assert all(
            np.isin(side.row, split.train.row).all() for s in found for side in (s.train, s.test)
        )
        return found

    assert [one.test.people for one in parts()] == [["1", "2"], ["3", "4"], ["5", "6"]]
    assert [set(one.test.action) for one in parts(actions=["4", "5"])] == [{"1"}, {"2"}, {"3"}]
    for one in parts(2, people=["8", "9"], actions=["5"]):
        assert not set(one.train.person) & set(one.test.person)
        assert not set(one.train.action) & set(one.test.action)
    with pytest.raises(InputError, match="people make 3 folds at most"):
        parts(4)
    later = validation_split(Split(table[take < 4], table[take == 4]), 3, 3)
    assert set(later.test[later.test.role == "probe"].take) == {"3"} and "3" not in later.train.take


def test_wi_per81_validates_from_one_capture_to_the_other():
    person, capture, window = np.indices((81, 2, 10)).reshape(3, -1)
    scene = np.array(["a", "b"])[capture]
    origin = [f"{who}{which}" for who, which in zip(person, scene, strict=True)]
    table = Table.of(person + 1, scene=scene, window=window, origin=origin)
    unseen = validation_split(wi_per81_split(table, "unseen"), 3, 3).test
    assert unseen.people == [str(one) for one in range(28, 41)]
    assert {name[-1] for name in unseen.origin[unseen.role == "probe"]} == {"b"}
    official = wi_per81_split(table, "official")
    np.testing.assert_array_equal(
        validation_split(official, 3, 3).test.row, official.validation.row
    )


def test_a_diverged_member_stops_no_other_and_a_new_seed_trains_alone(small_data, tmp_path):
    grid = {"learning_rate": [0.01, 1e20]}
    found = runs.sweep(tmp_path, small_data, TINY, QUICK, seeds=[0, 1], grid=grid, folds=0)["runs"]
    assert [bool(run["results"]) for run in found] == [True, True, False, False]
    assert "stopped being finite" in found[2]["error"]
    files = [path for path in Path(found[0]["workdir"]).rglob("*") if path.is_file()]
    written = [path.stat().st_mtime_ns for path in files]
    more = runs.sweep(
        tmp_path, small_data, TINY, QUICK, seeds=[0, 1, 2], grid={"learning_rate": ["1e-2"]}
    )
    assert [path.stat().st_mtime_ns for path in files] == written
    assert more["runs"][0] == found[0] and more["runs"][2]["results"]


def test_a_sweep_that_dies_between_two_saves_resumes(
    study, small_data, tmp_path, monkeypatch, caplog
):
    save, saves = Learner.save, []

    def dying(member, log):
        if len(saves) == 6:
            raise KeyboardInterrupt
        saves.append(save(member, log))

    arguments = tmp_path, small_data, LONGER, QUICK, RuntimeOptions(checkpoint_seconds=0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "save", dying)
        runs.sweep(*arguments, seeds=[0, 1], grid=RATES, folds=0)
    with caplog.at_level("INFO", "simid_jax"):
        resumed = runs.sweep(*arguments[:-1], seeds=[0, 1], grid=RATES, folds=0)
    assert "Resuming from step" in caplog.text
    for ours, calm in zip(resumed["runs"], study[1]["runs"], strict=True):
        np.testing.assert_equal(weights(ours["workdir"]), weights(calm["workdir"]))


def test_a_grid_takes_flags_paths_and_lists():
    grid = parse_grid(
        ["steps=2, 3", "encoder.widths=[8,16],[32]", "--test_people=[a,b]", "steps=2"]
    )
    first, *others = settings_of(grid)
    assert first == {"steps": 2, "encoder.widths": [8, 16], "test_people": ("a", "b")}
    assert len({folder_name(setting) for setting in (first, *others)}) == 4
    assert "/" not in folder_name({"source": "../a/b"})


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--grid=rate=1", "is not one of: "),
        ("--grid=steps", "needs values"),
        ("--grid=steps=1,many", "--grid=steps=many"),
        ("--grid=seed=1,2", "--seeds"),
        ("--grid=encoder.width=8,16", "encoder.widths"),
        ("--grid=encoder=two_stream,resnet", "se_resnet10"),
        ("--folds=1", "--folds"),
    ],
)
def test_a_bad_grid_is_refused_before_any_work(simid, tmp_path, flag, message):
    done = simid("sweep", "--workdir=sweep", flag)
    assert done.returncode and message in done.stderr and done.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_the_commands_from_a_folder_to_a_table(simid, captures, tmp_path):
    flags = *FOLDER, *TINY_FLAGS, "--workdir=sweep", "--grid=encoder.width=4,16", "--figures=svg"
    found = answer_of(simid("sweep", *flags, "--seeds=0,1", "--folds=2", "--json"))
    assert [(run["seed"], run["settings"]) for run in found["runs"]] == [
        (seed, {"encoder.width": width}) for width in (4, 16) for seed in (0, 1)
    ]
    assert len(found["ranking"][0]["accuracies"]) == 4 and len(found["ranking"][0]["held_out"]) == 2
    first = found["runs"][0]
    assert (
        answer_of(simid("evaluate", f"--workdir={first['workdir']}", *QUICK_FLAGS, "--json"))
        == first["results"]
    )
    assert "5 people in captures" in (Path(first["workdir"]) / "confusion.svg").read_text()
    for name, start in {
        "t.md": "5-way accuracy in",
        "t.csv": "encoder.width,seeds",
        "t.tex": "% Needs",
    }.items():
        assert simid("compare", "sweep", f"--out={name}", "--figures=pdf").returncode == 0
        assert (tmp_path / name).read_text().startswith(start)
    assert (tmp_path / "t.pdf").read_bytes().startswith(b"%PDF")
    assert ".md, .csv, .tex" in simid("compare", "sweep", "--out=t.doc").stderr
    assert (
        simid("inspect", "captures/p01/walk1.csv", "--sample_rate=50", "--out=i.svg").returncode
        == 0
    )
    assert "Seconds" in (tmp_path / "i.svg").read_text()


def test_predictions_add_up_to_the_accuracy(study):
    run = study[1]["runs"][2]
    with open(Path(run["workdir"]) / "predictions.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    right, queries = (sum(int(row[name]) for row in rows) for name in ("right", "queries"))
    assert len(rows) == 72 and queries == QUICK.episodes
    assert right / queries == pytest.approx(run["results"]["few_shot"][0]["accuracy"])
    for row in rows:
        assert bool(row["taken_for"]) == (row["right"] != row["queries"])
        assert row["taken_for"] != row["person"]


def test_a_comparison_shows_what_differs_and_pairs_its_runs(study, small_data, tmp_path):
    workdir, found = study
    slow, quick = sorted(runs.compare([workdir])["rows"], key=lambda row: str(row["settings"]))[
        ::-1
    ]
    assert (slow["settings"], slow["seeds"]) == ({"recipe.learning_rate": 1e-6}, [0, 1])
    accuracies = [run["results"]["few_shot"][0]["accuracy"] for run in found["runs"]]
    assert quick["scores"][0]["accuracy"] == pytest.approx(np.mean(accuracies[2:]))

    twin = dataclasses.replace(LONGER, learning_rate=2e-6)
    runs.train(tmp_path / "twin", small_data, twin, QUICK)
    paths = found["runs"][0]["workdir"], tmp_path / "twin", found["runs"][2]["workdir"]
    _, same, other = (row["scores"][0] for row in runs.compare(paths)["rows"])
    unpaired = np.ptp(found["runs"][0]["results"]["few_shot"][0]["ci95"])
    assert same["ci95"][0] <= 0 <= same["ci95"][1] and np.ptp(same["ci95"]) < unpaired / 2
    assert other["difference"] == pytest.approx(accuracies[2] - accuracies[0])
    assert other["ci95"][0] < other["difference"] < other["ci95"][1]
    assert np.ptp(other["ci95"]) > 2 * np.ptp(same["ci95"])


def test_runs_of_other_data_or_episodes_are_not_compared(study, small_data, tmp_path):
    fewer = Split(small_data.split.train, small_data.split.test[np.arange(60)])
    runs.train(tmp_path / "a", dataclasses.replace(small_data, split=fewer), TINY, QUICK)
    runs.train(tmp_path / "b", small_data, TINY, dataclasses.replace(QUICK, ways=2))
    for name, message in (("a", "different data"), ("b", "different episodes"), ("c", "neither")):
        with pytest.raises(InputError, match=message):
            runs.compare([study[0], tmp_path / name])
