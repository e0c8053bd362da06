"""`prepare`, `train` and `evaluate`."""

import dataclasses
import logging
import os
import sys
from pathlib import Path
from typing import Any

import jax

from simid_jax import devices, runs
from simid_jax.cli.flags import Flags
from simid_jax.cli.options import Pictures, Run, required
from simid_jax.errors import InputError
from simid_jax.options import (
    ClusterOptions,
    DataOptions,
    EvaluationOptions,
    RuntimeOptions,
    TrainOptions,
)
from simid_jax.report.summary import summary
from simid_jax.runs import sources

Answer = tuple[Any, str] | None


def start_devices(flags: Flags) -> None:
    devices.use_compilation_cache()
    devices.join_cluster(flags(ClusterOptions))
    if jax.process_count() > 1:  # The CPU collectives library prints on standard output.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    if not devices.is_lead():
        logging.disable(logging.WARNING)


def prepare(flags: Flags, files: list[str]) -> Answer:
    options, png_tree = flags(DataOptions), flags(Pictures).png_tree
    if png_tree:
        if options.dataset != "wi_per81" or options.builder_config not in (None, "heatmaps"):
            raise InputError("--png_tree takes --dataset=wi_per81 and its heatmaps config")
        options = dataclasses.replace(options, builder_config="heatmaps")
    builder = sources.prepare(options)
    if png_tree:
        builder.write_png_tree(Path(png_tree))
    splits = {name: split.num_examples for name, split in builder.info.splits.items()}
    document = {
        "dataset": builder.name,
        "simulated": builder.name == "simulated",
        "path": str(builder.data_dir),
        "splits": splits,
        "left_out": builder.metadata["left_out"],
    }
    return (
        document,
        f"{sum(splits.values()):,} examples of {builder.name} are in {builder.data_dir}",
    )


def train(flags: Flags, files: list[str]) -> Answer:
    workdir = required("workdir", flags(Run).workdir)
    start_devices(flags)
    options = (
        flags(DataOptions),
        flags(TrainOptions),
        flags(EvaluationOptions),
        flags(RuntimeOptions),
    )
    results = runs.train(workdir, *options)
    return (results, summary(results)) if devices.is_lead() else None


def evaluate(flags: Flags, files: list[str]) -> Answer:
    workdir = required("workdir", flags(Run).workdir)
    start_devices(flags)
    results = runs.evaluate(workdir, flags(DataOptions), flags(EvaluationOptions))
    return (results, summary(results)) if devices.is_lead() else None
