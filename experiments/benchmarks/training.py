"""One training step at XRF55's shape: 20 people x 4 shots + 128 queries, each 270 x 1000."""

import functools
import random
import tempfile
import time
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.sheet import TORCH_DEVICE, Measurement, Sheet, fastest
from benchmarks.torch_simid import SimID, as_cuda_graph, autocast, tune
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
    plan = plan_training(options, {"recipe": {"sampling.ways": None, "full_rate": folded}})
    table = Table.of(np.arange(WAYS).repeat(TAKES))
    config, recipe = fit_to_data(
        plan, table, signals.shape[1:], full_length=XRF55.length, step=XRF55.step
    )
    trainer = Trainer(build(config, recipe), recipe, signals, table)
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


def _on_device(
    sheet: Sheet, work: str, signals: np.ndarray, side: str, dtype: str, flat: bool, compiled: bool
) -> Measurement:
    """Data on the device in the type that it computes in, and a fused optimiser."""
    data = torch.from_numpy(signals).to(TORCH_DEVICE, getattr(torch, dtype))
    data = data if flat else data.transpose(1, 2).contiguous()
    model, graphed = SimID(XRF55.channels, flat), compiled and TORCH_DEVICE.type == "cuda"
    optimiser = torch.optim.Adam(model.parameters(), fused=True, capturable=graphed)
    first = TAKES * torch.arange(WAYS, device=TORCH_DEVICE)[:, None]

    def loss_of(rows: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with autocast(dtype):
            return model.loss(data[rows], labels, WAYS, SHOTS)

    objective = torch.compile(loss_of, dynamic=False) if compiled else loss_of

    def step() -> None:
        rows = first + torch.rand(WAYS, TAKES, device=TORCH_DEVICE).argsort(1)
        spare = rows[:, SHOTS:].flatten()
        queries = spare[torch.rand(len(spare), device=TORCH_DEVICE).topk(QUERIES).indices]
        optimiser.zero_grad()
        objective(torch.cat([rows[:, :SHOTS].flatten(), queries]), queries // TAKES).backward()
        optimiser.step()

    steps, flops = 1 if devices.on_cpu() else 20, _FULL_RATE_FLOPS * signals.shape[1] / XRF55.length

    def measure(side: str, one: Callable[[], object]) -> Measurement:
        return sheet.measure(work, side, lambda: [one() for _ in range(steps)], steps, flops)

    launched = measure(side, step)
    return (
        fastest([launched, measure(f"{side}, CUDA graph", as_cuda_graph(step))])
        if graphed
        else launched
    )


def training_step(sheet: Sheet) -> None:
    full = amplitudes(WAYS * TAKES)
    eighth = np.ascontiguousarray(full[:, kept_samples(XRF55.length, XRF55.step)])

    work = "Training step"
    published = _as_published(sheet, work, full)
    theirs = tune(functools.partial(_on_device, sheet, work, full))
    plain = _ours(sheet, work, "Plain stem", full, _PAPER)
    folded = _ours(sheet, work, "Recipe paper", eighth, _PAPER, folded=True)
    _compare_same_network(sheet, theirs, plain)
    _compare_same_network(sheet, theirs, folded, "our stem works at 1/8 rate")
    sheet.compare(published, folded, "our stem works at 1/8 rate")
    fast = _ours(sheet, work, "Recipe fast", eighth, TrainOptions())
    for other in (published, theirs["float32"], theirs["tuned"]):
        sheet.compare(other, fast, "a smaller network at 1/8 rate")


def step_at_one_eighth(sheet: Sheet) -> None:
    work, eighth = "Training step at 1/8 rate", amplitudes(WAYS * TAKES, XRF55.shape[0])
    theirs = tune(functools.partial(_on_device, sheet, work, eighth))
    _compare_same_network(sheet, theirs, _ours(sheet, work, "SE-ResNet10", eighth, _PAPER))


def _compare_same_network(
    sheet: Sheet, theirs: dict[str, Measurement], ours: Measurement, difference: str = ""
) -> None:
    names = ("float32", "best float32", "tuned") if "float32" in ours.side else ("eager", "tuned")
    for other in {theirs[name].side: theirs[name] for name in names}.values():
        other_type = ("bfloat16" in other.side) != ("bfloat16" in ours.side)
        notes = [difference, "one side multiplies in bfloat16" if other_type else ""]
        sheet.compare(other, ours, "; ".join(filter(None, notes)))


def whole_run(sheet: Sheet) -> None:
    """The paper's 20,000 steps through `runs.train`: compiling, checkpoints and the test included."""
    table = Table.of(
        np.arange(30).repeat(4 * TAKES), action=np.tile(np.arange(4).repeat(TAKES), 30)
    )
    signals, trains = amplitudes(len(table), XRF55.shape[0]), table.person.astype(int) < WAYS
    data = runs.Data(Split(table[trains], table[~trains]), signals.__getitem__, XRF55)
    with tempfile.TemporaryDirectory() as workdir:
        started = time.perf_counter()
        runs.train(workdir, data, TrainOptions(recipe="paper"))
        seconds = time.perf_counter() - started
    sheet.add(Measurement("A whole run of 20,000 steps", "Recipe paper", seconds, 0, 0, None))
