"""What a capture holds besides its CSI and clock, as bytes for prepared data."""

import dataclasses
import functools
import io
from collections.abc import Mapping

import numpy as np

from simid_jax.captures.capture import Capture, Layout
from simid_jax.captures.channels import as_text, from_text
from simid_jax.captures.former import as_misread

_Arrays = Mapping[str, np.ndarray]


def packed(capture: Capture, former: Capture) -> bytes:
    """Its other layouts, and how earlier releases read it otherwise. Mostly that is nothing."""
    arrays, misread = _layout_arrays(capture), as_misread(capture)
    same_clock = np.array_equal(former.timestamps, capture.timestamps)  # type: ignore[arg-type]
    if misread is not capture or not (same_clock and np.array_equal(former.csi, capture.csi)):
        arrays |= _within("former/", _differences(former, capture.csi))
    if misread is not capture:
        labels = {"channels": np.array(as_text(tuple(misread.channels or ())).encode())}
        own = _differences(misread, capture.csi) | _layout_arrays(misread) | labels
        arrays |= _within("misread/", own)
    present = {name: array for name, array in arrays.items() if array is not None}
    if not present:
        return b""
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **present)
    return file.getvalue()


def unpacked(capture: Capture, content: bytes) -> Capture:
    """The capture, with what `packed` gave for it."""
    if not content:
        return capture
    arrays = dict(np.load(io.BytesIO(content)))
    former = None
    if "former/columns" in arrays:
        former = functools.partial(_restored, capture, arrays, "former/")

    def misread() -> Capture:
        labels = arrays["misread/channels"].item().decode()
        return dataclasses.replace(
            _restored(capture, arrays, "misread/"),
            channels=from_text(labels) if labels else None,
            layouts=_layouts(arrays, "misread/"),
            former=former,
        )

    return dataclasses.replace(
        capture,
        layouts=_layouts(arrays),
        former=former,
        misread=misread if "misread/columns" in arrays else None,
    )


def _within(prefix: str, arrays: dict[str, np.ndarray | None]) -> dict[str, np.ndarray | None]:
    return {prefix + name: array for name, array in arrays.items()}


def _layout_arrays(capture: Capture) -> dict[str, np.ndarray | None]:
    arrays: dict[str, np.ndarray | None] = {}
    for index, (channels, *values) in enumerate(capture.layouts):
        names = (f"{index}/{name}" for name in Layout._fields)
        arrays.update(zip(names, [np.array(as_text(channels).encode()), *values], strict=True))
    return arrays


def _layouts(arrays: _Arrays, prefix: str = "") -> tuple[Layout, ...]:
    found: list[Layout] = []
    while f"{prefix}{len(found)}/positions" in arrays:
        place = f"{prefix}{len(found)}/"
        channels = from_text(arrays[f"{place}channels"].item().decode())
        csi, positions = arrays[f"{place}csi"], arrays[f"{place}positions"]
        found.append(Layout(channels, csi, positions, arrays.get(f"{place}timestamps")))
    return tuple(found)


def _differences(other: Capture, csi: np.ndarray) -> dict[str, np.ndarray | None]:
    """Columns that are also in `csi` are stored as their numbers there, and the others as -1."""
    places = {column.tobytes(): place for place, column in enumerate(csi.T)}
    columns = np.array([places.get(column.tobytes(), -1) for column in other.csi.T])
    kind = np.complex64 if np.iscomplexobj(other.csi) else np.float32
    return {
        "columns": columns,
        "others": other.csi[:, columns < 0].astype(kind),
        "timestamps": other.timestamps,
    }


def _restored(capture: Capture, arrays: _Arrays, prefix: str) -> Capture:
    columns, others = arrays[f"{prefix}columns"], arrays[f"{prefix}others"]
    csi = np.empty((len(others), len(columns)), others.dtype)
    csi[:, columns < 0] = others
    if (columns >= 0).any():
        csi[:, columns >= 0] = capture.csi[:, columns[columns >= 0]]
    return Capture(csi, capture.format, arrays.get(f"{prefix}timestamps"))
