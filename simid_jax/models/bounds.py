"""The range of a config's field, kept beside its default."""

import dataclasses
from typing import Any

TINY = 1e-12
"""The least value of a setting that must be above zero."""


def bounded(
    default: Any = dataclasses.MISSING,
    *,
    least: float | None = None,
    most: float | None = None,
    fewest: int = 0,
) -> Any:
    """A dataclass field whose number, or each of whose `fewest` or more items, lies in a range.

    The range is checked where settings are read, so code may still pass a traced value.
    """
    metadata = {"least": least, "most": most, "fewest": fewest}
    return dataclasses.field(default=default, metadata=metadata)


def dropout_rate(default: float) -> Any:
    """A field for a share that is dropped, which must leave something."""
    return bounded(default, least=0, most=0.99)
