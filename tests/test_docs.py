"""Runs the examples in the docs, and the experiment scripts at a tiny budget."""

import csv
import glob
import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def captures(small_signals, tmp_path):
    for person, takes in enumerate(small_signals.reshape(18, 2, 6, 64, 90)[:16, 0], start=1):
        (folder := tmp_path / f"captures/p{person:02}").mkdir(parents=True)
        for take, recording in enumerate(takes, start=1):
            np.savetxt(folder / f"walk{take}.csv", recording[:, :30], "%.4f", ",")


def test_the_examples_run(simid, captures):
    variables, commands = {}, 0
    text = "".join((ROOT / "docs" / page).read_text() for page in ("own-captures.md", "porting.md"))
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, variables)
            continue
        for line in code.replace("\\\n", "").splitlines():
            words = [match for word in shlex.split(line)[1:] for match in glob.glob(word) or [word]]
            done = simid(*words, *["--steps=10", "--shots=1"] * (words[0] == "train"))
            assert done.returncode == 0, done.stderr
            commands += 1
    assert commands == 9 and variables["answer"].candidates[0].person == "p15"


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [heading.replace(" ", "-") for heading in headings]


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
