"""The size of a capture, by which a run chooses its windows without reading the signal again."""

from typing import NamedTuple, Self

import numpy as np

from simid_jax.captures import Capture
from simid_jax.captures.former import as_formerly_read, as_misread
from simid_jax.errors import InputError
from simid_jax.inputs.channels import Offer, offer_of
from simid_jax.signal.windows import longest_stretch, packet_rate


class Extent(NamedTuple):
    """The size of a capture. `rate` is None, and `seconds` 0, without timestamps."""

    packets: int
    channels: int
    rate: float | None = None
    seconds: float = 0.0
    """Of its longest unbroken stretch."""
    offer: Offer | None = None
    """How many packets have each list of channels, where they have labels."""
    former: "Extent | None" = None
    """As release 0.1 read it, where that differs."""
    misread: "Extent | None" = None
    """As release 0.2 read it, where that was wrong."""

    @classmethod
    def of(cls, capture: Capture, former: Capture | None = None) -> Self:
        """Measures a capture. `former` spares reading it in that way again."""
        if capture.csi.ndim != 2:
            shape = capture.csi.shape
            raise InputError(f"{capture.name} has shape {shape}, not [packets, channels]")
        own, earlier = _sizes(capture), _sizes(former or as_formerly_read(capture))
        wrong = as_misread(capture)
        return cls(
            *own,
            offer=offer_of(capture) or None,
            former=None if earlier == own else Extent(*earlier),
            misread=None if wrong is capture else Extent(*_sizes(wrong), offer_of(wrong) or None),
        )


def _sizes(capture: Capture) -> tuple[int, int, float | None, float]:
    (packets, channels), times = capture.csi.shape, capture.timestamps
    if times is None or not (rate := packet_rate(times)):
        return packets, channels, None, 0.0
    return packets, channels, rate, float(np.ptp(times[longest_stretch(times)]))
