"""Reading 100 MB of each format, in its smallest usual packets, which are the slowest."""

import base64
import functools
import itertools
import json
import struct
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks import capture_files as files
from benchmarks.sheet import Sheet
from simid_jax.captures import read_capture
from simid_jax.options import CaptureOptions

_BYTES, _DISTINCT, _DISTINCT_LINES = 10**8, 200, 10_000


def _repeated(record: Callable[[np.ndarray, int], bytes], *shape: int) -> bytes:
    values = files.whole_csi(0, _DISTINCT, *shape)
    some = b"".join(record(csi, 1000 * index) for index, csi in enumerate(values))
    return some * (_BYTES // len(some) + 1)


def _nexmon(container: Callable[..., bytes], chip: int) -> bytes:
    random, head = np.random.default_rng(0), container([])
    datagrams = [
        (1000 * index, files.nexmon_datagram(random.bytes(256), index, chip=chip))
        for index in range(_DISTINCT)
    ]
    some = container(datagrams).removeprefix(head)
    return head + some * (_BYTES // len(some) + 1)


def _picoscenes(device: int, pack: Callable[[np.ndarray], bytes], *shape: int) -> bytes:
    return _repeated(
        lambda csi, time: files.picoscenes_frame(device, shape, pack(csi), time), *shape
    )


def _trace() -> bytes:
    """SciPy takes a minute to write so many structs, so the bytes of one are repeated."""
    one = files.intel_struct(files.whole_csi(0, 1, 3, 30), 0, (0, 1, 2))
    single, double = (files.matlab(csi_trace=files.cells([one] * count)) for count in (1, 2))
    cell = double[len(single) :]
    content = bytearray(single + cell * (more := _BYTES // len(cell)))
    struct.pack_into("<I", content, 132, len(content) - 136)
    struct.pack_into("<I", content, 160, more + 1)
    return bytes(content)


def _text(line: Callable[[np.ndarray, int], str], header: str = "") -> bytes:
    """`line` writes an ESP32's 128 integers, of one or two digits, and the packet's microseconds."""
    sizes = np.random.default_rng(0).uniform(5, 40, (_DISTINCT_LINES, 1))
    csi = sizes * np.exp(1j * (np.arange(_DISTINCT_LINES)[:, None] + np.arange(64) / 9))
    csi[:, np.r_[:6, 32, 59:64]] = 0
    some = "".join(
        f"{line(row, 10**7 + 10**4 * at)}\n" for at, row in enumerate(files.parts_of(csi))
    )
    return (header + some * (_BYTES // len(some) + 1)).encode()


def _texts() -> Iterator[tuple[str, bytes]]:
    def joined(values: np.ndarray, separator: str = ",") -> str:
        return separator.join(map(str, values.tolist()))

    def pairs(row: np.ndarray) -> np.ndarray:
        return row.astype(float).view(complex)

    def logged(data: str, time: int) -> str:
        return f"CSI_DATA,0,02:00:00:00:00:01,0,0,0,0,0,0,{time},0,0,128,0,{data}"

    names = ",".join(f"amp_{number}" for number in range(64))
    yield "Text, ESP32 integers", _text(lambda row, _: joined(row))
    yield "Text, ESP32 log", _text(lambda row, time: logged(f'"[{joined(row)}]"', time))
    yield (
        "Text, ESP32 log in base64",
        _text(
            lambda row, time: logged(base64.b64encode(row.astype("i1").tobytes()).decode(), time)
        ),
    )
    yield (
        "Text, dates and amplitudes",
        _text(
            lambda row, time: f"{np.datetime64(time, 'us')},{joined(abs(pairs(row)).round(3))}",
            f"time,{names}\n",
        ),
    )
    yield (
        "Text, decimal commas",
        _text(lambda row, _: joined(abs(pairs(row) * 1.01).round(2), ";").replace(".", ",")),
    )
    yield "Text, complex numbers", _text(lambda row, _: joined(pairs(row)))
    yield (
        "JSON lines, ESP32 integers",
        _text(
            lambda row, time: json.dumps(
                {"time_us": time, "csi": row.tolist()}, separators=(",", ":")
            )
        ),
    )


def _contents() -> Iterator[tuple[str, bytes]]:
    yield "Intel 5300", _repeated(files.intel_record, 1, 3, 30)
    yield "Atheros", _repeated(files.atheros_record, 1, 2, 56)
    yield "Nexmon pcap, integers", _nexmon(files.pcap, 0x65)
    yield "Nexmon pcapng, floats", _nexmon(files.pcapng, 0x6A)
    yield "FeitCSI", _repeated(files.feitcsi_record, 1, 2, 56)
    yield "PicoScenes, Intel 5300", _picoscenes(0x5300, files.intel_payload, 1, 3, 30)
    yield "PicoScenes, QCA9300", _picoscenes(0x9300, files.atheros_payload, 1, 3, 56)
    yield "PicoScenes, AX210", _picoscenes(0x2100, files.ax_payload, 1, 2, 56)
    array = np.random.default_rng(0).random((_BYTES // 720, 90))
    yield "NumPy", files.saved(np.save, array)
    yield "NumPy, compressed", files.saved(np.savez_compressed, csi=array)
    yield "MATLAB 7, compressed", files.matlab(compressed=True, csi=array)
    yield "MATLAB 7, csi_trace", _trace()
    yield "MATLAB 7.3", files.matlab73(csi=array)
    yield "HDF5, compressed", files.hdf5("gzip", csi=array)


def formats(sheet: Sheet) -> None:
    """From a file in the page cache to a `Capture`."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "capture")
        for name, content in itertools.chain(_contents(), _texts()):
            is_array = name.startswith(("NumPy", "MATLAB", "HDF5"))
            options = CaptureOptions(time_axis=0 if is_array else None)
            read = functools.partial(read_capture, path, options)
            sheet.measure("Reading 100 MB", name, read, path.write_bytes(content) / _BYTES)
