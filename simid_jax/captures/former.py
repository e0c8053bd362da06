"""What earlier releases made of a file. Their runs expect just that."""

import contextlib
import dataclasses

import numpy as np
from jaxtyping import Int

from simid_jax.captures import layouts
from simid_jax.captures.capture import Capture, Layout, has_signal, keeping
from simid_jax.captures.channels import Channel
from simid_jax.errors import InputError

# A second stream on a second antenna, at a subcarrier that the Intel 5300 does not report.
_OF_ATHEROS = {Channel("ht20", 1, 1, 4), Channel("ht40", 1, 1, 4)}


def as_misread(capture: Capture) -> Capture:
    """As release 0.2 read it. A file that it refused gives the CSI that it gives now."""
    if capture.misread:
        with contextlib.suppress(InputError):
            return dataclasses.replace(capture.misread(), name=capture.name)
    return capture


def may_be_misread(capture: Capture) -> bool:
    """Whether CSI that an earlier release prepared may hold scrambled antennas, or a label."""
    if not capture.channels:
        first = capture.csi[0]
        return bool(((capture.csi == first).all(0) & (first != 0)).any())
    held = [layout.channels for layout in capture.layouts] or [capture.channels]
    return any(not _OF_ATHEROS.isdisjoint(channels) for channels in held)


def as_formerly_read(capture: Capture) -> Capture:
    """As release 0.1 read it, without labels. A file that it refused gives what 0.2 read."""
    found = capture if capture.former else as_misread(capture)
    with contextlib.suppress(InputError):
        found = found.former() if found.former else found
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
