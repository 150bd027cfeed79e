import io
from datetime import date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bidwright.storage.schemas.base import Column, InputSchema
from tests.support.readers import build_workbook, read_all_batches, read_columns

COLUMNS = (Column("clicked", "flag", ""), Column("clicks", "count", ""))
OPEN_SCHEMA = InputSchema("open", "", COLUMNS, fits_in_memory=True, is_dated=False, reads_extra_columns=True)


def test_extra_columns_are_read_as_text_with_normalized_names():
    text = "clicked,Ad Set-Name,Click type,row,Site,site,\n1, 007 ,,a,x,y,\n0,7,b,a,x,y,\n"
    table = read_all_batches(text, OPEN_SCHEMA)[0].table
    assert table.to_pydict() == {
        "clicked": [True, False],
        "ad_set_name": ["007", "7"],
        "click_type": [None, "b"],
        "row_2": ["a", "a"],
        "site": ["x", "x"],
        "site_2": ["y", "y"],
    }
    assert table["site"].type == pa.dictionary(pa.int32(), pa.string())


def test_extra_columns_have_same_text_in_every_format():
    columns = {
        "n": [7, None],
        "x": [0.25, 12345678901234.0],
        "b": [True, False],
        "d": [date(2026, 3, 2), None],
        "t": [datetime.fromisoformat("2026-03-02T14:30"), None],
    }
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink)
    expected = read_columns(
        "n,x,b,d,t\n7,0.25,true,2026-03-02,2026-03-02 14:30:00\n,12345678901234,false,,\n", OPEN_SCHEMA
    )
    assert read_columns(sink.getvalue(), OPEN_SCHEMA) == expected | {"row": [1, 2]}
    assert read_columns(build_workbook([list(columns), *zip(*columns.values(), strict=True)]), OPEN_SCHEMA) == expected


@pytest.mark.parametrize(
    "text",
    [
        "site,part\na,clicks\nb,night\n",
        "Report\n\nsite;part\na;clicks\nb;night\n",
        "Report,\nsite,part\na,clicks\n,\nSite,Part\nb,night\n",
        ",site,part\n0,a,clicks\n1,b,night\n",
    ],
)
def test_header_is_found_without_declared_columns(text):
    columns = read_columns(text, OPEN_SCHEMA)
    assert (columns["site"], columns["part"]) == (["a", "b"], ["clicks", "night"])


def test_single_text_column_is_not_split_on_delimiters():
    lines = ["red shoes", "a|b", "hat", "coat"]
    assert read_columns("\n".join(["query", *lines]), OPEN_SCHEMA)["query"] == lines


def test_workbook_reader_prefers_first_alias_and_named_sheet():
    spend = Column("spend", "number", "", required=True, aliases=(("Coût",), ("Paid",)), null_value=0.0)
    schema = InputSchema(
        "export", "", (spend,), fits_in_memory=True, is_dated=False, reads_extra_columns=True, sheet_name="Sheet1"
    )
    rows = [["Paid", "COUT (EUR)"], [1, 2], [3, None]]
    assert read_columns(build_workbook([["Paid"], [9]], rows), schema) == {
        "spend": [2, 0],
        "paid": ["1", "3"],
        "row": [2, 3],
    }
