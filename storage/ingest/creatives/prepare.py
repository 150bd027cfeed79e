"""Ingest of creatives' daily metrics, and of the images that the rows refer to."""

from collections.abc import Iterable, Iterator
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.creatives.files import resolve_image_address
from bidwright.storage.ingest.creatives.images import drop_damaged_images, store_images
from bidwright.storage.ingest.metadata import InputMetadata
from bidwright.storage.ingest.request import IngestRequest, ObjectWriter, StagedDay, get_manifest_name
from bidwright.storage.schemas.creatives import CREATIVES
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Manifest, Store, encode_parquet

DTYPES = {column.name: pa.string() if column.type == "id" else pa.float64() for column in CREATIVES.columns}
INPUT_MANIFEST_NAME = get_manifest_name(CREATIVES.name)
ROW_KEY = ("creative_id", "campaign_id")


def prepare_creatives(request: IngestRequest, settings: Settings, writer: ObjectWriter) -> Iterator[StagedDay]:
    """Store the images, and stage each day. A row replaces the stored one for its day, creative and campaign."""
    tables_by_day: dict[date, list[pa.Table]] = {}
    for file in request.files:
        for day, rows in request.iter_rows_by_day(file, settings):
            columns = {
                name: rows[name].cast(dtype) if name in rows.column_names else pa.nulls(len(rows), dtype)
                for name, dtype in DTYPES.items()
            }
            provenance = {"file": pa.repeat(file.name, len(rows)), "row": rows["row"].cast(pa.int64())}
            tables_by_day.setdefault(day, []).append(pa.table(columns | provenance))
    new_tables = [_deduplicate_rows(pa.concat_tables(tables)) for tables in tables_by_day.values()]
    new_rows = dict(zip(tables_by_day, _attach_images(writer, tables_by_day.keys(), new_tables), strict=True))
    for day in sorted({*new_rows, *request.previous_days}):
        tables = [new_rows[day]] if day in new_rows else []
        if not request.replace and (manifest := writer.find_manifest(day)):
            stored_rows = writer.store.read_table(manifest, CREATIVES.name)
            is_replaced = pc.is_in(stored_rows["file"], pa.array(request.replaced_files, pa.string()))
            tables.append(stored_rows.filter(pc.invert(is_replaced)))
        if not sum(map(len, tables)):
            yield StagedDay(day, "", {}, InputMetadata(row_count=0))
            continue
        table = pa.concat_tables(tables)
        table = table.take(np.unique(find_first_occurrences(table, *ROW_KEY)))
        table = table.sort_by([(name, "ascending") for name in ROW_KEY])
        fingerprint_data = encode_parquet(table.drop_columns("file").combine_chunks())
        yield StagedDay(
            day,
            xxhash.xxh3_128_hexdigest(memoryview(fingerprint_data)),
            {CREATIVES.name: [writer.put_object(day, encode_parquet(table), len(table))]},
            InputMetadata(row_count=len(table), notes=_build_notes(table) + request.describe_unread_columns()),
        )


def list_input_manifests(store: Store, last_day: date) -> list[Manifest]:
    """Return the manifests of the non-empty days of creatives input up to `last_day`, oldest first."""
    days = (day for day in store.list_days(INPUT_MANIFEST_NAME) if day <= last_day)
    return [manifest for day in days if (manifest := store.find_manifest(INPUT_MANIFEST_NAME, day))]


def build_row_keys(table: pa.Table, *names: str) -> pa.Array:
    """Return one composite key per row from the string columns `names`. Null equals the empty string."""
    columns = (table[name].cast(pa.large_string()).fill_null("") for name in names)
    return pc.binary_join_element_wise(*columns, pa.scalar("\0", pa.large_string())).combine_chunks()


def find_first_occurrences(table: pa.Table, *names: str) -> np.ndarray:
    """Return, for each row, the index of the first row with the same values in the string columns `names`."""
    keys = build_row_keys(table, *names)
    return pc.index_in(keys, keys).to_numpy().astype(np.int64)


def _deduplicate_rows(table: pa.Table) -> pa.Table:
    """Drop repeated rows. Raises InvalidInputError if two rows with the same ROW_KEY differ."""
    first_indices = find_first_occurrences(table, *ROW_KEY)
    duplicate_indices = np.flatnonzero(first_indices != np.arange(len(table)))
    later, earlier = table.take(duplicate_indices), table.take(first_indices[duplicate_indices])
    for name in DTYPES:
        is_one_null = pc.xor(later[name].is_null(), earlier[name].is_null())
        index = pc.index(pc.not_equal(later[name], earlier[name]).fill_null(is_one_null), True).as_py()
        if index >= 0:
            row, first = later.slice(index, 1).to_pylist()[0], earlier.slice(index, 1).to_pylist()[0]
            raise InvalidInputError(
                f"{row['file']}, row {row['row']}, column {name}: {first['file']}, row {first['row']} has a "
                f"different value for creative {row['creative_id']!r} on the same day and in the same campaign. "
                "Remove one of the two rows, or sum them into one."
            )
    return table.take(np.unique(first_indices)).drop_columns("row")


def _attach_images(writer: ObjectWriter, days: Iterable[date], tables: list[pa.Table]) -> Iterator[pa.Table]:
    """Store the images of all `tables`, and yield each table with `content` and `problem` columns added."""
    if not tables:
        return
    rows = pa.concat_tables(tables)
    first_indices, inverse = np.unique(find_first_occurrences(rows, "image", "file"), return_inverse=True)
    distinct = rows.take(first_indices)
    addresses = list(map(resolve_image_address, distinct["image"].to_pylist(), distinct["file"].to_pylist()))
    if drop_damaged_images(writer.store, addresses):
        writer.healed_days.update(days)
    digests, problems = zip(*store_images(writer.store, addresses), strict=True)
    for name, values in (("content", digests), ("problem", problems)):
        rows = rows.append_column(name, pa.array(values, pa.string()).take(inverse))
    for table in tables:
        yield rows.slice(0, len(table))
        rows = rows.slice(len(table))


def _build_notes(table: pa.Table) -> list[str]:
    notes, unusable = [], table.filter(table["content"].is_null())
    if len(unusable):
        row = unusable.slice(0, 1).to_pylist()[0]
        notes.append(
            f"{len(unusable):,} of {len(table):,} rows have no usable image, and will be skipped. For creative "
            f"{row['creative_id']!r}, {resolve_image_address(row['image'], row['file'])} {row['problem']}. "
            "Fix the image or its path, and ingest the file again."
        )
    if row_count := pc.sum(pc.greater(table["conversions"], table["clicks"])).as_py():
        notes.append(
            f"{row_count:,} of {len(table):,} rows have more conversions than clicks. They are used unchanged."
        )
    return notes
