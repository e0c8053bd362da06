"""What a test leaves beside its `results.json`: figures, and the numbers behind them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from simid_jax.data.table import GALLERY, Table
from simid_jax.evaluation.results import Outcomes
from simid_jax.identification.open_set import OpenSet
from simid_jax.report.comparison import tested_on
from simid_jax.report.plots import figure, plot_cmc
from simid_jax.report.tables import write_csv
from simid_jax.storage.results import PREDICTIONS, Results

_MOST_NAMED_PEOPLE, _MOST_NUMBERED_PEOPLE = 45, 16


def write_predictions(
    table: Table, outcomes: Mapping[int, Outcomes], directory: epath.Path
) -> None:
    """A row for each shot count and each recording that can be a query."""
    header = ("file", "window", "person", "action", "scene", "shots", "queries", "right")
    rows: list[Sequence[object]] = [(*header, "share_right", "taken_for", "control_share_right")]
    names = [*table.people, ""]  # -1 stands for nobody.
    labels = [
        column.tolist()
        for column in (table.origin, table.window, table.person, table.action, table.scene)
    ]
    for shots, (queries, right, control, taken_for) in outcomes.items():
        for at in np.flatnonzero(table.role != GALLERY).tolist():
            share, control_share = (
                round(counts[at] / queries[at], 4) if counts is not None and queries[at] else ""
                for counts in (right, control)
            )
            counted = shots, queries[at], right[at], share, names[taken_for[at]], control_share
            rows.append((*(column[at] for column in labels), *counted))
    write_csv(directory / PREDICTIONS, rows)


def write_figures(
    results: Results, confusion: np.ndarray | None, directory: epath.Path, extension: str
) -> None:
    """`confusion` belongs to the first shot count. The other figures' numbers are in the results."""
    title = f"{tested_on(results)}\n{results['encoder']}, {results['method']}"
    _plot_accuracy(results["few_shot"], directory / f"accuracy.{extension}", title)
    if confusion is not None:
        people, shots = results["test_people"], results["few_shot"][0]["shots"]
        rows = [
            [person, *counts] for person, counts in zip(people, confusion.tolist(), strict=True)
        ]
        write_csv(directory / "confusion.csv", [["person, taken for", *people], *rows])
        _plot_confusion(
            confusion, people, directory / f"confusion.{extension}", f"{title}, {shots}-shot"
        )
    if "retrieval" in results:
        curves = {results["encoder"]: results["retrieval"]["cmc"]}
        plot_cmc(curves, directory / f"cmc.{extension}", title)
    if "open_set" in results:
        _plot_strangers(results["open_set"], directory / f"strangers.{extension}", title)


def plot_training(
    history: Sequence[Mapping[str, Any]], path: epath.PathLike, simulated: bool
) -> None:
    """The loss, and the validation curve if there is one."""
    validated = [entry for entry in history if "validation_rank1" in entry]
    title = "Training on SIMULATED data" if simulated else "Training"
    with figure(path, columns=2 if validated else 1, title=title) as axes:
        loss, *validation = np.atleast_1d(axes)
        loss.plot([entry["step"] for entry in history], [entry["loss"] for entry in history])
        loss.set(xlabel="Step", ylabel="Loss")
        for panel in validation:
            for name, shown in {"rank1": "Rank-1", "map": "mAP"}.items():
                rates = [100 * entry[f"validation_{name}"] for entry in validated]
                panel.plot([entry["step"] for entry in validated], rates, "o-", label=shown)
            panel.set(xlabel="Step", ylabel="Validation (%)")
            panel.legend()


def _plot_accuracy(entries: Sequence[Mapping[str, Any]], path: epath.Path, title: str) -> None:
    entries = sorted(entries, key=lambda entry: entry["shots"])
    shots = [entry["shots"] for entry in entries]

    def percent(name: str) -> np.ndarray:
        return 100 * np.array([entry[name] for entry in entries])

    with figure(path, title=title) as axes:
        axes.plot(shots, percent("accuracy"), "o-", label="Model, with 95% interval")
        axes.fill_between(shots, *percent("ci95").T, alpha=0.2)
        axes.plot(shots, percent("static_control"), "s--", label="Static control")
        axes.plot(shots, percent("chance"), ":", color="grey", label="Chance")
        axes.set(xlabel="Shots", ylabel="Accuracy (%)", ylim=(0, 101), xticks=shots)
        axes.legend()


def _plot_confusion(
    counts: np.ndarray, people: Sequence[str], path: epath.Path, title: str
) -> None:
    with figure(path, title=title, size=(6, 5.2)) as axes:
        shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100)
        axes.figure.colorbar(image, label="Share of the person's queries (%)")
        axes.set(xlabel="Predicted person", ylabel="True person")
        if len(people) <= _MOST_NAMED_PEOPLE:
            names = [name[:20] for name in people]
            axes.set_xticks(range(len(people)), names, rotation=90, fontsize="x-small")
            axes.set_yticks(range(len(people)), names, fontsize="x-small")
        if len(people) <= _MOST_NUMBERED_PEOPLE:
            for (row, column), share in np.ndenumerate(shares):
                colour = "white" if share > 55 else "black"
                text = axes.text(column, row, f"{share:.0f}", color=colour, fontsize="small")
                text.set(horizontalalignment="center", verticalalignment="center", in_layout=False)


def _plot_strangers(figures: OpenSet, path: epath.Path, title: str) -> None:
    def point(rates: Mapping[str, Any]) -> tuple[float, float]:
        return 100 * rates["false_accept_rate"], 100 * rates["identification_rate"]

    with figure(path, title=title) as axes:
        label = f"Any threshold, {figures['enrolled']} enrolled from one recording"
        axes.plot(*np.transpose([point(rates) for rates in figures["roc"]]), label=label)
        if figures["calibrated"]:
            axes.plot(*point(figures["calibrated"]), "o", label="The default threshold")
        axes.axvline(100 * figures["stated_false_accept_rate"], color="grey", linestyle=":")
        axes.set(xlabel="Strangers accepted (%)", ylabel="Enrolled people named (%)", ylim=(0, 101))
        axes.legend(fontsize="small", loc="lower right")
