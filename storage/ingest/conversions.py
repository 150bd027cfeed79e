"""Ingest of conversions. A sale is stored under its own day, so that no auction log is rewritten."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.metadata import InputMetadata
from bidwright.storage.ingest.request import IngestRequest, ObjectWriter, StagedDay
from bidwright.storage.schemas.conversions import CONVERSIONS
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import compute_fingerprint, encode_parquet

SALES_SCHEMA = pa.schema(
    {
        "click_day": pa.date32(),
        "auction_id": pa.string(),
        "ad_id": pa.string(),
        "timestamp": pa.timestamp("us", "UTC"),
        "sale": pa.float64(),
    }
)
ORIGINS_SCHEMA = SALES_SCHEMA.append(pa.field("file", pa.string()))
HISTORY_DAYS = 42  # the days of conversions that the stages read to compute one day


def prepare_conversions(request: IngestRequest, settings: Settings, writer: ObjectWriter) -> Iterator[StagedDay]:
    """Yield each day of `request`, merged with its stored rows.

    The table `conversions` has the distinct rows. `origins` has each of them once for each file, so a row stays
    until the last of those files drops it. An empty file records that `request.day` had no sales.
    """
    tables_by_day: dict[date, list[pa.Table]] = defaultdict(list, {day: [] for day in request.previous_days})
    for file in request.files:
        for day, table in request.iter_rows_by_day(file, settings):
            _validate_click_days(table, day, file.name, settings.timezone)
            tables_by_day[day].append(_to_stored_rows(table, file.name))
        if request.day and not request.days_by_file[file.name]:
            tables_by_day[request.day].append(ORIGINS_SCHEMA.empty_table())
    for day, tables in sorted(tables_by_day.items()):
        if not request.replace and (manifest := writer.find_manifest(day)):
            stored_rows = writer.store.read_table(manifest, "origins")
            replaced_files = pa.array(request.replaced_files, pa.string())
            if len(kept_rows := stored_rows.filter(~pc.field("file").isin(replaced_files))):
                tables.append(kept_rows)
        yield _stage_day(day, tables, writer, request.describe_unread_columns())


def _validate_click_days(table: pa.Table, day: date, file_name: str, timezone: str) -> None:
    click_days = table["click_day"] if "click_day" in table.column_names else pa.nulls(len(table), pa.date32())
    index = pc.index(pc.greater(click_days, day).fill_null(True), True).as_py()
    if index < 0:
        return
    location = f"{file_name}, row {table['row'][index]}, column 'click_day'"
    if not click_days[index].is_valid:
        raise InvalidInputError(f"{location}: the cell is empty, but every row needs click_day. Fill it in.")
    raise InvalidInputError(
        f"{location}: {click_days[index]} is after the day of the sale, {day}. Correct one of them; "
        f"days are in the time zone {timezone}."
    )


def _to_stored_rows(table: pa.Table, file_name: str) -> pa.Table:
    if "timestamp" not in table.column_names:
        table = table.append_column("timestamp", pa.nulls(len(table)))
    table = table.append_column("file", pa.repeat(file_name, len(table)))
    return table.select(ORIGINS_SCHEMA.names).cast(ORIGINS_SCHEMA)


def _sort_distinct_rows(table: pa.Table, schema: pa.Schema) -> pa.Table:
    distinct_rows = table.group_by(schema.names).aggregate([])
    return distinct_rows.sort_by([(name, "ascending") for name in schema.names]).combine_chunks()


def _stage_day(day: date, tables: list[pa.Table], writer: ObjectWriter, notes: list[str]) -> StagedDay:
    if not tables:  # corrected files moved all its rows to other days
        return StagedDay(day, compute_fingerprint(None), {}, InputMetadata(row_count=0))
    rows = pa.concat_tables(tables)
    origins, sales = _sort_distinct_rows(rows, ORIGINS_SCHEMA), _sort_distinct_rows(rows, SALES_SCHEMA)
    if duplicate_count := len(rows) - len(sales):
        notes = [*notes, f"{duplicate_count:,} row(s) repeat the click, time and value of another, and count once."]
    objects = {
        name: [writer.put_object(day, encode_parquet(table), len(table))]
        for name, table in ((CONVERSIONS.name, sales), ("origins", origins))
    }
    metadata = InputMetadata(row_count=len(sales), notes=notes)
    return StagedDay(day, objects[CONVERSIONS.name][0].digest, objects, metadata)
