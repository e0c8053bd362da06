"""Reads a table: a library gives its columns, rules pick the CSI, and its values say what it is."""

import re

from simid_jax.captures import former, rows
from simid_jax.captures.capture import Capture, Request
from simid_jax.errors import InputError

_PARQUET, _WORKBOOK = b"PAR1", re.compile(rb"PK\x01\x02.{42}xl/workbook", re.DOTALL)


def is_parquet(content: bytes) -> bool:
    """By its first word."""
    return content.startswith(_PARQUET)


def is_excel(content: bytes) -> bool:
    """By the list of members at the end of its zip archive."""
    return content.startswith(b"PK") and bool(_WORKBOOK.search(content[-(2**20) :]))


def read(content: bytes, request: Request) -> Capture:
    """Text, Parquet or Excel."""
    from simid_jax.captures import columns, containers  # Only tables need PyArrow.

    if is_parquet(content) or is_excel(content):
        if request.as_0_2:
            raise InputError("release 0.2 read no such file")
        table = (containers.parquet if is_parquet(content) else containers.excel)(content, request)
    else:
        table = containers.text(content, request)
    if not request.as_0_2:
        return rows.capture_of(columns.chosen(table, request), request)
    found = columns.rows_of(table, *former.columns_of(table))
    return former.with_reading_of_0_1(rows.capture_of(found, request), found, table, request)
