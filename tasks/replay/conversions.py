"""The stored conversions, matched to logged clicks, with the share of each click's sales that has arrived."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.evaluation.lag import MAX_LAG_DAYS, compute_max_lags, find_outages, fit_lag
from bidwright.analyses.kernels import Floats, Ints, Mask
from bidwright.storage.ingest.conversions import HISTORY_DAYS, SALES_SCHEMA
from bidwright.storage.schemas.conversions import CONVERSIONS
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.days import list_days_between
from bidwright.tasks.core.formatting import format_names
from bidwright.tasks.core.stage import StageContext

CLICK_KEY = ["click_day", "auction_id", "ad_id"]
MIN_MISMATCH_SALES = 10  # if none of this many sales of one click day matches, the ids differ
MIN_OBSERVED_LAG_DAYS = 7  # with less, a note says that the tail is extrapolated


@dataclass(frozen=True)
class MatchedSales:
    """The sales of a table of clicks. A click's expected `sale` is its final value times its `maturity`.

    Attributes:
        sale: The value of each click's sales less its refunds, at least 0, shape (click_count,).
        maturity: The share of each click's sales that has had time to arrive, shape (click_count,). Where the
            conversions say nothing about a click, it is 0, and so is `sale`.
        lag_rows: The fitted lag, as rows of `quantity`, `estimate`, `low` and `high`.
        notes: What the user should know about missing days and unmatched sales.
        maturity_log_error: The standard error of the log of the sum of `maturity`.
    """

    sale: Floats
    maturity: Floats
    lag_rows: list[dict[str, str | float]]
    notes: list[str]
    maturity_log_error: float


def get_conversions_inputs(context: StageContext, click_days: Collection[date]) -> object:
    """Return what `match_conversions` reads for clicks of `click_days`, as JSON values; None if nothing is stored."""
    if not (first_stored_day := _find_first_stored_day(context)):
        return None
    days = _list_feed_days(context, first_stored_day, min(click_days, default=context.day))
    return [days[0], [(manifest.day, manifest.fingerprint) for manifest in _find_manifests(context, days)]]


def match_conversions(context: StageContext, clicks: pa.Table) -> MatchedSales | None:
    """Match the conversions up to the context's day to `clicks`, or return None if none are stored.

    Args:
        clicks: Every clicked row of some days, with the columns `day`, `auction_id` and `ad_id`. Lags are in
            calendar days, so a `timestamp` is not read.
    """
    if not (first_stored_day := _find_first_stored_day(context)):
        return None
    days = _list_feed_days(context, first_stored_day, pc.min(clicks["day"]).as_py() or context.day)
    manifests = _find_manifests(context, days)
    sales = _read_sales(context, manifests)
    sale_day_index = _get_day_indices(sales["day"], days)
    stored_days = {manifest.day for manifest in manifests}
    is_stored = np.array([day in stored_days for day in days])
    is_outage = find_outages(is_stored, np.bincount(sale_day_index, minlength=len(days)))
    max_lags = np.append(compute_max_lags(~is_outage), -1)  # the last is for clicks outside `days`

    click_day_index = _get_day_indices(sales["click_day"], days)
    lags = sale_day_index - click_day_index
    is_observed = (click_day_index >= 0) & (lags <= max_lags[click_day_index])
    sales, lags, click_day_index = sales.filter(is_observed), lags[is_observed], click_day_index[is_observed]
    values, day_index = sales["sale"].to_numpy(), _get_day_indices(clicks["day"], days)
    lag = fit_lag(lags[values > 0], max_lags[click_day_index[values > 0]])
    notes = _describe_feed(days, is_outage, int(max_lags.max()), has_earlier_clicks=bool((day_index < 0).any()))

    click_index = _find_clicks(sales, clicks)
    is_matched, is_logged = click_index >= 0, np.isin(click_day_index, day_index)
    sale_counts, match_counts = (np.bincount(click_day_index, mask, len(days)) for mask in (is_logged, is_matched))
    is_mismatched = (match_counts == 0) & (sale_counts >= MIN_MISMATCH_SALES)
    if sale_counts.any() and not match_counts.any():
        is_mismatched[:] = True
    max_lags[:-1][is_mismatched] = -1
    if len(unmatched := sales.filter(is_logged & ~is_matched)):
        notes.append(
            _describe_unmatched(unmatched, int(is_logged.sum()), int((is_mismatched & (sale_counts > 0)).sum()))
        )

    sale = np.maximum(np.bincount(click_index[is_matched], values[is_matched], len(clicks)), 0.0)
    click_max_lags = max_lags[day_index]
    return MatchedSales(
        sale, lag.get_maturity(click_max_lags), lag.build_rows(), notes, lag.compute_log_error(click_max_lags)
    )


def _find_first_stored_day(context: StageContext) -> date | None:
    days = (day for day in context.store.list_days(CONVERSIONS.name) if day <= context.day)
    return next((day for day in days if context.store.find_manifest(CONVERSIONS.name, day)), None)


def _list_feed_days(context: StageContext, first_stored_day: date, first_click_day: date) -> list[date]:
    first_day = min(first_click_day, context.day - timedelta(HISTORY_DAYS - 1))
    return list_days_between(max(first_day, first_stored_day), context.day)


def _find_manifests(context: StageContext, days: list[date]) -> list[Manifest]:
    return [manifest for day in days if (manifest := context.store.find_manifest(CONVERSIONS.name, day))]


def _get_day_indices(values: pa.ChunkedArray, days: list[date]) -> Ints:
    """Return the index of each value in `days`, or -1."""
    return np.asarray(pc.index_in(values, pa.array(days)).fill_null(-1))


def _read_sales(context: StageContext, manifests: list[Manifest]) -> pa.Table:
    """Return the distinct rows, sorted, each with the first `day` on which it was reported."""
    tables = [SALES_SCHEMA.append(pa.field("day", pa.date32())).empty_table()]
    for manifest in manifests:
        table = context.store.read_table(manifest, CONVERSIONS.name)
        tables.append(table.append_column("day", pa.repeat(manifest.day, len(table))))
    sales = pa.concat_tables(tables).group_by(SALES_SCHEMA.names).aggregate([("day", "min")])
    return sales.rename_columns({"day_min": "day"}).sort_by([(name, "ascending") for name in SALES_SCHEMA.names])


def _find_clicks(sales: pa.Table, clicks: pa.Table) -> Ints:
    """Return the index in `clicks` of each sale's click, or -1."""
    # The join is given only the auctions that have a sale, which are a small share of the clicks.
    has_sale = pc.is_in(clicks["auction_id"].cast(pa.string()), sales["auction_id"].combine_chunks())
    candidates = clicks.select(["day", "auction_id", "ad_id"]).filter(has_sale).rename_columns(CLICK_KEY)
    sale_keys = sales.select(CLICK_KEY)
    candidates = candidates.cast(sale_keys.schema).append_column("click", pa.array(np.flatnonzero(has_sale)))
    pairs = sale_keys.append_column("sale", pa.array(np.arange(len(sales)))).join(
        candidates, CLICK_KEY, join_type="inner"
    )
    click_index = np.full(len(sales), -1)
    click_index[pairs["sale"].to_numpy()] = pairs["click"].to_numpy()
    return click_index


def _describe_feed(days: list[date], is_outage: Mask, max_lag: int, *, has_earlier_clicks: bool) -> list[str]:
    notes = []
    if has_earlier_clicks:
        notes.append(f"The conversions begin on {days[0]}, so they say nothing about earlier clicks.")
    if is_outage.any():
        missing_days = format_names([str(days[index]) for index in np.flatnonzero(is_outage)])
        notes.append(
            f"No conversions are stored for {missing_days}, so sales from then on count as unknown for the clicks "
            "up to then. Ingest the missing files; for a day without sales, ingest an empty file with --day."
        )
    if 0 <= max_lag < MIN_OBSERVED_LAG_DAYS:
        notes.append(
            f"The conversions cover only {max_lag + 1} consecutive day(s), so the share of sales that arrive "
            f"later, up to {MAX_LAG_DAYS} days after the click, is a rough estimate."
        )
    return notes


def _describe_unmatched(unmatched: pa.Table, sale_count: int, mismatched_day_count: int) -> str:
    (example,) = unmatched[:1].to_pylist()
    note = (
        f"{len(unmatched):,} of {sale_count:,} conversions match no clicked row and are not counted, such as "
        f"auction {example['auction_id']!r}, ad {example['ad_id']!r} on {example['click_day']}."
    )
    if mismatched_day_count:
        note += (
            f" None matches on {mismatched_day_count} day(s), whose sales therefore count as unknown. "
            "Check that auction_id, ad_id and click_day are written as in the log."
        )
    return note
