"""Delimited text, JSON lines, Parquet and Excel, each as named columns."""

import contextlib
import csv
import io
import json
import re
import zipfile

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet
import python_calamine
import webencodings

from simid_jax.captures import delimited
from simid_jax.captures.capture import AmbiguousCapture, Request, check_size
from simid_jax.captures.cells import Table, column_of
from simid_jax.captures.isolation import isolated
from simid_jax.errors import InputError, listing, one_of

_TCPDUMP = re.compile(r"IP \S+ > \S+: UDP, length \d")
_LONGEST_RECORD = 2**21
_JSON_ARRAY = re.compile(r"\s*\[\s*\{")


def text(content: bytes, request: Request) -> Table:
    """UTF-8, or what a byte order mark says. Serial noise spoils only its own line."""
    decoded = webencodings.decode(content, "utf-8")[0]
    if not (lines := [line for line in decoded.splitlines() if line.strip()]):
        raise InputError("it is empty")
    if any(map(_TCPDUMP.search, lines[:5])):
        raise InputError(
            "it is tcpdump's summary, which holds no CSI; capture with `tcpdump -w FILE`"
        )
    is_binary = "\0\0\0\0" in decoded.rstrip("\0") or any(
        "\0" in line.rstrip("\0") for line in lines
    )
    if is_binary and "CSI_DATA" not in decoded:
        raise InputError("it is in no known binary format, and is neither UTF-8 nor UTF-16 text")
    records = [line for line in lines if line.lstrip().startswith("{")]
    if not request.as_0_2 and _JSON_ARRAY.match(decoded):
        return isolated("JSON", _json_array, decoded.encode())
    if not request.as_0_2 and 2 * len(records) > len(lines):
        return isolated("JSON lines", _json_lines, "\n".join(records).encode())
    try:
        return delimited.read(lines, request.as_0_2)
    except pa.ArrowInvalid as error:
        raise InputError(f"it is a damaged table: {error}") from error


def parquet(content: bytes, request: Request) -> Table:
    """A column may hold a number, a list or bytes in each row."""
    return isolated("Parquet", _parquet, content)


def excel(content: bytes, request: Request) -> Table:
    """A sheet is read as its text would be, with any title above the header."""
    return text(isolated("Excel", _sheet, content, request.options.array_name), request)


def _json_array(content: bytes) -> Table:
    return _json_lines("\n".join(map(json.dumps, json.loads(content))).encode())


def _json_lines(content: bytes) -> Table:
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=_LONGEST_RECORD)
    with contextlib.suppress(pa.ArrowInvalid):
        return _table(pyarrow.json.read_json(pa.BufferReader(content), options))
    lines = content.splitlines()
    intact = list(filter(_is_object, lines))  # Slower, and needed only where a line is damaged.
    table = _table(pyarrow.json.read_json(pa.BufferReader(b"\n".join(intact)), options))
    return table._replace(damaged=len(lines) - len(intact))


def _is_object(line: bytes) -> bool:
    with contextlib.suppress(ValueError):
        return isinstance(json.loads(line, parse_constant=int), dict)  # `int` refuses NaN.
    return False


def _parquet(content: bytes) -> Table:
    file = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    parts = [group.column(at) for group in groups for at in range(group.num_columns)]
    size = sum(max(4 * part.num_values, part.total_uncompressed_size) for part in parts)
    check_size(size, "its header claims")
    return _table(file.read(use_threads=False))


def _table(table: pa.Table) -> Table:
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    check_size(table.nbytes // 2, "unpacked, it holds over")  # Small integers take 8 bytes each.
    return Table(list(map(column_of, table.column_names, table.columns)))


def _sheet(content: bytes, wanted: str | None) -> bytes:
    members = zipfile.ZipFile(io.BytesIO(content)).infolist()
    check_size(sum(member.file_size for member in members), "unpacked, it holds")
    book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
    names = [one_of("--array_name", wanted, book.sheet_names)] if wanted else book.sheet_names
    sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height]
    if len(sheets) > 1:
        names = [sheet.name for sheet in sheets]
        raise AmbiguousCapture(f"it has the sheets {listing(names)}; choose one with --array_name")
    written = io.StringIO()
    for sheet in sheets:
        csv.writer(written, delimiter="\t").writerows(sheet.iter_rows())
        check_size(written.tell(), "as text, it holds")
    return written.getvalue().encode()
