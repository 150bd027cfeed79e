"""The gate's checks. Each compares one statistic with a limit from the `[gate]` settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal

import numpy as np

from bidwright.analyses.bidding.problem import divide_or_default
from bidwright.analyses.gate.agreement import infer_tick_size
from bidwright.analyses.gate.anomalies import VOLUME_STATISTICS, Comparison
from bidwright.analyses.gate.parameters import GateSettings
from bidwright.analyses.kernels import Floats, Ints, Mask

MIN_BID_TOLERANCE, MAX_BID_TOLERANCE = 0.002, 0.05  # relative
MAX_MARKET_PRICE_RATIO = 50  # to the mean score; a CPM is about 1000
EXCLUDE_DAY_FIX = "or add the day to bids.exclude_days if it was an outage or a promotion"
NO_HISTORY_DETAIL = "There is no earlier day to compare with."


@dataclass(frozen=True)
class CheckResult:
    """One row of the `checks` table. `detail` states the finding and, for a failed check, the fix."""

    name: str
    status: Literal["passed", "held", "skipped"]
    detail: str
    value: float | None = None
    limit: float | None = None


def _build_result(name: str, failed: bool, value: float, limit: float, finding: str, fix: str) -> CheckResult:
    detail = f"{finding}: {fix}." if failed else f"{finding}."
    return CheckResult(name, "held" if failed else "passed", detail, float(value), limit)


def check_volume(day: date, comparisons: Mapping[str, Comparison]) -> CheckResult:
    """Check the counts of `auctions` and of `rows`, since a missing or repeated file can change either alone."""
    unit = next((name for name in VOLUME_STATISTICS if comparisons[name].is_anomalous), VOLUME_STATISTICS[0])
    volume = comparisons[unit]
    finding = f"The volume of {day} is {volume.value:,.0f} {unit}, {volume.ratio:.0%} of the usual {volume.usual:,.0f}"
    if volume.ratio > 1:
        limit, fix = volume.max_ratio, "check that no other day's or market's rows were ingested with it"
    else:
        limit, fix = volume.min_ratio, "ingest the rest of its logs"
    return _build_result("volume", volume.is_anomalous, volume.ratio, limit, finding, f"{fix}, {EXCLUDE_DAY_FIX}")


def check_level(column: str, day: date, level: Comparison) -> CheckResult:
    """Check the day's robust mean of `column` against the usual one, in both directions."""
    factor = max(level.ratio, 1 / level.ratio) if level.ratio else np.inf
    finding = f"Mean {column} on {day} is {level.describe_value()}"
    fix = f"check that the column is logged, and its unit and model, {EXCLUDE_DAY_FIX}"
    return _build_result(column, level.is_anomalous, factor, level.max_ratio, finding, fix)


def check_market_price_unit(day: date, comparisons: Mapping[str, Comparison]) -> CheckResult | None:
    """Return a failed check if `market_price` is far above the scores that it competes with, or else None."""
    market_price, score = comparisons["market_price"].value, comparisons["pctr"].value * comparisons["bid"].value
    if not score or market_price <= MAX_MARKET_PRICE_RATIO * score:
        return None
    finding = f"Mean market_price on {day} is {market_price:.3g}, but the mean of pctr times bid is {score:.3g}"
    fix = "give market_price for one impression, not a thousand (CPM), and in the unit of bid"
    return _build_result("market_price", True, market_price / score, MAX_MARKET_PRICE_RATIO, finding, fix)


def check_value_columns(undeclared_columns: Sequence[str]) -> CheckResult:
    """Check that take rates are computed from the same `pcvr` and `item_price` that the ad server will use."""
    if not undeclared_columns:
        return CheckResult("value_columns", "passed", "pcvr and item_price are logged, or declared as constants.")
    declarations = " and ".join(f'{column} = "=1"' for column in undeclared_columns)
    return CheckResult(
        "value_columns",
        "held",
        f"The logs have no {' or '.join(undeclared_columns)}, so an ad server that multiplies take_rate by the real "
        f"values would bid wrongly: log them or, if the server uses 1, set {declarations} under [columns.auctions].",
    )


def check_real_spend(cost: float, base_cost: float, real_cost: float, settings: GateSettings) -> CheckResult:
    """Check the plan's daily `cost` against `real_cost`, the median spend of the window's days.

    The change from `base_cost` to `cost` is what the goals ask for, so the limits allow for it. The lower limit is
    the square of the upper one, because a user may have lowered the goals since those days.
    """
    limit = settings.max_real_spend_ratio
    finding = f"The plan spends {cost:,.2f} a day, and recent days spent {real_cost:,.2f}"
    fix = "check the units of bid, paid, pctr and market_price, and slots and reserve under [auction]"
    if not base_cost:
        return _build_result("real_spend", True, 0, limit, "Keyword bids cost nothing in the replay", fix)
    if not real_cost:
        return CheckResult("real_spend", "skipped", "Recent days spent nothing.")
    ratio, requested_ratio = cost / real_cost, cost / base_cost
    is_plausible = min(requested_ratio, 1) / limit**2 <= ratio <= max(requested_ratio, 1) * limit
    return _build_result("real_spend", not is_plausible, ratio, limit, finding, fix)


def check_replay(winner_count: int, mismatch_count: int, settings: GateSettings) -> CheckResult:
    """Check the share of winners whose replayed slot or price differs from the logged one."""
    if not winner_count:
        return CheckResult("replay", "skipped", "The log has no slot or paid to compare with.")
    share, limit = mismatch_count / winner_count, settings.max_disagreement
    finding = f"Replay disagrees with the logged slot or paid on {share:.1%} of {winner_count:,} winners"
    fix = "check slots and reserve under [auction], and that the log has every candidate"
    return _build_result("replay", share > limit, share, limit, finding, fix)


def check_rivals(winner_counts: Ints, uncontested_counts: Ints, settings: GateSettings) -> CheckResult:
    """Check the share of uncontested winners in the last slot that any auction fills. Counts are by slot."""
    if not winner_counts.any():
        return CheckResult("rivals", "skipped", "No auction has a winner.")
    last_slot = np.flatnonzero(winner_counts)[-1]
    share, limit = uncontested_counts[last_slot] / winner_counts[last_slot], settings.max_unrivalled
    finding = f"{share:.0%} of last-slot winners have no rival below and no market_price"
    fix = "the log may be cut short, which makes clicks look free. Log the losers too, or market_price"
    return _build_result("rivals", share > limit, share, limit, finding, fix)


def check_truncation(finding: str, candidate_limit: int, has_anchor: bool) -> CheckResult:
    """Check that a log cut to its top `candidate_limit` candidates has traffic on keyword bids."""
    fix = "the baseline would drift. Log every candidate, or keep a control bucket or one whole day on keyword bids"
    detail = f"{finding}." if has_anchor else f"{finding}: {fix}."
    return CheckResult("truncation", "passed" if has_anchor else "held", detail, candidate_limit)


def compute_planned_bid_share(bid: Floats, pcvr: Floats, item_price: Floats, take_rate: Floats, tk: Floats) -> float:
    """Return the share of the rows with a `take_rate` whose `bid` is `take_rate * pcvr * item_price`.

    A bid that `tk` also explains is not a match: the advertiser was bidding that before the plan.
    """
    # The ad server used a pcvr that the log may have rounded.
    rounding = infer_tick_size(bid) + divide_or_default(bid * infer_tick_size(pcvr[pcvr < 1]), pcvr, 0.0)
    tolerance = np.clip(rounding / 2, MIN_BID_TOLERANCE * bid, MAX_BID_TOLERANCE * bid)

    def is_bid_at(rate: Floats) -> Mask:
        return np.abs(bid - rate * pcvr * item_price) <= tolerance

    return float((is_bid_at(take_rate) & ~is_bid_at(tk)).sum() / max(np.isfinite(take_rate).sum(), 1))


def check_baseline(shares: Mapping[date, float], has_keyword_bid: bool, settings: GateSettings) -> CheckResult:
    """Check that the baseline is not an earlier plan, given `compute_planned_bid_share` by the plan's day."""
    if not shares:
        return CheckResult("baseline", "skipped", "There is no earlier plan to compare with.")
    day, share = max(shares.items(), key=lambda item: item[1])
    failed, column = share > settings.max_own_bids, "keyword_bid values" if has_keyword_bid else "logged bids"
    finding = (
        f"{share:.0%} of planned ads' {column} are those of the plan from {day}"
        if failed
        else "The baseline is not an earlier plan's own bids"
    )
    fix = "the baseline would shrink night after night. Log the advertisers' own bids as keyword_bid"
    return _build_result("baseline", failed, share, settings.max_own_bids, finding, fix)


def check_spend(cost: float, min_cost: float, max_cost: float, settings: GateSettings) -> CheckResult:
    """Check how far the plan's total `cost` is outside the range `min_cost` to `max_cost`."""
    target, limit = min(max(cost, min_cost), max_cost), settings.max_spend_drift
    drift = cost / target - 1 if target else np.inf if cost else 0.0
    finding = f"The plan spends {cost:,.2f} a day, and the goals ask for {min_cost:,.2f} to {max_cost:,.2f}"
    fix = "the campaigns table says which limits are in the way"
    return _build_result("spend", abs(drift) > limit, drift, limit, finding, fix)
