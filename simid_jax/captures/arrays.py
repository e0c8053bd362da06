"""Bare arrays in .npy, .npz and .mat files. Nothing is unpickled, and no header is trusted."""

import io
import logging
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterable

import numpy as np

from simid_jax.captures.capture import AmbiguousCapture, Capture, check_size
from simid_jax.errors import InputError, listing, one_of

NPY, ZIP, MAT = b"\x93NUMPY", b"PK\x03\x04", b"MATLAB"
_TIME_NAMES = ("timestamps", "timestamp", "time")
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)

_log = logging.getLogger(__name__)


def read_npy(content: bytes) -> np.ndarray:
    """A read-only view of `content`."""
    file, npy = io.BytesIO(content), np.lib.format
    try:
        read_header = (
            npy.read_array_header_1_0
            if npy.read_magic(file) == (1, 0)
            else npy.read_array_header_2_0
        )
        shape, fortran_order, dtype = read_header(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise InputError("its .npy header is damaged") from error
    if dtype.kind not in "iufc" or min(shape, default=0) < 0:
        raise InputError(f"it holds {dtype} of shape {shape}, not an array of numbers")
    size = math.prod(shape) * dtype.itemsize
    check_size(math.prod(max(1, length) for length in shape) * dtype.itemsize, "its header claims")
    if size > len(content) - file.tell():
        raise InputError(f"it is cut off: its header claims {size:,} bytes")
    values = np.frombuffer(content, dtype, math.prod(shape), file.tell())
    return values.reshape(shape, order="F" if fortran_order else "C")


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """One file of a zip archive, within the size limit."""
    size = archive.getinfo(name).file_size
    check_size(size, f"its member {name} holds")
    try:
        with archive.open(name) as member:
            return member.read(size)  # Bounded, in case the stated size is a lie.
    except ZIP_ERRORS as error:
        raise InputError(f"its member {name} is damaged: {error}") from error


def _choose(names: Iterable[str], wanted: str | None) -> tuple[str, str | None]:
    """The names of the CSI and of the timestamps."""
    names = list(names)
    clock = next((name for name in names if name.casefold() in _TIME_NAMES), None)
    others = [name for name in names if name != clock]
    called_csi = [name for name in others if name.casefold() == "csi"]
    if wanted:
        return one_of("--array_name", wanted, others), clock
    if not others:
        raise InputError("it holds no array of numbers")
    if len(called_csi or others) > 1:
        raise AmbiguousCapture(f"it holds {listing(others)}; choose one with --array_name")
    return (called_csi or others)[0], clock


def _from_npz(content: bytes, wanted: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except ZIP_ERRORS as error:
        raise InputError(f"it is a damaged zip file: {error}") from error
    names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    name, clock = _choose(names, wanted)
    times = read_npy(read_member(archive, f"{clock}.npy")) if clock else None
    return read_npy(read_member(archive, f"{name}.npy")), times


def _from_mat(content: bytes, wanted: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    import scipy.io

    if content.startswith(b"MATLAB 7.3"):
        raise InputError("it is a MATLAB 7.3 file; save it again with -v7")
    try:
        sizes = {
            name: math.prod(shape)
            for name, shape, kind in scipy.io.whosmat(io.BytesIO(content))
            if kind in ("double", "single") or "int" in kind
        }
        name, clock = _choose((name for name, size in sizes.items() if size > 1), wanted)
        names = [name, clock] if clock else [name]
        check_size(8 * sum(sizes[name] for name in names), "its header claims")
        arrays = scipy.io.loadmat(io.BytesIO(content), variable_names=names)
        return arrays[name], arrays[clock] if clock else None
    except InputError:
        raise
    except Exception as error:  # SciPy raises a dozen types for a damaged file.
        raise InputError(f"it is a damaged MATLAB file: {error}") from error


def _find_time_axis(
    shape: tuple[int, ...],
    clock: np.ndarray | None,
    channels: int | None,
    usual: int | None,
    name: str,
) -> int:
    axes = [axis for axis, length in enumerate(shape) if length > 1] or [0]
    if clock is not None:
        axes = [axis for axis in axes if shape[axis] == clock.size] or axes
    if channels:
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


def read_array(
    content: bytes,
    name: str,
    array_name: str | None,
    time_axis: int | None,
    channels: int | None,
    usual_time_axis: int | None,
) -> Capture:
    """Every axis but time is flattened into channels, the last fastest."""
    if content.startswith(NPY):
        array, clock = read_npy(content), None
    else:
        array, clock = (_from_npz if content.startswith(ZIP) else _from_mat)(content, array_name)
    if not array.size or not array.ndim:
        raise InputError("its array is empty")
    if time_axis is None:
        time_axis = _find_time_axis(array.shape, clock, channels, usual_time_axis, name)
    if not -array.ndim <= time_axis < array.ndim:
        raise InputError(f"--time_axis={time_axis} is not an axis of its shape {array.shape}")
    csi = np.moveaxis(array, time_axis, 0).reshape(array.shape[time_axis], -1)
    if clock is not None and (clock.size != len(csi) or not np.isfinite(clock).all()):
        raise InputError(f"it has {len(csi)} packets but not {len(csi)} finite timestamps")
    timestamps = None if clock is None else clock.real.ravel().astype(np.float64)
    return Capture(csi.astype(np.result_type(csi, np.float32), copy=False), "array", timestamps)
