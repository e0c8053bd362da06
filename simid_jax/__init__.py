"""Identify people from Wi-Fi channel state information.

Names load on first use, so that `simid --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from simid_jax.errors import InputError
from simid_jax.version import __version__

if TYPE_CHECKING:
    from simid_jax.deploy.gallery import Gallery
    from simid_jax.deploy.model import load

__all__ = ["Gallery", "InputError", "__version__", "load"]

_HOMES = {"Gallery": "deploy.gallery", "load": "deploy.model"}
_PARTS = (
    *("signal", "captures", "inputs", "models", "data", "methods"),
    *("evaluation", "identification", "training", "options", "runs"),
)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _PARTS:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
