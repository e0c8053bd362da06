"""Wi-PER81's Table 2 with the published figures beside ours, its training curves and its CMC curves.

python experiments/reid_wiper81.py --workdir=runs/wiper81 --seeds=0,1,2
"""

import dataclasses
from typing import Any

import numpy as np
from published import WI_PER81
from sweep import Run, Sweep, parameter_count, warm_seconds

import simid_jax
from simid_jax.cli.flags import run
from simid_jax.errors import one_of
from simid_jax.evaluation.retrieval import published_map, rank_figures
from simid_jax.options import DataOptions, Options, option
from simid_jax.report.plots import figure, plot_cmc
from simid_jax.report.tables import mean_and_spread, percent
from simid_jax.runs.sources import open_test_data
from simid_jax.training.log import read_history

OURS = "packet_mlp"
_RANKS = ("rank1", "rank5", "rank10")
_NOT_FOR_THIS_DATA = (
    "dataset",
    "method",
    "encoder",
    "scorer",
    "pattern",
    "manifest",
    "sample_rate",
)


@dataclasses.dataclass(frozen=True)
class Models(Options):
    models: tuple[str, ...] | None = option(f"Default: all of {','.join([*WI_PER81, OURS])}.")


def train_all(sweep: Sweep) -> dict[str, list[Run]]:
    names = [*WI_PER81, OURS]
    data = dataclasses.replace(
        sweep.data, dataset="wi_per81", protocol=sweep.data.protocol or "official"
    )
    found = {}
    for name in [one_of("--models", name, names) for name in sweep.flags(Models).models or names]:
        chosen: Any = (
            {"recipe": "fast", "method": "cosine_softmax"}
            if name == OURS
            else {"method": "siamese_heatmap"}
        )
        found[name] = sweep.run(data, dataclasses.replace(sweep.training, encoder=name, **chosen))
    return found


def our_row(name: str, seeds: list[Run]) -> list[object]:
    """The test time is for embedding every test image once and ranking, after compiling."""
    model = simid_jax.load(seeds[0].path)
    data = open_test_data(DataOptions(), model.config)
    signals, table, _ = data.load(data.split.test, "testing")
    seconds = warm_seconds(lambda: rank_figures(model.embed(signals), table), repeats=1)
    as_published = []
    for one in seeds:
        model.embed.use_weights(simid_jax.load(one.path).module)
        as_published.append(published_map(model.embed(signals), table))
    figures = [
        mean_and_spread([one.results["retrieval"][f] for one in seeds]) for f in (*_RANKS, "map")
    ]
    source = f"ours, {seeds[0].results['recipe']}, {seeds[0].results['steps']:,} steps"
    return [
        name,
        source,
        *figures,
        mean_and_spread(as_published),
        f"{seconds:.2f}",
        f"{parameter_count(model.module):,}",
    ]


def table_rows(found: dict[str, list[Run]]) -> list[list[object]]:
    rows: list[list[object]] = [
        [
            "Model",
            "Source",
            "Rank-1",
            "Rank-5",
            "Rank-10",
            "mAP",
            "Published formula (not mAP)",
            "Test time (s)",
            "Parameters",
        ]
    ]
    for name, seeds in found.items():
        rows.append(our_row(name, seeds))
        if name in WI_PER81 and seeds[0].results["split"] == "official":
            *ranks, formula, seconds = WI_PER81[name]
            rows.append(
                [name, "published", *(f"{r:.1f}" for r in ranks), "", f"{formula:.1f}", seconds, ""]
            )
    control = seeds[0].results["retrieval"]["static_control"]
    return [
        *rows,
        [
            "Static control",
            "no training",
            *(percent(control[f]) for f in (*_RANKS, "map")),
            "",
            "",
            0,
        ],
    ]


def plot_training(found: dict[str, list[Run]], path: Any) -> None:
    """An epoch is the time between validations: all 164,025 pairs under the `paper` recipe."""
    with figure(path, 2, 2, "Wi-PER81: training loss and validation ranks, first seed") as axes:
        for name, seeds in found.items():
            epoch = (simid_jax.load(seeds[0].path).config.recipe or {})["validate_every"]
            history = read_history(seeds[0].path / "log") if epoch else []
            for panel, key in zip(
                axes.ravel(), ("loss", *(f"validation_{r}" for r in _RANKS)), strict=True
            ):
                if points := [
                    (entry["step"] / epoch, entry[key]) for entry in history if key in entry
                ]:
                    panel.plot(*np.transpose(points), label=name)
                panel.set(xlabel="Epoch", ylabel=key.replace("_", " ").capitalize())
        if axes[0, 0].lines:
            axes[0, 0].legend(fontsize="small")


def main(arguments: list[str]) -> None:
    sweep = Sweep(__doc__, arguments, Models, without=_NOT_FOR_THIS_DATA)
    found = train_all(sweep)
    title = f"Wi-PER81, {next(iter(found.values()))[0].results['split']}"
    sweep.publish(
        "table2",
        f"{title}. Ranks are in percent, with the deviation over seeds.",
        table_rows(found),
    )
    plot_training(found, sweep.directory / "training.png")
    curves = {
        name: np.mean([one.results["retrieval"]["cmc"] for one in seeds], 0)
        for name, seeds in found.items()
    }
    plot_cmc(curves, sweep.directory / "cmc.png", f"{title}: CMC, mean of the seeds")


if __name__ == "__main__":
    run(main, "reid_wiper81")
