"""Runs the experiment scripts at a tiny budget."""

import csv
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def script(simid, monkeypatch):
    def run(name, *arguments):
        monkeypatch.syspath_prepend(ROOT / "experiments")
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(ROOT / "experiments" / name), run_name="__main__")
        assert stop.value.code == 0

    return run


def test_a_table_of_simid_reuses_the_runs_that_exist(script, captures, tmp_path):
    data = "--dataset=folder", "--source=captures", "--pattern={person}/{action}{take}.csv"
    budget = (
        "--steps=2",
        "--shots=1",
        "--episodes=50",
        "--queries=4",
        "--train_ways=2",
        "--workdir=w",
    )
    script("simid_xrf55.py", *data, *budget)
    (model,) = tmp_path.glob("w/folder/*/seed0/model.safetensors")
    written = model.stat().st_mtime_ns
    script("simid_xrf55.py", *data, *budget, "--table=7")
    assert model.stat().st_mtime_ns == written
    with open("w/table7.csv", newline="") as file:
        rows = list(csv.reader(file))
    assert [row[3] for row in rows if row[2] == "published"] == ["72.8", "88.3"] and len(rows) == 6
    assert (tmp_path / "w/table7.png").exists() and (tmp_path / "w/table7_people.csv").exists()


def test_the_wi_per81_scripts(shared, script, tmp_path):
    source = f"--source={shared}/data/wi-per81-published"
    script("wiper81_analysis.py", source, "--out=figures")
    assert len(list(tmp_path.glob("figures/*.png"))) == 4
    script(
        "reid_wiper81.py", source, "--workdir=w", "--models=packet_mlp", "--steps=2", "--shots=1"
    )
    assert "| packet_mlp | ours, fast, 2 steps | 100.0 |" in (tmp_path / "w/table2.md").read_text()
