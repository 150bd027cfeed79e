"""The comparison of the recent days' logs with each other, from their manifests alone."""

from datetime import date, timedelta

from bidwright.analyses.gate.anomalies import Comparison, DayStatistics, compare_days
from bidwright.storage.ingest.auctions.profile import load_levels
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.days import list_days_ending
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.partitions import COLUMN_DEFAULTS

MIN_HISTORY_DAYS = 7  # the medians need a week, even if the window is shorter


def list_history_days(context: StageContext, day_count: int | None = None) -> list[date]:
    """Return the days to compare for a window of `day_count` days; by default, the configured window."""
    return list_days_ending(context.day, max(day_count or context.settings.bids.window_days, MIN_HISTORY_DAYS))


def compare_history(context: StageContext, day_count: int | None = None) -> dict[date, dict[str, Comparison]]:
    """Return the comparisons of each logged day of `list_history_days` that is not in `exclude_days`."""
    days = list_history_days(context, day_count)
    logs = _find_logs(context, days)
    if not logs:
        return {}
    statistics_by_day: dict[date, DayStatistics] = {}
    earlier_logs = _find_logs(context, list_days_ending(days[-1] - timedelta(7), len(days) + 7))
    had_keyword_bid = any(
        "keyword_bid" in AuctionsMetadata.from_manifest(log).columns for log in earlier_logs if log.day < days[0]
    )
    for log in logs:
        levels = load_levels(context.store, log)
        # Without keyword_bid the baseline is `bid`, which is wrong once the column has been in use.
        default_keyword_bid = 0.0 if had_keyword_bid else levels["bid"]
        had_keyword_bid |= "keyword_bid" in levels
        statistics_by_day[log.day] = _get_volume(log) | COLUMN_DEFAULTS | {"keyword_bid": default_keyword_bid} | levels
    volumes = {log.day: _get_volume(log) for log in earlier_logs}
    return compare_days(statistics_by_day, volumes, context.settings.gate)


def _find_logs(context: StageContext, days: list[date]) -> list[Manifest]:
    included_days = (day for day in days if day not in context.settings.bids.exclude_days)
    return [log for day in included_days if (log := context.store.find_manifest("auctions", day))]


def _get_volume(log: Manifest) -> dict[str, float]:
    metadata = AuctionsMetadata.from_manifest(log)
    return {"auctions": metadata.auction_count, "rows": metadata.row_count}
