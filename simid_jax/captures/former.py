"""What release 0.1 made of a file. Its runs stored no list of channels, and expect just that."""

import contextlib
import dataclasses

import numpy as np
from jaxtyping import Int

from simid_jax.captures import layouts
from simid_jax.captures.capture import Capture, Layout, has_signal, keeping
from simid_jax.errors import InputError


def as_formerly_read(capture: Capture) -> Capture:
    """Without labels. A file that release 0.1 refused gives the CSI that it gives now."""
    found = capture
    with contextlib.suppress(InputError):
        found = capture.former() if capture.former else capture
    return Capture(found.csi, capture.format, found.timestamps, name=capture.name)


def commonest_antennas(capture: Capture) -> Capture:
    """Only the packets with the commonest antennas, whatever their bandwidth."""
    alike: dict[object, list[Layout]] = {}
    for layout in capture.layouts:
        antennas = tuple(channel[1:3] for channel in layout.channels)
        alike.setdefault(antennas, []).append(layout)
    if not alike:
        return capture
    chosen = max(
        alike.values(),
        key=lambda own: (sum(len(one.csi) for one in own), -min(one.positions[0] for one in own)),
    )
    channels = chosen[0].channels
    found = layouts.gathered([one._replace(channels=channels) for one in chosen], channels)
    assert found
    return dataclasses.replace(capture, csi=found.csi, timestamps=found.timestamps)


def esp32(values: Int[np.ndarray, "packets values"], timestamps: np.ndarray | None) -> Capture:
    """Pairs of bytes in their stored order, without those that are nearly always zero."""
    csi = (values[:, ::2] + 1j * values[:, 1::2]).astype(np.complex64)
    used = (csi != 0).mean(0) > 0.1
    if len(used) >= 64:
        used[:2] = False
        if not used[[2, 3, 4, 60, 61, 62, 63]].any():
            used[:64] = np.isin(np.arange(64), np.r_[6:32, 33:59])
    return keeping(Capture(csi[:, used], "esp32", timestamps), has_signal(csi[:, used]))
