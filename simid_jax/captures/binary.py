"""Intel 5300, Atheros and Nexmon logs, decoded by `csiread`."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from simid_jax.captures import framing
from simid_jax.captures.capture import AmbiguousCapture, Capture, commonest, seconds_from_counter
from simid_jax.errors import InputError

_FRAMERS = {"nexmon": framing.nexmon, "intel5300": framing.intel5300, "atheros": framing.atheros}
_NEXMON_CHIPS = {
    0x0001: "4339",
    0x0065: "43455c0",
    0xA6DC: "43455c0",
    0x0003: "4358",
    0xDEAD: "4358",
    0x006A: "4366c0",
    0xE834: "4366c0",
}
# The lowest and highest subcarrier in use, on either side of the carrier.
_NEXMON_OCCUPIED = {64: (1, 28), 128: (2, 58), 256: (2, 122)}


def is_binary_format(capture_format: str) -> bool:
    """Whether `read_binary` is the reader for this `--capture_format`."""
    return capture_format.partition("_")[0] in _FRAMERS


def read_binary(content: bytes, capture_format: str | None) -> Capture | None:
    """None if no format was named and none fits."""
    named, _, chip = (capture_format or "").partition("_")
    for name in [named] if named else _FRAMERS:
        records, skipped = _FRAMERS[name](content)
        if not records:
            continue
        chosen = [records[index] for index in commonest([record.layout for record in records])]
        head = content[: framing.PCAP_HEADER] if name == "nexmon" else b""
        with _as_file(head + b"".join(content[start:end] for start, end, _ in chosen)) as path:
            layout, count = chosen[0].layout, len(chosen)
            if name == "nexmon":
                capture = _nexmon(path, layout, count, chip)
            else:
                capture = (_intel5300 if name == "intel5300" else _atheros)(path, layout, count)
        used = len(capture.csi) * capture.packets_per_sample
        return dataclasses.replace(capture, skipped=skipped, other_layout=len(records) - used)
    if named or framing.is_pcap(content):
        raise InputError(f"it holds no intact {named or 'nexmon'} packet")
    return None


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "intact"
        path.write_bytes(content)
        yield str(path)


def _subcarriers_fastest(csi: np.ndarray) -> np.ndarray:
    """From [packets, subcarriers, receivers, transmitters]."""
    return csi.transpose(0, 3, 2, 1).reshape(len(csi), -1).astype(np.complex64)


def _intel5300(path: str, layout: Any, count: int) -> Capture:
    import csiread

    antennas, transmitters = layout
    log = csiread.Intel(path, 3, transmitters, if_report=False, bufsize=count)
    log.read()
    csi = log.get_scaled_csi(inplace=True)[:, :, sorted(antennas)]
    return Capture(_subcarriers_fastest(csi), "intel5300", seconds_from_counter(log.timestamp_low))


def _atheros(path: str, layout: Any, count: int) -> Capture:
    import csiread

    tones, receivers, transmitters, order = layout
    log = csiread.Atheros(
        path, receivers, transmitters, tones=tones, if_report=False, bufsize=count
    )
    log.read(endian=order)
    return Capture(_subcarriers_fastest(log.csi), "atheros", seconds_from_counter(log.timestamp))


def _nexmon(path: str, layout: Any, count: int, chip: str) -> Capture:
    """Each core and spatial stream of a frame arrives as its own packet. They become channels."""
    import csiread

    size, version, _ = layout
    chip = chip or _NEXMON_CHIPS.get(version, "")
    if not chip:
        formats = ", ".join(f"nexmon_{name}" for name in sorted(set(_NEXMON_CHIPS.values())))
        raise AmbiguousCapture(
            f"chip {version:#x} is unknown; set --capture_format to one of {formats}"
        )
    log = csiread.Nexmon(path, chip, size * 20 // 64, if_report=False, bufsize=count)
    log.read()
    stream = 8 * log.core.astype(int) + log.spatial
    counts = np.bincount(stream)
    streams = np.flatnonzero(2 * counts >= counts.max())
    packets = np.flatnonzero(np.isin(stream, streams))
    runs = np.lib.stride_tricks.sliding_window_view(packets, len(streams))
    whole = (stream[runs] == streams).all(1) & (log.seq[runs] == log.seq[runs[:, :1]]).all(1)
    frames = runs[whole]
    if not len(frames):
        raise InputError("no frame has a packet from every antenna")

    lowest, highest = _NEXMON_OCCUPIED[size]
    subcarriers = np.r_[-highest : 1 - lowest, lowest : highest + 1]
    csi = log.csi[:, subcarriers][frames].reshape(len(frames), -1).astype(np.complex64)
    seconds = log.sec + log.usec / (1e9 if log.nano else 1e6)
    return Capture(csi, "nexmon", seconds[frames[:, 0]], packets_per_sample=len(streams))
