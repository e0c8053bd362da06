"""Makes a capture of a bare array, whichever kind of file held it."""

import dataclasses
import functools
import logging
import math
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from simid_jax.captures import esp32, rows
from simid_jax.captures.capture import AmbiguousCapture, Capture, Request, keeping
from simid_jax.errors import InputError, listing, one_of

_PLAIN_CLOCKS = ("timestamps", "timestamp", "time")
_CLOCK = re.compile(r"(.*/)?(timestamps?|time)(_(s|ms|us|ns|low))?", re.IGNORECASE)

_CSI = re.compile(r"(.*/)?(raw_)?csi_?(data|raw|amp|amplitudes?|matrix)?", re.IGNORECASE)
_MOST_ANTENNAS, _MOST_IN_A_GRID = 16, 1024

_log = logging.getLogger(__name__)


class Stored(NamedTuple):
    """The arrays that count in a file."""

    csi: np.ndarray
    clock: np.ndarray | None = None
    clock_name: str = ""


def is_clock(name: str) -> bool:
    """Whether an array of this name holds timestamps."""
    return bool(_CLOCK.fullmatch(name))


def chosen(names: Iterable[str], wanted: str | None, load: Callable[[str], np.ndarray]) -> Stored:
    """The array that is wanted, called `csi` or the like, or alone, and the clock beside it."""
    names = list(names)
    others = [name for name in names if not is_clock(name)]
    called_csi = [name for name in others if name.rpartition("/")[2].casefold() == "csi"]
    called_csi = called_csi or [name for name in others if _CSI.fullmatch(name)]
    if not others:
        raise InputError("it holds no array of numbers")
    if not wanted and len(called_csi or others) > 1:
        raise AmbiguousCapture(f"it holds {listing(others)}; choose one with --array_name")
    name = (
        one_of("--array_name", wanted.strip("/"), others) if wanted else (called_csi or others)[0]
    )
    groups = name.rpartition("/")[0], ""
    clocks = [n for group in groups for n in names if is_clock(n) and n.rpartition("/")[0] == group]
    return Stored(load(name), load(clocks[0]), clocks[0]) if clocks else Stored(load(name))


def capture_of(stored: Stored | Capture, request: Request) -> Capture:
    """Every axis but time is flattened into channels, the last fastest."""
    if isinstance(stored, Capture):
        for flag in sorted(request.options.given().keys() & {"columns", "time_axis", "time_unit"}):
            request.warn(f"--{flag} is not used, since it holds the Intel tool's packets")
        return stored
    (array, clock, clock_name), time_axis = stored, request.options.time_axis
    if not array.size or not array.ndim:
        raise InputError("its array is empty")
    if time_axis is None:
        time_axis = _find_time_axis(array.shape, clock, request)
    if not -array.ndim <= time_axis < array.ndim:
        raise InputError(f"--time_axis={time_axis} is not an axis of its shape {array.shape}")
    csi = np.moveaxis(array, time_axis, 0)
    sides = [side for side in csi.shape[1:] if side > _MOST_ANTENNAS]
    if len(sides) > 1 and math.prod(sides) > _MOST_IN_A_GRID and not request.as_0_2:
        raise AmbiguousCapture(
            f"its shape {array.shape} looks like a stack of recordings; save each in a file of its "
            "own, or if it is one recording, reshape it to [packets, channels]"
        )
    csi = csi.reshape(len(csi), -1)
    if wanted := request.options.columns:
        csi = csi[:, rows.places_in(wanted, [""] * csi.shape[1])]
    if clock is not None and (clock.size != len(csi) or not np.isfinite(clock).all()):
        raise InputError(f"it has {len(csi)} packets but not {len(csi)} finite timestamps")
    ticks = None if clock is None else clock.real.ravel().astype(np.float64)
    # A row is also a time, so only zeros at either end are padding.
    real = (csi != 0).any(1)
    real = np.logical_or.accumulate(real) & np.logical_or.accumulate(real[::-1])[::-1]
    csi = csi.astype(np.result_type(csi, np.float32), copy=False)
    capture = keeping(Capture(csi, "array", ticks), real)
    found = rows.Rows.of(capture.csi, capture.timestamps, clock_name, capture.skipped)
    meaning = _meaning(request)
    if meaning == "esp32" and (np.nan_to_num(csi.real) % 1).any():
        request.warn("--capture_format is not used, since its array does not hold integers")
    elif meaning in ("esp32", "decibels"):
        return rows.capture_of(found, request)
    seconds = rows.seconds_of(found, request)
    if capture.timestamps is None:
        return capture
    # Release 0.1 took the ticks for seconds.
    ticks = capture.timestamps if clock_name.casefold() in _PLAIN_CLOCKS else None
    former = functools.partial(Capture, capture.csi, "array", ticks)
    return dataclasses.replace(capture, timestamps=seconds, former=former)


def _meaning(request: Request) -> str | None:
    return None if request.as_0_2 else request.options.capture_format


def _find_time_axis(shape: tuple[int, ...], clock: np.ndarray | None, request: Request) -> int:
    name, options, channels, usual, _ = request
    axes = [axis for axis, length in enumerate(shape) if length > 1] or [0]
    if clock is not None:
        axes = [axis for axis in axes if shape[axis] == clock.size] or axes
    if _meaning(request) == "esp32":
        axes = [
            axis for axis in axes if math.prod(shape) / shape[axis] in esp32.ROW_LENGTHS
        ] or axes
    elif channels and not options.columns:
        axes = [axis for axis in axes if shape[axis] * channels == math.prod(shape)]
        if not axes:
            raise InputError(f"its shape {shape} does not give the model's {channels} channels")
    if usual is not None and -len(shape) <= usual < len(shape):
        if usual % len(shape) in axes:
            return usual
        if len(axes) == 1:
            _log.warning(
                "%s is transposed from the training files; its axis %d is time.", name, axes[0]
            )
    if len(axes) > 1:
        raise AmbiguousCapture(f"any axis of its shape {shape} could be time; set --time_axis")
    return axes[0]
