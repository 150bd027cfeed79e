"""Reads Parquet files, a few row groups at a time."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bidwright.storage.readers.files import InputFile
from bidwright.storage.readers.header import HeaderMatcher
from bidwright.storage.readers.locale_format import LocaleFormat, is_text_type
from bidwright.storage.readers.source import BATCH_ROWS, BatchDecoders, RowBatch, RowSource
from bidwright.storage.store.manifests import WHOLE_READ_BYTES

# A larger row group is streamed in sequential batches. Arrow writes groups of 2**20 rows.
_MAX_BATCH_ROWS = 4 * BATCH_ROWS


def _find_spark_timestamps(metadata: pq.FileMetaData) -> set[str]:
    """Return the INT96 columns of a file that Spark wrote. They hold UTC instants, but Arrow reads no time zone."""
    if not any(key.startswith(b"org.apache.spark.") for key in metadata.metadata or ()):
        return set()
    return {column.path for column in metadata.schema if column.physical_type == "INT96"}


def open_parquet(file: InputFile, handle: pa.NativeFile, matcher: HeaderMatcher) -> RowSource:
    """Read a Parquet file's footer, and merge or split its row groups into batches."""
    if is_small := handle.size() <= WHOLE_READ_BYTES:
        handle = pa.BufferReader(handle.read_buffer())
    footer = pq.ParquetFile(handle)
    metadata, arrow_schema = footer.metadata, footer.schema_arrow
    header = matcher.resolve_columns(arrow_schema.names)
    matcher.validate_row_count(metadata.num_rows)
    source_names = {name: arrow_schema.names[position] for name, position in header.positions.items()}
    selected_columns = list(dict.fromkeys(source_names.values()))
    if duplicates := [name for name in selected_columns if arrow_schema.names.count(name) > 1]:
        raise matcher.make_error(f"two columns are named {duplicates[0]!r}. Rename or remove one.")
    categorical = {column.name for column in matcher.schema.columns if column.type in ("id", "choice")}
    categorical.update(header.extra_columns, matcher.schema.text_columns)
    dictionary_columns = [
        source_name
        for name, source_name in source_names.items()
        if name in categorical and is_text_type(arrow_schema.field(source_name).type)
    ]
    utc_columns = _find_spark_timestamps(metadata)
    utc_names = [name for name in source_names if name in matcher.date_columns and source_names[name] in utc_columns]
    # A ParquetFile is not thread-safe, so each batch opens its own on the shared handle.
    open_reader = partial(
        pq.ParquetFile,
        handle,
        metadata=metadata,
        pre_buffer=not is_small,
        read_dictionary=dictionary_columns,
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
    )

    def read_row_groups(group_indices: list[int]) -> pa.Table:
        return open_reader().read_row_groups(group_indices, selected_columns, use_threads=False)

    def iter_loaders() -> Iterator[tuple[int, Callable[[], pa.Table]]]:
        """Yield each batch's row count and a function that loads it."""
        pending_groups: list[int] = []
        pending_row_count = 0
        max_rows = _MAX_BATCH_ROWS // (2 if matcher.schema.reads_extra_columns else 1)  # wider rows
        for index in range(metadata.num_row_groups):
            row_count = metadata.row_group(index).num_rows
            is_full = pending_row_count >= BATCH_ROWS or pending_row_count + row_count > max_rows
            if pending_groups and is_full:
                yield pending_row_count, partial(read_row_groups, pending_groups)
                pending_groups, pending_row_count = [], 0
            if row_count > max_rows:
                reader = open_reader(pre_buffer=False, buffer_size=8 << 20)
                for batch in reader.iter_batches(BATCH_ROWS, [index], selected_columns, use_threads=False):
                    yield len(batch), partial(pa.table, batch)
            elif row_count:
                pending_groups.append(index)
                pending_row_count += row_count
        if pending_groups:
            yield pending_row_count, partial(read_row_groups, pending_groups)

    def decode_batch(load_table: Callable[[], pa.Table], first_row_number: int) -> RowBatch:
        table = load_table()
        table.validate(full=True)  # Arrow's reader accepts out-of-range dictionary indices in a corrupt page
        columns = {name: table[source_name] for name, source_name in source_names.items()}
        columns |= {name: columns[name].cast(pa.timestamp("us", "UTC")) for name in utc_names}
        return RowBatch(pa.table(columns), np.arange(first_row_number, first_row_number + len(table), dtype=np.int64))

    def iter_decoders() -> Iterator[BatchDecoders]:
        first_row_number = 1
        for row_count, load_table in iter_loaders():
            yield [partial(decode_batch, load_table, first_row_number)]
            first_row_number += row_count

    def scan_tables() -> Iterator[pa.Table]:
        with file.open() as scan_handle:
            for decoders in open_parquet(file, scan_handle, matcher).batch_decoders:
                yield decoders[-1]().table

    return RowSource(header, LocaleFormat(scan_tables, matcher, ambiguous_separators=","), iter_decoders())
