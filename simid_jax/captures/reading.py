"""Chooses the reader for a file, and removes what no reader should pass on as signal."""

import dataclasses
import logging
import os
from pathlib import Path

import numpy as np

from simid_jax.captures import arrays, binary, esp32, tables
from simid_jax.captures.capture import MOST_BYTES, Capture, check_size
from simid_jax.errors import InputError
from simid_jax.files import absolute, is_remote
from simid_jax.options import CaptureOptions

_log = logging.getLogger(__name__)


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    """A file's content, within the size limit. The caller adds its name to any error."""
    try:
        if is_remote(path):
            check_size(absolute(path).stat().length, "it holds")
            return absolute(path).read_bytes()
        size = Path(path).stat().st_size
        check_size(size, "it holds")
        with open(path, "rb") as file:
            content = file.read(size or MOST_BYTES + 1)  # A pipe or a device states no size.
    except OSError as error:
        raise InputError(error.strerror) from error
    check_size(len(content), "it holds at least")
    return content


def read_capture(
    path: str | os.PathLike[str],
    options: CaptureOptions = CaptureOptions(),
    channels: int | None = None,
    usual_time_axis: int | None = None,
    report: bool = True,
) -> Capture:
    """`channels` and `usual_time_axis`, from a model, help to find a bare array's time axis."""
    try:
        capture = _parse(read_bytes(path), str(path), options, channels, usual_time_axis)
        capture = dataclasses.replace(_without_padding(capture), name=str(path))
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    if report and (capture.skipped or capture.other_layout):
        _log.warning(
            "%s: skipped %d damaged packets, and left out %d with other antennas or another sender.",
            *(path, capture.skipped, capture.other_layout),
        )
    return capture


def _parse(
    content: bytes,
    name: str,
    options: CaptureOptions,
    channels: int | None,
    usual_time_axis: int | None,
) -> Capture:
    named = options.capture_format
    if content.startswith((arrays.NPY, arrays.ZIP, arrays.MAT)):
        return arrays.read_array(
            content, name, options.array_name, options.time_axis, channels, usual_time_axis
        )
    if content.startswith(b"\x0a\x0d\x0d\x0a"):
        raise InputError("it is pcapng; convert it with `editcap -F pcap`")
    may_be_binary = binary.is_binary_format(named) if named else b"\0" in content
    if may_be_binary and (capture := binary.read_binary(content, named)):
        return capture
    # Serial logs begin with a few bytes of noise, which spoil only their own line.
    lines = content.decode("utf-8-sig", errors="replace").splitlines()
    if not any(line.strip() for line in lines):
        raise InputError("it is empty")
    if named != "amplitudes" and any(esp32.MARK.search(line) and "[" in line for line in lines):
        return esp32.read_log(lines)
    if b"\0" in content.rstrip(b"\0"):
        raise InputError("it is no Intel 5300, Atheros or Nexmon log, no array and no UTF-8 text")
    return tables.read_table(lines, named)


def _without_padding(capture: Capture) -> Capture:
    """Drops packets of zeros. In a bare array, where a row is also a time, only from the ends."""
    real = (capture.csi != 0).any(1)
    if capture.format == "array":
        real = np.logical_or.accumulate(real) & np.logical_or.accumulate(real[::-1])[::-1]
    else:
        real &= np.isfinite(capture.csi).all(1)
    if not real.any():
        raise InputError("it holds nothing but zeros")
    if real.all():
        return capture
    return dataclasses.replace(
        capture,
        csi=capture.csi[real],
        timestamps=None if capture.timestamps is None else capture.timestamps[real],
        skipped=capture.skipped + int((~real).sum()) * capture.packets_per_sample,
    )
