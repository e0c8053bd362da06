"""A few people train, enrol and identify with no flag for their number or their recordings."""

from pathlib import Path

import numpy as np
import pytest
from conftest import answer_of, recorded, save_timed

from simid_jax import Gallery, InputError, runs
from simid_jax.data import Split, Table, households

FOLDER = "--source=home", "--pattern={person}/{take}.npz"


@pytest.mark.parametrize(
    ("people", "takes", "packets", "held_out"),
    [(7, 6, 64, "later takes"), (2, 2, 640, "later takes"), (3, 1, 640, "after a gap")],
    ids=["many takes", "two takes", "one long recording"],
)
def test_from_a_folder_to_names(simid, people, takes, packets, held_out):
    names = {person: f"Person{person}" for person in range(1, people + 1)}
    rows = ["file,person"]
    for person, name in names.items():
        for take in range(takes):
            save_timed(f"home/{name}/{take}.npz", recorded(person, take, packets))
            rows.append(f"home/{name}/{take}.npz,{name}")
    results = answer_of(simid("train", "--dataset=folder", *FOLDER, "--workdir=run", "--json"))
    assert held_out in results["split"] and len(results["test_people"]) == people

    done = simid("enroll", "--workdir=run", "--gallery=people", *FOLDER, "--json")
    check = answer_of(done)
    assert [(row["person"], row["recordings"]) for row in check] == [
        (n, takes) for n in names.values()
    ]
    assert "probably between" in done.stderr
    Path("labels.csv").write_text("\n".join(rows))
    again = simid("enroll", "--workdir=run", "--gallery=again", "--manifest=labels.csv", "--json")
    assert answer_of(again) == check

    def identified(people):
        files = [
            save_timed(f"later/{person}-{take}.npz", recorded(person, take, packets))
            for person in people
            for take in range(20, 24)
        ]
        answers = answer_of(
            simid("identify", "--workdir=run", "--gallery=people", "--json", *files)
        )
        return np.array([answer["person"] for answer in answers])

    assert np.mean(identified(names) == np.repeat(list(names.values()), 4)) > 0.5
    assert np.mean([name is not None for name in identified(range(20, 35))]) < 0.3


def test_a_household_does_not_take_far_strangers_for_its_own(tmp_path):
    """Seen from the centre of three people, everyone lies in about the direction of one of them."""
    table, accepted = Table.of(np.arange(3).repeat(10), take=np.tile(np.arange(10), 3)), []
    split = households.later_takes_split(table, np.ones(30, int))
    assert households.is_household(split)
    assert not households.is_household(Split(split.train, split.test[split.test.role == "probe"]))
    for first in (19, 22):
        signals = np.stack([recorded(first + at // 10, at % 10) for at in range(30)])
        runs.train(
            run := tmp_path / str(first),
            runs.Data.from_arrays(signals, split, 50),
            shots=1,
            episodes=100,
        )
        gallery = Gallery(run, tmp_path / f"{first}.gallery")
        gallery.enroll_labelled(list(zip(table.person, signals, strict=True)))
        # As a member, but for a channel that differs three times as much from the others'.
        beyond = 3 * signals[:10] - 2 * signals.mean((0, 1))
        accepted += [answer.person is not None for answer in gallery.identify(beyond)]
    assert np.mean(accepted) < 0.1


def test_queries_come_after_all_that_trains():
    table = Table.of(["a"] * 6 + ["b"], take=[10, 9, 2, 1, 3, 4, 1])
    split = households.later_takes_split(table, np.full(7, 10))
    train, queries = split.train, split.test[split.test.role == "probe"]
    assert set(queries.take[queries.person == "a"]) == {"9", "10"}
    assert set(train.take[train.person == "a"]) == {"1", "2", "3", "4"}
    assert queries.part[queries.person == "b"].min() > train.part[train.person == "b"].max() + 0.05


def test_one_short_recording_each_is_refused():
    with pytest.raises(InputError, match="record more takes, or longer ones"):
        households.later_takes_split(Table.of(["a", "b"]), np.ones(2, int))
