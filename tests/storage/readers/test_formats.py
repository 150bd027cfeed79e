import gzip
import io
import subprocess
import sys
import threading
import time
import tracemalloc
from contextlib import suppress
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bidwright.storage.errors import InvalidInputError, UnavailableError
from bidwright.storage.readers import parquet as parquet_reader
from bidwright.storage.readers import read_batches
from bidwright.storage.readers.files import InputFile
from bidwright.storage.schemas import INPUT_SCHEMAS
from bidwright.storage.schemas.auctions import AUCTIONS
from bidwright.storage.schemas.goals import GOALS
from tests.support.readers import (
    DAY,
    build_csv,
    build_parquet,
    build_workbook,
    get_error_message,
    read_all_batches,
    read_columns,
)

BUDGET_HEADER = ["campaign_id", "daily_budget"]


def stream_batches(open_file):
    return read_batches(InputFile("in", open_file), AUCTIONS, mapping={}, timezone="UTC", day=DAY)


@pytest.fixture
def tiny_batches(monkeypatch):
    monkeypatch.setattr(parquet_reader, "BATCH_ROWS", 100)
    monkeypatch.setattr(parquet_reader, "_MAX_BATCH_ROWS", 160)


@pytest.mark.parametrize(
    ("row_group_size", "expected_sizes"), [(10, [100, 100, 100]), (150, [150, 150]), (250, [100, 100, 50, 50])]
)
def test_row_groups_are_merged_and_split(tiny_batches, row_group_size, expected_sizes):
    ad_ids = [f"a{i}" for i in range(300)]
    data = build_parquet(row_group_size, ad_id=ad_ids)
    batches = read_all_batches(data)
    assert [len(batch.table) for batch in batches] == expected_sizes
    assert all(column.num_chunks == 1 for batch in batches for column in batch.table.columns)
    assert (read_columns(data)["ad_id"], read_columns(data)["row"]) == (ad_ids, list(range(1, 301)))
    assert "row 300, column 'bid'" in get_error_message(build_parquet(row_group_size, bid=[1] * 299 + [-1]))


def test_total_row_is_rejected_when_alone_in_last_batch(tiny_batches):
    assert "row 101, column 'ad_id': 'Total' marks" in get_error_message(
        build_parquet(100, ad_id=["a"] * 100 + ["Total"])
    )
    assert read_columns(build_parquet(ad_id=["Total"]))["ad_id"] == ["Total"]


@pytest.mark.parametrize("build_file", [build_parquet, build_csv])
def test_source_does_not_retain_file_data(build_file):
    data = build_file(bid=range(30_000))
    data = data.encode() if isinstance(data, str) else data
    file = InputFile("in", lambda: pa.PythonFile(io.BytesIO(data), "r"))
    tracemalloc.start()
    try:
        (source,) = (b.source for b in read_batches(file, AUCTIONS, mapping={}, timezone="UTC", day=DAY))
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert source.locale_format.get_decimal_separator() is None
    assert retained_bytes < len(data) / 4


def test_parquet_reader_accepts_zero_rows_and_rejects_missing_footer():
    assert read_all_batches(build_parquet(bid=[])) == []
    assert "cut off" in get_error_message(build_parquet(bid=[1])[:-10])


def test_read_batches_leaves_no_threads_when_closed_early(tiny_batches):
    data, initial_thread_count = build_parquet(10, bid=[1] * 1000), threading.active_count()
    batches = stream_batches(lambda: pa.BufferReader(data))
    next(batches)
    batches.close()
    assert threading.active_count() == initial_thread_count


def test_read_batches_rejects_missing_file(tmp_path):
    with pytest.raises(InvalidInputError, match="in: the file cannot be opened"):
        list(stream_batches(lambda: pa.OSFile(str(tmp_path / "absent"))))


@pytest.mark.parametrize("data", [build_parquet(bid=[1]), build_csv(bid=[1]).encode()], ids=["parquet", "csv"])
@pytest.mark.parametrize("successful_read_count", [0, 1, 2])
def test_read_batches_propagates_unavailable_error(data, successful_read_count, monkeypatch):
    monkeypatch.setattr(parquet_reader, "WHOLE_READ_BYTES", 0)

    class FailingFile(io.BytesIO):
        remaining_reads = successful_read_count

        def read(self, size=-1):
            self.remaining_reads -= 1
            if self.remaining_reads < 0:
                raise UnavailableError("down")
            return super().read(size)

    with pytest.raises(UnavailableError):
        list(stream_batches(lambda: pa.PythonFile(FailingFile(data), "r")))


def test_workbook_reader_finds_sheet_and_converts_cells():
    rows = [
        [],
        [None, "Budgets"],
        [None, "Campaign ID", "Beta", "Frozen", "Day"],
        [None, "007", 1.234, True, date(2026, 3, 5)],
        [],
        [None, 12, "0,5", "no", None],
    ]
    assert read_columns(build_workbook([["Notes"]], rows), GOALS, "in.xlsx") == {
        "campaign_id": ["007", "12"],
        "beta": [1.234, 0.5],
        "frozen": [True, False],
        "day": [date(2026, 3, 5), DAY],
        "row": [4, 6],
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (build_workbook([BUDGET_HEADER, ["c", -1.5]]), "row 2, column 'daily_budget': '-1.5' is negative"),
        (build_workbook([BUDGET_HEADER, [1234567890123456789, 1]]), "has been rounded"),
        (build_workbook([BUDGET_HEADER, ["c", "#REF!"]]), "row 2, column 'daily_budget': the cell contains #REF!"),
        (build_workbook([BUDGET_HEADER, ["c", "=1+1"]]), "the cell contains #UNCALCULATED!"),
        (
            build_workbook([BUDGET_HEADER, ["c", 1], ["d"]], merge="B2:B3"),
            "row 2, column 'daily_budget': the cell is merged",
        ),
        (build_workbook([BUDGET_HEADER, ["c", 1], ["Total", 1]]), "marks a total row"),
        (build_workbook([BUDGET_HEADER], [BUDGET_HEADER]), "each contain goals"),
        (build_workbook([BUDGET_HEADER, *[[]] * 2000, {"XFD": 1}]), "Clear the cells outside the table"),
        (build_workbook([]), "the file is empty"),
        (build_workbook([BUDGET_HEADER])[:-100], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_workbook_is_rejected(data, message):
    assert message in get_error_message(data, GOALS, "in.xlsx")


def test_workbook_is_rejected_for_auctions():
    assert "Use CSV or Parquet" in get_error_message(build_workbook([["bid"]]), name="in.xlsx")


def test_readers_package_does_not_import_slow_dependencies():
    code = "import sys, bidwright.storage.readers; print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numba", "pandas", "prefect", "dask"} & {*module_names}


def test_corrupt_parquet_page_is_read_or_rejected_without_crash():
    data = build_parquet(ad_id=["a", "b", "c"] * 3)
    chunk = pq.read_metadata(pa.BufferReader(data)).row_group(0).column(1)
    for position in range(chunk.data_page_offset, chunk.dictionary_page_offset + chunk.total_compressed_size):
        with suppress(InvalidInputError):
            assert {*read_columns(data[:position] + b"\xff" + data[position + 1 :])["ad_id"]} <= {"a", "b", "c"}


@pytest.mark.parametrize(
    ("metadata", "is_int96", "expected_count"),
    [
        ({"org.apache.spark.version": "3.5.1"}, True, 24),
        ({"org.apache.spark.version": "3.5.1"}, False, 16),
        ({}, True, 16),
    ],
)
def test_parquet_reader_treats_only_spark_int96_as_utc(metadata, is_int96, expected_count):
    hours = np.datetime64("2026-03-02T08", "us") + np.arange(24).astype("timedelta64[h]")  # a day in Los Angeles
    table, sink = pq.read_table(pa.BufferReader(build_parquet(timestamp=hours))), io.BytesIO()
    with pq.ParquetWriter(sink, table.schema, use_deprecated_int96_timestamps=is_int96, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(metadata)
    assert read_columns(sink.getvalue(), timezone="America/Los_Angeles")["day"].count(DAY) == expected_count


@pytest.mark.parametrize(
    "line", [b"\n", b"\r\n", b" " * 999 + b"\n", b",,,\n", b'"",""\n', b"\n" * 900 + b"1,a,1,0\n"], ids=len
)
def test_gigabyte_of_blank_lines_is_rejected_quickly(line):
    data = gzip.compress(build_csv(bid=[1]).encode()) + gzip.compress(line * (2**20 // len(line))) * 1024
    start_time = time.process_time()
    assert "over 5,000,000 blank lines" in get_error_message(data, name="in.csv.gz")
    assert time.process_time() - start_time < 5


def test_spreadsheet_blank_rows_keep_row_numbers():
    data = build_csv(bid=[1]) + ",,,\r\n" * 2**20
    assert read_columns(data)["row"] == [2]
    multiline_data = build_csv(keyword=['"a' + "\n" * 2000 + '"'])
    assert read_columns(multiline_data)["keyword"] == ["a"]
    assert read_columns(build_csv(bid=[1]) + "\n" * (2**22 + 2**18) + "7,a,1,0\n")["row"] == [2, 2**22 + 2**18 + 3]


@pytest.mark.parametrize("schema", INPUT_SCHEMAS.values(), ids=INPUT_SCHEMAS)
def test_every_number_column_rejects_huge_value(schema):
    required_columns = (column for column in schema.columns if column.required)
    required_cells = {column.name: "2026-03-02" if column.type == "date" else "1" for column in required_columns}
    for column in (column for column in schema.columns if column.type in ("number", "count")):
        cells = required_cells | {column.name: "1e308"}
        message = get_error_message(f"{','.join(cells)}\n{','.join(cells.values())}\n", schema)
        assert f"column {column.name!r}: '1e+308' is " in message
        assert f" {column.maximum or 1e15:g}." in message
