"""The value level of each recent day, from the per-ad means that ingest stores."""

import functools
from collections.abc import Collection, Sequence
from datetime import date
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc

from bidwright.analyses.bidding.value_level import (
    HISTORY_DAYS,
    estimate_log_change,
    forecast_value_scales,
    remove_selection_bias,
)
from bidwright.analyses.kernels import Floats
from bidwright.storage.ingest.auctions.profile import load_ad_values, load_levels
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.storage.store.manifests import Manifest, Store
from bidwright.tasks.core.days import list_days_ending
from bidwright.tasks.replay.truncation import has_keyword_bids_only


def compute_log_levels(store: Store, logs: Sequence[Manifest], is_truncated: bool = False) -> Floats:
    """Return the log value level of each of `logs` relative to the first, by chaining the changes between them."""
    changes = [
        _compare_logs(store.bucket.location, *(log.model_dump_json() for log in pair)) for pair in pairwise(logs)
    ]
    log_levels = np.append(0.0, np.nan_to_num(changes).cumsum())
    if not is_truncated:
        return log_levels
    return remove_selection_bias(log_levels, np.array([not has_keyword_bids_only(store, log) for log in logs]))


def compute_anchor_scales(store: Store, anchor_logs: Sequence[Manifest], last_log: Manifest) -> Floats:
    """Return the factor that brings each of the `anchor_logs` of a truncated log to the level of `last_log`."""
    logs = [*anchor_logs, last_log]
    first_day, last_day = min(log.day for log in logs), max(log.day for log in logs)
    log_levels = _compute_daily_levels(store, list_days_ending(last_day, (last_day - first_day).days + 1), logs, ())
    selected_levels = log_levels[[(log.day - first_day).days for log in logs]]
    scales: Floats = np.exp(selected_levels[-1] - selected_levels[:-1])
    return scales


def compute_value_scales(
    store: Store, last_day: date, window_logs: Sequence[Manifest], excluded_days: Collection[date], is_truncated: bool
) -> Floats:
    """Return the factor that brings each of `window_logs` to the level forecast for the day after `last_day`."""
    days = list_days_ending(last_day, max(HISTORY_DAYS, (last_day - window_logs[0].day).days + 1))
    log_levels = _compute_daily_levels(store, days, window_logs, excluded_days, is_truncated)
    # Shoppers' intent varies between auctions with a coefficient of variation of up to about 1.
    sampling_error = min(AuctionsMetadata.from_manifest(log).auction_count for log in window_logs) ** -0.5
    return forecast_value_scales(log_levels, np.array([days.index(log.day) for log in window_logs]), sampling_error)


def _compute_daily_levels(
    store: Store,
    days: list[date],
    required_logs: Sequence[Manifest],
    excluded_days: Collection[date],
    is_truncated: bool = True,
) -> Floats:
    """Return the log level of each of `days`, with NaN for one that has no usable log and is not in `required_logs`."""
    log_by_day = {log.day: log for log in required_logs}
    for day in set(days).difference(log_by_day, excluded_days):
        log = store.find_manifest("auctions", day)
        if log and all(load_levels(store, log).get(name, 1) for name in ("pcvr", "item_price")):
            log_by_day[day] = log
    logs, log_levels = [log_by_day[day] for day in sorted(log_by_day)], np.full(len(days), np.nan)
    log_levels[[days.index(log.day) for log in logs]] = compute_log_levels(store, logs, is_truncated)
    return log_levels


@functools.lru_cache(maxsize=512)
def _compare_logs(location: str, earlier_json: str, later_json: str) -> float:
    """Cached, because every fingerprint of a plan needs it. The manifests are passed as JSON to be hashable."""
    store = Store(location)
    earlier, later = (load_ad_values(store, Manifest.model_validate_json(text)) for text in (earlier_json, later_json))
    earlier = earlier.take(pc.index_in(later["ad_id"], earlier["ad_id"].combine_chunks()))
    weights = np.fmin(earlier["rows"].to_numpy(), later["rows"].to_numpy()).astype(float)
    return estimate_log_change(earlier["value"].to_numpy(), later["value"].to_numpy(), weights)
