"""Ingest of the new and changed files under `[sources]`."""

import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import date

from bidwright.storage.errors import BidwrightError, InvalidInputError
from bidwright.storage.ingest import conversions
from bidwright.storage.ingest.commit import IngestedDay, run_ingest
from bidwright.storage.ingest.request import UNDATED, IngestRequest
from bidwright.storage.readers.files import DAY_PLACEHOLDER, VersionedFile, find_dated_files, find_files
from bidwright.storage.schemas import INPUT_SCHEMAS
from bidwright.storage.schemas.base import InputSchema
from bidwright.storage.settings import Settings
from bidwright.storage.store.bucket import Bucket
from bidwright.storage.store.manifests import Store, compute_fingerprint
from bidwright.tasks.core.days import get_today, list_days_between, list_days_ending
from bidwright.tasks.core.outcomes import Outcome, find_failure, list_failed_days, record_error, record_failure
from bidwright.tasks.ingest.files import create_row_counter, require_files, summarize_outcomes, to_outcome
from bidwright.tasks.ingest.records import (
    SourceRecord,
    commit_records,
    find_damaged_days,
    find_superseded_parts,
    read_records,
)

MIN_LOG_DAYS = 7  # the gate compares a day with its week, however short the window


FilesByDay = dict[date, list[VersionedFile]]  # by the day in the file's path


def ingest_sources(
    settings: Settings,
    days: Sequence[date],
    on_outcome: Callable[[Outcome], None],
    stages: Collection[str] = (),
    kinds: Collection[str] = INPUT_SCHEMAS.keys(),
) -> list[Outcome]:
    """Ingest the new and changed source files that a run on `days` reads. An invalid file fails only its day.

    Args:
        on_outcome: Called with each outcome as it occurs, summarized for display.
        stages: The stages of the run, which decide how far back logs are read.
        kinds: The input kinds to ingest.
    """
    outcomes: list[Outcome] = []
    for day_outcomes in _iter_source_outcomes(settings, days, stages, kinds):
        for outcome in summarize_outcomes(day_outcomes):
            on_outcome(outcome)
        # A source with no files is only logged, because the stages may have stored rows to work on.
        outcomes += (outcome for outcome in day_outcomes if outcome.state != "skipped")
    return outcomes


def force_source_files(settings: Settings, kind: str, patterns: Sequence[str | os.PathLike[str]]) -> list[IngestedDay]:
    """Ingest the changed source files of each day that has a file in `patterns`, even if they drop most of a day.

    Does nothing unless every file in `patterns` is under the source of `kind`.
    """
    if kind not in settings.sources:
        return []
    source, names = _Source.find_all(settings, kind), {file.name for file in require_files(patterns)}
    names_by_day = {day: {file.name for file in files} for day, files in source.files_by_day.items()}
    if not names <= set().union(*names_by_day.values()):
        return []
    ingested_days = []
    for day in sorted(day for day in names_by_day if names & names_by_day[day]):
        ingested_days += source.ingest_changed_files(day, force=True)
        record_failure(source.store, f"ingest {kind}", day, "", None)
    return ingested_days


def heal_sources(settings: Settings) -> list[Outcome]:
    """Verify every stored day that came from `[sources]`, and ingest the files of the damaged ones again."""
    outcomes: list[Outcome] = []
    for kind in settings.sources:
        source = _Source.find_all(settings, kind)
        source.find_damage()
        for day in source.list_days_to_heal():
            try:
                outcomes += map(to_outcome, source.ingest_changed_files(day))
            except BidwrightError as error:
                outcomes.append(Outcome(f"ingest {kind}", day, "failed", str(error)))
    return outcomes


def _iter_source_outcomes(
    settings: Settings, days: Sequence[date], stages: Collection[str], kinds: Collection[str]
) -> Iterator[list[Outcome]]:
    for name, pattern in settings.sources.items():
        if name not in kinds:
            continue
        schema, step, store = INPUT_SCHEMAS[name], f"ingest {name}", Store(settings.store)
        source_days = list_days_between(
            list_days_ending(days[0], _get_lookback_days(settings, schema, stages))[0], days[-1]
        )
        try:
            source = _Source(settings, schema, files_by_day := _find_files_by_day(schema, pattern, source_days))
            source.find_damage(source_days, _read_failure_text(store, stages, source_days))
        except Exception as error:
            yield [record_error(store, step, UNDATED, "", error)]
            continue
        if not files_by_day:
            since = "" if schema.fits_in_memory else f"from {source_days[0]} "
            yield [Outcome(step, UNDATED, "skipped", f"No file matches {pattern} {since}up to {source_days[-1]}.")]
        for day in set(list_failed_days(store, step)) - files_by_day.keys():
            if day == UNDATED or day in source_days or (schema.fits_in_memory and day < source_days[0]):
                record_failure(store, step, day, "", None)  # the invalid file was removed
        for day in sorted(files_by_day):
            try:
                yield list(map(to_outcome, source.ingest_changed_files(day)))
                record_failure(store, step, day, "", None)
            except Exception as error:
                yield [record_error(store, step, day, "", error)]


def _read_failure_text(store: Store, stages: Collection[str], days: Sequence[date]) -> str:
    """Return the stored failures of `stages` on `days`, which have the key of any damaged object that they met."""
    steps = [(stage, day) for stage in {*stages, "day_curves"} for day in list_failed_days(store, stage) if day in days]
    return "\n".join(failure.message for step in steps if (failure := find_failure(store, *step)))


def _get_lookback_days(settings: Settings, schema: InputSchema, stages: Collection[str]) -> int:
    """Return how many days of a log the stages read to compute one day."""
    if schema.name == "impressions":
        return settings.context.window_days
    if schema.name == "conversions":
        return conversions.HISTORY_DAYS
    window_count = 2 if "study" in stages else 1  # the study plans on one window, and compares on the next
    return max(window_count * settings.bids.window_days, MIN_LOG_DAYS)


def _find_files_by_day(schema: InputSchema, pattern: str, days: list[date]) -> FilesByDay:
    """Return the files of `days` or, for a kind that fits in memory, of its whole history up to the last day."""
    if DAY_PLACEHOLDER not in pattern:
        return {UNDATED: require_files([pattern])}
    if not schema.fits_in_memory:
        listing = functools.cache(Bucket.list_objects)  # the days often share a directory
        return {
            day: files for day in days if (files := find_files(pattern.replace(DAY_PLACEHOLDER, str(day)), listing))
        }
    return _find_dated_files(pattern, days[-1])


def _find_dated_files(pattern: str, last_day: date) -> FilesByDay:
    files_by_day = defaultdict(list)
    for day_text, file in find_dated_files(pattern):
        if day_text <= str(last_day):
            try:
                files_by_day[date.fromisoformat(day_text)].append(file)
            except ValueError:
                raise InvalidInputError(f"{file.name}: {day_text} is not a date. Rename it.") from None
    return files_by_day


class _Source:
    """The files of one source, and the records of their last ingest."""

    def __init__(self, settings: Settings, schema: InputSchema, files_by_day: FilesByDay) -> None:
        self.settings, self.schema, self.files_by_day = settings, schema, files_by_day
        self.store = Store(settings.store)
        self._records_by_day = {day: read_records(self.store, schema.name, day) for day in files_by_day}
        self._damaged_days: set[date] = set()

    @classmethod
    def find_all(cls, settings: Settings, kind: str) -> "_Source":
        """Return the source of `kind` with its files of every day up to today."""
        pattern = settings.sources[kind]
        is_dated = DAY_PLACEHOLDER in pattern
        files_by_day = _find_dated_files(pattern, get_today(settings)) if is_dated else {UNDATED: find_files(pattern)}
        return cls(settings, INPUT_SCHEMAS[kind], files_by_day)

    def find_damage(self, log_days: Collection[date] | None = None, failure_text: str = "") -> None:
        """Mark the files of damaged days as changed: of a log, on `log_days`. Without those, verify every object."""
        days = {day for records in self._records_by_day.values() for item in records.values() for day in item.days}
        if log_days is not None and not self.schema.fits_in_memory:
            days &= {*log_days}
        self._damaged_days = find_damaged_days(self.store, self.schema, days, failure_text, verify_all=log_days is None)

    def list_days_to_heal(self) -> list[date]:
        """Return the days for which files are named that have rows of a damaged day."""
        return [day for day in sorted(self.files_by_day) if self._get_damaged_days(day)]

    def _get_damaged_days(self, day: date) -> set[date]:
        return self._damaged_days & {other for record in self._records_by_day[day].values() for other in record.days}

    def ingest_changed_files(self, day: date, *, force: bool = False) -> list[IngestedDay]:
        """Ingest the new and changed files named for `day`, and those that a damaged day needs again."""
        records, files = self._records_by_day[day], self.files_by_day[day]
        # The same file gives different rows under another time zone or column mapping.
        read_settings = [self.settings.timezone, self.settings.columns.get(self.schema.name, {})]
        fingerprints = {file.name: compute_fingerprint([file.version, read_settings]) for file in files}
        damaged_days = self._get_damaged_days(day)
        changed_files = [
            file
            for file in files
            if not (record := records.get(file.name))
            or record.fingerprint != fingerprints[file.name]
            or damaged_days.intersection(record.days)
        ]
        if not changed_files:
            return []
        other_files = [  # a file named for one day may have rows of another
            file
            for other_day, other_records in self._records_by_day.items()
            for file in (self.files_by_day[other_day] if damaged_days and other_day != day else ())
            if file.name in other_records and damaged_days.intersection(other_records[file.name].days)
        ]
        old_records = [records[file.name] for file in changed_files if file.name in records]
        # Unmodified files are read again for new settings, under which rows may rightly move between days.
        is_reread = [record.version for record in old_records] == [file.version for file in changed_files]
        request = IngestRequest(
            self.schema,
            changed_files + other_files,
            None if day == UNDATED or other_files else day,
            replace_by_source=True,
            previous_days=frozenset().union(*(record.days for record in old_records)),
            removed_files=find_superseded_parts(
                records.keys() - fingerprints.keys(), fingerprints.keys() - records.keys()
            ),
            force=force or (is_reread and not other_files),
            today=get_today(self.settings),
            on_rows=create_row_counter(self.schema.name),
        )
        ingested_days = run_ingest(request, self.settings)
        updated_days = {ingested.day for ingested in ingested_days}
        self._damaged_days -= updated_days
        for name in request.removed_files:
            record = records.pop(name)
            if remaining_days := sorted({*record.days} - updated_days):
                records[name] = record.model_copy(update={"days": remaining_days})
        for file in changed_files:
            file_days = sorted(request.days_by_file.get(file.name, ()))
            records[file.name] = SourceRecord(fingerprint=fingerprints[file.name], days=file_days, version=file.version)
        # Committed after the data: a crash in between only makes the files count as changed again.
        commit_records(self.store, self.schema.name, day, records)
        return ingested_days
