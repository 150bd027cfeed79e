"""Ingest of auction logs, in bounded memory."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.gate.profile import DayProfiler, PartitionSummary
from bidwright.storage.ingest import external_sort
from bidwright.storage.ingest.auctions.buffer import NON_NULL_COLUMNS, AuctionDayBuffer
from bidwright.storage.ingest.auctions.partitions import iter_partitions, sort_by_auction_id
from bidwright.storage.ingest.auctions.profile import (
    AD_VALUES_TABLE,
    OUTLIERS_TABLE,
    build_ad_values_table,
    build_outliers_table,
    summarize_table,
)
from bidwright.storage.ingest.auctions.provenance import RowProvenance
from bidwright.storage.ingest.metadata import AuctionsMetadata, InputMetadata
from bidwright.storage.ingest.request import IngestRequest, ObjectWriter, StagedDay
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.settings import Settings
from bidwright.storage.store.auction_format import ENCODED_COLUMNS, encode_partition, iter_decoded_partitions
from bidwright.storage.store.manifests import Manifest, ObjectRef, Store, compute_fingerprint, encode_parquet
from bidwright.storage.temp_directories import create_temp_directory

Block = tuple[AuctionDayBuffer, pa.Table]


class WrittenPartition(NamedTuple):
    """The two objects of one partition, and its totals."""

    rows: ObjectRef
    origins: ObjectRef
    auction_count: int
    real_cost: float
    paid_click_count: int


def prepare_auctions(request: IngestRequest, settings: Settings, writer: ObjectWriter) -> Iterator[StagedDay]:
    """Merge the rows of `request` with the stored rows of their days, and yield each day once it is written."""
    provenance = RowProvenance()
    with create_temp_directory() as temp_directory:
        create_buffer = partial(AuctionDayBuffer, provenance=provenance, temp_directory=temp_directory)
        buffers = {day: create_buffer(day) for day in request.previous_days}

        def iter_new_rows() -> Iterator[Block]:
            for file, tables in request.prefetch_files(settings, non_null_columns=NON_NULL_COLUMNS):
                origin = pa.scalar(provenance.add_file(file.name), pa.int32())
                for day, table in tables:
                    if day not in buffers:
                        buffers[day] = create_buffer(day)
                    header_columns = request.sources_by_file[file.name].header.positions
                    buffers[day].declare_columns(file.name, {*header_columns, *table.column_names})
                    yield buffers[day], table.append_column("origin", pa.repeat(origin, len(table)))

        _spill_rows(iter_new_rows())
        for day, buffer in sorted(buffers.items()):
            if (manifest := writer.find_manifest(day)) and not request.replace:
                kept_tables = _iter_stored_rows(writer.store, manifest, provenance, request.replaced_files)
                new_row_count, stored = buffer.row_count, AuctionsMetadata.from_manifest(manifest)
                _spill_rows((buffer, table) for table in kept_tables)
                if buffer.row_count > new_row_count:
                    buffer.declare_columns("what is already stored", {*stored.columns, *stored.empty_columns})
            yield _write_day(buffer, writer)


def _spill_rows(blocks: Iterable[Block]) -> None:
    """Add each table to its buffer, and spill all rows as sorted runs, keeping about one block in memory."""

    def iter_flushed_blocks() -> Iterator[Block]:
        buffers: dict[AuctionDayBuffer, None] = {}
        for buffer, table in blocks:
            buffers[buffer] = None
            buffer.add_rows(table)
            # Less than a block, so that a batch of nearly BLOCK_ROWS is not copied to join the next one.
            while sum(buffer.buffered_row_count for buffer in buffers) >= external_sort.BLOCK_ROWS * 3 // 4:
                fullest = max(buffers, key=lambda buffer: buffer.buffered_row_count)
                yield from ((fullest, rows) for rows in fullest.flush_rows())
        yield from ((buffer, rows) for buffer in buffers for rows in buffer.flush_rows())

    def sort_block(block: Block) -> tuple[AuctionDayBuffer, external_sort.SortedRun]:
        buffer, rows = block
        return buffer, sort_by_auction_id(rows, buffer.temp_directory)

    for buffer, run in map_in_threads(sort_block, iter_flushed_blocks()):
        buffer.runs.append(run)


def _iter_stored_rows(
    store: Store, manifest: Manifest, provenance: RowProvenance, replaced_files: frozenset[str]
) -> Iterator[pa.Table]:
    row_offset = 0
    for table, object_ref in zip(iter_decoded_partitions(store, manifest), manifest.tables["origins"], strict=True):
        origin = provenance.from_table(store.read_parquet(object_ref), replaced_files)
        table = table.append_column("origin", pa.array(origin))
        table = table.append_column("row", pa.array(np.arange(len(origin)) + row_offset + 1))
        row_offset += len(origin)
        yield table.filter(origin >= 0) if origin.min() < 0 else table


def _write_day(buffer: AuctionDayBuffer, writer: ObjectWriter) -> StagedDay:
    if not buffer.row_count:
        return StagedDay(buffer.day, compute_fingerprint(None), {}, InputMetadata(row_count=0))
    dictionaries = {
        name: buffer.encoders[name].sort_values() for name in ENCODED_COLUMNS if name in buffer.column_types
    }
    dictionary_tables = {name: pa.table({name: values}) for name, (values, _) in dictionaries.items()} | {
        "ad_id": buffer.build_ads_table()
    }
    tables = {
        name: [writer.put_object(buffer.day, encode_parquet(table), len(table))]
        for name, table in dictionary_tables.items()
    }
    ad_count = len(dictionary_tables["ad_id"])
    profiler, written = DayProfiler(ad_count), []
    write_partition = partial(_write_partition, buffer, writer, ad_count)
    for partition, summary in map_in_threads(write_partition, iter_partitions(buffer, dictionaries)):
        written.append(partition)
        profiler.add_partition(summary)
    tables["partitions"] = [partition.rows for partition in written]
    fingerprint = compute_fingerprint(
        {name: [object_ref.digest for object_ref in objects] for name, objects in tables.items()}
    )
    tables["origins"] = [partition.origins for partition in written]
    tables[AD_VALUES_TABLE] = [writer.put_object(buffer.day, encode_parquet(build_ad_values_table(profiler)), ad_count)]
    if outliers := profiler.find_outliers():
        table = build_outliers_table(outliers)
        tables[OUTLIERS_TABLE] = [writer.put_object(buffer.day, encode_parquet(table), len(table))]
    notes = []
    if duplicate_count := sum(buffer.duplicate_counts):
        notes.append(
            f"{duplicate_count:,} row(s) of {buffer.day} repeat an auction and ad within their file, and only the "
            "higher score is kept. If auction ids restart during a day, make them unique and use --replace."
        )
    metadata = AuctionsMetadata(
        row_count=sum(partition.row_count for partition in tables["partitions"]),
        auction_count=sum(partition.auction_count for partition in written),
        ad_count=ad_count,
        columns=sorted(buffer.column_types.keys() - {"origin", "row"}),
        empty_columns=sorted(buffer.declared_columns - buffer.column_types.keys()),
        levels=profiler.compute_levels(),
        real_cost=sum(partition.real_cost for partition in written),
        paid_click_count=sum(partition.paid_click_count for partition in written),
        notes=notes,
    )
    return StagedDay(buffer.day, fingerprint, tables, metadata)


def _write_partition(
    buffer: AuctionDayBuffer, writer: ObjectWriter, ad_count: int, table: pa.Table
) -> tuple[WrittenPartition, PartitionSummary]:
    origins = buffer.provenance.to_table(table["origin"].to_numpy())
    has_click_prices = {"paid", "clicked"} <= set(table.column_names)
    prices = table["paid"].filter(table["clicked"]).drop_null().to_numpy() if has_click_prices else np.empty(0)
    partition = WrittenPartition(
        rows=writer.put_object(buffer.day, encode_partition(table.drop_columns("origin")), len(table)),
        origins=writer.put_object(buffer.day, encode_parquet(origins), len(origins)),
        auction_count=pc.sum(table["is_auction_start"]).as_py(),
        real_cost=float(prices.sum()),
        paid_click_count=len(prices),
    )
    return partition, summarize_table(table, table["ad_id"].to_numpy(), ad_count)
