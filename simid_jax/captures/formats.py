"""The table of formats, and the one place that chooses among them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from simid_jax.captures import (
    atheros,
    feitcsi,
    hdf5,
    intel5300,
    matlab,
    nexmon,
    numpy_files,
    pcap,
    picoscenes,
    rows,
    tables,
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
    """Whether arrays, Parquet and Excel files are read as such even when this format is named."""
    ignores: tuple[str, ...] = ()
    """The options that mean nothing to it. A warning says so if one is given."""


_UNMISTAKABLE = {
    "hdf5": Format(hdf5.read, hdf5.recognises),
    "matlab": Format(matlab.read, matlab.recognises),
    "numpy": Format(numpy_files.read, numpy_files.recognises),
    "parquet": Format(tables.read, tables.is_parquet, ignores=("time_axis", "array_name")),
    "excel": Format(tables.read, tables.is_excel, ignores=("time_axis",)),
}
_TEXT = Format(tables.read, yields_to_arrays=True, ignores=("time_axis", "array_name"))
_built_in = functools.partial(
    Format, yields_to_arrays=True, ignores=(*_TEXT.ignores, "time_unit", "columns")
)

FORMATS: dict[str, Format] = {
    "table": _TEXT._replace(recognises=lambda content: True),
    **dict.fromkeys(rows.MEANINGS, _TEXT),
    "atheros": _built_in(atheros.read, atheros.FRAMING.fits),
    "intel5300": _built_in(intel5300.read, intel5300.FRAMING.fits),
    "feitcsi": _built_in(feitcsi.read, feitcsi.FRAMING.fits),
    "picoscenes": _built_in(picoscenes.read, picoscenes.recognises),
    "nexmon": _built_in(nexmon.read, pcap.recognises),
    **{
        f"nexmon_{chip}": _built_in(functools.partial(nexmon.read, chip=chip))
        for chip in nexmon.CHIPS.values()
    },
    **_UNMISTAKABLE,
}
"""By the name that `--capture_format` takes. The last entry that recognises a file reads it."""


def spelled(name: str) -> str:
    """A format's name as the table has it."""
    try:
        return one_of("--capture_format", name, FORMATS)
    except InputError as error:
        raise InputError(f"{error}; a format of your own needs --imports") from None


def format_of(content: bytes, request: Request) -> Format:
    """The one that is named, or else that recognises the file."""
    name = request.options.capture_format
    chosen = FORMATS[name or "table"]
    if chosen.yields_to_arrays:
        for known in reversed((_UNMISTAKABLE if name else FORMATS).values()):
            if known.recognises and known.recognises(content):
                if name and name not in rows.MEANINGS and known.read is not chosen.read:
                    request.warn("--capture_format is not used, since its content shows another")
                chosen = known
                break
    for flag in sorted(request.options.given().keys() & {*chosen.ignores}):
        request.warn(f"--{flag} is not used, since its format leaves no such choice")
    return chosen
