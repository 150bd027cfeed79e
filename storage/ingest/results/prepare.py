"""Stages the days of a results ingest. Each export is one object, stored under the last day that it covers."""

from collections.abc import Iterator
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from bidwright.analyses.results.observations import METRICS
from bidwright.storage.errors import DamagedObjectError
from bidwright.storage.ingest.checks import describe_files, validate_retained_rows
from bidwright.storage.ingest.request import UNDATED, IngestRequest, ObjectWriter, StagedDay
from bidwright.storage.ingest.results.columns import find_alias_group
from bidwright.storage.ingest.results.export import ParsedExport, read_export
from bidwright.storage.ingest.results.metadata import Export, ExportsMetadata, list_exports
from bidwright.storage.ingest.results.overlaps import select_effective_rows
from bidwright.storage.schemas.results import RESULTS
from bidwright.storage.schemas.results_aliases import LEGACY_PERIOD_HEADERS
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Store, compute_fingerprint, encode_parquet


def prepare_results(request: IngestRequest, settings: Settings, writer: ObjectWriter) -> Iterator[StagedDay]:
    """Write the request's exports, and yield each day that gains or loses one."""
    old_exports = list_exports(writer.store)
    emptied_days = request.previous_days if request.replace else frozenset()
    retained_exports = [
        export
        for export in old_exports
        if export.file_name not in request.replaced_files and _get_manifest_day(export) not in emptied_days
    ]
    exports_by_digest = {export.object_ref.digest: export for export in retained_exports}
    notes: dict[date, list[str]] = {day: [] for day in request.previous_days}
    mapping = settings.columns.get(RESULTS.name, {})
    parsed_files = {f.name: read_export(f, request, mapping, settings.timezone) for f in request.files}
    request.days_by_file.update({name: set() for name in parsed_files})
    new_exports: list[Export] = []
    # Within one request, the file with the latest end date counts as the latest export.
    for parsed in sorted(filter(None, parsed_files.values()), key=_get_last_day):
        new_exports.append(export := _store_export(parsed, request, writer, [*old_exports, *new_exports]))
        exports_by_digest[export.object_ref.digest] = export
        request.days_by_file[parsed.file_name].add(_get_manifest_day(export))
        notes.setdefault(_get_manifest_day(export), []).extend(parsed.notes)
    exports = sorted(exports_by_digest.values(), key=lambda export: export.sequence_number)
    # A replaced export may be stored under another day than the one that replaces it.
    notes = {_get_manifest_day(export): [] for export in old_exports if export not in retained_exports} | notes
    _validate_objects(writer.store, [export for export in exports if _get_manifest_day(export) in notes])
    _validate_replacement(request, writer.store, old_exports, exports, new_exports)
    if new_exports:
        notes[max(notes)] += [f"{name} has no rows." for name, parsed in parsed_files.items() if not parsed]
        overlapping = [export for export in exports if any(map(export.has_overlap, new_exports))]
        if len(overlapping) > 1:
            notes[max(notes)] += select_effective_rows(writer.store, overlapping, date.max)[1]
    for day in sorted(notes):
        day_exports = [export for export in exports if _get_manifest_day(export) == day]
        objects = [export.object_ref for export in day_exports]
        fingerprint = compute_fingerprint([(e.object_ref.digest, e.sequence_number) for e in day_exports])
        row_count = sum(object_ref.row_count for object_ref in objects)
        metadata = ExportsMetadata(row_count=row_count, exports=day_exports, notes=notes[day])
        yield StagedDay(day, fingerprint, {RESULTS.name: objects} if objects else {}, metadata)


def _validate_objects(store: Store, exports: list[Export]) -> None:
    if damaged := [export for export in exports if not store.is_intact(export.object_ref)]:
        raise DamagedObjectError(
            f"The store's copy of {describe_files({export.file_name for export in damaged})} is damaged. "
            "Ingest the original again.",
            damaged[0].object_ref.key,
        )


def _validate_replacement(
    request: IngestRequest, store: Store, old_exports: list[Export], exports: list[Export], new_exports: list[Export]
) -> None:
    """Reject rewritten files that lose most of their rows, and a `request.replace` that does so for any day."""
    if request.force:
        return
    if replaced := [export for export in old_exports if export.file_name in request.replaced_files]:
        old_count, new_count = (sum(e.object_ref.row_count for e in group) for group in (replaced, new_exports))
        validate_retained_rows(request, _get_manifest_day(replaced[-1]), old_count, new_count)
    if not request.replace:
        return
    periods = []
    for group in (old_exports, exports):
        overlapping = [export for export in group if any(map(export.has_overlap, new_exports))]
        tables = [table for _, table in select_effective_rows(store, overlapping, date.max)[0]]
        starts, ends = (
            np.sort(pa.chunked_array([c for t in tables for c in t[name].chunks], pa.date32()).fill_null(UNDATED))
            for name in ("start", "end")
        )
        periods.append((starts, ends))
    days = np.union1d(*periods[0])
    old_counts, new_counts = (starts.searchsorted(days, "right") - ends.searchsorted(days) for starts, ends in periods)
    for day, old_count, new_count in zip(days.tolist(), old_counts.tolist(), new_counts.tolist(), strict=True):
        validate_retained_rows(request, day, old_count, new_count)


def _get_last_day(parsed: ParsedExport) -> date:
    return pc.max(parsed.table["end"]).as_py() or date.min


def _get_manifest_day(export: Export) -> date:
    return export.end if export.is_dated else UNDATED


def _store_export(
    parsed: ParsedExport, request: IngestRequest, writer: ObjectWriter, earlier_exports: list[Export]
) -> Export:
    """Write a new export. Without `request.replace`, a duplicate returns the earlier one and keeps its order."""
    table, data = parsed.table, encode_parquet(parsed.table)
    digest = xxhash.xxh3_128_hexdigest(memoryview(data))
    for export in () if request.replace else earlier_exports:
        if export.object_ref.digest == digest:
            if not writer.store.is_intact(export.object_ref):
                writer.put_object(_get_manifest_day(export), data, len(table))
            return export
        if _is_redated_copy(export, table, writer.store):
            return export
    end_range = pc.min_max(table["end"]).as_py()
    return Export(
        file_name=parsed.file_name,
        object_ref=writer.put_object(end_range["max"] or UNDATED, data, len(table)),
        sequence_number=max((export.sequence_number for export in earlier_exports), default=0) + 1,
        is_replacement=request.replace,
        network=parsed.network,
        columns=table.column_names,
        breakdowns=parsed.breakdowns,
        source_names=parsed.source_names,
        start=pc.min(table["start"]).as_py() or date.min,
        end=end_range["max"] or date.max,
        first_end=end_range["min"] or date.min,
    )


def _is_redated_copy(export: Export, table: pa.Table, store: Store) -> bool:
    """Return whether both are one file, dated once by its Start Date and End Date and once by `--day`."""
    if not export.is_dated or export.object_ref.row_count != len(table):
        return False
    unshared_names = {*export.columns} ^ {*table.column_names}
    if {find_alias_group(name, LEGACY_PERIOD_HEADERS) for name in unshared_names} != {*LEGACY_PERIOD_HEADERS}:
        return False
    metrics = [name for name in METRICS if name in export.columns]
    return store.read_parquet(export.object_ref, metrics).equals(table.select(metrics))
