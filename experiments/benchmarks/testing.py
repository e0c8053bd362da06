"""Embedding, episodes, a whole row of SimID's Table 4, and one prediction."""

import functools
import random
import tempfile
from collections.abc import Callable

import numpy as np
import torch

from benchmarks.models import as_trained, untrained
from benchmarks.sheet import TORCH_DEVICE, Measurement, Sheet
from benchmarks.steps import TAKES
from benchmarks.torch_simid import SimID
from benchmarks.training import amplitudes
from benchmarks.tuning import Variant, tune
from simid_jax import Gallery, devices
from simid_jax.data import Table
from simid_jax.evaluation import Embedder, classify, evaluate_few_shot
from simid_jax.evaluation.few_shot import DEFAULT_SHOTS
from simid_jax.inputs.preprocessing import XRF55
from simid_jax.options import CaptureOptions

WAYS, ACTIONS, FEATURES, EPISODES = 10, 48, 512, 5000
_ENROLLED = 1000
_SIMID_ENCODERS = ("se_resnet10", "se_resnet18", "resnet10", "densenet121")


def _test_table() -> Table:
    """The test side of the CP split: 9,600 recordings."""
    action, person, _ = np.indices((ACTIONS, WAYS, TAKES)).reshape(3, -1)
    return Table.of(person, action=action)


def _published_episode(sheet: Sheet, work: str, shots: int) -> Measurement:
    """Stacks the support set and one query on the host, and embeds them all."""
    recordings = list(torch.from_numpy(amplitudes(WAYS * 11)).transpose(1, 2).contiguous())
    model = SimID(XRF55.channels).eval()

    @torch.no_grad()
    def episode() -> int:
        batch = torch.stack(random.sample(recordings, WAYS * shots + 1)).to(TORCH_DEVICE)
        return int(model(batch, WAYS, shots).argmax())

    return sheet.measure(work, f"PyTorch as published, {shots}-shot", episode)


def embedding(sheet: Sheet) -> None:
    """Both sides start from float32 arrays on the host, and end there."""
    work, size = "Embedding one recording", 16 if devices.on_cpu() else 128
    full = amplitudes(8 * size)

    def theirs(variant: Variant) -> Callable[[], torch.Tensor]:
        flat = variant.channels_last
        model, data = SimID(XRF55.channels, flat).eval(), torch.from_numpy(full)
        batches = (data if flat else data.transpose(1, 2).contiguous()).split(size)
        embed = variant.compile(model.embed)

        def embed_all() -> torch.Tensor:
            with torch.no_grad(), variant.autocast():
                return torch.cat([embed(batch.to(TORCH_DEVICE)) for batch in batches]).cpu()

        return embed_all

    best = tune(sheet, work, theirs, units=len(full))
    eighth = np.ascontiguousarray(full[:, : XRF55.shape[0]])
    for side, model, signals, difference in (
        ("Plain stem", untrained("se_resnet10"), full, ""),
        ("Recipe paper", untrained("se_resnet10"), eighth, "our stem works at 1/8 rate"),
        (
            "Recipe fast",
            untrained("two_stream", full_rate=False),
            eighth,
            "another encoder at 1/8 rate",
        ),
    ):
        call = functools.partial(Embedder(model), signals)
        ours = sheet.measure(work, f"{side}, float32", call, len(signals))
        best.compare(sheet, ours, difference)


def episodes(sheet: Sheet) -> None:
    """Our time includes building the table of distances and counting each person's errors."""
    table = _test_table()
    embeddings = np.random.default_rng(0).standard_normal((len(table), FEATURES), np.float32)
    budget = 2**22 if devices.on_cpu() else 2**27

    def theirs(shots: int, size: int, variant: Variant) -> Callable[[], int]:
        stored = torch.from_numpy(embeddings).to(TORCH_DEVICE, getattr(torch, variant.dtype))
        ways, each = (
            torch.arange(WAYS, device=TORCH_DEVICE),
            torch.arange(size, device=TORCH_DEVICE),
        )

        def score(support: torch.Tensor, query: torch.Tensor) -> torch.Tensor:
            return (stored[support].mean(2) - stored[query][:, None]).square().sum(2).argmin(1)

        predict = variant.compile(score)

        def batch() -> torch.Tensor:
            action = torch.randint(ACTIONS, (size, 1), device=TORCH_DEVICE)
            label = torch.randint(WAYS, (size,), device=TORCH_DEVICE)
            first = (action * WAYS + ways) * TAKES
            if shots == 1:  # Needs no shuffle.
                take = torch.randint(TAKES, (size, WAYS, 1), device=TORCH_DEVICE)
                other = take[each, label, 0] + torch.randint(1, TAKES, (size,), device=TORCH_DEVICE)
            else:
                take = torch.rand(size, WAYS, TAKES, device=TORCH_DEVICE).topk(shots + 1).indices
                take, other = take[..., :shots], take[each, label, shots]
            return (
                predict(first[..., None] + take, first[each, label] + other % TAKES) == label
            ).sum()

        return lambda: int(sum(batch() for _ in range(8)))

    for shots in (1, 10):
        work, count = f"Episode on stored embeddings, {shots}-shot", budget // shots
        size = (2**11 if devices.on_cpu() else 2**18) // shots
        prepare = functools.partial(theirs, shots, size)
        tuned = tune(sheet, work, prepare, units=8 * size, layouts=(False,))
        call = functools.partial(
            evaluate_few_shot, embeddings, table, shots=[shots], episodes=count
        )
        ours = sheet.measure(work, "Ours, float32", call, count)
        sheet.compare(tuned.best, ours, "we look distances up in a table")


def table_row(sheet: Sheet) -> None:
    """9,600 recordings, six shot counts, 5,000 episodes each. Theirs is scaled up from a sample."""
    work, table = "A row of Table 4", _test_table()
    each = [_published_episode(sheet, "Episode from recordings", shots) for shots in DEFAULT_SHOTS]
    seconds = EPISODES * sum(measurement.seconds for measurement in each)
    published = sheet.add(Measurement(work, "PyTorch as published, scaled up", seconds, 0, 0, None))
    signals = amplitudes(len(table), XRF55.shape[0])

    def row(embedder: Embedder) -> object:
        return evaluate_few_shot(embedder(signals), table, shots=DEFAULT_SHOTS, episodes=EPISODES)

    for side, model in (
        ("Recipe paper", untrained("se_resnet10")),
        ("Recipe fast", untrained("two_stream", False)),
    ):
        ours = sheet.measure(work, side, functools.partial(row, Embedder(model)))
        sheet.compare(published, ours, "we embed each recording once")


def prediction(sheet: Sheet) -> None:
    """The latency of Table 5, and of an identification against a large gallery."""
    work, signals = "One prediction, 10 ways", amplitudes(WAYS + 1)
    published = _published_episode(sheet, work, shots=1)

    def predict(embedder: Embedder) -> object:
        embeddings = embedder(signals)
        return classify(embeddings[WAYS:], embeddings[:WAYS, None])

    for encoder in _SIMID_ENCODERS:
        call = functools.partial(predict, Embedder(untrained(encoder)))
        ours = sheet.measure(work, f"{encoder}, support embedded too", call)
        if encoder == "se_resnet10":
            sheet.compare(published, ours)

    reading = CaptureOptions(sample_rate=XRF55.sample_rate)
    raw = np.random.default_rng(0).random((XRF55.length, XRF55.channels))
    for side, module in (
        ("Recipe paper", untrained("se_resnet10")),
        ("Recipe fast", untrained("two_stream", False)),
    ):
        with tempfile.TemporaryDirectory() as directory:
            gallery = Gallery(as_trained(module), f"{directory}/gallery")
            people = np.random.default_rng(0).random((_ENROLLED, 1, module.features))
            gallery.enroll_embeddings({str(name): rows for name, rows in enumerate(people)})
            identify = functools.partial(gallery.identify, [raw], reading, closed_set=True)
            ours = sheet.measure(
                "One identification, 1,000 people, filter included", side, identify
            )
        sheet.compare(published, ours, "they have 10 people, whom they embed for every query")
