"""Runs side by side: a row for each setting, and how far each is from the first."""

import csv
import io
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from etils import epath

from simid_jax.data.table import natural_order
from simid_jax.errors import InputError
from simid_jax.evaluation.intervals import bootstrap_weights, central_95
from simid_jax.files import absolute, read_json
from simid_jax.storage.results import (
    PREDICTIONS,
    PREDICTIONS_ACROSS,
    VALIDATION,
    Results,
    named_tests,
)
from simid_jax.storage.run_folder import CONFIG, RESULTS, RunFolder

_COMPARED = ("method", "encoder", "scorer", "recipe", "preprocessing", "reading", "data", "dataset")
_NOT_SETTINGS = ("recipe.seed", "data.source", "data.data_dir", "data.manifest")
_NAMES = ("dataset.name", "recipe.name", "method.name", "encoder.name", "scorer.name")
_OF_EPISODES = ("episodes", "ways", "episode_seed")
_FEWEST_UNITS = 5  # Resampling fewer gives far too narrow an interval.

_log = logging.getLogger(__name__)


class Score(TypedDict):
    """One setting at one shot count. Rates are fractions, and means over its seeds."""

    test: str
    """Its name, such as `Same session`."""
    shots: int
    accuracy: float
    spread: float | None
    """The standard deviation over seeds, if there are several."""
    static_control: float | None
    difference: float | None
    """From the first setting."""
    ci95: list[float] | None
    """Of the difference, from resampling five or more captures or sessions, with answers paired."""


class Row(TypedDict):
    """The runs that differ only in their seed."""

    settings: dict[str, Any]
    """Only those in which the rows differ."""
    workdirs: list[str]
    seeds: list[int]
    scores: list[Score]
    across_sessions: list[Score]


class Comparison(TypedDict):
    """What `compare` finds."""

    tested_on: str
    simulated: bool
    rows: list[Row]


class _Run(NamedTuple):
    folder: epath.Path
    settings: dict[str, Any]
    seed: int
    results: Results


def compare(paths: Sequence[epath.PathLike]) -> Comparison:
    """Each path is a run, a sweep, or a folder under a run's `evaluations/`."""
    folders = dict.fromkeys(folder for path in paths for folder in _tested_folders(absolute(path)))
    runs = [_read(folder) for folder in folders]
    if not runs:
        raise InputError("no runs were given")
    for run in runs[1:]:
        _check_same_test(runs[0], run)
    by_setting: dict[str, list[_Run]] = {}
    for run in runs:
        by_setting.setdefault(json.dumps(run.settings, sort_keys=True), []).append(run)
    groups = list(by_setting.values())
    same, across = _scores(groups, "few_shot"), _scores(groups, "across_sessions")
    if not (same[0] or across[0]):
        raise InputError("the runs have no shot count in common")
    rows = [
        Row(
            settings=shown,
            workdirs=[str(run.folder) for run in group],
            seeds=[run.seed for run in group],
            scores=same[at],
            across_sessions=across[at],
        )
        for at, (group, shown) in enumerate(zip(groups, _differing(groups), strict=True))
    ]
    first = runs[0].results
    return Comparison(tested_on=tested_on(first), simulated=first["simulated"], rows=rows)


def tested_on(results: Results) -> str:
    """The people, the data and the split, in a few words."""
    data = "SIMULATED data" if results["simulated"] else results["data_name"]
    parts = [f"{len(results['test_people'])} people in {data}", results["split"]]
    parts += [f"{name.replace('_', ' ')} {value}" for name, value in results["crossed"].items()]
    if results["test_in_training_mode"]:
        parts.append("tested in training mode")
    return ", ".join(filter(None, parts))


def _tested_folders(path: epath.Path) -> Iterator[epath.Path]:
    if (path / RESULTS).exists():
        yield path
        return
    if not path.is_dir() or (path / CONFIG).exists():
        raise InputError(f"{path} is neither a sweep nor a run with a {RESULTS}")
    found = [*path.glob(f"seed*/{CONFIG}"), *path.glob(f"*/seed*/{CONFIG}")]
    folders = {str(one.parent): one.parent for one in found if one.parent.parent.name != VALIDATION}
    if not folders:
        raise InputError(f"{path} is neither a sweep nor a run with a {RESULTS}")
    for name in natural_order(folders):
        if (folders[name] / RESULTS).exists():
            yield folders[name]
        else:
            _log.warning("Left out %s, which diverged or has not finished.", name)


def _read(folder: epath.Path) -> _Run:
    run = folder if (folder / CONFIG).exists() else folder.parent.parent
    config, results = RunFolder(run).read_json(), read_json(folder / RESULTS)
    files = {"few_shot": PREDICTIONS, "across_sessions": PREDICTIONS_ACROSS}
    missing = [f for test, f in files.items() if results.get(test) and not (folder / f).exists()]
    if "test_data" not in results or missing:
        raise InputError(
            f"{folder} has no {(missing or [PREDICTIONS])[0]}; run `simid evaluate --workdir={run}` "
            "and compare the folder that it names"
        )
    flat = dict(_flattened({name: config[name] or {} for name in _COMPARED}))
    flat |= {"recipe.steps": results["steps"], "training_mode": results["test_in_training_mode"]}
    flat["training_data"] = config["data_digest"][-8:]
    seed = flat.get("recipe.seed", 0)
    return _Run(folder, {k: v for k, v in flat.items() if k not in _NOT_SETTINGS}, seed, results)


def _flattened(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _check_same_test(first: _Run, other: _Run) -> None:
    if first.results["test_data"] != other.results["test_data"]:
        raise InputError(f"{first.folder} and {other.folder} were tested on different data")
    for flag in _OF_EPISODES:
        ours, theirs = (run.results["test_options"][flag] for run in (first, other))
        if ours != theirs:
            raise InputError(
                f"{first.folder} and {other.folder} were tested on different episodes: "
                f"--{flag} is {ours} and {theirs}"
            )


def _differing(groups: Sequence[Sequence[_Run]]) -> list[dict[str, Any]]:
    """The paths that differ, without those that only follow from a part's name or the data."""
    rows = [group[0].settings for group in groups]
    paths = list(dict.fromkeys(path for row in rows for path in row))

    def differs(path: str, given: Sequence[str]) -> bool:
        seen: dict[str, Any] = {}
        return any(
            seen.setdefault(repr([row.get(name) for name in given]), row.get(path)) != row.get(path)
            for row in rows
        )

    shown: list[str] = []
    for path in _NAMES:
        if differs(path, shown):
            shown.append(path)
    names = list(shown)
    shown += [path for path in paths if path != "training_data" and differs(path, names)]
    if differs("training_data", shown):
        shown.append("training_data")
    return [{path: row.get(path) for path in shown} for row in rows]


def _answers(path: epath.Path, unit: str, shots: Sequence[int]) -> np.ndarray:
    """[shots, 2, units]: how often each file or session gave the query, and was answered rightly."""
    lines = list(csv.DictReader(io.StringIO(path.read_text(), newline="")))
    units = {name: at for at, name in enumerate(dict.fromkeys(line[unit] for line in lines))}
    counts = np.zeros((len(shots), 2, len(units)))
    for line in (line for line in lines if int(line["shots"]) in shots):
        place = shots.index(int(line["shots"])), slice(None), units[line[unit]]
        counts[place] += int(line["queries"]), int(line["right"])
    return counts


def _resampled(seeds: Sequence[np.ndarray]) -> np.ndarray:
    """[shots, resamples]: the accuracy over all seeds. Every setting gets the same resamples."""
    totals = np.sum(seeds, axis=0) @ bootstrap_weights(seeds[0].shape[-1]).T
    return totals[:, 1] / totals[:, 0].clip(1)


def _scores(groups: Sequence[Sequence[_Run]], test: str) -> list[list[Score]]:
    """For each group, at the shot counts that every run has under this key of its results."""

    def entries(run: _Run) -> dict[int, Any]:
        results: Any = run.results
        return {entry["shots"]: entry for entry in results.get(test, [])}

    shots = sorted(set.intersection(*({*entries(run)} for group in groups for run in group)))
    if not shots:
        return [[] for _ in groups]
    results = groups[0][0].results
    name, file, unit = [*named_tests(results)][0 if test == "few_shot" else -1], PREDICTIONS, "file"
    if test != "few_shot":
        file, unit = PREDICTIONS_ACROSS, results["sessions"]["label"]
    answers = [[_answers(run.folder / file, unit, shots) for run in group] for group in groups]
    resampled, enough = list(map(_resampled, answers)), answers[0][0].shape[-1] >= _FEWEST_UNITS

    def score(place: int, at: int, count: int) -> Score:
        own, base = ([entries(run)[count]["accuracy"] for run in groups[g]] for g in (place, 0))
        return Score(
            test=name,
            shots=count,
            accuracy=float(np.mean(own)),
            spread=float(np.std(own, ddof=1)) if len(own) > 1 else None,
            static_control=entries(groups[place][0])[count]["static_control"],
            difference=float(np.mean(own) - np.mean(base)) if place else None,
            ci95=central_95(resampled[place][at] - resampled[0][at]) if place and enough else None,
        )

    return [[score(place, *one) for one in enumerate(shots)] for place in range(len(groups))]
