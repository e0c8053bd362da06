"""One training step at XRF55's shape: 20 people x 4 shots + 128 queries, each 270 x 1000."""

import functools
import random
import tempfile
import time
from collections.abc import Callable

import jax
import numpy as np
import torch

from benchmarks.sheet import TORCH_DEVICE, Measurement, Sheet
from benchmarks.torch_simid import SimID
from benchmarks.tuning import Tuned, Variant, tune
from simid_jax import devices, runs
from simid_jax.catalogue import build
from simid_jax.data import Split, Table
from simid_jax.inputs.preprocessing import XRF55
from simid_jax.options import TrainOptions
from simid_jax.signal import kept_samples
from simid_jax.training import Trainer, fit_to_data, plan_training

WAYS, SHOTS, QUERIES, TAKES = 20, 4, 128, 20
# Forward and backward through the convolutions. The stem needs no gradient for its input.
_FULL_RATE_FLOPS = 227e9
_PAPER = TrainOptions(recipe="paper")


def amplitudes(count: int, length: int = XRF55.length) -> np.ndarray:
    return 20 + np.random.default_rng(0).random((count, length, XRF55.channels), np.float32)


def measure_trainer(
    sheet: Sheet, work: str, side: str, trainer: Trainer, steps: int, flops: float | None = None
) -> Measurement:
    measurement = sheet.measure(work, side, lambda: trainer.advance(steps), steps, flops)
    if not devices.on_cpu():
        measurement.peak_bytes = trainer.working_bytes()
    return measurement


def _ours(
    sheet: Sheet,
    work: str,
    side: str,
    signals: np.ndarray,
    options: TrainOptions,
    folded: bool = False,
) -> Measurement:
    sizes = {"sampling.ways": None, "sampling.shots": SHOTS, "sampling.queries": QUERIES}
    plan = plan_training(options, {"recipe": {**sizes, "full_rate": folded}})
    table = Table.of(np.arange(WAYS).repeat(TAKES))
    config, recipe = fit_to_data(
        plan, table, signals.shape[1:], full_length=XRF55.length, step=XRF55.step
    )
    trainer = Trainer(build(config, recipe), recipe, signals, table)
    batch = jax.eval_shape(trainer.step.sample, np.int32(0), np.int32(0))
    assert len(batch.rows) == WAYS * SHOTS + QUERIES, "both sides must embed as many recordings"
    plain = recipe.name == "paper" and not folded
    flops = _FULL_RATE_FLOPS * signals.shape[1] / XRF55.length if plain else None
    steps = (5 if signals.shape[1] == XRF55.length or folded else 20) if devices.on_cpu() else 200
    return measure_trainer(sheet, work, f"{side}, {recipe.precision}", trainer, steps, flops)


def _as_published(sheet: Sheet, work: str, signals: np.ndarray) -> Measurement:
    """float32, with each batch stacked on the host and the loss read back at every step."""
    recordings = list(torch.from_numpy(signals).transpose(1, 2).contiguous())
    people = [recordings[start : start + TAKES] for start in range(0, len(recordings), TAKES)]
    model = SimID(XRF55.channels)
    optimiser = torch.optim.Adam(model.parameters())

    def step() -> None:
        shuffled = [random.sample(takes, TAKES) for takes in people]
        labels = random.choices(range(WAYS), k=QUERIES)
        support = torch.stack([take for takes in shuffled for take in takes[:SHOTS]])
        queries = torch.stack([random.choice(shuffled[label][SHOTS:]) for label in labels])
        batch = torch.cat([support.to(TORCH_DEVICE), queries.to(TORCH_DEVICE)])
        loss = model.loss(batch, torch.tensor(labels, device=TORCH_DEVICE), WAYS, SHOTS)
        loss.item()
        loss.backward()
        optimiser.step()

    return sheet.measure(work, "PyTorch as published", step, flops=_FULL_RATE_FLOPS)


def _on_device(signals: np.ndarray, variant: Variant) -> Callable[[], None]:
    """Data on the device in the type that it computes in, and a fused optimiser."""
    data = torch.from_numpy(signals).to(TORCH_DEVICE, getattr(torch, variant.dtype))
    data = data if variant.channels_last else data.transpose(1, 2).contiguous()
    model = SimID(XRF55.channels, variant.channels_last)
    optimiser = variant.adam(model)
    first = TAKES * torch.arange(WAYS, device=TORCH_DEVICE)[:, None]

    def loss_of(rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with variant.autocast():
            return model.loss(data[rows], labels, WAYS, SHOTS)

    objective = variant.compile(loss_of)

    def step() -> None:
        rows = first + torch.rand(WAYS, TAKES, device=TORCH_DEVICE).argsort(1)
        spare = rows[:, SHOTS:].flatten()
        queries = spare[torch.rand(len(spare), device=TORCH_DEVICE).topk(QUERIES).indices]
        optimiser.zero_grad()
        objective(torch.cat([rows[:, :SHOTS].flatten(), queries]), queries // TAKES).backward()
        optimiser.step()

    return step


def _theirs(sheet: Sheet, work: str, signals: np.ndarray) -> Tuned:
    flops = _FULL_RATE_FLOPS * signals.shape[1] / XRF55.length
    return tune(sheet, work, functools.partial(_on_device, signals), flops=flops, is_step=True)


def training_step(sheet: Sheet) -> None:
    full = amplitudes(WAYS * TAKES)
    eighth = np.ascontiguousarray(full[:, kept_samples(XRF55.length, XRF55.step)])

    work = "Training step"
    published = _as_published(sheet, work, full)
    theirs = _theirs(sheet, work, full)
    plain = _ours(sheet, work, "Plain stem", full, _PAPER)
    folded = _ours(sheet, work, "Recipe paper", eighth, _PAPER, folded=True)
    theirs.compare(sheet, plain)
    theirs.compare(sheet, folded, "our stem works at 1/8 rate")
    sheet.compare(published, folded, "our stem works at 1/8 rate")
    fast = _ours(sheet, work, "Recipe fast", eighth, TrainOptions())
    theirs.compare(sheet, fast, "a smaller network at 1/8 rate")
    sheet.compare(published, fast, "a smaller network at 1/8 rate")


def step_at_one_eighth(sheet: Sheet) -> None:
    work, eighth = "Training step at 1/8 rate", amplitudes(WAYS * TAKES, XRF55.shape[0])
    theirs = _theirs(sheet, work, eighth)
    theirs.compare(sheet, _ours(sheet, work, "SE-ResNet10", eighth, _PAPER))


def whole_run(sheet: Sheet) -> None:
    """The paper's 20,000 steps through `runs.train`: filtering, compiling and the test included."""
    table = Table.of(
        np.arange(30).repeat(4 * TAKES), action=np.tile(np.arange(4).repeat(TAKES), 30)
    )
    signals, trains = amplitudes(len(table)), table.person.astype(int) < WAYS
    data = runs.Data.from_arrays(signals, Split(table[trains], table[~trains]), XRF55.sample_rate)
    with tempfile.TemporaryDirectory() as workdir:
        started = time.perf_counter()
        runs.train(workdir, data, TrainOptions(recipe="paper"))
        seconds = time.perf_counter() - started
    sheet.add(Measurement("A whole run of 20,000 steps", "Recipe paper", seconds, 0, 0, None))
