"""Ingest of the files that a user names, and the outcomes that report it."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from itertools import groupby

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.commit import IngestedDay, run_ingest
from bidwright.storage.ingest.metadata import InputMetadata
from bidwright.storage.ingest.request import UNDATED, IngestRequest
from bidwright.storage.readers.files import VersionedFile, find_files
from bidwright.storage.schemas import INPUT_SCHEMAS
from bidwright.storage.settings import Settings
from bidwright.tasks.core.days import get_today
from bidwright.tasks.core.executors import ProgressEvent, log_progress
from bidwright.tasks.core.outcomes import Outcome, State

MAX_LISTED_DAYS = 14


def require_files(patterns: Sequence[str | os.PathLike[str]]) -> list[VersionedFile]:
    """Return the distinct files that match `patterns`. Raises InvalidInputError if one matches nothing."""
    files: dict[str, VersionedFile] = {}
    for pattern in map(str, patterns):
        if not (matches := find_files(pattern)):
            raise InvalidInputError(f"There is no file at {pattern}. Check the path.")
        files |= {file.name: file for file in matches}
    return list(files.values())


def ingest_files(
    settings: Settings,
    kind: str,
    patterns: Sequence[str | os.PathLike[str]],
    day: date | None = None,
    replace_days: bool = False,
    force: bool = False,
) -> list[IngestedDay]:
    """Validate and store the files that match `patterns`: all of them, or none.

    Args:
        day: The day of rows that have no date.
        replace_days: Replace the days that the files contain, instead of adding to them.
        force: Allow `replace_days` to drop most of a day. Files with no rows then empty `day`.
    """
    if kind not in INPUT_SCHEMAS:
        raise InvalidInputError(f"{kind!r} is not a kind of input; use one of {', '.join(INPUT_SCHEMAS)}.")
    files = require_files(patterns)
    request = IngestRequest(
        INPUT_SCHEMAS[kind],
        files,
        day,
        replace_days,
        force=force,
        today=get_today(settings),
        on_rows=create_row_counter(kind),
    )
    days = run_ingest(request, settings)
    if not days and day and replace_days and force:
        days = run_ingest(replace(request, previous_days=frozenset([day])), settings)
    if not days and files and INPUT_SCHEMAS[kind].allows_empty_files:
        note = f"The input has no rows, which means no {kind}. To record that for a day, pass --day."
        return [IngestedDay(kind, UNDATED, False, InputMetadata(row_count=0, notes=[note]))]
    if not days:
        names = ", ".join(file.name for file in files[:3]) or "No file was named, so the input"
        raise InvalidInputError(f"{names} has no rows. Check the export.")
    return days


def to_outcome(ingested: IngestedDay) -> Outcome:
    """Return the outcome that reports an ingested day."""
    counts = ", ".join(f"{count:,} {name}" for name, count in ingested.metadata.get_counts().items())
    prefix = "The day holds" if ingested.day != UNDATED else "Without a date, the store holds"
    state: State = "done" if ingested.is_changed else "unchanged"
    notes = tuple(ingested.metadata.notes)
    return Outcome(f"ingest {ingested.kind}", ingested.day, state, f"{prefix} {counts}.", notes)


def summarize_outcomes(outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """Yield `outcomes` for display, with each long run of ingested days of one kind combined into one."""

    def get_group_key(outcome: Outcome) -> str | None:
        is_ingested_day = outcome.step.startswith("ingest ") and outcome.state != "failed" and outcome.day != UNDATED
        return outcome.step if is_ingested_day else None

    for step, group in groupby(outcomes, get_group_key):
        group_outcomes = list(group)
        if not step or len(group_outcomes) <= MAX_LISTED_DAYS:
            yield from group_outcomes
            continue
        days, changed_days = (
            sorted({outcome.day for outcome in group_outcomes}),
            {outcome.day for outcome in group_outcomes if outcome.state == "done"},
        )
        message = f"{len(days):,} days from {days[0]} to {days[-1]}, of which {len(changed_days):,} are new or changed."
        notes = tuple(dict.fromkeys(note for outcome in group_outcomes for note in outcome.notes))
        yield Outcome(step, UNDATED, "done" if changed_days else "unchanged", message, notes)


def create_row_counter(kind: str) -> Callable[[int], None]:
    """Return a callback that adds up the rows read, and logs the total as progress."""
    total_row_count = 0

    def count_rows(row_count: int) -> None:
        nonlocal total_row_count
        total_row_count += row_count
        log_progress(ProgressEvent(f"Reading {kind}, rows", total_row_count, 0))

    return count_rows
