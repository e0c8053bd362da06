"""What every reader returns, and the limit that they share."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Float, Inexact

from simid_jax.errors import InputError

MOST_BYTES = 512 * 2**20
"""For a file, a zip member, and the array that a header claims."""


class AmbiguousCapture(InputError):
    """The file can be read in several ways. The message names the flag that settles it."""


@dataclasses.dataclass(frozen=True)
class Capture:
    """The CSI in one file, as it was recorded."""

    csi: Inexact[np.ndarray, "samples channels"]
    """Complex where the file has phases. Subcarriers are fastest, and null ones are left out."""
    format: str
    timestamps: Float[np.ndarray, " samples"] | None = None
    """Seconds."""
    skipped: int = 0
    """Damaged packets."""
    other_layout: int = 0
    """Intact packets left out for having other antennas, or another sender, than most."""
    packets_per_sample: int = 1
    name: str = "the capture"

    @property
    def packets(self) -> int:
        """The intact ones, of any layout."""
        return len(self.csi) * self.packets_per_sample + self.other_layout


def check_size(size: int, what: str) -> None:
    """Refuses more than `MOST_BYTES`. `what` begins the message."""
    if size > MOST_BYTES:
        raise InputError(f"{what} {size:,} bytes; the limit is {MOST_BYTES:,}")


def commonest(layouts: Sequence[Hashable]) -> np.ndarray:
    """The indices of the packets that have the most common layout."""
    if not len(layouts):
        raise InputError("it holds no intact packet")
    ((common, _),) = collections.Counter(layouts).most_common(1)
    return np.flatnonzero([layout == common for layout in layouts])


def seconds_from_counter(microseconds: np.ndarray) -> np.ndarray:
    """A 32-bit counter wraps every 72 minutes."""
    return np.unwrap(microseconds.astype(np.float64) % 2**32, period=2**32) / 1e6
