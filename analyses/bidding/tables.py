"""Builds the columns of the `bids` and `campaigns` tables from a plan, with a reason for every row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bidwright.analyses.bidding.equilibrium.solver import EquilibriumResult
from bidwright.analyses.bidding.equilibrium.state import OVERSHOOT_TOLERANCE
from bidwright.analyses.bidding.problem import (
    BiddingProblem,
    compute_relative_deviation,
    divide_or_default,
    select_first_label,
)
from bidwright.analyses.kernels import Floats, Mask
from bidwright.analyses.replay.auction import CLICKS, CONVERSIONS, COST, GMV, IMPRESSIONS
from bidwright.analyses.replay.curves import ROUNDING_TOLERANCE

Columns = dict[str, NDArray[Any]]

GRID_STEP_FACTOR = 1.035  # a rate within one grid step of a limit counts as being at that limit
MARGINAL_ROI_STEP = 1.05  # marginal ROI is a central difference over this factor in each direction
KEYWORD_BIDS_REASON = "keyword bids are in the band and at least as good"
REASON_BY_GOAL = {
    "gmv": "the most GMV for the campaign's spend",
    "per_ad": "each ad keeps to its own cost band",
    "style": "impressions as even as the limits allow",
    "style_cost": "cost as even as the limits allow",
}
WINNERS_ONLY_REASON = "it wins every logged auction, so no gain can be shown: log the auctions that it loses too"
THIN_CURVES_REASON = "it has too few wins to bid higher without a risk of overspending"
UNSOLVED_REASON = "OSQP found no answer, so the campaign's ads are not evened out"


def build_ad_columns(problem: BiddingProblem, plan: EquilibriumResult) -> Columns:
    """Return the columns of the `bids` table, each of shape (ad_count,)."""
    ads, state, rates = problem.ads, plan.final_state, plan.final_state.take_rates
    is_planned, goal = ~np.isnan(rates), problem.campaigns.goal[ads.campaign_index]
    is_above_band = state.cost > state.optimizer.max_cost * (1 + OVERSHOOT_TOLERANCE + ROUNDING_TOLERANCE)
    is_outside_band = (state.is_below_band | is_above_band)[problem.group_index]
    is_below_min_roi = state.campaign_is_below_min_roi[ads.campaign_index]
    is_near_max = rates * GRID_STEP_FACTOR > problem.max_step_rate
    is_near_min = rates < problem.min_step_rate * GRID_STEP_FACTOR
    misses_own_band = (goal == "per_ad") & is_outside_band & is_planned & ~is_near_max
    reasons = {
        "no take rate was found within the limits that brings it nearer its band": ~is_planned & is_outside_band,
        "no take rate was found within the limits that meets min_roi": ~is_planned & is_below_min_roi,
        "at alpha_min": rates <= problem.min_rate * (1 + ROUNDING_TOLERANCE),
        "at alpha_max": rates >= problem.max_rate * (1 - ROUNDING_TOLERANCE),
        "cut past max_step to keep within the band, the budget or min_roi": rates < problem.min_step_rate,
        UNSOLVED_REASON: plan.is_unsolved[problem.group_index],
        WINNERS_ONLY_REASON: ~is_planned & ads.wins_every_auction,
        KEYWORD_BIDS_REASON: ~is_planned,
        THIN_CURVES_REASON: problem.is_capped & is_near_max,
        "outside its own cost band: no take rate tried fits it": misses_own_band,
        "at its neutral take rate, as max_step is 0": problem.min_step_rate == problem.max_step_rate,
        "raised as far as the limits allow": (rates > problem.neutral_rate) & is_near_max,
        "lowered as far as the limits allow": (rates < problem.neutral_rate) & is_near_min,
        **{reason: goal == name for name, reason in REASON_BY_GOAL.items()},
    }
    return {
        "status": np.where(is_planned, "planned", "keyword"),
        "reason": np.where(problem.is_adjustable, select_first_label(reasons, ""), problem.fixed_reason),
        "tk": ads.tk,
        "alpha": rates / ads.tk,
        "take_rate": rates,
        "max_bid_ratio": np.full(len(rates), problem.settings.max_bid_ratio),
        "base_cost": ads.base_totals[:, COST],
        "base_gmv": ads.base_totals[:, GMV],
        "cost": state.totals[:, COST],
        "gmv": state.totals[:, GMV],
        "impressions": state.totals[:, IMPRESSIONS],
        "clicks": state.totals[:, CLICKS],
        "conversions": state.totals[:, CONVERSIONS],
        "base_impressions": ads.base_totals[:, IMPRESSIONS],
        "neutral_rate": ads.neutral_rate,
    }


def build_campaign_columns(problem: BiddingProblem, plan: EquilibriumResult) -> Columns:
    """Return the columns of the `campaigns` table, each of shape (campaign_count,)."""
    campaigns, sum_ads, state = problem.campaigns, problem.sum_by_campaign, plan.final_state

    def sum_groups(group_values: Floats | Mask) -> Floats:
        return np.bincount(problem.group_campaign, group_values, problem.campaign_count).astype(float)

    cost, gmv = sum_ads(state.totals[:, COST]), sum_ads(state.totals[:, GMV])
    base_cost = sum_ads(problem.ads.base_totals[:, COST])
    is_off, is_planned = campaigns.goal == "off", sum_ads(~np.isnan(state.take_rates)) > 0
    is_fixed = sum_ads(problem.is_adjustable) == 0
    exceeds_budget = cost > campaigns.daily_budget * (1 + ROUNDING_TOLERANCE)
    is_over = exceeds_budget | (cost > problem.campaign_max_cost * (1 + OVERSHOOT_TOLERANCE) * (1 + ROUNDING_TOLERANCE))
    is_under = cost < problem.campaign_min_cost * (1 - ROUNDING_TOLERANCE)
    is_near_max = state.take_rates * GRID_STEP_FACTOR > problem.max_step_rate
    is_at_max_rates = sum_ads(problem.is_adjustable & ~is_near_max) == 0
    statuses = {"off": is_off, "keyword": is_fixed, "over_band": is_over, "under_band": is_under}
    reasons = {
        "its goal is off, and it is over its daily_budget": is_off & exceeds_budget,
        "its goal is off": is_off,
        "over its daily_budget: alpha_min or held ads allow no less": exceeds_budget,
        "none of its ads may move: the bids table says why": is_fixed,
        "over its band: alpha_min or held ads allow no less": is_over,
        "below min_roi: no take rates found within the limits meet it": state.campaign_is_below_min_roi,
        UNSOLVED_REASON: sum_groups(plan.is_unsolved) > 0,
        "min_roi holds its spend down": sum_groups(plan.is_roi_limited) > 0,
        f"under its band: {THIN_CURVES_REASON}": is_under & (sum_ads(problem.is_capped & is_near_max) > 0),
        "under its band: max_step or alpha_max allows no more": is_under & is_at_max_rates,
        "under its band: no take rates found within the limits spend more and stay under its top": is_under,
        KEYWORD_BIDS_REASON: ~is_planned,
        "daily_budget lowers its band": campaigns.daily_budget < campaigns.beta * base_cost,
        **{reason: campaigns.goal == name for name, reason in REASON_BY_GOAL.items()},
    }

    rates = np.where(np.isnan(state.take_rates), problem.neutral_rate, state.take_rates)
    has_bound = (problem.goal == "gmv") & problem.has_adjustable_ads
    max_cost = np.where(plan.is_roi_limited, state.cost, problem.max_cost)
    bound = sum_groups(state.optimizer.compute_gmv_bounds(rates, max_cost, has_bound))
    raised_totals, lowered_totals = (
        state.optimizer.calibrated.predict_totals(np.clip(rates * factor, problem.min_rate, problem.max_rate))
        for factor in (MARGINAL_ROI_STEP, 1 / MARGINAL_ROI_STEP)
    )
    cost_delta, gmv_delta, _ = map(sum_ads, raised_totals - lowered_totals)
    deviations = {
        f"{prefix}{name}_deviation": compute_relative_deviation(
            totals[:, measure], problem.ads.campaign_index, problem.campaign_count
        )
        for name, measure in (("impression", IMPRESSIONS), ("cost", COST))
        for prefix, totals in (("base_", problem.ads.base_totals), ("", state.totals))
    }
    return {
        "goal": campaigns.goal,
        "status": select_first_label(statuses | {"planned": is_planned}, "keyword"),
        "reason": select_first_label(reasons, ""),
        "base_cost": base_cost,
        "cost": cost,
        "base_gmv": sum_ads(problem.ads.base_totals[:, GMV]),
        "gmv": gmv,
        "gap": np.where(np.isnan(bound), np.nan, np.maximum(1 - divide_or_default(gmv, bound, 1.0), 0)),
        "marginal_roi": divide_or_default(gmv_delta, cost_delta),
        "band_low": np.where(is_off, np.nan, problem.campaign_min_cost),
        "band_high": np.where(is_off, np.nan, problem.campaign_max_cost),
        "daily_budget": np.where(np.isfinite(campaigns.daily_budget), campaigns.daily_budget, np.nan),
        "min_roi": np.where(campaigns.min_roi > 0, campaigns.min_roi, np.nan),
        **deviations,
    }
