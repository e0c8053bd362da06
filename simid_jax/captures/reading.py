"""Reads a file with the format that fits it."""

import dataclasses
import logging
import os
from pathlib import Path

import numpy as np

from simid_jax.captures.capture import MOST_BYTES, Capture, Request, check_size
from simid_jax.captures.formats import format_of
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
    """The CSI in a file of any of the `FORMATS`, on a disk or in a bucket.

    `options` settle what the content leaves open. `channels` and `usual_time_axis`, from a model,
    help to find a bare array's time axis. With `report`, packets that are left out are logged.
    A file that cannot be read raises `InputError`, which names it and any option that would help.
    """
    try:
        content = read_bytes(path)
        request = Request(str(path), options, channels, usual_time_axis)
        capture = format_of(content, options.capture_format).read(content, request)
        _check_shapes(capture)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    if report and (capture.skipped or capture.other_layout):
        _log.warning(
            "%s: skipped %d damaged packets, and left out %d with other antennas or another sender.",
            *(path, capture.skipped, capture.other_layout),
        )
    return dataclasses.replace(capture, name=str(path))


def _check_shapes(capture: Capture) -> None:
    """For the readers that users add."""
    if np.ndim(capture.csi) != 2 or not capture.csi.size:
        raise InputError(f"its reader gave shape {np.shape(capture.csi)}, not [packets, channels]")
    for values, count, what in zip(
        (capture.timestamps, capture.channels),
        capture.csi.shape,
        ("timestamps", "channels"),
        strict=True,
    ):
        if values is not None and len(values) != count:
            raise InputError(f"its reader gave {len(values)} {what} for shape {capture.csi.shape}")
