"""The ingest transaction: validate and write every day first, and only then commit them."""

from dataclasses import dataclass
from datetime import date
from pkgutil import resolve_name

from bidwright.storage.ingest.checks import validate_not_future, validate_rebuilt_day, validate_retained_rows
from bidwright.storage.ingest.metadata import InputMetadata
from bidwright.storage.ingest.request import IngestRequest, ObjectWriter, StagedDay
from bidwright.storage.ingest.snapshot import IngestSnapshot
from bidwright.storage.parallel import raise_malloc_thresholds
from bidwright.storage.settings import Settings
from bidwright.storage.store.leases import acquire_lease
from bidwright.storage.store.manifests import Store

# Imported on use, so that one kind does not wait for the imports of the others.
PREPARERS = {
    "auctions": "bidwright.storage.ingest.auctions.prepare:prepare_auctions",
    "conversions": "bidwright.storage.ingest.conversions:prepare_conversions",
    "goals": "bidwright.storage.ingest.goals:prepare_goals",
    "results": "bidwright.storage.ingest.results.prepare:prepare_results",
    "creatives": "bidwright.storage.ingest.creatives.prepare:prepare_creatives",
    "impressions": "bidwright.storage.ingest.impressions.prepare:prepare_impressions",
}


@dataclass(frozen=True)
class IngestedDay:
    """A committed day. `metadata` describes all its stored rows, not only the new ones."""

    kind: str
    day: date
    is_changed: bool
    metadata: InputMetadata


def run_ingest(request: IngestRequest, settings: Settings) -> list[IngestedDay]:
    """Store the files of `request`, and return the days that they touch. Invalid input changes nothing."""
    raise_malloc_thresholds()
    ingested_by_day: dict[date, IngestedDay] = {}
    healed_days: set[date] = set()
    with acquire_lease(Store(settings.store).bucket):
        while not _try_ingest(request, settings, ingested_by_day, healed_days):
            pass  # another ingest committed one of the days, or a day was restored, so merge with its rows
    return sorted(ingested_by_day.values(), key=lambda ingested: ingested.day)


def _try_ingest(
    request: IngestRequest, settings: Settings, ingested_by_day: dict[date, IngestedDay], healed_days: set[date]
) -> bool:
    writer = ObjectWriter(IngestSnapshot(settings, request.schema), request.schema, healed_days)
    prepare = resolve_name(PREPARERS[request.schema.name])
    try:
        staged_days = list(prepare(request, settings, writer))
        skipped_days = request.list_expired_days() | ingested_by_day.keys()
        staged_days = [staged for staged in staged_days if staged.day not in skipped_days]
        validate_not_future(request)
        if _has_restored_day(writer, staged_days):
            writer.store.delete_objects(writer.written_objects)
            return False
        for staged in staged_days:
            _validate_day(request, writer, staged)
    except BaseException:
        writer.store.delete_objects(writer.written_objects)
        raise
    return all(_commit_day(request, writer, staged, ingested_by_day) for staged in staged_days)


def _has_restored_day(writer: ObjectWriter, staged_days: list[StagedDay]) -> bool:
    """Return whether a day that was staged without its damaged rows has become intact, with other rows."""
    heads = (
        (staged, writer.store.find_intact_head(writer.manifest_name, staged.day))
        for staged in staged_days
        if staged.day in writer.store.damaged_days
    )
    return any(
        head and head.fingerprint != staged.fingerprint and writer.store.has_intact_objects(head)
        for staged, head in heads
    )


def _validate_day(request: IngestRequest, writer: ObjectWriter, staged: StagedDay) -> None:
    store = writer.store
    if staged.day in store.damaged_days:
        validate_rebuilt_day(request, writer, staged)
    head = store.find_intact_head(writer.manifest_name, staged.day)
    # The rows of results are not stored by day, so their preparer makes this check.
    if head and request.schema.name not in ("goals", "results") and not store.is_premature(head):
        old_row_count = InputMetadata.from_manifest(head).row_count
        validate_retained_rows(request, staged.day, old_row_count, staged.metadata.row_count)


def _commit_day(
    request: IngestRequest, writer: ObjectWriter, staged: StagedDay, ingested_by_day: dict[date, IngestedDay]
) -> bool:
    store, day = writer.store, staged.day
    head = store.find_intact_head(writer.manifest_name, day)
    is_rebuilt = day in writer.healed_days | store.damaged_days | store.premature_days
    metadata = staged.metadata.model_copy(update={"file_names": _list_file_names(request, writer, staged)})
    if (is_rebuilt or not head or head.tables != staged.tables) and not store.commit_manifest(
        writer.manifest_name, day, staged.fingerprint, staged.tables, metadata
    ):
        return False
    notes = []
    if day in store.premature_days:
        notes = [f"The rows that were stored for {day} before that day began were discarded."]
    elif is_rebuilt and head:
        notes = ["Damaged data in the store was restored."]
    elif is_rebuilt:
        notes = ["The day's manifest was damaged, so it now holds only these files. Ingest any others again."]
    is_changed = is_rebuilt or not head or head.fingerprint != staged.fingerprint
    metadata = metadata.model_copy(update={"notes": metadata.notes + notes})
    ingested_by_day[day] = IngestedDay(writer.schema.name, day, is_changed, metadata)
    return True


def _list_file_names(request: IngestRequest, writer: ObjectWriter, staged: StagedDay) -> list[str]:
    names = {name for name, days in request.days_by_file.items() if staged.day in days}
    if not request.replace and (manifest := writer.find_manifest(staged.day)):
        if not (stored_names := InputMetadata.from_manifest(manifest).file_names):
            return []
        names |= {*stored_names} - request.replaced_files
    return sorted(names)
