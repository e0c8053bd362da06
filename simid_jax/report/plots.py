"""Figures for one run, and the few helpers that all figures share."""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from simid_jax.errors import InputError
from simid_jax.files import write_atomically
from simid_jax.options import FIGURE_FORMATS

_MOST_NAMED_PEOPLE = 45
_MOST_DRAWN_SAMPLES = 2000
_MOST_TIMELINES = 12


def figure_format(path: epath.PathLike) -> str:
    """A path's extension, if figures can be written in that format."""
    if (extension := epath.Path(path).suffix.casefold().removeprefix(".")) not in FIGURE_FORMATS:
        raise InputError(f"--out={path} must end in one of: .{', .'.join(FIGURE_FORMATS)}")
    return extension


@contextlib.contextmanager
def figure(
    path: epath.PathLike,
    rows: int = 1,
    columns: int = 1,
    title: str = "",
    size: tuple[float, float] = (5.4, 3.8),
) -> Iterator[Any]:
    """Yields the axes, each of `size` inches, and saves them as the path's extension says."""
    import matplotlib
    from matplotlib.figure import Figure

    # A dollar sign in a person's name is text, not a formula.
    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        canvas = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        canvas.suptitle(title, fontsize="medium")
        yield canvas.subplots(rows, columns)
        content = io.BytesIO()
        canvas.savefig(content, format=figure_format(path), dpi=110)
    write_atomically(path, content.getvalue())


def plot_loss(history: Sequence[dict[str, Any]], path: epath.PathLike, simulated: bool) -> None:
    with figure(path, title="Training loss" + " (simulated data)" * simulated) as axes:
        axes.plot([entry["step"] for entry in history], [entry["loss"] for entry in history])
        axes.set(xlabel="Step", ylabel="Loss", ylim=(0, None))


def plot_results(results: Mapping[str, Any], confusion: np.ndarray, directory: epath.Path) -> None:
    """`confusion` belongs to the first shot count."""
    title = f"{results['encoder']} on {results['dataset']} data"
    title += ", tested in training mode" * results["test_in_training_mode"]
    entries = sorted(results["few_shot"], key=lambda entry: entry["shots"])
    shots = [entry["shots"] for entry in entries]

    def percent(name: str) -> np.ndarray:
        return 100 * np.array([entry[name] for entry in entries])

    with figure(directory / "accuracy.png", title=title) as axes:
        axes.plot(shots, percent("accuracy"), "o-", label="Model, with 95% interval")
        axes.fill_between(shots, *percent("ci95").T, alpha=0.2)
        axes.plot(shots, percent("static_control"), "s--", label="Static control")
        axes.plot(shots, percent("chance"), ":", color="grey", label="Chance")
        axes.set(xlabel="Shots", ylabel="Accuracy (%)", ylim=(0, 101), xticks=shots)
        axes.legend()

    first = f"{title}, {results['few_shot'][0]['shots']}-shot"
    with figure(directory / "confusion.png", title=first, size=(6, 5.2)) as axes:
        shares = confusion / np.maximum(confusion.sum(1, keepdims=True), 1)
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.figure.colorbar(image, label="Share of the person's queries")
        axes.set(xlabel="Predicted person", ylabel="True person")
        if len(people := results["test_people"]) <= _MOST_NAMED_PEOPLE:
            names = [name[:20] for name in people]
            axes.set_xticks(range(len(people)), names, rotation=90, fontsize="x-small")
            axes.set_yticks(range(len(people)), names, fontsize="x-small")

    if "retrieval" in results:
        plot_cmc({results["encoder"]: results["retrieval"]["cmc"]}, directory / "cmc.png", title)


def plot_cmc(curves: dict[str, Sequence[float]], path: epath.PathLike, title: str) -> None:
    with figure(path, title=title) as axes:
        for name, curve in curves.items():
            axes.plot(range(1, len(curve) + 1), 100 * np.array(curve), "o-", label=name)
        axes.set(xlabel="Rank", ylabel="Probes matched (%)", xticks=range(1, 11))
        axes.legend(fontsize="small")


def plot_timelines(
    timelines: Mapping[str, Sequence[tuple[float, float, str | None, float]]], path: epath.PathLike
) -> None:
    """A panel for each of the first few files, with a row of bars for each person in it."""
    shown = list(timelines.items())[:_MOST_TIMELINES]
    with figure(path, rows=len(shown), title="Who was there when", size=(8, 2.8)) as panels:
        for axes, (file, visits) in zip(np.atleast_1d(panels), shown, strict=True):
            people = list(dict.fromkeys(person for _, _, person, _ in visits))
            for row, person in enumerate(people):
                spans = [(start, end - start) for start, end, own, _ in visits if own == person]
                axes.broken_barh(spans, (row - 0.35, 0.7), color=f"C{row}" if person else "grey")
            axes.set_yticks(range(len(people)), [(name or "(unknown)")[:30] for name in people])
            axes.set(title=file, xlabel="Seconds", ylim=(len(people) - 0.5, -0.5), xlim=(0, None))


def plot_capture(amplitude: np.ndarray, path: epath.PathLike, title: str) -> None:
    """[samples, channels] as an image, and the mean and deviation of each channel."""
    step = -(-len(amplitude) // _MOST_DRAWN_SAMPLES)
    with figure(path, columns=2, title=title) as (left, right):
        extent = (-0.5, len(amplitude) - 0.5, -0.5, amplitude.shape[1] - 0.5)
        image = left.imshow(amplitude[::step].T, aspect="auto", origin="lower", extent=extent)
        left.figure.colorbar(image, label="Amplitude")
        left.set(xlabel="Sample", ylabel="Channel")
        mean, deviation = amplitude.mean(0), amplitude.std(0)
        right.plot(mean)
        right.fill_between(range(len(mean)), mean - deviation, mean + deviation, alpha=0.3)
        right.set(xlabel="Channel", ylabel="Amplitude, mean and deviation")
