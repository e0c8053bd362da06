"""SimID on XRF55's four splits, or one of the paper's tables on any data set.

python experiments/simid_xrf55.py --source=XRF55 --workdir=runs/xrf55 --protocol=cp
python experiments/simid_xrf55.py --source=XRF55 --workdir=runs/xrf55 --table=4 --seeds=0,1,2

The default data set is xrf55, with all four splits. The default recipe is paper.
"""

import dataclasses
from typing import Any

import numpy as np
from published import SIMID_ACCURACY, SIMID_SIZE_AND_TIME
from study import Script, Seeds, parameter_count, warm_seconds

import simid_jax
from simid_jax.cli.flags import run
from simid_jax.data.protocols import XRF55_PROTOCOLS
from simid_jax.errors import InputError
from simid_jax.evaluation import classify
from simid_jax.evaluation.few_shot import DEFAULT_SHOTS
from simid_jax.options import Options, option
from simid_jax.report.plots import figure
from simid_jax.report.tables import mean_and_spread

_ENCODERS = {
    "ResNet10": {"encoder": "resnet10"},
    "DenseNet121": {"encoder": "densenet121"},
    "SE-ResNet18": {"encoder": "se_resnet18"},
    "SimID": {"encoder": "se_resnet10"},
}
TABLES: dict[str, dict[str, dict[str, Any]]] = {
    "4": {"Siamese": {"method": "siamese"}, "Relation": {"method": "relation"}, "SimID": {}},
    "5": _ENCODERS,
    "6": _ENCODERS,
    "7": {"L2": {"encoder": "se_resnet10", "scorer": "l2"}, "SimID": {"scorer": "sim"}},
    "8": {
        "WiDFF-ID": {"method": "widff_id"},
        "WiAi-ID": {"method": "wiai_id"},
        "WiDual": {"method": "widual"},
        "SimID": {},
    },
}
_NAMING_A_RUN = ("recipe", "method", "encoder", "scorer", "steps")
_PERSON_FIGURES = ("accuracy", "precision", "recall", "f1")

Runs = dict[tuple[str, str], Seeds]
"""By the row's name and the split: a run for each seed."""


@dataclasses.dataclass(frozen=True)
class TableOptions(Options):
    table: str | None = option(
        "Which of the paper's tables. Default: one model.", choices=tuple(TABLES)
    )


def train_all(script: Script, table: str | None) -> Runs:
    given: dict[str, Any] = {"recipe": "paper", "method": "prototypical"} | script.training.given()
    if table and (clash := script.training.given().keys() & {"method", "encoder", "scorer"}):
        raise InputError(f"--{min(clash)} does not go with --table, whose rows set it")
    data = dataclasses.replace(script.data, dataset=script.data.dataset or "xrf55")
    protocols = (
        XRF55_PROTOCOLS if data.dataset == "xrf55" and not data.protocol else [data.protocol]
    )
    own_name, names, grids = given["method"].replace("prototypical", "SimID"), [], []
    for name, row in (TABLES[table] if table else {own_name: {}}).items():
        chosen = {flag: given[flag] for flag in _NAMING_A_RUN if flag in given} | row
        if chosen["method"] == "prototypical" and given["recipe"] != "fast":
            # Spelled out in full, so that every table finds SimID's own run in one folder.
            sim = "sim_released" if given["recipe"] == "released" else "sim"
            chosen = {"encoder": "se_resnet10"} | chosen
            chosen["scorer"] = sim if chosen.get("scorer", "sim") == "sim" else chosen["scorer"]
        for protocol in protocols:
            names.append(name)
            setting = chosen | ({"protocol": protocol} if protocol else {})
            grids.append({flag: [value] for flag, value in setting.items()})
    found = script.sweep(grids, data, name=str(data.dataset))
    return {(n, seeds[0]["results"]["split"]): seeds for n, seeds in zip(names, found, strict=True)}


def rates(seeds: Seeds, name: str = "accuracy") -> np.ndarray:
    """[seeds, shot counts]"""
    return np.array([[entry[name] for entry in one["results"]["few_shot"]] for one in seeds])


def published(name: str, split: str, shots: list[int]) -> tuple[str, list[float]]:
    """The paper's row for this split or, for other data, its mean over the four."""
    rows, protocol = SIMID_ACCURACY[name], split.partition(",")[0]
    figures = rows.get(protocol) or np.mean(list(rows.values()), axis=0)
    by_shots = dict(zip(DEFAULT_SHOTS, figures, strict=True))
    return f"XRF55 {protocol if protocol in rows else 'average'}", [
        by_shots.get(n, np.nan) for n in shots
    ]


def label(name: str, seeds: Seeds) -> str:
    results = seeds[0]["results"]
    return f"{name} ({', '.join(filter(None, (results['encoder'], results['scorer'])))})"


def accuracy_rows(found: Runs, shots: list[int], beside_published: bool) -> list[list[object]]:
    def cells(values: np.ndarray) -> list[str]:
        return [mean_and_spread(column) for column in (*values.T, values.mean(1))]

    rows: list[list[object]] = [
        ["Model", "Split", "Source", *(f"{n}-shot" for n in shots), "Average"]
    ]
    controls = {}
    for (name, split), seeds in found.items():
        source = f"ours, {seeds[0]['results']['recipe']}, {seeds[0]['results']['steps']:,} steps"
        rows.append([label(name, seeds), split, source, *cells(rates(seeds))])
        controls[split] = rates(seeds[:1], "static_control")
        if beside_published:
            where, figures = published(name, split, shots)
            rows.append(
                [
                    name,
                    where,
                    "published",
                    *(c.replace("nan", "") for c in cells(np.array([figures]) / 100)),
                ]
            )
    return rows + [
        ["Static control", split, "no training", *cells(c)] for split, c in controls.items()
    ]


def size_and_time_rows(found: Runs, shots: list[int]) -> list[list[object]]:
    """The time is for one 1-shot episode, with its support set embedded too, as in the paper."""
    rows: list[list[object]] = [
        [
            "Encoder",
            "Parameters (M)",
            "Published",
            "Time (ms)",
            "Published",
            "Accuracy",
            "Published",
        ]
    ]
    for name in _ENCODERS:
        splits = {split: seeds for (row, split), seeds in found.items() if row == name}
        first = next(iter(splits.values()))[0]
        model = simid_jax.load(first["workdir"])
        shape = first["results"]["few_shot"][0]["ways"] + 1, *model.preprocessing.shape
        windows = np.random.default_rng(0).random(shape, np.float32)

        def predict(model: Any = model, windows: np.ndarray = windows) -> object:
            embeddings = model.embed(windows)
            return classify(embeddings[:1], embeddings[1:, None], model.module.scorer)

        ours = np.mean([rates(seeds).mean(1) for seeds in splits.values()], axis=0)
        theirs = np.nanmean([published(name, split, shots)[1] for split in splits])
        size, time = SIMID_SIZE_AND_TIME[name]
        millions = round(parameter_count(model.module.encoder) / 1e6, 2)
        milliseconds = round(1000 * warm_seconds(predict, 50), 2)
        rows.append(
            [
                first["results"]["encoder"],
                millions,
                size,
                milliseconds,
                time,
                mean_and_spread(ours),
                round(theirs, 1),
            ]
        )
    return rows


def person_rows(found: Runs) -> list[list[object]]:
    rows: list[list[object]] = [
        ["Model", "Split", "Shots", "Person", "Accuracy", "Precision", "Recall", "F1"]
    ]
    for (name, split), seeds in found.items():
        for entries in zip(*(one["results"]["few_shot"] for one in seeds), strict=True):
            for person in zip(*(entry["people"] for entry in entries), strict=True):
                figures = [mean_and_spread([seed[f] for seed in person]) for f in _PERSON_FIGURES]
                rows.append(
                    [label(name, seeds), split, entries[0]["shots"], person[0]["person"], *figures]
                )
    return rows


def plot(found: Runs, shots: list[int], path: Any, title: str) -> None:
    splits = list(dict.fromkeys(split for _, split in found))
    with figure(path, columns=len(splits), title=title) as axes:
        for split, panel in zip(splits, np.atleast_1d(axes), strict=True):
            for (name, _), seeds in (item for item in found.items() if item[0][1] == split):
                values = 100 * rates(seeds)
                panel.errorbar(
                    shots, values.mean(0), values.std(0), marker="o", label=label(name, seeds)
                )
            panel.plot(
                shots, 100 * rates(seeds, "static_control")[0], "k--", label="Static control"
            )
            panel.set(title=split, xlabel="Shots", ylabel="Accuracy (%)", xticks=shots)
            panel.legend(fontsize="small")


def main(arguments: list[str]) -> None:
    script = Script(__doc__, arguments, TableOptions)
    table = script.flags(TableOptions).table
    found = train_all(script, table)
    first = next(iter(found.values()))[0]["results"]
    # Splits of incomplete data may allow different shot counts.
    count = min(len(one["results"]["few_shot"]) for seeds in found.values() for one in seeds)
    for seeds in found.values():
        for one in seeds:
            del one["results"]["few_shot"][count:]
    shots = [entry["shots"] for entry in first["few_shot"]]
    data = "SIMULATED data" if first["simulated"] else first["data_name"]
    name = f"table{table}" if table else "splits"
    title = f"{f'Table {table}' if table else 'SimID'} on {data}, recipe {first['recipe']}"
    if first["test_in_training_mode"]:
        title += ", tested in training mode"
    as_in_paper = bool(table) or not script.training.given().keys() & {
        "method",
        "encoder",
        "scorer",
    }
    rows = (
        size_and_time_rows(found, shots)
        if table == "5"
        else accuracy_rows(found, shots, as_in_paper)
    )
    script.publish(name, f"{title}. Accuracy is in percent, with the deviation over seeds.", rows)
    script.publish(f"{name}_people", f"{title}, for each person.", person_rows(found), show=False)
    plot(found, shots, script.directory / f"{name}.png", title)


if __name__ == "__main__":
    run(main, "simid_xrf55")
