"""The days that a scheduled run handles."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta

from bidwright.storage.errors import UnavailableError
from bidwright.storage.ingest.snapshot import list_commit_times
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Metadata, Store
from bidwright.tasks.core.days import list_days_ending, to_local_day
from bidwright.tasks.pipeline.graph import ANALYSES

ATTEMPTS_MANIFEST = "attempts"  # one for each day on which a run of all stages ended, even in failure
LAST_TIMEZONE_OFFSET = timedelta(hours=-12)  # where each day ends last


def get_last_complete_day(settings: Settings, scheduled_start: datetime) -> date:
    """Return the day before that of `scheduled_start`. It uses the calendar, as a day is not always 24 hours."""
    return to_local_day(settings, scheduled_start) - timedelta(1)


def get_days_to_run(settings: Settings, day: date) -> list[date]:
    """Return the missed days within `catch_up_days`, then `day`. A day that failed is left to a backfill."""
    store = Store(settings.store)
    attempt_times = list_commit_times(store, ATTEMPTS_MANIFEST)
    # A run that preceded the end of its day had only some of the data, so that day still counts as missed.
    premature_days = {other for other, time in attempt_times.items() if to_local_day(settings, time) <= other}
    attempted_days = sorted(attempt_times.keys() - premature_days)
    computed_days = [other for stage in ANALYSES for other in store.list_days(stage.name) if other < day]
    first_known_day = attempted_days[0] if attempted_days else max(computed_days, default=day)
    earlier_days = list_days_ending(day, settings.schedule.catch_up_days + 1)[:-1]
    due_days = (other for other in earlier_days if other > first_known_day or other in premature_days)
    return [*(other for other in due_days if other not in attempted_days), day]


def record_attempted_days(store: Store, days: Sequence[date]) -> None:
    """Record that a run of all stages has ended for `days`, so that catch-up skips them."""
    with suppress(UnavailableError):  # the days then count as missed, and run again
        attempt_times = list_commit_times(store, ATTEMPTS_MANIFEST)
        final_days = {day for day, time in attempt_times.items() if (time + LAST_TIMEZONE_OFFSET).date() > day}
        for day in sorted(set(days) - final_days):
            store.commit_manifest(ATTEMPTS_MANIFEST, day, "", {}, Metadata())
