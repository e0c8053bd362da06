"""Whole commands from start to exit, beside a checkout of an earlier release."""

import json
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from benchmarks.sheet import Measurement, Sheet

_SEEDS = 0, 1, 2, 3
_ROOMS = (
    *("--dataset=folder", "--pattern={scene}/{person}_{action}_{take}.npy"),
    *("--time_axis=1", "--sample_rate=20", "--test_actions=06,07,08"),
)

_log = logging.getLogger("__main__")


class Side:
    """One checkout, with its own prepared data and compilation cache."""

    def __init__(self, name: str, checkout: Path, scratch: Path) -> None:
        self.name, self._scratch = name, scratch
        scratch.mkdir()
        self._environment = os.environ | {
            "PYTHONPATH": str(checkout.absolute()),
            "TFDS_DATA_DIR": str(scratch / "data"),
            "JAX_COMPILATION_CACHE_DIR": str(scratch / "cache"),
        }

    def seconds(self, *arguments: str) -> float:
        """Of one command in a new folder. Its accuracy is logged, to show that none was lost."""
        command = [
            sys.executable,
            "-m",
            "simid_jax",
            *arguments,
            "--json",
            f"--workdir={uuid.uuid4()}",
        ]
        started = time.perf_counter()
        done = subprocess.run(
            command, cwd=self._scratch, env=self._environment, capture_output=True, check=True
        )
        seconds, answer = time.perf_counter() - started, json.loads(done.stdout)
        tests = [run["results"] for run in answer["runs"]] if "runs" in answer else [answer]
        accuracies = ", ".join(f"{100 * test['few_shot'][0]['accuracy']:.1f}" for test in tests)
        _log.info("%s: %.1f s, and %s%% at one shot", self.name, seconds, accuracies)
        return seconds


def studies(sheet: Sheet, baseline: Path, rooms: Path | None) -> None:
    """A first run prepares the data and fills the cache, and is given as the compile time."""
    works: dict[str, tuple[str, ...]] = {"The demo, on simulated data": ("--dataset=simulated",)}
    if rooms:
        works["A default run on rooms"] = (*_ROOMS, f"--source={rooms.absolute()}")
    with tempfile.TemporaryDirectory() as scratch:
        theirs = Side("The baseline", baseline, Path(scratch, "theirs"))
        ours = Side("This checkout", Path(__file__).parents[2], Path(scratch, "ours"))

        def add(work: str, side: Side, times: list[float], first: float = 0) -> Measurement:
            median = statistics.median(times)
            spread, extra = (max(times) - min(times)) / median, max(0, first - median)
            return sheet.add(Measurement(work, side.name, median, spread, extra, None))

        for work, flags in works.items():
            firsts = [side.seconds("train", *flags) for side in (theirs, ours)]
            seeds = _SEEDS if "--dataset=folder" in flags else _SEEDS[:2]
            pairs = [
                [s.seconds("train", *flags, f"--seed={n}") for s in (theirs, ours)] for n in seeds
            ]
            before, after = ([pair[at] for pair in pairs] for at in range(2))
            sides = add(work, theirs, before, firsts[0]), add(work, ours, after, firsts[1])
            sheet.compare(*sides, "each checkout's own default model")
        if rooms:
            work, listed = "Four seeds on rooms", f"--seeds={','.join(map(str, _SEEDS))}"
            together = add(work, ours, [ours.seconds("sweep", *flags, listed)])
            sheet.compare(add(work, theirs, [sum(before)]), together, "one sweep against four runs")
