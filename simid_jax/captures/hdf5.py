"""HDF5 and MATLAB 7.3 files, which `h5py` reads. Only what lies within the file is read."""

import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from simid_jax.captures import arrays, traces
from simid_jax.captures.capture import Capture, Request, check_size
from simid_jax.captures.isolation import isolated
from simid_jax.errors import InputError

_SIGNATURE, _MATLAB = b"\x89HDF\r\n\x1a\n", b"MATLAB 7.3"
_MOST_CHUNKS, _CHUNKS_AT_ONCE = 2**21, 2**12
_COMPLEX_PARTS = (("real", "imag"), ("re", "im"))


def recognises(content: bytes) -> bool:
    """The signature may follow a block that is left to the writer."""
    return content.startswith(_MATLAB) or any(
        content.startswith(_SIGNATURE, at) for at in (0, 512, 1024, 2048, 4096)
    )


def read(content: bytes, request: Request) -> Capture:
    """An array, with its axes as its writer numbers them, or the Intel tool's packets."""
    found = isolated("HDF5", _load, content, request.options.array_name)
    return arrays.capture_of(found, request)


class _Loader:
    """Reads data sets until together they pass the limit."""

    def __init__(self, reverses_axes: bool) -> None:
        self._reverses_axes, self._claimed = reverses_axes, 0

    def __call__(self, dataset: Any) -> np.ndarray:
        settings = dataset.id.get_create_plist()
        if dataset.is_virtual or settings.get_external_count():
            raise InputError(f"its array {dataset.name} lies in other files, which are not read")
        if not (_holds_numbers(dataset.dtype) or _holds_references(dataset)):
            raise InputError(f"its array {dataset.name} does not hold numbers")
        # A chunk is unpacked whole, however little of it lies within the array.
        chunk = dataset.chunks or tuple(max(1, length) for length in dataset.shape)
        counts = [-(-length // side) for length, side in zip(dataset.shape, chunk, strict=True)]
        self._claimed += math.prod(counts) * math.prod(chunk) * dataset.dtype.itemsize
        check_size(self._claimed, "its header claims")
        if math.prod(counts) > _MOST_CHUNKS:
            raise InputError(f"it has {math.prod(counts):,} chunks; the limit is {_MOST_CHUNKS:,}")
        array = np.empty(dataset.shape, dataset.dtype)
        for part in _slabs(counts, chunk):
            array[part] = dataset[part]
        if array.dtype.names:
            real, imaginary = (array[name] for name in array.dtype.names)
            array = real + np.complex64(1j) * imaginary
        return array.T if self._reverses_axes else array


def _slabs(counts: list[int], chunk: tuple[int, ...]) -> list[tuple[slice, ...]]:
    """Parts of an array with few chunks each, since HDF5 takes kilobytes for each that it reads."""
    if math.prod(counts) <= _CHUNKS_AT_ONCE:
        return [()]
    axis = counts.index(max(counts))
    step = chunk[axis] * max(1, _CHUNKS_AT_ONCE * counts[axis] // math.prod(counts))
    starts = range(0, counts[axis] * chunk[axis], step)
    return [(*[slice(None)] * axis, slice(start, start + step)) for start in starts]


def _load(content: bytes, wanted: str | None) -> arrays.Stored | Capture:
    import h5py

    load = _Loader(reverses_axes=content.startswith(_MATLAB))
    with h5py.File(io.BytesIO(content), "r") as file:
        datasets = dict(_datasets(file, "", {file.id}))
        numbers = [name for name, dataset in datasets.items() if _is_array(dataset)]
        lists = [name for name, dataset in datasets.items() if _holds_references(dataset)]
        names = traces.candidates(numbers, lists, wanted)
        stored = arrays.chosen(names, wanted, lambda name: load(datasets[name]))
        if not stored.csi.dtype.hasobject:
            return stored
        cells = (file[reference] for reference in stored.csi.ravel("F"))
        return traces.capture_of(
            {name: load(one) for name, one in _members(cell) if name in traces.FIELDS}
            for cell in cells
            if isinstance(cell, h5py.Group)
        )


def _members(group: Any) -> Iterator[tuple[str, Any]]:
    """No soft or external link is followed. MATLAB keeps the contents of cells under `#`."""
    import h5py

    for name in group:
        if not name.startswith("#") and isinstance(group.get(name, getlink=True), h5py.HardLink):
            yield name, group[name]


def _datasets(group: Any, path: str, visited: set[Any]) -> Iterator[tuple[str, Any]]:
    import h5py

    for name, member in _members(group):
        if isinstance(member, h5py.Dataset):
            yield path + name, member
        elif isinstance(member, h5py.Group) and member.id not in visited:
            visited.add(member.id)
            yield from _datasets(member, f"{path}{name}/", visited)


def _holds_numbers(kind: np.dtype) -> bool:
    if kind.names:
        return kind.names in _COMPLEX_PARTS and all(kind[part].kind in "iuf" for part in (0, 1))
    return kind.kind in "iufc"


def _holds_references(dataset: Any) -> bool:
    import h5py

    return h5py.check_ref_dtype(dataset.dtype) is h5py.Reference


def _is_array(dataset: Any) -> bool:
    """MATLAB also stores text, truth values and the shapes of empty arrays as integers."""
    if not _holds_numbers(dataset.dtype) or (dataset.size or 0) <= 1:
        return False
    kind = dataset.attrs.get("MATLAB_class", b"double")
    kind = kind.decode() if isinstance(kind, bytes) else str(kind)
    return "MATLAB_empty" not in dataset.attrs and (kind in ("double", "single") or "int" in kind)
