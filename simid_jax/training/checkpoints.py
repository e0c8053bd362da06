"""Orbax checkpoints, one folder for each step. They hold host arrays, so any topology restores them."""

import logging
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as orbax

from simid_jax import devices
from simid_jax.errors import InputError

_KEPT = 2

_log = logging.getLogger(__name__)


def _named_leaves(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="-"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _checksum(leaves: Iterable[np.ndarray]) -> np.ndarray:
    """Orbax notices a missing file, but not every changed byte."""
    total = 0
    for leaf in leaves:
        total = zlib.crc32(np.ascontiguousarray(leaf).data, total)
    return np.array(total, np.uint32)


class Checkpoints:
    """Saves and restores any pytree of arrays, and keeps the newest two."""

    def __init__(self, directory: epath.Path) -> None:
        self.directory = directory

    def steps(self) -> list[int]:
        """Newest first. A save in progress has a suffix, and is not listed."""
        names = [path.name for path in self.directory.iterdir()] if self.directory.exists() else []
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def save(self, step: int, tree: Any) -> None:
        """Older checkpoints go only once the new one is whole."""
        leaves = _named_leaves(tree)
        path = self.directory / str(step)
        try:
            orbax.save(path, leaves | {"checksum": _checksum(leaves.values())}, overwrite=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            cause = "the disk is full" if "No space left" in str(error) else _first_line(error)
            raise OSError(f"cannot save {path}: {cause}. Earlier checkpoints are intact") from error
        if devices.is_lead():
            kept = [str(earlier) for earlier in self.steps() if earlier <= step][:_KEPT]
            for old in self.directory.iterdir():
                if old.name not in kept and old.name[0].isdecimal():
                    old.rmtree()
        devices.largest(0)

    def restore(self, like: Any) -> tuple[int, Any] | None:
        """The newest checkpoint that is whole, in the structure of `like`."""
        names, steps = list(_named_leaves(like)), self.steps()
        for step in steps:
            path = self.directory / str(step)
            try:
                stored = orbax.load(path)
                leaves = [stored[name] for name in names]
                if _checksum(leaves) != stored["checksum"]:
                    raise ValueError("its checksum is wrong")
            except Exception as error:  # Damage surfaces as any type that Orbax's parts raise.
                _log.warning("Checkpoint %s is damaged (%s).", path, _first_line(error))
                continue
            return step, jax.tree.unflatten(jax.tree.structure(like), leaves)
        if steps:
            raise InputError(
                f"every checkpoint in {self.directory} is damaged; remove it to restart"
            )
        return None


def _first_line(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:160]
