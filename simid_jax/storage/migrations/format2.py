"""Runs of format 2, as format 3 has them. Their files are left as they are until one is written."""

from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from simid_jax.runtime.files import read_json

ADDED: dict[str, dict[str, Any]] = {
    "preprocessing": {
        "whole_packets": False,
        "reads_as_0_2": True,
        "links": 1,
        "spectrogram_from": None,
        "holds": "channels",
    },
    "shapes": {
        "spectrogram_bins": 0,
        "frame_rate": None,
        "across_sessions": False,
        "is_household": False,
    },
    "reading": {"columns": None},
}
"""The settings that format 3 added, with the values under which older runs work as they did.

A key is a section of `config.json`, or a part such as `encoder:two_stream`. The values must never
follow a change of the defaults.
"""


def config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The content of `config.json`."""
    migrated = {name: section(name, content) for name, content in stored.items()}
    if "dataset" in stored["data"]:  # Its split did not read sessions' names as dates.
        migrated["data"] = {"session_order": "names"} | migrated["data"]
    return migrated | {"code": [], "test": None, "descends_from_0_2": True}


def test_options(results: epath.Path) -> dict[str, Any] | None:
    """The flags of a run's test, which only its `results.json` recorded."""
    return read_json(results).get("test_options") if results.exists() else None


def sweep_request(
    root: epath.Path, sweep: Mapping[str, Any], folder_name: Callable[[Any], str]
) -> dict[str, Any]:
    """A sweep stored no `request.json`. Its runs tell the data and the test, but no other flag."""
    runs, flags, on_arrays = sweep["runs"], dict[str, Any](), False
    for run in runs:
        folder = root / folder_name(run["settings"]) / f"seed{run['seed']}"
        if test := test_options(folder / "results.json"):
            data = config(read_json(folder / "config.json"))["data"]
            on_arrays = "dataset" not in data
            flags = test if on_arrays else data | test
            break
    varied = set.intersection(
        *({name.rpartition(".")[2] for name in run["settings"]} for run in runs)
    )
    return {
        "choices": {flag: value for flag, value in flags.items() if flag not in varied},
        "on_arrays": on_arrays,
        "seeds": list(dict.fromkeys(run["seed"] for run in runs)),
        "settings": [run["settings"] for run in runs],
        "folds": None,
    }


def section(name: str, content: Any) -> Any:
    """One entry of `config.json`."""
    added = _added_to(name, content)
    return added | content if added else content


def as_it_was(sections: Mapping[str, Any]) -> dict[str, Any]:
    """Without what `config` adds, so that a model's identity does not change with the format."""

    def earlier(name: str, content: Any) -> Any:
        if not (added := _added_to(name, content)):
            return content
        return {k: v for k, v in content.items() if k not in added or v != added[k]}

    return {name: earlier(name, content) for name, content in sections.items()}


def _added_to(name: str, content: Any) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        return {}
    return ADDED.get(name, {}) | ADDED.get(f"{name}:{content.get('name')}", {})
