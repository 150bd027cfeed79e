"""Budget censoring: a campaign that exhausts its budget leaves the log, so the log covers only part of its day.

An exit is a last auction that is too early to be chance. It counts as an exhausted budget if it is abrupt, does not
recur at one time of day, and comes when the day's spend reaches the declared budget or the campaign's usual maximum.
"""

from typing import NamedTuple

import numpy as np

from bidwright.analyses.bidding.problem import divide_or_default
from bidwright.analyses.kernels import Floats, Ints, Mask, compile_kernel
from bidwright.analyses.replay.auction import Auctions

# The columns of `record_activity`. A position counts the auctions before one, and a value sums their predicted GMV.
ACTIVITY_COLUMNS = (
    "auctions",
    "position_sum",
    "first_position",
    "first_value",
    "first_time",
    "last_position",
    "last_value",
    "last_time",
)
COUNT, POSITION_SUM, FIRST_POSITION, FIRST_VALUE, FIRST_TIME, LAST_POSITION, LAST_VALUE, LAST_TIME = range(8)

MAX_EXIT_PROBABILITY = 1e-6  # of so early a last auction by chance; low enough for 10,000 campaigns over a week
MIN_MEAN_POSITION = 0.45  # within its active period; 0.5 for an abrupt exit, and 0.33 for traffic that fades linearly
SPEND_TOLERANCE, MAX_SPEND_TOLERANCE = 0.1, 0.5  # in log spend, before and after the sampling error of clicks is added
SCHEDULE_GAP_COUNT = 2  # scheduled exits differ by less than this many mean gaps between the campaign's auctions
SCHEDULE_JITTER_SECONDS = 120


@compile_kernel
def record_activity(auctions: Auctions, times: Floats, campaign_index: Ints, activity: Floats, totals: Floats) -> None:
    """Add `auctions`, which follow those already recorded, to each campaign's row of `activity`.

    Args:
        times: (auction_count,) in seconds, or NaN.
        campaign_index: (ad_count,) each ad's campaign.
        activity: (campaign_count, len(ACTIVITY_COLUMNS)), initially zero.
        totals: The running position and value, initially zero.
    """
    position, value = totals
    for auction in range(len(times)):
        start, end, value_sum = auctions.starts[auction], auctions.starts[auction + 1], 0.0
        for row in range(np.uint64(start), np.uint64(end)):
            value_sum += auctions.pctr[row] * auctions.pcvr[row] * auctions.item_price[row]
        next_value = value + value_sum / (end - start)  # a mean, because exits reduce the number of candidates
        for row in range(np.uint64(start), np.uint64(end)):
            campaign = np.uint32(campaign_index[np.uint32(auctions.ad_index[row])])
            if activity[campaign, COUNT] == 0:
                activity[campaign, FIRST_POSITION], activity[campaign, FIRST_VALUE] = position, value
                activity[campaign, FIRST_TIME] = times[auction]
            is_new = activity[campaign, LAST_POSITION] <= position
            activity[campaign, COUNT] += is_new
            activity[campaign, POSITION_SUM] += is_new * (position + 0.5)
            activity[campaign, LAST_POSITION], activity[campaign, LAST_VALUE] = position + 1, next_value
            activity[campaign, LAST_TIME] = times[auction]
        position, value = position + 1, next_value
    totals[0], totals[1] = position, value


def concat_activity(batches: list[Floats]) -> Floats:
    """Join the `record_activity` results of a day's consecutive batches, with positions and values as shares."""
    activity = np.zeros_like(batches[0])
    for batch in batches:
        position, value = activity[:, [LAST_POSITION, LAST_VALUE]].max(axis=0)
        shifted = batch + np.array([0, 0, position, value, 0, position, value, 0])
        is_first, is_present = activity[:, COUNT] == 0, batch[:, COUNT] > 0
        activity[is_first, FIRST_POSITION:LAST_POSITION] = shifted[is_first, FIRST_POSITION:LAST_POSITION]
        activity[is_present, LAST_POSITION:] = shifted[is_present, LAST_POSITION:]
        activity[:, POSITION_SUM] += batch[:, POSITION_SUM] + position * batch[:, COUNT]
        activity[:, COUNT] += batch[:, COUNT]
    activity[:, [POSITION_SUM, FIRST_POSITION, LAST_POSITION]] /= activity[:, LAST_POSITION].max()
    activity[:, [FIRST_VALUE, LAST_VALUE]] /= activity[:, LAST_VALUE].max() or 1.0
    return activity


class Exhaustion(NamedTuple):
    """The exhausted budgets of a window.

    Attributes:
        is_exhausted: (day_count, campaign_count).
        coverage: (day_count, campaign_count) the share of the value of its traffic that the campaign was logged in.
        budget: (campaign_count,) the declared budget, or else the inferred one; infinite if it was never exhausted.
    """

    is_exhausted: Mask
    coverage: Floats
    budget: Floats


def detect_exhaustion(activity: Floats, cost: Floats, clicks: Floats, daily_budget: Floats) -> Exhaustion:
    """Find the days on which each campaign exhausted its budget.

    Args:
        activity: (day_count, campaign_count, len(ACTIVITY_COLUMNS)) from `concat_activity`; NaN on an absent day.
        cost, clicks: (day_count, campaign_count) the expected totals of the logged bids; NaN on an absent day.
        daily_budget: (campaign_count,) infinite where none is declared.
    """
    is_exit = _find_exits(activity)
    tolerance = np.minimum(
        SPEND_TOLERANCE + 2 * divide_or_default(np.ones_like(clicks), clicks**0.5), MAX_SPEND_TOLERANCE
    )
    max_cost = cost * np.exp(tolerance)
    reaches_maximum = is_exit & (cost > 0) & (max_cost >= np.fmax.reduce(cost))
    reaches_budget = is_exit & (np.where(reaches_maximum, max_cost, cost * np.exp(SPEND_TOLERANCE)) >= daily_budget)

    # Without a declared budget the evidence is a second day, and without timestamps a schedule cannot be excluded.
    is_complete = ~is_exit & (cost > 0)
    reaches_maximum &= np.isfinite(activity[..., LAST_TIME]) & (
        reaches_maximum.sum(axis=0) + is_complete.any(axis=0) > 1
    )
    reaches_maximum &= ~(_compute_medians(cost, reaches_maximum) < _compute_medians(cost, is_complete))

    is_exhausted = reaches_budget | reaches_maximum
    is_exhausted &= ~(_find_scheduled_exits(activity, is_exit) | _find_scheduled_exits(activity, is_exhausted))
    budget = np.where(np.isfinite(daily_budget), daily_budget, _compute_medians(cost, is_exhausted))
    budget[~is_exhausted.any(axis=0)] = np.inf
    return Exhaustion(is_exhausted, _compute_coverage(activity, is_exit, is_exhausted), budget)


def _find_exits(activity: Floats) -> Mask:
    """Test the last position against auctions spread evenly from the campaign's earliest start to the day's end."""
    count, first, last = (activity[..., column] for column in (COUNT, FIRST_POSITION, LAST_POSITION))
    start = np.fmin.reduce(first)
    is_early = ((last - start) / (1 - start)) ** (count - 1) < MAX_EXIT_PROBABILITY
    mean_position = (activity[..., POSITION_SUM] / count - first) / (last - first)
    is_exit: Mask = is_early & (mean_position + 3 / np.sqrt(12 * count) >= MIN_MEAN_POSITION)
    return is_exit


def _find_scheduled_exits(activity: Floats, is_exit: Mask) -> Mask:
    """Return the exits that are at the campaign's usual exit time, if most of at least two are."""
    times = activity[..., LAST_TIME]
    mean_gap = _compute_medians((times - activity[..., FIRST_TIME]) / activity[..., COUNT], is_exit)
    tolerance = np.maximum(SCHEDULE_GAP_COUNT * mean_gap, SCHEDULE_JITTER_SECONDS)
    deviation = np.abs(times - _compute_medians(times, is_exit))
    has_schedule = (is_exit.sum(axis=0) > 1) & (_compute_medians(deviation, is_exit) <= tolerance)
    is_scheduled: Mask = has_schedule & (deviation <= 5 * tolerance)
    return is_scheduled


def _compute_coverage(activity: Floats, is_exit: Mask, is_exhausted: Mask) -> Floats:
    """The campaign's traffic runs from its earliest start to the end of the day, or of its schedule if that shows."""
    start, last = np.fmin.reduce(activity[..., FIRST_VALUE]), activity[..., LAST_VALUE]
    latest = np.fmax.reduce(last)
    end = np.where((is_exit & ~is_exhausted & (last == latest)).any(axis=0), latest, 1.0)
    coverage = divide_or_default(last - start, np.broadcast_to(end - start, last.shape), 1.0)
    return np.where(is_exhausted & (coverage > 0), coverage, 1.0)


def _compute_medians(values: Floats, is_selected: Mask) -> Floats:
    """Return the median over the selected days, the first axis; NaN if there are none."""
    ordered = np.sort(np.where(is_selected, values, np.nan), axis=0)
    count = np.isfinite(ordered).sum(axis=0)
    medians: Floats = np.take_along_axis(ordered, np.array([(count - 1) // 2, count // 2]), axis=0).mean(axis=0)
    return medians
