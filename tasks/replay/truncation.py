"""The detection of a truncated log from a sample of its rows, and the search for its anchor."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from bidwright.analyses.bidding.truncation import find_candidate_limit, find_control_buckets
from bidwright.storage.ingest.auctions.profile import load_levels
from bidwright.storage.store.manifests import Manifest, ObjectRef, Store
from bidwright.tasks.core.days import list_days_ending
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.history import compare_history
from bidwright.tasks.replay.partitions import get_logged_column, iter_auctions

MAX_ANCHOR_AGE_DAYS = 56  # older keyword bids and prices no longer describe the market
MAX_ANCHOR_DAYS = 7


class LogSample(NamedTuple):
    """What a sample of one day shows. `control_buckets` has codes of `bucket` plus 1, with 0 for an empty cell."""

    candidate_limit: int | None
    control_buckets: list[int]


@dataclass(frozen=True)
class Truncation:
    """A window whose logs keep only the top `candidate_limit` candidates by bids other than keyword bids.

    Attributes:
        anchor_logs: The days on keyword bids, or with a control bucket, oldest first. Empty if there is no anchor.
    """

    candidate_limit: int
    anchor_logs: list[Manifest]

    def describe_anchor(self) -> str:
        """Return the finding and the source of the baseline, as a sentence without its full stop."""
        finding = f"The log keeps only each auction's top {self.candidate_limit} candidates, which the live bids select"
        if not self.anchor_logs:
            return f"{finding}, and no traffic of the last {MAX_ANCHOR_AGE_DAYS} days bid its keyword bids"
        period = f"{self.anchor_logs[0].day} to {self.anchor_logs[-1].day}"
        return f"{finding}, so the baseline is measured on the traffic of {period} that bid its keyword bids"


def has_keyword_bids_only(store: Store, log: Manifest) -> bool:
    """Return whether the day's `bid` column is its baseline."""
    levels = load_levels(store, log)
    return levels.get("keyword_bid", levels["bid"]) == levels["bid"]


def sample_log(context: StageContext, log: Manifest) -> LogSample:
    """Inspect one row group of the middle partition of `log`."""
    partitions, slot_count = log.tables["partitions"], len(context.settings.get_auction_settings().slots)
    return _sample_partition(context.store.bucket.location, partitions[(len(partitions) - 1) // 2], slot_count)


def find_truncation(
    context: StageContext, logs: Sequence[Manifest], unusable_days: Collection[date]
) -> Truncation | None:
    """Return the truncation of a window's `logs`, or None if they are complete or all on keyword bids."""
    store = context.store
    planned_logs = [log for log in logs if not has_keyword_bids_only(store, log)]
    if not planned_logs or not (candidate_limit := sample_log(context, planned_logs[-1]).candidate_limit):
        return None
    control_logs = [log for log in planned_logs if "bucket" in log.tables and sample_log(context, log).control_buckets]
    if control_logs:
        return Truncation(candidate_limit, [log for log in logs if log in control_logs or log not in planned_logs])
    days = (day for day in list_days_ending(context.day, MAX_ANCHOR_AGE_DAYS) if day not in unusable_days)
    recent_logs = (log for day in days if (log := store.find_manifest("auctions", day)))
    anchor_logs = [log for log in recent_logs if has_keyword_bids_only(store, log)][-MAX_ANCHOR_DAYS:]
    return Truncation(candidate_limit, _drop_anomalous_logs(context, anchor_logs) if anchor_logs else [])


def _drop_anomalous_logs(context: StageContext, logs: list[Manifest]) -> list[Manifest]:
    """Compare `logs` with the days around them, which may all be older than the window."""
    history = compare_history(context.with_day(logs[-1].day), (logs[-1].day - logs[0].day).days + 1)
    return [log for log in logs if not any(comparison.is_anomalous for comparison in history[log.day].values())]


@functools.lru_cache(maxsize=512)
def _sample_partition(location: str, partition: ObjectRef, slot_count: int) -> LogSample:
    """Cached, because every fingerprint of a plan needs it."""
    auctions, table = next(iter_auctions(Store(location), [partition], ["bucket"]))
    buckets = get_logged_column(table, "bucket", -1)
    control_buckets = [] if buckets is None else find_control_buckets(auctions, buckets + 1)
    return LogSample(find_candidate_limit(auctions, slot_count), control_buckets)
