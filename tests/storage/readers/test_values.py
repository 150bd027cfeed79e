import math
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest

from bidwright.storage.schemas.goals import GOALS
from tests.support.readers import build_csv, build_parquet, get_error_message, read_all_batches, read_columns

IDS = ["007", "7", "NA", "null", "nan", "0.0", "12e45", "12345678901234567890123"]


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("ad_id", IDS, IDS),
        ("auction_id", IDS, IDS),
        ("auction_id", ["0", "-5", " 9223372036854775807"], [0, -5, 2**63 - 1]),
        *(
            ("auction_id", ["1", non_canonical], ["1", non_canonical])
            for non_canonical in ("07", "0x1F", "+7", "-0", "7.0", str(2**63))
        ),
        ("keyword", [" a", "a\u00a0", "", " "], ["a", "a", None, None]),
        ("paid", ["", "NA", "\\N", "1e-3", ".5", "+2"], [None, None, None, 0.001, 0.5, 2]),
        ("bid", ['"1,234"', "1.234", "1 234.5", "1'234", '"1,23,456"'], [1234, 1.234, 1234.5, 1234, 123456]),
        ("bid", ['"R$ 1.234,5"', '"R$0,5"'], [1234.5, 0.5]),
        ("pctr", ["0.7%", "100%"], [0.007, 1]),
        ("clicked", ["Yes", "no", "TRUE", "0", "1.0", ""], [True, False, True, False, True, None]),
    ],
)
def test_csv_cells_are_converted_to_column_type(name, cells, expected):
    assert read_columns(build_csv(**{name: cells}))[name] == expected


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("pctr", "1.5", "'1.5' is too large. Correct it: pctr must be between 0 and 1"),
        ("bid", "-0.1", "'-0.1' is negative"),
        ("bid", "-$2", "'-2' is negative"),
        ("bid", "inf", "'inf' is not a finite number"),
        ("paid", "nan", "'nan' is not a finite number"),
        ("bid", "cheap", "'cheap' is not a number"),
        ("paid", "-", "'-' is not a number"),
        ("bid", "", "the cell is empty"),
        ("pcvr", "", "the cell is empty, but every row needs pcvr"),
        ("ad_id", " ", "the cell is empty"),
        ("auction_id", "", "the cell is empty"),
        ("slot", "1.5", "'1.5' is not a whole number"),
        ("clicked", "2", "'2' is neither yes nor no"),
        ("ad_id", "1.23457E+18", "'1.23457E+18' is an id that has been rounded"),
        ("auction_id", "1e+05", "'1e+05' is an id that has been rounded"),
        ("ad_id", "a\0", "'a\\x00' has a NUL"),
        pytest.param("ad_id", "x" * 5000, f"'{'x' * 60}...' is longer than", id="long id"),
    ],
)
def test_invalid_csv_cell_is_rejected_with_location(name, cells, message):
    assert get_error_message(build_csv(**{name: ["1", cells, "1"]})).startswith(
        f"in.csv, row 3, column {name!r}: {message}"
    )


@pytest.mark.parametrize(
    ("delimiter", "bids", "message"),
    [
        (";", ["1.234"], "'1.234' is ambiguous"),
        (";", ["1,234"], "'1,234' is ambiguous"),
        ("\t", ["1,234"], "'1,234' is ambiguous"),
        (",", ["$1", "€1"], "'€1' mixes currencies"),
    ],
)
def test_ambiguous_separator_or_mixed_currency_is_rejected(delimiter, bids, message):
    assert message in get_error_message(build_csv(delimiter, bid=bids))


def test_cell_error_uses_source_column_name():
    assert "column 'My CVR'" in get_error_message(build_csv(**{"My CVR": [2]}), mapping={"pcvr": "my_cvr"})


def test_negative_zero_is_converted_to_positive_zero():
    assert math.copysign(1, read_columns(build_csv(bid=["-0.0", "1"]))["bid"][0]) == 1


def test_batch_has_declared_types_and_omits_empty_columns():
    [batch] = read_all_batches(build_csv(keyword=["a ", "a", ""], pcvr=[""] * 3, bucket=[""] * 3, slot=[1, 2, ""]))
    dictionary_type = pa.dictionary(pa.int32(), pa.string())
    assert dict(zip(batch.table.column_names, batch.table.schema.types, strict=True)) == {
        "auction_id": pa.int64(),
        "ad_id": dictionary_type,
        "bid": pa.float64(),
        "pctr": pa.float64(),
        "keyword": dictionary_type,
        "slot": pa.float64(),
        "day": pa.date32(),
    }
    assert batch.table["keyword"].chunk(0).dictionary.to_pylist() == ["a"]


def test_choice_and_positive_columns_are_validated():
    assert read_columns("campaign_id,goal\na,GMV\nb,Per ad\nc,\n", GOALS)["goal"] == ["gmv", "per_ad", None]
    assert "'best' is not allowed. Write one of gmv" in get_error_message("campaign_id,goal\na,best\n", GOALS)
    assert "beta must be above 0" in get_error_message("campaign_id,beta\na,0\n", GOALS)


@pytest.mark.parametrize(
    "data_type",
    [
        pa.int8(),
        pa.uint64(),
        pa.float32(),
        pa.float64(),
        pa.decimal128(22, 2),
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.binary_view(),
        pa.dictionary(pa.int8(), pa.string()),
    ],
    ids=str,
)
@pytest.mark.parametrize("row_group_size", [1, 3])
def test_parquet_column_types_convert_to_same_values(data_type, row_group_size):
    non_null, with_null = (pa.array(texts).cast(data_type) for texts in (["12", "0", "12"], ["1", None, "0"]))
    data = build_parquet(
        row_group_size,
        auction_id=non_null,
        ad_id=non_null,
        bid=non_null,
        keyword=with_null,
        paid=with_null,
        clicked=with_null,
    )
    columns = read_columns(data)
    assert (columns["auction_id"], columns["ad_id"], columns["bid"]) == ([12, 0, 12], ["12", "0", "12"], [12, 0, 12])
    assert (columns["keyword"], columns["paid"]) == (["1", None, "0"], [1, None, 0])
    assert columns["clicked"] == [True, None, False]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("auction_id", pa.array([2**64 - 1], pa.uint64()), [str(2**64 - 1)]),
        ("auction_id", pa.array([Decimal(10**25)]), [str(10**25)]),
        ("auction_id", pa.array([uuid.UUID(int=1).bytes], pa.uuid()), [str(uuid.UUID(int=1))]),
        ("ad_id", pa.array([uuid.UUID(int=1).bytes], pa.uuid()), [str(uuid.UUID(int=1))]),
        ("bid", pa.array([Decimal("1.234")]), [1.234]),
        *((name, pa.nulls(1), None) for name in ("keyword", "pcvr", "clicked", "timestamp")),
        *((name, pa.nulls(1, pa.string()), None) for name in ("keyword", "pcvr", "clicked", "timestamp")),
    ],
)
def test_parquet_large_ids_decimals_and_nulls_are_converted(name, values, expected):
    assert read_columns(build_parquet(**{name: values})).get(name) == expected


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("ad_id", [1.0, 2.0**53], "row 2, column 'ad_id': '9.00719925474099e+15' is an id that has been rounded"),
        ("auction_id", pa.array([2.0**24], pa.float32()), "has been rounded"),
        ("ad_id", [1.5], "'1.5' is not a whole number"),
        ("ad_id", ["a", None], "row 2, column 'ad_id': the cell is empty"),
        ("auction_id", pa.nulls(1), "row 1, column 'auction_id': the cell is empty"),
        ("ad_id", [b"\xff"], "not UTF-8 text"),
        ("paid", [None, math.nan], "row 2, column 'paid': 'nan' is not a finite number"),
        ("bid", [True], "the column contains bool, not numbers"),
        ("bid", [[1.0]], "not scalar values"),
    ],
)
def test_invalid_parquet_cell_is_rejected(name, values, message):
    assert message in get_error_message(build_parquet(**{name: values}))


@pytest.mark.parametrize("name", ["auction_id", "ad_id"])
def test_id_fast_path_detects_single_malformed_id(name):
    for padded in (" b", "b\t", "\xa0b", "b\u3000"):
        assert read_columns(build_parquet(**{name: ["a", padded, "b", "c d"]}))[name] == ["a", "b", "b", "c d"]
    for rounded in ("1.2e5", "1,2e5", "-1E+5"):
        assert "row 2" in get_error_message(build_parquet(**{name: ["a", rounded]}))
    assert "row 2" in get_error_message(build_parquet(**{name: ["a", "b\0c"]}))
    assert "is empty" in get_error_message(build_parquet(**{name: ["", ""]}))
