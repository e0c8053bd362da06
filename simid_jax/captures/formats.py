"""The table of formats, and the one place that chooses among them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from simid_jax.captures import (
    atheros,
    esp32_logs,
    feitcsi,
    hdf5,
    intel5300,
    matlab,
    nexmon,
    numpy_files,
    pcap,
    picoscenes,
    rows,
)
from simid_jax.captures.capture import Capture, Request
from simid_jax.errors import InputError, one_of


class Format(NamedTuple):
    """How one kind of file is read. Put your own into `FORMATS`, in a module for `--imports`."""

    read: Callable[[bytes, Request], Capture]
    """Raises `InputError` for a file that it cannot read. The file's name is added."""
    recognises: Callable[[bytes], bool] | None = None
    """Whether a file is of this kind. Without it, only `--capture_format` chooses the format."""
    yields_to_arrays: bool = False
    """Whether NumPy, MATLAB and HDF5 files are read as such even when this format is named."""


_ARRAYS = {
    "hdf5": Format(hdf5.read, hdf5.recognises),
    "matlab": Format(matlab.read, matlab.recognises),
    "numpy": Format(numpy_files.read, numpy_files.recognises),
}
_built_in = functools.partial(Format, yields_to_arrays=True)

FORMATS: dict[str, Format] = {
    "table": _built_in(rows.read, lambda content: True),
    "amplitudes": _built_in(functools.partial(rows.read, meaning=rows.amplitudes)),
    "decibels": _built_in(functools.partial(rows.read, meaning=rows.decibels)),
    "esp32": _built_in(rows.read_esp32, esp32_logs.recognises),
    "atheros": _built_in(atheros.read, atheros.FRAMING.fits),
    "intel5300": _built_in(intel5300.read, intel5300.FRAMING.fits),
    "feitcsi": _built_in(feitcsi.read, feitcsi.FRAMING.fits),
    "picoscenes": _built_in(picoscenes.read, picoscenes.recognises),
    "nexmon": _built_in(nexmon.read, pcap.recognises),
    **{
        f"nexmon_{chip}": _built_in(functools.partial(nexmon.read, chip=chip))
        for chip in nexmon.CHIPS.values()
    },
    **_ARRAYS,
}
"""By the name that `--capture_format` takes. The last entry that recognises a file reads it."""


def spelled(name: str) -> str:
    """A format's name as the table has it."""
    try:
        return one_of("--capture_format", name, FORMATS)
    except InputError as error:
        raise InputError(f"{error}; a format of your own needs --imports") from None


def format_of(content: bytes, name: str | None) -> Format:
    """The one that is named, or else that recognises the file."""
    if name and not FORMATS[name := spelled(name)].yields_to_arrays:
        return FORMATS[name]
    for known in reversed((_ARRAYS if name else FORMATS).values()):
        if known.recognises and known.recognises(content):
            return known
    return FORMATS[name or "table"]
