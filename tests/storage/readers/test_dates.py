from datetime import UTC, date, datetime

import pyarrow as pa
import pytest

from bidwright.storage.schemas.creatives import CREATIVES
from bidwright.storage.schemas.impressions import IMPRESSIONS
from tests.support.readers import DAY, build_csv, build_parquet, get_error_message, read_columns

NEW_YORK = "America/New_York"
EVENING = datetime(2026, 3, 3, 2, 30, tzinfo=UTC)  # 21:30 on DAY in New York
EPOCH_SECONDS = int(EVENING.timestamp())
TIMESTAMPS = [
    "2026-03-02 21:30:00",
    "2026-03-02T21:30",
    "2026-03-03T02:30:00Z",
    "2026-03-03 02:30:00.000000000+00",
    "2026-03-03 02:30:00 UTC",
    "2026-03-03T08:00:00+05:30",
    "3 Mar 2026 04:30 GMT+2",
    "2026/03/02 21:30:00",
    "02.03.2026 9:30 PM",
    "20260302213000",
    f"{EPOCH_SECONDS}.0",
    *(EPOCH_SECONDS * 1000**power for power in range(4)),
]


@pytest.mark.parametrize("timestamps", [*([timestamp] for timestamp in TIMESTAMPS), TIMESTAMPS], ids=str)
def test_text_timestamps_are_parsed_in_each_format(timestamps):
    columns = read_columns(build_csv(timestamp=timestamps), timezone=NEW_YORK, day=None)
    assert (set(columns["timestamp"]), set(columns["day"])) == ({EVENING}, {DAY})


@pytest.mark.parametrize(
    "values",
    [
        pa.array([EVENING], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array([datetime.fromisoformat("2026-03-02 21:30")], pa.timestamp("ms")),
        pa.array([EPOCH_SECONDS], pa.int32()),
        pa.array([float(EPOCH_SECONDS)]),
    ],
)
def test_parquet_timestamps_are_converted_to_utc(values):
    columns = read_columns(build_parquet(timestamp=values), timezone=NEW_YORK, day=None)
    assert (columns["timestamp"], columns["day"]) == ([EVENING], [DAY])


@pytest.mark.parametrize("separator", ["-", "/"])
def test_repeated_and_skipped_hours_keep_their_day(separator):
    timestamps = [timestamp.replace("-", separator) for timestamp in ("2026-03-08 02:30:00", "2026-11-01 01:30:00")]
    columns = read_columns(build_csv(timestamp=timestamps), timezone=NEW_YORK)
    assert columns["day"] == [date(2026, 3, 8), date(2026, 11, 1)]
    assert [timestamp.hour for timestamp in columns["timestamp"]] == [7, 5]


@pytest.mark.parametrize(
    "days",
    [
        ["2026-03-02"],
        ["2026/3/2", "20260302", "2.3.2026", "02.03.26", "2 March 2026", '"Mar 2, 2026"', "02-Mar-26"],
        ["2026-03-02 00:00:00", "2026-03-02T00:00:00Z", "2026-03-03T02:30:00Z"],
    ],
)
def test_text_days_are_parsed_in_each_format(days):
    assert set(read_columns(build_csv(day=days), timezone=NEW_YORK, day=None)["day"]) == {DAY}


@pytest.mark.parametrize("value", [DAY, 20260302, datetime(2026, 3, 2, tzinfo=UTC), EVENING])
def test_parquet_days_are_converted_to_dates(value):
    assert read_columns(build_parquet(day=[value]), timezone=NEW_YORK, day=None)["day"] == [DAY]


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("day", ["01/02/2026"], "'01/02/2026' is ambiguous"),
        ("day", ["26/03/02"], "'26/03/02' is ambiguous"),
        ("day", ["14/03/2026", "03/14/2026"], "'03/14/2026' is not a date with the day first"),
        *(("day", [text], f"{text!r} is not a date") for text in ("2026-02-30", "2026-13-01", "March 2026", "46083")),
        ("day", ["0026-03-02"], "is not in the years 1900 to 2199"),
        ("day", ["2026-03-02", ""], "row 3, column 'day': the cell has no value, so the row has no date"),
        ("timestamp", ["10:15:00"], "is not a date"),
        ("timestamp", ["12"], "is not a date"),
        ("timestamp", ["2026-03-02 10:15+25:00"], "is not a date"),
        ("timestamp", ["2026-03-02 10:15 CST"], "names the zone CST"),
        ("timestamp", ["2026-03-02 10:15", ""], "row 3, column 'timestamp': the cell is empty"),
    ],
)
def test_invalid_date_is_rejected(name, cells, message):
    assert message in get_error_message(build_csv(**{name: cells}), day=None)


@pytest.mark.parametrize("name", ["day", "timestamp"])
def test_parquet_date_outside_year_range_is_rejected(name):
    for values in (
        pa.array([EPOCH_SECONDS * 10**9], pa.timestamp("us", "UTC")),
        pa.array([EPOCH_SECONDS], pa.date32()),
    ):
        assert "is not in the years" in get_error_message(build_parquet(**{name: values}))


def test_day_precedence_is_cell_timestamp_directory_default():
    def read_days(name="logs/day=2026-03-07/a.csv", **columns):
        return [day.day for day in read_columns(build_csv(**columns), name=name)["day"]]

    assert read_days(day=["2026-03-05", ""], timestamp=["2026-03-06 01:00"] * 2) == [5, 6]
    assert read_days(day=["2026-03-05", ""]) == [5, 7]
    assert read_days("birthday=2026-03-07/a.csv", day=["2026-03-05", ""]) == [5, 2]
    assert "--day" in get_error_message(build_csv(bid=[1]), day=None)
    assert "day=2026-02-30 is not a date" in get_error_message(build_csv(bid=[1]), name="day=2026-02-30/a.csv")
    assert read_columns(build_csv(day=["2026-03-02", ""]), day=None, require_day=False)["day"] == [DAY, None]


@pytest.mark.parametrize("timestamp", ["14102123", "2014102123", 14102123, 2014102123, 2014102123.0])
def test_compact_hour_is_not_parsed_as_unix_time(timestamp):
    data = build_csv(timestamp=[timestamp]) if isinstance(timestamp, str) else build_parquet(timestamp=[timestamp])
    assert read_columns(data, day=None)["timestamp"] == [datetime(2014, 10, 21, 23, tzinfo=UTC)]


def test_spanish_and_portuguese_month_names_are_parsed():
    days = ["2 de março de 2026", '"seg., 2 de mar. de 2026"', '"lun, 2 mar 2026"']
    assert read_columns(build_csv(day=days))["day"] == [DAY] * 3


@pytest.mark.parametrize(
    ("name", "cells", "schema_name"),
    [
        ("Date", ["2026-03-02", "2026-03-03"], "day"),
        ("Fecha", ["02/03/2026", "03/03/2026"], "day"),
        ("created_at", ["2026-03-01 12:00", "2026-03-02 12:00", "2026-03-03 12:00"], "timestamp"),
        ("Date (GMT+8)", ["2026-03-02", "2026-03-03"], "day"),
        ("dt", [20260302, 20260301], "day"),
        ("Event Time", ["2026-03-02 10:00", "2026-03-03 20:00"], "timestamp"),
        ("ts", [EPOCH_SECONDS, EPOCH_SECONDS - 3 * 86_400], "timestamp"),
        ("date", [DAY, date(2026, 2, 3)], "day"),
        ("time", [EVENING, EVENING.replace(day=4)], "timestamp"),
    ],
)
def test_default_day_is_rejected_if_unmapped_column_contradicts_it(name, cells, schema_name):
    for data in (build_csv(**{name: cells}), build_parquet(**{name: cells})):
        for options in ({}, {"name": f"day={DAY}/in.csv", "day": None}):
            message = get_error_message(data, **options)
            assert f"column {name!r}" in message
            assert f"is not on {DAY}" in message
            assert f'{schema_name} = "{name}" under [columns.auctions]' in message


def test_unmapped_date_column_is_rejected_in_other_schemas_until_mapped():
    csv_text = "Datum,clicked,creative_id,image,clicks,conversions\n"
    csv_text += "2026-03-02,1,a,a.png,1,0\n2026-03-01,0,a,a.png,1,0\n"
    for schema in (IMPRESSIONS, CREATIVES):
        assert "row 3, column 'Datum': '2026-03-01' is not on" in get_error_message(csv_text, schema)
        assert read_columns(csv_text, schema, mapping={"day": "Datum"})["day"] == [DAY, date(2026, 3, 1)]


@pytest.mark.parametrize(
    "columns",
    [
        {"Date": ["2026-03-02", ""]},
        {"Date": ["02/03/2026", "03/02/26", "26/03/02"]},
        {"time": ["2026-03-01 23:59:58", "2026-03-03 00:00:00", "2026-03-03T04:59:00Z"]},
        {"time": ["10:15", "n/a"], "hour": [3, 4], "data": ["{}", "x"]},
        {"data": [1234567890, 10110512], "date": ["1970-01-01", "2026-03-02"]},
        {"event_time": ["2026-03-02T08:00Z", "2026-03-03T07:59Z"], "dt": ["2026-03-02", "2026-03-03"]},
        {"signup_date": ["2026-01-01", "2026-02-01"]},
        {"day": ["2026-03-02"] * 2, "date": ["2026-01-01", "2026-02-01"]},
    ],
)
def test_default_day_is_accepted_if_unmapped_column_agrees_or_is_unrelated(columns):
    actual = read_columns(build_csv(**columns))
    assert actual == read_columns(build_csv(bid=[1] * len(actual["row"])))


def test_default_day_is_accepted_if_unmapped_column_is_not_text():
    assert read_columns(build_parquet(data=[b"\xff"], dt=[[1]], time=[None], ts=[{"a": 1}])) == read_columns(
        build_parquet(bid=[1.0])
    )
