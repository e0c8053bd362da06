"""The training log, as JSON and as TensorBoard events, and the progress bar."""

from typing import Any

from etils import epath
from tensorboardX import SummaryWriter
from tqdm import tqdm

from simid_jax.files import read_json, write_json

_HISTORY = "history.json"


def read_history(directory: epath.Path) -> list[dict[str, Any]]:
    """Entries with `step` and `loss`, and validation ranks where they were measured."""
    path = directory / _HISTORY
    return read_json(path) if path.exists() else []


class TrainingLog:
    """Forgets whatever an earlier attempt logged after `start`."""

    def __init__(
        self, directory: epath.Path, history: list[dict[str, Any]], start: int, steps: int
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._history = [entry for entry in history if entry["step"] <= start]
        self._events = SummaryWriter(str(directory), purge_step=start + 1)
        self._bar = progress_bar("Training", steps, start)

    def record(self, step: int, figures: dict[str, float]) -> None:
        """Adds one entry, whose `figures` include the `loss`."""
        self._history.append({"step": step, **figures})
        for name, value in figures.items():
            self._events.add_scalar(name, value, step)
        self._bar.set_postfix(loss=f"{figures['loss']:.3g}", refresh=False)
        self._bar.update(step - self._bar.n)

    def flush(self) -> None:
        """Writes all entries so far."""
        write_json(self._directory / _HISTORY, self._history)
        self._events.flush()

    def close(self) -> None:
        """Ends the progress bar and the event file."""
        self._bar.close()
        self._events.close()


def progress_bar(task: str, steps: int, start: int = 0, shown: bool = True) -> tqdm:
    """A bar of steps that redraws every two seconds at most."""
    return tqdm(
        desc=task, total=steps, initial=start, unit="step", mininterval=2, disable=not shown
    )
