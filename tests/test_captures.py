import io
import json
import struct
import zipfile

import numpy as np
import pytest
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

from simid_jax import InputError
from simid_jax.captures import read_capture
from simid_jax.captures.capture import MOST_BYTES
from simid_jax.options import CaptureOptions

PACKETS = 20
KEPT = np.r_[6:32, 33:59]
RANDOM = np.random.default_rng(0)
INTEGERS = np.zeros((PACKETS, 64, 2), int)
INTEGERS[:, [0, 1, *KEPT]] = RANDOM.integers(1, 30, (PACKETS, 54, 2)) * RANDOM.choice(
    [-1, 1], (PACKETS, 54, 2)
)
CSI = (INTEGERS[..., 0] + 1j * INTEGERS[..., 1])[:, KEPT]
TIMES = 1_700_000_000 + np.arange(PACKETS) / 32


def esp32_rows():
    return [[*row.ravel(), time] for row, time in zip(INTEGERS, TIMES, strict=True)]


def amplitude_rows():
    return [[*KEPT, "timestamp"]] + [
        [*np.abs(row), time] for row, time in zip(CSI, TIMES, strict=True)
    ]


def complex_rows():
    return [[*KEPT, "timestamp"]] + [
        [*map(complex, row), time] for row, time in zip(CSI, TIMES, strict=True)
    ]


def tool_rows():
    before = ["CSI_DATA", "AP", "02:00:00:00:00:01", *[0] * 15]
    return [
        [*before, 31_250 * index, 0, 0, 0, 0, 0, 384, f"[{' '.join(map(str, row.ravel()))} ]"]
        for index, row in enumerate(INTEGERS)
    ]


def espressif_rows():
    header = "type seq mac rssi rate noise_floor fft_gain agc_gain channel local_timestamp"
    header += " sig_len rx_state len first_word data"
    return [header.split()] + [
        [
            "CSI_DATA",
            index,
            "02:00:00:00:00:01",
            *[0] * 6,
            31_250 * index,
            0,
            0,
            128,
            0,
            f'"{row.ravel().tolist()}"',
        ]
        for index, row in enumerate(INTEGERS)
    ]


TEXT_FORMS = [esp32_rows, amplitude_rows, complex_rows, tool_rows, espressif_rows]


def as_text(rows, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


def intel_record(index, transmitters=1):
    size = (30 * (48 * transmitters + 3) + 7) // 8
    header = struct.pack(
        "<IHH5BbBBHH",
        1000 * index,
        index,
        0,
        3,
        transmitters,
        30,
        31,
        32,
        -90,
        20,
        0b100100,
        size,
        0,
    )
    return struct.pack(">HB", 21 + size, 0xBB) + header + np.random.default_rng(index).bytes(size)


def atheros_record(index, order="<"):
    header = struct.pack(
        order + "HQHH11BH", 25 + 280, 1000 * index, 280, 2437, 0, 0, 0, 0, 56, 2, 1, 0, 0, 0, 0, 0
    )
    return header + np.random.default_rng(index).bytes(280)


def nexmon_file(chip=0x65):
    content = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)
    for index, values in enumerate(RANDOM.integers(1, 999, (PACKETS, 128)).astype("<i2")):
        payload = (
            b"\x11" * 4
            + b"\x02" * 6
            + struct.pack("<4H", index, 0, 0x1006, chip)
            + values.tobytes()
        )
        udp = struct.pack(">4H", 5500, 5500, 8 + len(payload), 0)
        frame = b"\xff" * 6 + b"NEXMON" + b"\x08\x00" + bytes(20) + udp + payload
        content += struct.pack("<4I", 9, 1000 * index, len(frame), len(frame)) + frame
    return content


def saved(save, *arguments, **arrays):
    content = io.BytesIO()
    save(content, *arguments, **arrays)
    return content.getvalue()


@pytest.fixture
def read(tmp_path):
    def read_content(content, **options):
        path = tmp_path / "capture"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_capture(path, CaptureOptions(**options))

    return read_content


@pytest.mark.parametrize(
    ("name", "packets", "channels"),
    [
        ("intel5300_1tx.dat", 2998, 90),
        ("intel5300_2tx.dat", 540, 180),
        ("atheros.dat", 401, 336),
        ("nexmon_4358.pcap", 4, 964),
        ("esp32_csi_tool.csv", 13, 52),
        ("espressif_15_columns.csv", 1, 114),
        ("espressif_25_columns.csv", 240, 166),
    ],
)
def test_inspect_reads_and_plots_each_tools_sample(
    shared, simid, tmp_path, name, packets, channels
):
    report = json.loads(simid("inspect", "--json", shared / "data/captures" / name).stdout)
    assert (report["packets"], report["skipped"], report["channels"]) == (packets, 0, channels)
    assert (tmp_path / report["plot"]).read_bytes().startswith(b"\x89PNG")


def test_intel_csi_is_scaled_with_subcarriers_fastest(shared):
    import csiread

    path = shared / "data/captures/intel5300_1tx.dat"
    log = csiread.Intel(str(path), 3, 1, if_report=False)
    log.read()
    np.testing.assert_allclose(
        read_capture(path).csi[:, 30:60], log.get_scaled_csi()[:, :, 1, 0], rtol=1e-6
    )


@pytest.mark.parametrize("form", TEXT_FORMS)
@pytest.mark.parametrize(
    "save",
    [
        as_text,
        lambda rows: as_text(rows, ";", ";\r\n").replace(".", ","),
        lambda rows: as_text(rows, "\t", "\r"),
        lambda rows: as_text(rows, " "),
        lambda rows: "\ufeff" + as_text(rows, ", ", "\n\n,,,\n"),
        lambda rows: "Capture of 3 May 2026, room 2\n\n" + as_text(rows).upper().replace("J", "j"),
        lambda rows: as_text(rows[:7]) + "I (1234) wifi: state: 3 -> 5\n" + as_text(rows[7:]),
    ],
)
def test_text_reads_the_same_however_it_was_saved(read, form, save):
    capture = read(save(form()))
    np.testing.assert_allclose(capture.csi, np.abs(CSI) if form is amplitude_rows else CSI)
    np.testing.assert_allclose(np.diff(capture.timestamps), 1 / 32)
    assert (capture.packets, capture.skipped) == (PACKETS, 0)


@pytest.mark.parametrize("form", TEXT_FORMS)
def test_a_row_that_lost_a_value_and_a_cut_off_row_are_skipped(read, form):
    lines = as_text(form()).splitlines()
    separator = " " if form is tool_rows else ","
    cells = lines[-5].split(separator)
    lines[-5] = separator.join(cells[:-20] + cells[-19:])
    capture = read("\n".join(lines)[:-90])
    assert (capture.packets, capture.skipped) == (PACKETS - 2, 2)
    np.testing.assert_allclose(np.abs(capture.csi), np.abs(np.delete(CSI, [-5, -1], 0)), rtol=1e-6)


def test_a_pandas_index_and_numbered_header_are_not_signal(read):
    rows = [["", *range(52)]] + [[index, *np.abs(row)] for index, row in enumerate(CSI)]
    capture = read(as_text(rows))
    np.testing.assert_allclose(capture.csi, np.abs(CSI))
    assert capture.skipped == 0


def test_integers_that_could_be_either_ask_for_the_flag(read):
    text = as_text(np.abs(INTEGERS).reshape(PACKETS, -1))
    with pytest.raises(InputError, match="set capture_format"):
        read(text)
    assert read(text, capture_format="amplitudes").csi.shape == (PACKETS, 128)


def test_damaged_intel_records_are_skipped_and_other_antennas_are_not_padded(read):
    records = [intel_record(index, 1 + (index == 4)) for index in range(PACKETS)]
    clean = read(b"".join(records))
    assert (clean.csi.shape, clean.packets, clean.skipped) == ((PACKETS, 90), PACKETS, 0)
    records[1], records[2], records[-1] = records[1][:-9], records[2], records[-1][:50]
    records[8] = bytes(9) + records[8][9:]
    damaged = read(b"".join(records))
    assert (damaged.packets, damaged.skipped) == (PACKETS - 3, 3)
    np.testing.assert_array_equal(damaged.csi, np.delete(clean.csi, [1, 8, -1], 0))


@pytest.mark.parametrize("order", "<>")
def test_atheros_in_either_byte_order(read, order):
    capture = read(b"".join(atheros_record(index, order) for index in range(PACKETS))[:-5])
    assert (capture.csi.shape, capture.skipped) == ((PACKETS - 1, 112), 1)
    np.testing.assert_allclose(np.diff(capture.timestamps), 1e-3)


def test_an_unknown_nexmon_chip_asks_for_the_flag(read):
    assert read(nexmon_file()[:-3]).skipped == 1
    with pytest.raises(InputError, match="set capture_format"):
        read(nexmon_file(chip=0x1234))
    assert read(nexmon_file(chip=0x1234), capture_format="nexmon_43455c0").csi.shape == (
        PACKETS,
        52,
    )


def test_arrays_in_each_container(read):
    np.testing.assert_array_equal(read(saved(np.save, CSI.T), time_axis=1).csi, CSI)
    np.testing.assert_array_equal(
        read(saved(np.save, CSI.reshape(-1, 2, 26)), time_axis=0).csi, CSI
    )
    for content in (
        saved(np.savez, a=CSI.T, time=TIMES),
        saved(scipy.io.savemat, {"a": CSI.T, "time": TIMES}),
    ):
        np.testing.assert_array_equal(read(content).csi, CSI)
    padded = read(saved(np.save, np.pad(CSI, ((0, 5), (0, 0)))), time_axis=0)
    assert (padded.packets, padded.skipped) == (PACKETS, 5)


def huge_header():
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    return saved(np.lib.format.write_array_header_1_0, header)


def zip_that_claims_too_much():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("csi.npy", b"small")
        archive.infolist()[0].file_size = MOST_BYTES + 1
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"only words\n", "no intact row"),
        (bytes(range(256)), "no known binary format"),
        (saved(np.save, CSI), "set time_axis"),
        (saved(np.save, CSI)[:-9], "cut off"),
        (saved(np.save, np.array([{}])), "not an array of numbers"),
        (saved(np.savez, a=CSI, b=CSI), "with array_name"),
        (huge_header(), "the limit is"),
        (zip_that_claims_too_much(), "the limit is"),
        (nexmon_file()[:30], "no intact nexmon packet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_names_itself_and_the_cause(read, content, cause):
    with pytest.raises(InputError, match=f"capture: .*{cause}"):
        read(content)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(MOST_BYTES + 1)
    with pytest.raises(InputError, match="the limit is"):
        read_capture(tmp_path / "large")


SEEDS = [
    *(as_text(form()[:6]).encode() for form in TEXT_FORMS),
    b"".join(map(intel_record, range(3))),
    b"".join(map(atheros_record, range(3))),
    nexmon_file()[:1100],
    saved(np.save, CSI[:2]),
    saved(np.savez_compressed, csi=CSI[:2], time=TIMES[:2]),
]
TOKENS = st.sampled_from(
    [b"\n", b",", b";", b"[", b"]", b"nan", b"1e999", b"j", b"-", b"time", b""]
)
EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.integers(0, 300), st.binary(max_size=4) | TOKENS), max_size=5
)


@pytest.mark.parametrize("seed", SEEDS, ids=range(len(SEEDS)))
@given(edits=EDITS)
def test_a_mangled_file_gives_packets_or_a_message(read, seed, edits):
    for place, length, replacement in edits:
        at = int(place**2 * len(seed))
        seed = seed[:at] + replacement + seed[at + (length if length % 2 else len(replacement)) :]
    try:
        capture = read(seed, time_axis=0)
    except InputError as error:
        assert "capture: " in str(error)
    else:
        assert capture.csi.size and capture.csi.any(1)[0]
        assert capture.timestamps is None or len(capture.timestamps) == len(capture.csi)
