"""Finds the command, parses its flags, and prints its answer."""

import importlib
import json
from typing import NamedTuple, NoReturn

import simid_jax
from simid_jax.cli import options as own
from simid_jax.cli.flags import Flags, run
from simid_jax.errors import InputError
from simid_jax.options import (
    CaptureOptions,
    ClusterOptions,
    DataOptions,
    EvaluationOptions,
    Options,
    RuntimeOptions,
    TrainOptions,
)


class Command(NamedTuple):
    summary: str
    function: str
    """A function of the flags and the files that returns a JSON document and its text."""
    options: tuple[type[Options], ...]
    files: str = ""


_GALLERY = own.Run, own.GalleryFile
COMMANDS = {
    "prepare": Command(
        "Build a TFDS data set. `train` does it when needed.",
        "running.prepare",
        (DataOptions, own.Pictures),
    ),
    "train": Command(
        "Train or resume, then evaluate.",
        "running.train",
        (own.Run, DataOptions, TrainOptions, EvaluationOptions, RuntimeOptions, ClusterOptions),
    ),
    "evaluate": Command(
        "Test a run on its own data, or on other data.",
        "running.evaluate",
        (own.Run, DataOptions, EvaluationOptions, ClusterOptions),
    ),
    "inspect": Command(
        "Say what a capture holds, and plot it to --out (default: NAME.png here).",
        "inspecting.inspect",
        (CaptureOptions, own.Destination),
        "FILE",
    ),
    "embed": Command(
        "Write one embedding for each file to a .npy file.",
        "using.embed",
        (own.Run, own.Destination, CaptureOptions),
        "FILE...",
    ),
    "enroll": Command(
        "Add a person to a gallery, or more recordings of one.",
        "using.enroll",
        (*_GALLERY, own.Person, CaptureOptions),
        "FILE...",
    ),
    "identify": Command(
        "Name the person in each file, or answer unknown.",
        "using.identify",
        (*_GALLERY, own.Decision, CaptureOptions),
        "FILE...",
    ),
    "list": Command("List the people in a gallery.", "using.list_people", _GALLERY),
    "remove": Command("Remove a person from a gallery.", "using.remove", (*_GALLERY, own.Person)),
    "import": Command(
        "Turn either paper's PyTorch checkpoint into a run.",
        "using.import_checkpoint",
        (own.Checkpoint, own.Run),
    ),
    "export": Command(
        "Write a model as StableHLO or safetensors.",
        "using.export",
        (own.Run, own.Format, own.Destination),
    ),
}


def _overview() -> str:
    rows = [f"  {name:9} {command.summary}" for name, command in COMMANDS.items()]
    title = f"simid {simid_jax.__version__}: identify people from Wi-Fi channel state information."
    return "\n".join([title, "", *rows, "", "`simid COMMAND --help` lists a command's flags."])


def dispatch(arguments: list[str]) -> None:
    name = next((word for word in arguments if word in COMMANDS), None)
    if name is None:
        if word := next((word for word in arguments if word != "help" and word[:1] != "-"), None):
            raise InputError(f"{word} is not one of: {', '.join(COMMANDS)}")
        print(_overview())
        return
    command, at = COMMANDS[name], arguments.index(name)
    usage = f"simid {name} [flags] {command.files}\n\n{command.summary}"
    flags = Flags(usage, *command.options, own.Output)
    files = flags.parse(arguments[:at] + arguments[at + 1 :])
    if bool(files) != bool(command.files) or (command.files == "FILE" and len(files) > 1):
        raise InputError(
            f"{name} takes {command.files or 'only flags'}, not {' '.join(files) or 'nothing'}"
        )
    for kind in command.options:
        flags(kind)  # Refuses bad values before the slow imports.
    module, function = command.function.split(".")
    answer = getattr(importlib.import_module(f"simid_jax.cli.{module}"), function)(flags, files)
    if answer:
        document, text = answer
        print(json.dumps(document, indent=1) if flags(own.Output).json else text)


def main() -> NoReturn:
    run(dispatch)
