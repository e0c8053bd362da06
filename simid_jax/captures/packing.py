"""What a capture holds besides its CSI and clock, as bytes for prepared data."""

import dataclasses
import functools
import io
from collections.abc import Mapping

import numpy as np

from simid_jax.captures.capture import Capture, Layout
from simid_jax.captures.channels import as_text, from_text


def packed(capture: Capture, former: Capture) -> bytes:
    """Its other layouts, and how release 0.1 read it otherwise. Mostly that is nothing."""
    arrays: dict[str, np.ndarray | None] = {}
    for index, (channels, *values) in enumerate(capture.layouts):
        names = (f"{index}/{name}" for name in Layout._fields)
        arrays.update(zip(names, [np.array(as_text(channels).encode()), *values], strict=True))
    same_clock = np.array_equal(former.timestamps, capture.timestamps)  # type: ignore[arg-type]
    if not (same_clock and np.array_equal(former.csi, capture.csi)):
        arrays |= _differences(former, capture.csi)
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
    count = sum(name.endswith("/positions") for name in arrays)
    layouts = tuple(
        Layout(
            from_text(arrays[f"{index}/channels"].item().decode()),
            arrays[f"{index}/csi"],
            arrays[f"{index}/positions"],
            arrays.get(f"{index}/timestamps"),
        )
        for index in range(count)
    )
    former = functools.partial(_former, capture, arrays) if "former/columns" in arrays else None
    return dataclasses.replace(capture, layouts=layouts, former=former)


def _differences(former: Capture, csi: np.ndarray) -> dict[str, np.ndarray | None]:
    """Columns that are also in `csi` are stored as their numbers there, and the others as -1."""
    places = {column.tobytes(): place for place, column in enumerate(csi.T)}
    columns = np.array([places.get(column.tobytes(), -1) for column in former.csi.T])
    kind = np.complex64 if np.iscomplexobj(former.csi) else np.float32
    return {
        "former/columns": columns,
        "former/others": former.csi[:, columns < 0].astype(kind),
        "former/timestamps": former.timestamps,
    }


def _former(capture: Capture, arrays: Mapping[str, np.ndarray]) -> Capture:
    columns, others = arrays["former/columns"], arrays["former/others"]
    csi = np.empty((len(others), len(columns)), others.dtype)
    csi[:, columns < 0] = others
    if (columns >= 0).any():
        csi[:, columns >= 0] = capture.csi[:, columns[columns >= 0]]
    return Capture(csi, capture.format, arrays.get("former/timestamps"))
