"""The table `activity`: the part of each day in which each campaign is in the log, and what it spent there."""

from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.bidding.censoring import ACTIVITY_COLUMNS, FIRST_TIME, LAST_TIME, concat_activity
from bidwright.analyses.kernels import Floats
from bidwright.analyses.replay.auction import Auctions


def get_auction_times(auctions: Auctions, table: pa.Table, day: date) -> Floats:
    """Return each auction's time in seconds since 00:00 UTC of `day`, or NaN if `table` has no `timestamp`."""
    if "timestamp" not in table.column_names:
        return np.full(len(auctions.starts) - 1, np.nan)
    times: Floats = (table["timestamp"].to_numpy()[auctions.starts[:-1]] - np.datetime64(day)) / np.timedelta64(1, "s")
    return times


def build_activity_table(day: date, campaigns: pa.DictionaryArray, batches: list[Floats], ads: pa.Table) -> pa.Table:
    """Return a row for each campaign of `day`.

    Args:
        campaigns: The campaign of each row of `ads`, which has the day's sums.
        batches: The `record_activity` result of each batch, in time order.
    """
    activity = concat_activity(batches)
    if activity[:, FIRST_TIME].min() == activity[:, LAST_TIME].max():  # the timestamps are only dates
        activity[:, [FIRST_TIME, LAST_TIME]] = np.nan
    columns = {"campaign_id": campaigns.dictionary, "day": np.full(len(activity), np.datetime64(day))}
    for name in ("cost", "clicks"):
        columns[name] = np.bincount(campaigns.indices.to_numpy(), ads[f"logged_{name}"].to_numpy())
    return pa.table(columns | dict(zip(ACTIVITY_COLUMNS, activity.T, strict=True)))


def pivot_activity(table: pa.Table, days: list[date], campaign_ids: pa.Array) -> tuple[Floats, Floats, Floats]:
    """Return the activity, cost and clicks of `table`, with the leading axes (day, campaign); NaN where absent."""
    table = table.filter(pc.is_in(table["campaign_id"], campaign_ids))
    day_index = pc.index_in(table["day"], pa.array(days)).to_numpy()
    campaign_index = pc.index_in(table["campaign_id"], campaign_ids).to_numpy()
    names = (*ACTIVITY_COLUMNS, "cost", "clicks")
    values = np.full((len(days), len(campaign_ids), len(names)), np.nan)
    values[day_index, campaign_index] = np.column_stack([table[name].to_numpy() for name in names])
    return values[..., :-2], values[..., -2], values[..., -1]
