"""The merge of a day's sorted runs into partitions. The same rows give the same bytes, in any input order."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from bidwright.storage.ingest.auctions.buffer import AuctionDayBuffer
from bidwright.storage.ingest.auctions.deduplication import deduplicate_rows
from bidwright.storage.ingest.external_sort import (
    SORT_KEY,
    SortedRun,
    are_numbers,
    compute_ranks,
    compute_stable_order,
    make_numeric_sort_keys,
    mark_key_changes,
    merge_overlapping_runs,
    merge_runs,
    reorder_rows,
    sort_table,
)
from bidwright.storage.parallel import combine_chunks, map_in_threads
from bidwright.storage.store import auction_format

# By column: the sorted values, and for each code the index of its value among them.
SortedDictionaries = dict[str, tuple[pa.Array, NDArray[np.int32]]]


def sort_by_auction_id(table: pa.Table, temp_directory: Path) -> SortedRun:
    """Spill `table` sorted by auction id. Ids such as 007 or 12.0 stay text, but are ordered as numbers."""
    ids = combine_chunks(table["auction_id"])
    if ids.type == pa.string() and are_numbers(ids):
        return SortedRun.from_table(
            table.append_column(SORT_KEY, make_numeric_sort_keys(ids)), SORT_KEY, temp_directory
        )
    return SortedRun.from_table(table, "auction_id", temp_directory)


def iter_partitions(buffer: AuctionDayBuffer, dictionaries: SortedDictionaries) -> Iterator[pa.Table]:
    """Yield partitions of whole auctions in time order, with the columns `is_auction_start` and `origin`."""
    runs = merge_overlapping_runs(_unify_run_orders(buffer))
    tables = merge_runs(runs, partial(_merge_by_auction, buffer, dictionaries, runs[0].column))
    if "timestamp" in buffer.column_types:
        tables = merge_runs(
            merge_overlapping_runs([*map_in_threads(partial(_sort_by_time, buffer), tables)]), _merge_by_time
        )
    return _split_partitions(tables)


def _unify_run_orders(buffer: AuctionDayBuffer) -> list[SortedRun]:
    """Return the runs in one ordering. Each was sorted by its own id type, but one text id decides for all."""

    def get_ordering(run: SortedRun) -> tuple[pa.DataType, str]:
        return run.spill.schema.field("auction_id").type, run.column

    orderings = set(map(get_ordering, buffer.runs))
    if len(orderings) == 1:
        return buffer.runs
    column = "auction_id" if (pa.string(), "auction_id") in orderings else SORT_KEY

    def sort_run(run: SortedRun) -> SortedRun:
        if get_ordering(run) == (pa.string(), column):
            return run
        table = run.spill.read_rows()
        ids = combine_chunks(table["auction_id"]).cast(pa.string())
        table = _drop_columns(table, "auction_id", SORT_KEY).append_column("auction_id", ids)
        if column == SORT_KEY:
            table = table.append_column(SORT_KEY, make_numeric_sort_keys(ids))
        run.spill.path.unlink()
        return SortedRun.from_table(table, column, buffer.temp_directory)

    return list(map_in_threads(sort_run, buffer.runs))


def _drop_columns(table: pa.Table, *names: str) -> pa.Table:
    return table.select([name for name in table.column_names if name not in names])


def _merge_by_auction(
    buffer: AuctionDayBuffer, dictionaries: SortedDictionaries, column: str, slices: list[pa.Table]
) -> pa.Table:
    table = pa.concat_tables(map(buffer.with_all_columns, slices)).combine_chunks()
    for name, (_, sorted_index) in dictionaries.items():
        codes = pc.take(sorted_index, table[name], boundscheck=False)
        table = table.set_column(table.column_names.index(name), name, codes)
    ad_ids = dictionaries["ad_id"][0]
    ad_bits = len(ad_ids).bit_length()
    key = compute_ranks(combine_chunks(table[column]))  # the auction, and in its low bits the ad
    key <<= ad_bits
    key |= table["ad_id"].to_numpy()
    table = reorder_rows(
        _drop_columns(table, SORT_KEY).append_column(SORT_KEY, pa.array(key)), compute_stable_order(key)
    )
    table, duplicate_count = deduplicate_rows(table, buffer.provenance, ad_ids)
    buffer.duplicate_counts.append(duplicate_count)
    is_auction_start = mark_key_changes(pa.array(table[SORT_KEY].to_numpy() >> ad_bits))
    return _drop_columns(table, "row", SORT_KEY).append_column("is_auction_start", pa.array(is_auction_start))


def _sort_by_time(buffer: AuctionDayBuffer, table: pa.Table) -> SortedRun:
    """An auction's time is that of its earliest row. The sort is stable, so equal times keep id order."""
    starts = np.flatnonzero(table["is_auction_start"].to_numpy())
    earliest = np.minimum.reduceat(table["timestamp"].cast(pa.int64()).to_numpy(), starts)
    time = np.repeat(earliest, np.diff(starts, append=table.num_rows))
    return SortedRun.from_table(table.append_column(SORT_KEY, pa.array(time)), SORT_KEY, buffer.temp_directory)


def _merge_by_time(slices: list[pa.Table]) -> pa.Table:
    return sort_table(pa.concat_tables(slices), SORT_KEY).drop_columns(SORT_KEY)


def _split_partitions(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """End each partition at the first auction boundary after PARTITION_ROWS rows."""
    remainder = None
    for table in tables:
        remainder = table if remainder is None else pa.concat_tables([remainder, table])
        while len(
            later_starts := np.flatnonzero(remainder["is_auction_start"][auction_format.PARTITION_ROWS :].to_numpy())
        ):
            end = auction_format.PARTITION_ROWS + later_starts[0]
            yield remainder.slice(0, end)
            remainder = remainder.slice(end)
    yield remainder
