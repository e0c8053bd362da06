"""The data analysis of the Wi-PER81 paper, its Figures 2 to 6.

python experiments/wiper81_analysis.py --out=runs/analysis
"""

import dataclasses
from pathlib import Path

import numpy as np

from simid_jax.cli.flags import Flags, run
from simid_jax.errors import InputError
from simid_jax.options import DataOptions, Options, option
from simid_jax.report.plots import figure
from simid_jax.runs.sources import choose_source
from simid_jax.runs.sources.wi_per81 import WiPer81
from simid_jax.signal.outliers import RULES, remove_outliers


@dataclasses.dataclass(frozen=True)
class Analysis(Options):
    out: str = option("The folder for the figures.", "runs/analysis")
    person: int = option("Whose captures to show.", 1, least=1)
    source: str | None = option("A local copy of Wi-PER81. Default: download it.")
    data_dir: str | None = option("Where prepared data is kept.")


def plot_captures(captures: dict[str, np.ndarray], path: Path, title: str) -> None:
    """Each subcarrier's amplitude over time, above the same as a heatmap."""
    with figure(path, 2, len(captures), title, size=(4, 3)) as axes:
        for (name, amplitude), (lines, heatmap) in zip(captures.items(), axes.T, strict=True):
            lines.plot(amplitude, linewidth=0.3)
            lines.set(title=name, xlabel="Packet", ylabel="Amplitude")
            heatmap.imshow(amplitude, aspect="auto", interpolation="nearest")
            heatmap.set(xlabel="Subcarrier", ylabel="Packet")


def plot_people(people: list[int], amplitudes: np.ndarray, path: Path) -> None:
    """`amplitudes` is [people, capture, packets, subcarriers]."""
    with figure(path, 2, 1, "Each person's IQR amplitudes", size=(11, 3.2)) as axes:
        figures = {"Mean": amplitudes.mean((2, 3)), "Deviation": amplitudes.std((2, 3))}
        for panel, (name, values) in zip(axes, figures.items(), strict=True):
            panel.vlines(people, *values.T, color="grey")
            panel.plot(people, values, "o", markersize=4, label=["A", "B"])
            panel.plot(people, values.mean(1), "r.", label="Their mean")
            panel.set(xlabel="Person", ylabel=name)
        axes[0].legend()


def plot_distances(amplitudes: np.ndarray, path: Path) -> None:
    profiles = amplitudes.mean(2)
    distances = np.abs(profiles[:, None, 0] - profiles[None, :, 1]).sum(-1)
    same = np.eye(len(profiles), dtype=bool)
    with figure(path, title="Capture A against capture B") as axes:
        axes.boxplot(
            [distances[same], distances[~same]], tick_labels=["Same person", "Different people"]
        )
        axes.set(ylabel="Manhattan distance of mean amplitudes")


def main(arguments: list[str]) -> None:
    flags = Flags(__doc__, Analysis)
    flags.parse(arguments)
    options = flags(Analysis)
    data = DataOptions(dataset="wi_per81", source=options.source, data_dir=options.data_dir)
    captures, table = WiPer81(choose_source(data)[0].options).builder.captures()
    raw = {
        (int(p), c): np.abs(csi.astype(complex))
        for p, c, csi in zip(table.person, table.scene, captures, strict=True)
    }
    people = sorted(person for person, capture in raw if capture == "a" and (person, "b") in raw)
    if options.person not in people:
        raise InputError(f"--person={options.person} does not have both captures")
    cleaned = np.array(
        [[remove_outliers(raw[person, c], "iqr") for c in "ab"] for person in people]
    )

    out, first, who = Path(options.out), raw[options.person, "a"], f"Person {options.person}"
    out.mkdir(parents=True, exist_ok=True)
    rules = {"raw": first} | {rule: remove_outliers(first, rule) for rule in RULES}
    plot_captures(rules, out / "outlier_rules.png", f"{who}, capture A, after each outlier rule")
    both = dict(zip("AB", cleaned[people.index(options.person)], strict=True))
    plot_captures(both, out / "a_beside_b.png", f"{who}, both captures, after the IQR rule")
    plot_people(people, cleaned, out / "people.png")
    plot_distances(cleaned, out / "distances.png")
    print(f"Four figures are in {out}")


if __name__ == "__main__":
    run(main, "wiper81_analysis")
