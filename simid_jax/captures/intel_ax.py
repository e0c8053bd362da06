"""The CSI of Intel's AX200 and AX210, which FeitCSI and PicoScenes save as the firmware gives it."""

import numpy as np
from jaxtyping import Complex, UInt8

from simid_jax.captures.channels import Channels, grid
from simid_jax.captures.subcarriers import OCCUPIED, PILOTS, filled_in

_FIELDS = {
    "legacy": {20: "legacy"},
    "ht": {20: "ht20", 40: "ht40"},
    "vht": {20: "ht20", 40: "ht40", 80: "vht80", 160: "vht160"},
    "he": {20: "he20", 40: "he40", 80: "he80", 160: "he160"},
}
# At 160 MHz, some firmware pads the lower half to a power of two.
_PADDING = {("vht160", 498): np.r_[242:256], ("he160", 2020): np.r_[996:1024]}


def field_of(standard: str, megahertz: int, tones: int) -> str | None:
    """None where so many tones cannot be placed, as in a multi-user frame."""
    field = _FIELDS.get(standard, {}).get(megahertz)
    if not field or (field, tones) in _PADDING:
        return field
    return field if len(OCCUPIED[field]) - tones in (0, len(PILOTS[field])) else None


def decoded(
    payloads: UInt8[np.ndarray, "packets size"], field: str, receivers: int, transmitters: int
) -> tuple[Channels, Complex[np.ndarray, "packets channels"]]:
    """The card leaves the pilots empty, so they are interpolated."""
    parts = payloads.view("<i2").reshape(len(payloads), receivers, transmitters, -1)
    csi = parts.swapaxes(1, 2).astype(np.float32, order="C").view(np.complex64)
    if (padding := _PADDING.get((field, csi.shape[-1]))) is not None:
        csi = np.delete(csi, padding, -1)
    numbers = OCCUPIED[field]
    pilots = np.flatnonzero(missing := np.isin(numbers, PILOTS[field]))
    if csi.shape[-1] < len(numbers):  # Firmware below 83 may leave them out.
        csi = np.insert(csi, pilots - np.arange(len(pilots)), 0, -1)
    csi = filled_in(csi, numbers, missing)
    return grid(field, range(transmitters), range(receivers), numbers), csi.reshape(len(csi), -1)
