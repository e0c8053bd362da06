"""Tables and figures of several runs: a sweep's summary and ranking, and a comparison."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from simid_jax.errors import InputError
from simid_jax.files import write_atomically
from simid_jax.report.comparison import Comparison, Score, tested_on
from simid_jax.report.plots import figure
from simid_jax.report.tables import (
    Rows,
    aligned,
    latex,
    markdown,
    mean_and_spread,
    percent,
    write_csv,
)
from simid_jax.storage.results import Study, named_tests

_CAPTION = (
    "Accuracy in percent on {}, with the standard deviation over seeds. A difference is from the "
    "first row, on the same episodes, and its 95% interval resamples the test captures, "
    "or across sessions those."
)


def label(settings: Mapping[str, Any]) -> str:
    """A setting in one line."""
    return ", ".join(f"{name}={_shown(value)}" for name, value in settings.items()) or "default"


def _shown(value: Any) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)


def summary(study: Study) -> str:
    """Each setting's test scores, in the order of its validation score if it has one."""
    ranked = {label(one["settings"]): one["accuracy"] for one in study["ranking"]}
    by_setting: dict[str, list[Any]] = {name: [] for name in ranked}
    for run in study["runs"]:
        by_setting.setdefault(label(run["settings"]), []).append(run["results"])
    tested = [run["results"] for run in study["runs"] if run["results"]]
    tests = list(dict.fromkeys(name for results in tested for name in named_tests(results)))
    entries = [e for results in tested for test in named_tests(results).values() for e in test]
    shots = sorted({entry["shots"] for entry in entries})

    def cells(seeds: Sequence[Any], test: str, name: str) -> list[str]:
        entries: list[Any] = [
            entry for results in seeds for entry in named_tests(results).get(test, [])
        ]
        rates = ([entry[name] for entry in entries if entry["shots"] == count] for count in shots)
        return [mean_and_spread(own) if own else "" for own in rates]

    rows = [["Setting", "Runs", "Validation", "Test", *(f"{count}-shot" for count in shots)]]
    controls = {tested_on(results): results for results in tested}
    for test in tests or [""]:
        for name, seeds in by_setting.items():
            done, score = [results for results in seeds if results], ranked.get(name)
            runs = str(len(done)) if len(done) == len(seeds) else f"{len(done)} of {len(seeds)}"
            validation = "" if score is None else percent(score)
            rows.append([name, runs, validation, test, *cells(done, test, "accuracy")])
        for data, one in controls.items():
            name = f"Static control, {data}" if len(controls) > 1 else "Static control"
            rows.append([name, "", "", test, *cells([one], test, "static_control")])
    lines = [f"Accuracy in percent on {'; or '.join(controls)}."] if controls else []
    if ranked:
        parts = "; ".join(
            one.removeprefix("validation: ") for one in study["ranking"][0]["held_out"]
        )
        lines.append(f"Ranked on the training side alone, by the mean over shot counts on {parts}.")
    else:
        rows = [row[:2] + row[3:] for row in rows]
    return "\n".join([*lines, "", aligned(rows)])


def write_ranking(study: Study, directory: epath.Path, extension: str) -> None:
    """`validation.csv` and its figure, if the settings were ranked."""
    if not (ranking := study["ranking"]):
        return
    rows = [(label(one["settings"]), one["accuracy"], *one["accuracies"]) for one in ranking]
    each = [f"run {index + 1}" for index in range(len(rows[0]) - 2)]
    write_csv(directory / "validation.csv", [("setting", "accuracy", *each), *rows])
    simulated = any(run["results"] and run["results"]["simulated"] for run in study["runs"])
    title = "Validation on the training side" + (" of SIMULATED data" if simulated else "")
    size = (7.5, 1.6 + 0.3 * min(len(rows), 60))
    with figure(directory / f"validation.{extension}", title=title, size=size) as axes:
        for place, (_, mean, *runs) in enumerate(rows):
            axes.plot(100 * np.array(runs, float), [place] * len(runs), ".", color="grey")
            axes.plot(100 * np.array(mean, float), place, "o", color="C0")
        axes.set_yticks(range(len(rows)), [str(row[0])[:60] for row in rows], fontsize="small")
        axes.set(xlabel="Accuracy (%), each run and their mean", ylim=(len(rows) - 0.5, -0.5))


def comparison_rows(comparison: Comparison) -> Rows:
    """A row for each setting and shot count, as text."""
    paths = list(comparison["rows"][0]["settings"])
    header = [
        *paths,
        "Seeds",
        "Test",
        "Shots",
        "Accuracy",
        "Static control",
        "Difference",
        "95% interval",
    ]
    rows: list[Sequence[object]] = [
        [*map(_shown, row["settings"].values()), len(row["seeds"]), *_score_cells(score)]
        for across in (False, True)
        for row in comparison["rows"]
        for score in row["across_sessions" if across else "scores"]
    ]
    return [row if len(comparison["rows"]) > 1 else row[:-2] for row in [header, *rows]]


def _score_cells(score: Score) -> list[object]:
    spread = "" if score["spread"] is None else f" ± {percent(score['spread'])}"
    control = "" if score["static_control"] is None else percent(score["static_control"])
    difference = "" if score["difference"] is None else f"{100 * score['difference']:+.1f}"
    interval = " to ".join(f"{100 * bound:+.1f}" for bound in score["ci95"] or [])
    accuracy = percent(score["accuracy"]) + spread
    return [score["test"], score["shots"], accuracy, control, difference, interval]


def caption(comparison: Comparison) -> str:
    """What a comparison's table shows."""
    return _CAPTION.format(comparison["tested_on"])


def table_format(path: epath.PathLike) -> str:
    """A path's extension, if a comparison can be written in that format."""
    if (extension := epath.Path(path).suffix.casefold()) not in (".md", ".csv", ".tex"):
        raise InputError(f"--out={path} must end in one of: .md, .csv, .tex")
    return extension


def write_comparison(
    comparison: Comparison, path: epath.PathLike, figures: str = "png"
) -> epath.Path:
    """The table, as the extension says, and a figure of the same name. Returns the figure's path."""
    extension, rows = table_format(path), comparison_rows(comparison)
    if extension == ".csv":
        write_csv(path, _number_rows(comparison))
    elif extension == ".tex":
        write_atomically(path, latex(rows, caption(comparison)).encode())
    else:
        write_atomically(path, markdown(rows, caption(comparison)).encode() + b"\n")
    plot = epath.Path(path).with_suffix(f".{figures}")
    tests = [[row["scores"] for row in comparison["rows"]]]
    tests.append([row["across_sessions"] for row in comparison["rows"]])
    tests = [test for test in tests if test[0]]
    with figure(plot, 1, len(tests), comparison["tested_on"], size=(6.4, 4.4)) as panels:
        for axes, test in zip(np.atleast_1d(panels), tests, strict=True):
            for row, scores in zip(comparison["rows"], test, strict=True):
                shots, *rates = np.array(
                    [
                        [s["shots"], s["accuracy"], s["spread"] or 0, s["static_control"]]
                        for s in scores
                    ],
                    float,
                ).T
                accuracy, spread, control = 100 * np.array(rates)
                axes.errorbar(
                    shots, accuracy, spread, marker="o", label=label(row["settings"])[:70]
                )
            axes.plot(shots, control, "ks--", label="Static control")
            scale = f"{scores[0]['test']} (%), with the deviation over seeds"
            axes.set(xlabel="Shots", ylabel=scale, xticks=shots)
        axes.legend(fontsize="small")
    return plot


def _number_rows(comparison: Comparison) -> Rows:
    names = ("test", "shots", "accuracy", "spread", "static_control", "difference")
    paths = list(comparison["rows"][0]["settings"])
    rows: list[Sequence[object]] = [[*paths, "seeds", *names, "ci95_low", "ci95_high", "tested_on"]]
    for row in comparison["rows"]:
        for score in map(dict, row["scores"] + row["across_sessions"]):
            figures = [*(score[name] for name in names), *(score["ci95"] or [None, None])]  # type: ignore[misc]
            shown = map(_shown, row["settings"].values())
            rows.append([*shown, len(row["seeds"]), *figures, comparison["tested_on"]])
    return rows
