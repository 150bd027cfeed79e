"""Partitioning of each day's impressions in the order of their row hashes.

The same rows then give the same bytes, and so the same splits and samples, whatever their input order.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa

from bidwright.analyses.context.columns import get_context_columns, trim_dictionary
from bidwright.storage.ingest.external_sort import SortedRun, merge_runs
from bidwright.storage.store.manifests import encode_parquet

HASH_COLUMN = "#hash"
NON_CONTEXT_COLUMNS = ("impressions", "clicks", "timestamp")
ROWS_PER_PARTITION = 500_000
MAX_BUFFERED_ROWS = 1_200_000  # above this, the largest day is spilled to disk


class HashPartitioner:
    """An external sort of each day's rows by HASH_COLUMN, which spills to `temp_directory`."""

    def __init__(self, temp_directory: Path) -> None:
        self._temp_directory = temp_directory
        self._buffers: dict[date, list[pa.Table]] = defaultdict(list)
        self._runs: dict[date, list[SortedRun]] = defaultdict(list)
        self._buffered_row_count = 0

    def add_rows(self, day: date, table: pa.Table) -> None:
        """Buffer rows of `day`, spilling if the buffers are full."""
        self._buffers[day].append(table)
        self._buffered_row_count += len(table)
        while self._buffered_row_count > MAX_BUFFERED_ROWS:
            self._spill_day(max(self._buffers, key=lambda day: sum(map(len, self._buffers[day]))))

    def iter_partitions(self) -> Iterator[tuple[date, pa.Table]]:
        """Yield the sorted partitions of each day. Call once, after all rows are added."""
        for day in sorted(self._buffers.keys() | self._runs.keys()):
            if day in self._runs and day in self._buffers:
                self._spill_day(day)
            runs = self._runs.get(day)
            blocks = merge_runs(runs, _sort_by_hash) if runs else [_sort_by_hash(self._buffers.pop(day))]
            yield from ((day, table) for table in _split_into_partitions(blocks))

    def _spill_day(self, day: date) -> None:
        table = _sort_by_hash(self._buffers.pop(day))
        self._buffered_row_count -= len(table)
        self._runs[day].append(SortedRun.from_table(table, HASH_COLUMN, self._temp_directory))


def encode_partition(table: pa.Table, excluded_columns: Collection[str]) -> pa.Buffer:
    """Return `table` as canonical Parquet: context columns sorted by name, without those that are all null."""
    names = [name for name in NON_CONTEXT_COLUMNS if name in table.column_names]
    columns = {name: table[name].combine_chunks() for name in names}
    for name in sorted({*table.column_names} - {*NON_CONTEXT_COLUMNS, HASH_COLUMN, *excluded_columns}):
        if table[name].null_count < len(table):
            columns[name] = trim_dictionary(table[name].combine_chunks())
    options = {"use_dictionary": sorted(columns.keys() - {"timestamp"}), "write_statistics": False}
    return encode_parquet(pa.table(columns), row_group_size=len(table), **options)


def _sort_by_hash(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(map(_trim_dictionaries, tables), promote_options="default").combine_chunks()
    return table.take(np.argsort(table[HASH_COLUMN].to_numpy()))


def _trim_dictionaries(table: pa.Table) -> pa.Table:
    """Trim a slice's dictionaries, since merging its parent's again for every slice takes quadratic time."""
    for name, column in get_context_columns(table).items():
        if len(column.dictionary) > len(table):
            table = table.drop_columns(name).append_column(name, trim_dictionary(column))
    return table


def _split_into_partitions(blocks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    remainder = pa.table({})
    for block in blocks:
        remainder = pa.concat_tables([remainder, block], promote_options="default")
        while len(remainder) >= ROWS_PER_PARTITION:
            yield remainder[:ROWS_PER_PARTITION]
            remainder = remainder[ROWS_PER_PARTITION:]
    if len(remainder):
        yield remainder
