"""Writes each capture format from known values, for the benchmark and the tests."""

import io
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import h5py
import numpy as np
import scipy.io

SENDER = bytes([2, 0, 0, 0, 0, 1])


def whole_csi(seed: int, *shape: int, most: int = 60) -> np.ndarray:
    """Complex values whose parts are whole numbers other than 0."""
    random = np.random.default_rng(seed)
    parts = random.integers(1, most, (*shape, 2)) * random.choice([-1, 1], (*shape, 2))
    return parts[..., 0] + 1j * parts[..., 1]


def parts_of(csi: np.ndarray) -> np.ndarray:
    """Each real part and then its imaginary part, along the last axis."""
    return np.stack([csi.real, csi.imag], -1).reshape(*csi.shape[:-1], -1).round().astype(int)


def _bits(numbers: np.ndarray, width: int) -> np.ndarray:
    return (numbers[..., None] >> np.arange(width) & 1).reshape(*numbers.shape[:-1], -1)


def intel_payload(csi: np.ndarray) -> bytes:
    """Of [transmitters, chains, 30]. Three spare bits come before each subcarrier."""
    bits = np.pad(_bits(parts_of(csi.T.reshape(30, -1)), 8), ((0, 0), (3, 0)))
    return np.packbits(bits.ravel(), bitorder="little").tobytes()


def antenna_byte(antennas: Sequence[int]) -> int:
    """The Intel 5300's two bits for each chain."""
    return sum(antenna << 2 * chain for chain, antenna in enumerate(antennas))


def intel_record(
    csi: np.ndarray, microseconds: int, antennas: Sequence[int] = (0, 1, 2), rate: int = 0
) -> bytes:
    """With signal strengths 30, 31 and 32, noise at -90 and a gain of 20."""
    (transmitters, chains, _), payload = csi.shape, intel_payload(csi)
    header = struct.pack("<I4x5BbB", microseconds, chains, transmitters, 30, 31, 32, -90, 20)
    header += struct.pack("<BHH", antenna_byte(antennas), len(payload), rate)
    return struct.pack(">HB", 21 + len(payload), 0xBB) + header + payload


def intel_struct(csi: np.ndarray, microseconds: int, antennas: Sequence[int]) -> dict[str, Any]:
    """What `read_bf_file` makes of `intel_record`, if it leaves the rows as they are."""
    levels = {"rssi_a": 30.0, "rssi_b": 31.0, "rssi_c": 32.0, "noise": -90.0, "agc": 20.0}
    perm = np.array([antennas]) + 1.0
    return levels | {"timestamp_low": float(microseconds), "perm": perm, "rate": 0.0, "csi": csi}


def atheros_payload(csi: np.ndarray) -> bytes:
    """In the order of its axes, with the imaginary part first."""
    bits = _bits(parts_of(1j * csi.conj().ravel()), 10)
    return np.packbits(bits, bitorder="little").tobytes()


def atheros_record(csi: np.ndarray, microseconds: int, order: str = "<", frame: int = 0) -> bytes:
    """Of [transmitters, receivers, tones], before a frame of so many bytes."""
    (transmitters, receivers, tones), payload = csi.shape, atheros_payload(csi.transpose(2, 0, 1))
    sizes = 25 + len(payload) + frame, microseconds, len(payload)
    header = struct.pack(order + "HQH6x3B4xH", *sizes, tones, receivers, transmitters, frame)
    return header + payload + bytes(frame)


def nexmon_datagram(words: bytes, sequence: int, stream: int = 0, chip: int = 0x65) -> bytes:
    """With its IP and UDP headers. `stream` is eight times the spatial stream, plus the core."""
    payload = b"\x11\x11\xc5\x08" + SENDER + struct.pack("<4H", sequence, stream, 0, chip) + words
    return b"\x45" + bytes(19) + struct.pack(">4H", 5500, 5500, 8 + len(payload), 0) + payload


def pcap(
    datagrams: Iterable[tuple[int, bytes]], link: int = 1, order: str = "<", nano: bool = False
) -> bytes:
    """Of each one's microseconds and bytes. The link is Ethernet, or Linux's 113 or 276."""
    records = [
        struct.pack(order + "IHH8xII", 0xA1B23C4D if nano else 0xA1B2C3D4, 2, 4, 2**16, link)
    ]
    for microseconds, datagram in datagrams:
        frame, (seconds, rest) = _framed(datagram, link), divmod(microseconds, 10**6)
        fraction = 1000 * rest if nano else rest
        records.append(struct.pack(order + "4I", seconds, fraction, len(frame), len(frame)) + frame)
    return b"".join(records)


def pcapng(datagrams: Iterable[tuple[int, bytes]], link: int = 1, order: str = "<") -> bytes:
    """As `pcap`."""

    def block(kind: int, body: bytes) -> bytes:
        body += bytes(-len(body) % 4)
        length = struct.pack(order + "I", 12 + len(body))
        return struct.pack(order + "I", kind) + length + body + length

    blocks = [block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1))]
    blocks.append(block(1, struct.pack(order + "H2xI", link, 2**16)))
    for microseconds, datagram in datagrams:
        frame, time = _framed(datagram, link), divmod(microseconds, 2**32)
        blocks.append(block(6, struct.pack(order + "4x4I", *time, len(frame), len(frame)) + frame))
    return b"".join(blocks)


def _framed(datagram: bytes, link: int) -> bytes:
    headers = {1: b"\xff" * 6 + b"NEXMON\x08\x00", 113: bytes(14) + b"\x08\x00"}
    return headers.get(link, b"\x08\x00" + bytes(18)) + datagram


def ax_payload(csi: np.ndarray) -> bytes:
    """Of [transmitters, receivers, tones]."""
    return parts_of(csi.swapaxes(0, 1)).astype("<i2").tobytes()


def feitcsi_record(
    csi: np.ndarray, microseconds: int, standard: int = 2, width: int = 0, sender: bytes = SENDER
) -> bytes:
    """`standard` counts from 1 for 802.11a/g, and `width` the doublings of 20 MHz."""
    (transmitters, receivers, tones), payload = csi.shape, ax_payload(csi)
    header = struct.pack("<I42x2B4xI12x6s", len(payload), receivers, transmitters, tones, sender)
    return header + struct.pack("<14x2I176x", microseconds, standard << 8 | width << 11) + payload


def picoscenes_frame(
    device: int,
    shape: Sequence[int],
    payload: bytes,
    microseconds: int,
    version: int = 7,
    antennas: Sequence[int] = (0, 1, 2),
    body: bytes = b"",
) -> bytes:
    """An 802.11n frame of [transmitters, receivers, tones], with that version of the CSI segment."""

    def segment(name: bytes, version: int, content: bytes) -> bytes:
        content = bytes([len(name) + 1]) + name + b"\0" + struct.pack("<H", version) + content
        return struct.pack("<I", len(content)) + content

    def since(first: int, size: int) -> bytes:
        return bytes(size if version >= first else 0)

    transmitters, receivers, tones = shape
    csi = struct.pack("<H", device) + since(4, 1) + struct.pack("<bHQ", 1, 20, 2412 * 10**6)
    csi += since(5, 9) + struct.pack("<12xH2Bx", tones, transmitters, receivers) + since(3, 2)
    csi += bytes([antenna_byte(antennas)]) + since(2, 2) + struct.pack("<I", len(payload)) + payload
    is_ax = device in (0x2000, 0x2100)
    basic = struct.pack("<HQ16x", device, 0 if is_ax else microseconds)
    segments = [segment(b"RxSBasic", 1, basic), segment(b"CSI", version, csi)]
    if is_ax:
        segments.insert(1, segment(b"MVMExtra", 1, struct.pack("<H88xI180x", 272, microseconds)))
    mpdu = bytes(10) + SENDER + bytes(8) + body
    frame = struct.pack("<IHB", 0x20150315, 1 if version < 5 else 2, len(segments))
    if version >= 5:
        frame, mpdu = frame + struct.pack("<H", 1), struct.pack("<I", len(mpdu)) + mpdu
    frame += b"".join(segments) + mpdu
    return struct.pack("<I", len(frame)) + frame


def saved(save: Any, *arguments: Any, **named: Any) -> bytes:
    """What a function such as `numpy.save` writes."""
    content = io.BytesIO()
    save(content, *arguments, **named)
    return content.getvalue()


def cells(items: Sequence[Any]) -> np.ndarray:
    """A column of them, as SciPy saves a cell array."""
    column = np.empty((len(items), 1), object)
    for row, item in enumerate(items):
        column[row, 0] = item
    return column


def matlab(compressed: bool = False, **variables: Any) -> bytes:
    """Version 5, or 7 if compressed."""
    return saved(scipy.io.savemat, variables, do_compression=compressed)


def hdf5(compression: str | None = None, **arrays: Any) -> bytes:
    """A name may be a path, and a value a link."""
    with h5py.File(content := io.BytesIO(), "w") as file:
        for name, value in arrays.items():
            if isinstance(value, np.ndarray):
                file.create_dataset(name, data=value, compression=compression)
            else:
                file[name] = value
    return content.getvalue()


def matlab73(**variables: Any) -> bytes:
    """A list is a cell array, and a dict a struct."""

    def put(group: Any, name: str, value: Any) -> Any:
        if isinstance(value, dict):
            made = group.create_group(name)
            for field, inner in value.items():
                put(made, field, inner)
            return made
        if isinstance(value, list):
            store = group.file.require_group("#refs#")
            references = [put(store, f"{name}{at}", one).ref for at, one in enumerate(value)]
            return group.create_dataset(name, data=[references], dtype=h5py.ref_dtype)
        kind, array = b"double", np.atleast_2d(value).T
        if isinstance(value, str):
            kind, array = b"char", np.frombuffer(value.encode("utf-16-le"), "<u2")[:, None]
        elif np.iscomplexobj(array):
            array = np.ascontiguousarray(array, complex).view([("real", "f8"), ("imag", "f8")])
        made = group.create_dataset(name, data=array)
        made.attrs["MATLAB_class"] = np.bytes_(kind)
        return made

    with h5py.File(content := io.BytesIO(), "w", userblock_size=512) as file:
        for name, value in variables.items():
            put(file, name, value)
    return b"MATLAB 7.3 MAT-file".ljust(512) + content.getvalue()[512:]
