"""Builds input files in memory, and reads them with `read_batches`."""

import io
from datetime import date

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.readers import read_batches
from bidwright.storage.readers.files import InputFile
from bidwright.storage.schemas.auctions import AUCTIONS

DAY = date(2026, 3, 2)


def read_all_batches(data, schema=AUCTIONS, name="in.csv", **options):
    """Read str or bytes as a file called `name`. `options` are keyword arguments of `read_batches`."""
    data = data.encode() if isinstance(data, str) else data
    options = {"mapping": {}, "timezone": "UTC", "day": DAY} | options
    return list(read_batches(InputFile(name, lambda: pa.BufferReader(data)), schema, **options))


def read_columns(*args, **options):
    """Return the values of each column, and the row numbers under `row`."""
    columns = {}
    for batch in read_all_batches(*args, **options):
        for name, values in (batch.table.to_pydict() | {"row": batch.row_numbers.tolist()}).items():
            columns.setdefault(name, []).extend(values)
    return columns


def get_error_message(*args, **options):
    """Assert that the file is rejected, and return the error message."""
    with pytest.raises(InvalidInputError) as exc_info:
        read_all_batches(*args, **options)
    return str(exc_info.value)


def build_csv(delimiter=",", **columns):
    """Return a valid auction log as CSV text, with `columns` added or overridden."""
    row_count = len(next(iter(columns.values())))
    table = {
        "auction_id": range(row_count),
        "ad_id": ["a"] * row_count,
        "bid": [1] * row_count,
        "pctr": [0] * row_count,
    } | columns
    rows = [table, *zip(*table.values(), strict=True)]
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def build_parquet(row_group_size=None, **columns):
    """Return a valid auction log as Parquet bytes, with `columns` added or overridden."""
    row_count = len(next(iter(columns.values())))
    table = {
        "auction_id": range(row_count),
        "ad_id": ["a"] * row_count,
        "bid": [1.0] * row_count,
        "pctr": [0.5] * row_count,
    }
    sink = io.BytesIO()
    pq.write_table(pa.table(table | columns), sink, row_group_size=row_group_size)
    return sink.getvalue()


def build_workbook(*sheets, merge=None):
    """Return xlsx bytes with one sheet per list of rows. `merge` is a cell range of the last sheet."""
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    if merge:
        sheet.merge_cells(merge)
    sink = io.BytesIO()
    workbook.save(sink)
    return sink.getvalue()
