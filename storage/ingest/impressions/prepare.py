"""Ingest of impression logs, in bounded memory.

Equal rows are separate impressions, so the unit of deduplication is a segment: one file's rows for one day. A
day's manifest has a table of rows for each segment, named by its content hash, and a table of the segments.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.errors import InvalidInputError, MissingDataError
from bidwright.storage.ingest.checks import describe_files
from bidwright.storage.ingest.impressions import partitions
from bidwright.storage.ingest.impressions.partitions import HASH_COLUMN, NON_CONTEXT_COLUMNS, HashPartitioner
from bidwright.storage.ingest.impressions.reexports import Sketch, build_sketch, is_reexport, merge_sketches
from bidwright.storage.ingest.impressions.rows import ImpressionBatch, hash_stored_rows, read_impressions
from bidwright.storage.ingest.metadata import ImpressionsMetadata, InputMetadata
from bidwright.storage.ingest.request import IngestRequest, ObjectWriter, StagedDay
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.readers.files import InputFile
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Manifest, ObjectRef, Store, compute_fingerprint, encode_parquet
from bidwright.storage.temp_directories import create_temp_directory

SEGMENTS_TABLE = "lots"
# Column of the stored table: attribute of `SourceSegment`. The column names are part of the store format.
STORED_COLUMNS = {
    "files": "file_names",
    "content": "content_hash",
    "as_written": "raw_hash",
    "rows": "row_count",
    "impressions": "impression_count",
    "clicks": "click_count",
    "capped": "capped_row_count",
    "totals": "skipped_total_count",
    "untimed": "untimed_row_count",
    "columns": "columns",
    "withheld": "withheld_columns",
    "sketch": "sketch",
}
LATER_COLUMN_DEFAULTS = {"as_written": "", "totals": 0, "sketch": []}  # absent from the tables of earlier releases
REEXPORT_SIGNIFICANCE = 1e-3  # for a whole day, so it is divided among the pairs of segments
MAX_COMPARED_SEGMENTS = 8  # for each new segment, which keeps a day of thousands of files fast
LEADING_HASH_COUNT = 16
MIN_REEXPORT_SHARE = 0.95  # a re-export with fewer of the rows is an excerpt, and replaces nothing


@dataclass
class SourceSegment:
    """One file's rows for one day: the sum of its ImpressionBatches. `withheld_columns` are [name, reason]."""

    file_names: list[str]
    content_hash: str = ""
    raw_hash: str = ""
    row_count: int = 0
    impression_count: int = 0
    click_count: int = 0
    capped_row_count: int = 0
    skipped_total_count: int = 0
    untimed_row_count: int = 0
    columns: list[str] = field(default_factory=list)
    withheld_columns: list[list[str]] = field(default_factory=list)
    sketch: list[list[int]] = field(default_factory=list)
    objects: list[ObjectRef] = field(default_factory=list)

    def add_batch(self, batch: ImpressionBatch) -> None:
        """Add the hashes, counts and column names of `batch`."""
        table = batch.table
        self.content_hash = _add_hash(self.content_hash, batch.content_hash)
        self.raw_hash = _add_hash(self.raw_hash, batch.raw_hash)
        self.row_count += len(table)
        sketch = build_sketch(table[HASH_COLUMN].to_numpy())
        self.sketch = merge_sketches([sketch, np.array(self.sketch, np.int64).reshape(2, -1)]).tolist()
        self.impression_count += pc.sum(table["impressions"], min_count=0).as_py()
        self.click_count += pc.sum(table["clicks"], min_count=0).as_py()
        self.capped_row_count += batch.capped_row_count
        self.skipped_total_count += batch.skipped_total_count
        self.untimed_row_count += 0 if "timestamp" in table.column_names else len(table)
        self.columns = sorted({*self.columns, *table.column_names} - {*NON_CONTEXT_COLUMNS, HASH_COLUMN})

    @property
    def hashes(self) -> set[str]:
        """The hashes that identify a duplicate, even one read with other settings. Zero means no rows."""
        return {digest for digest in (self.content_hash, self.raw_hash) if digest.strip("0")}


def _add_hash(hex_total: str, value: int) -> str:
    return f"{(int(hex_total or '0', 16) + value) % (1 << 64):016x}"


def prepare_impressions(request: IngestRequest, settings: Settings, writer: ObjectWriter) -> Iterator[StagedDay]:
    """Write the request's rows, and yield each affected day, merged with its stored segments."""
    new_segments: dict[date, list[SourceSegment]] = {day: [] for day in request.previous_days}
    for file in request.files:
        with create_temp_directory() as temp_directory:
            batches = read_impressions(file, request, settings)
            for day, segment in _write_segments(file, batches, temp_directory, writer).items():
                new_segments.setdefault(day, []).append(segment)
    for day, segments in sorted(new_segments.items()):
        new_hashes = [segment.content_hash for segment in segments]
        if not request.replace and (manifest := writer.find_manifest(day)):
            segments = [*_read_segments(writer, manifest, request.replaced_files), *segments]
        segments = _deduplicate_segments(segments)
        segments = [segment for segment in segments if segment.file_names and segment.row_count]
        segments, notes = _drop_reexported_segments(segments, new_hashes, writer.store)
        yield _prepare_day(day, segments, notes, writer)


def list_partitions(manifest: Manifest) -> list[ObjectRef]:
    """Return the objects that contain a day's impressions, in a deterministic order."""
    names = sorted(manifest.tables.keys() - {SEGMENTS_TABLE})
    return [object_ref for name in names for object_ref in manifest.tables[name]]


def _write_segments(
    file: InputFile, batches: Iterator[ImpressionBatch], temp_directory: Path, writer: ObjectWriter
) -> dict[date, SourceSegment]:
    segments: dict[date, SourceSegment] = defaultdict(lambda: SourceSegment([file.name]))
    withheld: dict[str, str] = {}  # per file, since one batch may have too few ids to detect
    partitioner = HashPartitioner(temp_directory)
    for batch in batches:
        segments[batch.day].add_batch(batch)
        withheld |= batch.withheld_columns
        if len(batch.table):
            partitioner.add_rows(batch.day, batch.table)
    capped_row_count = sum(segment.capped_row_count for segment in segments.values())
    if capped_row_count > sum(segment.row_count for segment in segments.values()) / 2:
        raise InvalidInputError(
            f"{file.name}: {capped_row_count:,} rows have more clicks than impressions. Check that the two "
            "columns are not swapped, in the file or under [columns.impressions]."
        )

    def encode_partition(partition: tuple[date, pa.Table]) -> tuple[date, pa.Buffer, int]:
        day, table = partition
        return day, partitions.encode_partition(table, withheld), len(table)

    for day, data, row_count in map_in_threads(encode_partition, partitioner.iter_partitions()):
        segments[day].objects.append(writer.put_object(day, data, row_count))
    for segment in segments.values():
        segment.columns = [name for name in segment.columns if name not in withheld]
        segment.withheld_columns = sorted(map(list, withheld.items()))
    return segments


def _deduplicate_segments(segments: list[SourceSegment]) -> list[SourceSegment]:
    """Merge segments that share a hash. A later one's rows win only if its content or columns differ."""
    merged: dict[str, SourceSegment] = {}
    content_hashes: dict[str, str] = {}  # by either hash of a segment
    for segment in segments:
        keys = sorted({content_hashes.get(digest, "") for digest in segment.hashes} & merged.keys())
        duplicates, identity = [merged.pop(key) for key in keys], (segment.content_hash, segment.columns)
        retained = next((old for old in duplicates if (old.content_hash, old.columns) == identity), segment)
        retained.file_names = sorted({name for copy in (*duplicates, segment) for name in copy.file_names})
        merged[retained.content_hash] = retained
        content_hashes |= dict.fromkeys(retained.hashes, retained.content_hash)
    return [merged[key] for key in sorted(merged)]


def _drop_reexported_segments(
    segments: list[SourceSegment], new_hashes: list[str], store: Store
) -> tuple[list[SourceSegment], list[str]]:
    """Return `segments` without those that a new one exports again, and a note on each replacement.

    `new_hashes` are the content hashes of the request's segments, in order.
    """
    if len(segments) < 2:
        return segments, []
    retained, notes = {segment.content_hash: segment for segment in segments}, []
    sketches, significance = _load_sketches(segments, store), REEXPORT_SIGNIFICANCE / len(segments) ** 2
    leading_hashes = {key: {*sketch[0, :LEADING_HASH_COUNT].tolist()} for key, sketch in sketches.items()}

    def select_overlapping(group: list[SourceSegment], others: list[SourceSegment]) -> list[SourceSegment]:
        other_hashes = np.concatenate([sketches[segment.content_hash][0] for segment in others])
        return [segment for segment in group if np.isin(sketches[segment.content_hash][0], other_hashes).any()]

    def resolve_overlap(old_keys: list[str], new_keys: list[str]) -> None:
        old, new = ([retained[key] for key in keys if key in retained] for keys in (old_keys, new_keys))
        if not (old and new):
            return
        old_sketch, new_sketch = (merge_sketches(sketches[s.content_hash] for s in group) for group in (old, new))
        has_timestamps = not any(segment.untimed_row_count for segment in old + new)
        if not is_reexport(old_sketch, new_sketch, has_timestamps=has_timestamps, significance=significance):
            return
        old, new = select_overlapping(old, new), select_overlapping(new, old)
        if sum(segment.row_count for segment in new) < MIN_REEXPORT_SHARE * sum(segment.row_count for segment in old):
            old, new = new, old
        for segment in old:
            del retained[segment.content_hash]
        old_names, new_names = (describe_files({n for s in group for n in s.file_names}) for group in (old, new))
        notes.append(f"{new_names} has mostly the same impressions as {old_names}, and is counted in its place.")

    new_keys = [key for key in dict.fromkeys(new_hashes) if key in retained]
    stored_keys = sorted(retained.keys() - {*new_keys})
    resolve_overlap(stored_keys, new_keys)  # a re-export may divide the rows among other files
    for index, key in enumerate(new_keys):
        if key not in retained:
            continue
        candidates = sorted(
            (-shared_count, abs(retained[other].row_count - retained[key].row_count), other)
            for other in (*stored_keys, *new_keys[:index])
            if other in retained and (shared_count := len(leading_hashes[key] & leading_hashes[other]))
        )
        for *_, other in candidates[:MAX_COMPARED_SEGMENTS]:
            resolve_overlap([other], [key])
    return list(retained.values()), notes


def _load_sketches(segments: list[SourceSegment], store: Store) -> dict[str, Sketch]:
    """Return comparable sketches. If an earlier release stored a segment without one, all come from stored rows."""
    if all(segment.sketch for segment in segments):
        return {segment.content_hash: np.array(segment.sketch, np.int64) for segment in segments}
    return {
        segment.content_hash: merge_sketches(
            build_sketch(hash_stored_rows(store.read_parquet(object_ref))) for object_ref in segment.objects
        )
        for segment in segments
    }


def _read_segments(writer: ObjectWriter, manifest: Manifest, replaced_files: frozenset[str]) -> Iterator[SourceSegment]:
    for row in writer.store.read_table(manifest, SEGMENTS_TABLE).to_pylist():
        file_names = [name for name in row["files"] if name not in replaced_files]
        row = LATER_COLUMN_DEFAULTS | row | {"files": file_names}
        if missing_columns := sorted(STORED_COLUMNS.keys() - row.keys()):
            raise MissingDataError(
                f"The stored impressions of {manifest.day} lack the columns {', '.join(missing_columns)} in "
                f"their {SEGMENTS_TABLE!r} table. Ingest the day again with --replace."
            )
        attributes = {attribute: row[column] for column, attribute in STORED_COLUMNS.items()}
        yield SourceSegment(**attributes, objects=manifest.tables[row["content"]])


def _prepare_day(day: date, segments: list[SourceSegment], notes: list[str], writer: ObjectWriter) -> StagedDay:
    if not segments:
        return StagedDay(day, compute_fingerprint(None), {}, InputMetadata(row_count=0))
    rows = [
        {column: getattr(segment, attribute) for column, attribute in STORED_COLUMNS.items()} | {"parts": None}
        for segment in segments
    ]
    tables = {segment.content_hash: segment.objects for segment in segments}
    tables[SEGMENTS_TABLE] = [writer.put_object(day, encode_parquet(pa.Table.from_pylist(rows)), len(rows))]
    withheld = {column: reason for segment in segments for column, reason in segment.withheld_columns}
    notes += [f"Not stored: {column} ({reason})." for column, reason in withheld.items()]
    if capped_row_count := sum(segment.capped_row_count for segment in segments):
        notes.append(f"{capped_row_count:,} row(s) have more clicks than impressions: clicks were capped.")
    if skipped_total_count := sum(segment.skipped_total_count for segment in segments):
        notes.append(f"{skipped_total_count:,} total row(s) were skipped.")
    metadata = ImpressionsMetadata(
        row_count=sum(segment.row_count for segment in segments),
        impression_count=sum(segment.impression_count for segment in segments),
        click_count=sum(segment.click_count for segment in segments),
        has_timestamps=not any(segment.untimed_row_count for segment in segments),
        columns=sorted({column for segment in segments for column in segment.columns}),
        withheld_columns=withheld,
        notes=notes,
    )
    digests = [[object_ref.digest for object_ref in segment.objects] for segment in segments]
    return StagedDay(day, compute_fingerprint(digests), tables, metadata)
