"""Text captures from known values, and reading bytes as a file. The binary writers are `files`."""

import io
import tempfile
import zipfile
from pathlib import Path

import numpy as np

from experiments.benchmarks import capture_files as files
from simid_jax.captures import read_capture
from simid_jax.options import CaptureOptions

LEGACY = np.r_[-26:0, 1:27]
CENTRED, ZERO_FIRST = np.r_[-32:32], np.r_[:32, -32:0]
LONG_HEADER = (
    "type,id,mac,rssi,rate,sig_mode,mcs,bandwidth,smoothing,not_sounding,aggregation,stbc,"
    "fec_coding,sgi,noise_floor,ampdu_cnt,channel,secondary_channel,local_timestamp,ant,sig_len,"
    "rx_state,len,first_word,data"
)
SHORT_HEADER = (
    "type,seq,mac,rssi,rate,noise_floor,fft_gain,agc_gain,channel,local_timestamp,sig_len,"
    "rx_state,len,first_word,data"
)


def read(content, **options):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "capture")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_capture(path, CaptureOptions(**options), report=False)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def as_text(rows, separator=",", end="\n"):
    return "".join(separator.join(map(str, row)) + end for row in rows)


def workbook(**sheets):
    """An .xlsx file, with the rows of each sheet."""

    def cell(value):
        is_text = isinstance(value, str)
        return (
            f'<c t="inlineStr"><is><t>{value}</t></is></c>' if is_text else f"<c><v>{value}</v></c>"
        )

    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    listed = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    links = "".join(
        f'<Relationship Id="{name}" Type="{kind}/worksheet" Target="worksheets/{name}.xml"/>'
        for name in sheets
    )
    book = f'<Relationship Id="book" Type="{kind}/officeDocument" Target="xl/workbook.xml"/>'
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("_rels/.rels", f"<Relationships>{book}</Relationships>")
        archive.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{kind}"><sheets>{listed}</sheets></workbook>'
        )
        archive.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        for name, rows in sheets.items():
            data = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in rows)
            archive.writestr(
                f"xl/worksheets/{name}.xml", f"<worksheet><sheetData>{data}</sheetData></worksheet>"
            )
    return content.getvalue()


def laid_out(csi, subcarriers, stored):
    """[packets, subcarriers] in the order that a device stores, with zeros in its other places."""
    values = np.zeros((len(csi), len(stored)), csi.dtype)
    values[:, [list(stored).index(number) for number in subcarriers]] = csi
    return values


def espressif_rows(integers, first_word=0, step=20_000):
    """As under `SHORT_HEADER`."""
    return [
        [
            *("CSI_DATA", index, "02:00:00:00:00:01", *[0] * 6, 990_000 + step * index),
            *(0, 0, len(row), first_word, f'"{row.tolist()}"'),
        ]
        for index, row in enumerate(integers)
    ]


def esp32_log(values, header=SHORT_HEADER, **settings):
    """Of complex values in their stored order, at 50 Hz."""
    return f"{header}\n{as_text(espressif_rows(files.parts_of(values), **settings))}"


def nexmon_words(csi, subcarriers, size=64):
    """Each packet's bytes on a chip with integers."""
    values = laid_out(csi, subcarriers, np.r_[: size // 2, -size // 2 : 0])
    return [row.tobytes() for row in files.parts_of(values).astype("<i2")]


def intel_log(csi, antennas=(0, 1, 2), step=20_000):
    """Of each packet's [transmitters, chains, 30], at 50 Hz."""
    return b"".join(files.intel_record(one, step * at, antennas) for at, one in enumerate(csi))
