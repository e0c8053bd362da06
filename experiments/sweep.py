"""What the experiments share: runs over seeds, which are reused and resumed, and their tables."""

import dataclasses
import statistics
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from etils import epath
from flax import nnx

from simid_jax import devices, runs
from simid_jax.cli.flags import Flags
from simid_jax.cli.running import start_devices
from simid_jax.errors import InputError
from simid_jax.files import absolute, write_atomically
from simid_jax.options import (
    ClusterOptions,
    DataOptions,
    EvaluationOptions,
    Options,
    RuntimeOptions,
    TrainOptions,
    option,
)
from simid_jax.report.tables import Rows, markdown, write_csv
from simid_jax.training import choose_recipe


@dataclasses.dataclass(frozen=True)
class SweepOptions(Options):
    workdir: str | None = option("The folder for the runs, tables and figures.")
    seeds: tuple[int, ...] | None = option("A run for each. Default: 0.", least=0)


class Run(NamedTuple):
    path: epath.Path
    results: dict[str, Any]


class Sweep:
    """Parses a script's flags. `training` and `data` hold what the user gave."""

    def __init__(
        self, usage: str, arguments: list[str], *own: type[Options], without: tuple[str, ...] = ()
    ) -> None:
        kinds = (
            SweepOptions,
            DataOptions,
            TrainOptions,
            EvaluationOptions,
            RuntimeOptions,
            ClusterOptions,
        )
        self.flags = Flags(usage, *own, *kinds, without=("seed", *without))
        if extra := self.flags.parse(arguments):
            raise InputError(f"{extra[0]} is not a flag")
        options = self.flags(SweepOptions)
        if not options.workdir:
            raise InputError("--workdir is required")
        self.directory, self.seeds = absolute(options.workdir), options.seeds or (0,)
        self.data, self.training = self.flags(DataOptions), self.flags(TrainOptions)
        start_devices(self.flags)

    def run(self, data: DataOptions, options: TrainOptions, tag: str = "") -> list[Run]:
        """A run's folder is named by what it trains, so tables that need the same run share it."""
        recipe = choose_recipe(options, data.dataset, data.protocol)
        parts = recipe.name, recipe.method, recipe.encoder, recipe.scorer, options.steps, tag
        folder = (
            self.directory
            / str(data.protocol or data.dataset)
            / "-".join(str(p) for p in parts if p)
        )
        rest = self.flags(EvaluationOptions), self.flags(RuntimeOptions)
        paths = {seed: folder / f"seed{seed}" for seed in self.seeds}
        return [
            Run(path, runs.train(path, data, dataclasses.replace(options, seed=seed), *rest))
            for seed, path in paths.items()
        ]

    def publish(self, name: str, caption: str, rows: Rows, show: bool = True) -> None:
        """Writes NAME.md and NAME.csv, and prints the first."""
        if not devices.is_lead():
            return
        text = f"{caption} Seeds: {', '.join(map(str, self.seeds))}.\n\n{markdown(rows)}\n"
        write_atomically(self.directory / f"{name}.md", text.encode())
        write_csv(self.directory / f"{name}.csv", rows)
        if show:
            print(text)


def data_name(results: dict[str, Any]) -> str:
    return "SIMULATED data" if results["simulated"] else str(results["dataset"])


def parameter_count(module: nnx.Module) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(module, nnx.Param)))


def warm_seconds(call: Callable[[], object], repeats: int) -> float:
    call()
    return statistics.median(timeit.repeat(call, number=1, repeat=repeats))
