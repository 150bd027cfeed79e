"""Calendar days, in the configured time zone."""

from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

from bidwright.storage.errors import BidwrightError
from bidwright.storage.settings import Settings

Day = date | str
MAX_DAY_COUNT = 3660
VALID_YEARS = range(1900, 2200)


def parse_day(day: Day) -> date:
    """Return `day` as a date. Raises BidwrightError unless it is a date or YYYY-MM-DD text in VALID_YEARS."""
    try:
        parsed = date.fromisoformat(day) if isinstance(day, str) else day
    except ValueError:
        raise BidwrightError(f"{day!r} is not a day. Write it as YYYY-MM-DD.") from None
    if parsed.year not in VALID_YEARS:
        raise BidwrightError(
            f"{day} is outside the years {VALID_YEARS[0]} to {VALID_YEARS[-1]}. Write it as YYYY-MM-DD."
        )
    return parsed.date() if isinstance(parsed, datetime) else parsed


def parse_optional_day(day: Day | None) -> date | None:
    return None if day is None else parse_day(day)


def list_days_between(first: date, last: date) -> list[date]:
    """Return the days from `first` to `last`, both included."""
    if first > last:
        raise BidwrightError(f"The first day, {first}, is after the last, {last}. Swap them.")
    if (last - first).days >= MAX_DAY_COUNT:
        raise BidwrightError(f"{first} to {last} is over the limit of {MAX_DAY_COUNT:,} days. Check the years.")
    return [first + timedelta(offset) for offset in range((last - first).days + 1)]


def list_days_ending(last: date, day_count: int) -> list[date]:
    """Return the `day_count` days that end with `last`."""
    return list_days_between(last - timedelta(day_count - 1), last)


def list_window_days(settings: Settings, last: date) -> list[date]:
    """Return the days of the bidding window that ends with `last`, including those in `exclude_days`."""
    return list_days_ending(last, settings.bids.window_days)


def to_local_day(settings: Settings, timestamp: datetime) -> date:
    """Return the day of an aware `timestamp` in the configured time zone."""
    return timestamp.astimezone(ZoneInfo(settings.timezone)).date()


def get_today(settings: Settings) -> date:
    """Return the current day in the configured time zone."""
    return to_local_day(settings, _get_current_time())


def validate_run_days(settings: Settings, days: Sequence[date]) -> Sequence[date]:
    """Return `days`. Raises BidwrightError if one is after today."""
    if max(days) > (today := get_today(settings)):
        raise BidwrightError(
            f"{max(days)} is in the future: today is {today} in {settings.timezone}. "
            "Give the last day of data, which is today or earlier."
        )
    return days


def _get_current_time() -> datetime:
    """The only read of the clock, which tests replace to set `get_today` for every module that imports it."""
    return datetime.now(UTC)
