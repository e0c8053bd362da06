"""The answers that a gallery gives: for any amount of evidence, over time, and with bad files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import QUICK, answer_of, recorded, save_timed, simulated

from simid_jax import Gallery, InputError, runs
from simid_jax.data import Split

ENROLLED, STRANGERS = range(19, 31), range(31, 61)


def long_capture(person, takes):
    return np.concatenate([recorded(person, take) for take in takes])


def enrolled(model, path, people, recordings, capture=recorded):
    gallery = Gallery(model, path)
    gallery.enroll_labelled(
        [(str(p), capture(p, take)) for p in people for take in range(recordings)]
    )
    return gallery


def test_strangers_pass_at_about_the_stated_rate_whatever_the_evidence(model, tmp_path):
    """Through a real gallery and encoder. test_model.py has more cases, without either."""
    truth = np.repeat(ENROLLED, 2).astype(str)
    queries = [
        [
            simulated(person, take, packets)
            for person in (*ENROLLED, *STRANGERS)
            for take in (10, 11)
        ]
        for packets in (64, 83, 192, 640)
    ]
    for recordings in (1, 8):
        gallery = enrolled(model, tmp_path / str(recordings), ENROLLED, recordings, simulated)
        names = np.array([[answer.person or "" for answer in gallery.identify(q)] for q in queries])
        assert (names[:, len(truth) :] != "").mean(1).max() < 0.15
        assert np.mean(names[:, : len(truth)] == truth) > (0.05 if recordings == 1 else 0.2)


def test_the_results_state_the_rates_of_a_real_gallery(
    small_run, model, small_data, small_signals, tmp_path
):
    """Each of the six test people is the stranger in turn, and the others enrol both actions."""
    table = small_data.split.test
    is_early = np.arange(len(table)) % 6 < 3
    split = Split(small_data.split.train, table.with_roles(is_early, ~is_early))
    run = shutil.copytree(small_run, tmp_path / "run")
    stated = runs.evaluate(run, runs.Data.from_arrays(small_signals, split, 50), QUICK)["open_set"]

    accepted, named, asked = [], [], table[~is_early]
    for stranger in table.people:
        gallery, rows = (
            Gallery(model, tmp_path / stranger),
            table[is_early & (table.person != stranger)],
        )
        gallery.enroll_labelled(list(zip(rows.person, small_signals[rows.row], strict=True)))
        names = np.array([one.person or "" for one in gallery.identify(small_signals[asked.row])])
        accepted.append(names[asked.person == stranger] != "")
        named.append((names == np.asarray(asked.person))[asked.person != stranger])
    real = {"false_accept_rate": np.mean(accepted), "identification_rate": np.mean(named)}
    assert stated["calibrated"] == pytest.approx(real, abs=0.01) and np.mean(named) > 0.2


@pytest.fixture(scope="module")
def household(model, tmp_path_factory):
    return enrolled(model, tmp_path_factory.mktemp("household") / "people", range(19, 25), 8)


@pytest.fixture
def where(small_run, household):
    return f"--workdir={small_run}", f"--gallery={household.path}"


def test_a_constant_gain_changes_nothing(household):
    plain, louder = household.identify([recorded(19, 10), 2.5 * recorded(19, 10)])
    assert plain.person == louder.person == "19"
    assert louder.score == pytest.approx(plain.score, rel=1e-3)


def test_a_timeline_says_who_was_there_when(simid, where):
    turns = [19, 21, 40, 20]
    csi = np.concatenate([long_capture(person, range(10, 18)) for person in turns])
    save_timed("hall.npz", csi, gap_after=3 * 8 * 64)
    (answer,) = answer_of(simid("identify", *where, "--timeline", "--json", "hall.npz"))

    def person_at(second):
        return [v["person"] for v in answer["timeline"] if v["start"] <= second < v["end"]]

    assert [person_at(second) for second in (5, 15, 25, 35, 45)] == [
        ["19"],
        ["21"],
        [None],
        [],
        ["20"],
    ]
    assert answer["timeline"][-1].keys() == {"start", "end", "person", "score"}
    assert answer["timeline"][-1]["end"] == pytest.approx(len(csi) / 50 + 10, abs=0.1)
    assert Path("hall.npz.timeline.png").stat().st_size


def test_a_capture_of_two_people_gets_no_name(simid, where):
    save_timed("alone.npz", long_capture(19, range(10, 21)))
    save_timed("both.npz", np.r_[long_capture(19, range(10, 19)), long_capture(21, range(10, 14))])
    done = simid("identify", *where, "--json", "alone.npz", "both.npz")
    assert [(a["person"], a["mixed"]) for a in answer_of(done)] == [("19", False), (None, True)]
    assert "both.npz show different people" in done.stderr and not list(Path().glob("*.png"))


def empty_room(seed, packets=64):
    noise = np.random.default_rng(seed).normal(0, 0.5, (packets, 90))
    return recorded(19, seed).mean(0) + noise


def test_a_room_without_movement_is_nobody(simid, where, household):
    files = [save_timed(f"{seed}.npz", empty_room(seed, 256)) for seed in range(5)]
    save_timed("leaves.npz", np.r_[long_capture(19, range(10, 14)), empty_room(0, 640)])
    *empty, leaves = answer_of(simid("identify", *where, "--json", *files, "leaves.npz"))
    assert {(answer["person"], answer["nobody"]) for answer in empty} == {(None, True)}
    assert (leaves["person"], leaves["nobody"], leaves["mixed"]) == ("19", False, False)
    assert "(nobody)" in simid("identify", *where, files[0]).stdout
    (visit,) = household.identify("leaves.npz", timeline=True)[0].timeline
    assert visit[:3] == (0, pytest.approx(4 * 64 / 50), "19")


def test_an_empty_room_with_a_fan_can_be_enrolled(simid, small_run, household):
    """Something moves in it, so only enrolling it tells."""
    shutil.copy(household.path, "people")
    where = f"--workdir={small_run}", "--gallery=people"
    *taught, asked = (save_timed(f"{take}.npz", recorded(50, take)) for take in range(5))
    person = save_timed("person.npz", recorded(19, 10))

    def answers():
        found = answer_of(simid("identify", *where, "--json", asked, person))
        return [(answer["person"], answer["nobody"]) for answer in found]

    assert "People in the gallery: 6" in simid("enroll", *where, "--empty", *taught).stdout
    assert answers() == [(None, True), ("19", False)]
    assert "(empty room)" in simid("list", *where).stdout
    assert Gallery(small_run, "people").people() == household.people()
    assert "both the empty room and A" in simid("enroll", *where, "--person=A", taught[0]).stderr
    assert "either" in simid("enroll", *where, "--person=A", "--empty", asked).stderr
    assert simid("remove", *where, "--empty").returncode == 0
    assert answers() == [(None, False), ("19", False)]


@pytest.fixture
def batch(simid):
    Path("junk.csv").write_text("no packets")
    good = [save_timed(f"{take}.npz", recorded(19, take)) for take in (10, 11)]
    return [
        good[0],
        save_timed("short.npz", recorded(19, 12, 20)),
        "junk.csv",
        "absent.npy",
        good[1],
    ]


def test_identify_names_bad_files_and_answers_the_others(simid, where, batch):
    done = simid("identify", *where, "--json", "--closed_set", *batch)
    answers = json.loads(done.stdout)
    assert done.returncode == 1 and [answer["file"] for answer in answers] == batch
    assert [answer["person"] for answer in answers] == ["19", None, None, None, "19"]
    assert "error" not in answers[0] and "too short" in answers[1]["error"]
    assert all(a["file"] in a["error"] and a["file"] in done.stderr for a in answers[1:4])
    assert "(unusable)" in simid("identify", *where, *batch).stdout


def test_enroll_names_bad_files_and_keeps_the_others(simid, small_run, model, batch):
    done = simid("enroll", f"--workdir={small_run}", "--gallery=own", "--person=Ann", *batch)
    assert done.returncode == 1 and all(name in done.stderr for name in batch[1:4])
    assert Gallery(model, "own").people() == {"Ann": 2}
    with pytest.raises(InputError, match="too short"):
        Gallery(model, "own").identify("short.npz")


def test_a_useless_gallery_is_called_useless(simid, small_run):
    for take in range(18):
        save_timed(f"same/{'abc'[take % 3]}/{take}.npz", recorded(19, take))
        save_timed(f"different/{'abc'[take % 3]}/{take}.npz", recorded(19 + take % 3, take))
    flags = f"--workdir={small_run}", "--pattern={person}/{take}.npz"
    assert "useless" in simid("enroll", *flags, "--gallery=one", "--source=same").stdout
    assert (
        "told apart well" in simid("enroll", *flags, "--gallery=two", "--source=different").stdout
    )
