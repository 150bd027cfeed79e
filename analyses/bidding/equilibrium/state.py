"""The solver's state after one joint replay, and the update that leads to the next state."""

from collections.abc import Generator
from typing import NamedTuple, TypeVar

import numpy as np

from bidwright.analyses.bidding.optimizer import BidOptimizer
from bidwright.analyses.bidding.problem import BiddingProblem, divide_or_default
from bidwright.analyses.bidding.response import CalibratedCurves
from bidwright.analyses.kernels import Floats, Mask
from bidwright.analyses.replay.auction import COST, GMV, IMPRESSIONS, KEYWORD_BIDS
from bidwright.analyses.replay.curves import ROUNDING_TOLERANCE, Curves

Result = TypeVar("Result")
# A computation that needs joint replays. It yields take rates or KEYWORD_BIDS, shape (ad_count,), and is sent
# daily totals, shape (ad_count, measure_count). The caller replays, so one log scan can serve several solvers.
ReplaySolver = Generator[Floats, Floats, Result]

OVERSHOOT_TOLERANCE = 0.01  # the fraction by which cost may exceed a band without repair; budgets have no tolerance


class RateUpdate(NamedTuple):
    """One round's change: groups that are `is_updated` take `rates`; `is_reverted` ones, their keyword bids."""

    is_updated: Mask
    rates: Floats
    is_reverted: Mask | np.bool_ = np.False_


class IterationState:
    """One round's bids, the totals of their joint replay, and the limits that each group violates.

    Attributes:
        round_index: The number of joint replays so far; 0 for the baseline.
        rates: (ad_count,) the iterate. It starts at the neutral rates, and is never NaN.
        take_rates: (ad_count,) the replayed bids: `rates`, or KEYWORD_BIDS for fixed ads and unplanned groups.
        totals: (ad_count, measure_count) daily means from the joint replay of `take_rates`.
        optimizer: Optimizes on the curves calibrated to `totals`, and holds this round's bands.
        campaign_is_below_min_roi: (campaign_count,) GMV over cost is below `min_roi`.

    Attributes of shape (group_count,):
        is_planned: The group bids take rates, not keyword bids.
        cost, gmv, objective: The group's results in the joint replay.
        campaign_exceeds_tolerance: Its campaign is above its budget, or over OVERSHOOT_TOLERANCE above its band.
        is_above_band: Cost is above the band, or `campaign_exceeds_tolerance`.
        exceeds_tolerance: Cost is over OVERSHOOT_TOLERANCE above the band, or `campaign_exceeds_tolerance`.
        is_below_band: Cost is below the band.
        is_below_min_roi: Its campaign is below `min_roi`.
        roi_ratio: Its campaign's ROI divided by `min_roi`, or infinity. ROI is roughly inversely proportional
            to take rates, so this estimates the factor by which they may change, without using the curves.
        can_decrease: It has an adjustable ad that does not yet bid at `alpha_min`.
    """

    def __init__(
        self, problem: BiddingProblem, curves: Curves, rates: Floats, is_planned: Mask, totals: Floats, round_index: int
    ) -> None:
        self.problem, self.curves, self.round_index = problem, curves, round_index
        self.rates, self.is_planned, self.totals = rates, is_planned, totals
        self.take_rates = _build_take_rates(problem, rates, is_planned)
        calibrated = CalibratedCurves.from_replay(curves, problem, self.take_rates, totals)
        self.optimizer = BidOptimizer(problem, calibrated)

        ad_cost, ad_gmv, ad_impressions = totals.T[[COST, GMV, IMPRESSIONS]]
        self.cost, self.gmv = problem.sum_by_group(ad_cost), problem.sum_by_group(ad_gmv)
        self.objective = problem.compute_objective(ad_cost, ad_gmv, ad_impressions)

        campaigns, group_campaign = problem.campaigns, problem.group_campaign
        campaign_cost, campaign_gmv = problem.sum_by_campaign(ad_cost), problem.sum_by_campaign(ad_gmv)
        self.campaign_is_below_min_roi = problem.is_below_min_roi(ad_cost, ad_gmv)
        self.is_below_min_roi = self.campaign_is_below_min_roi[group_campaign]
        min_gmv = campaigns.min_roi * campaign_cost
        self.roi_ratio = divide_or_default(campaign_gmv, min_gmv, np.inf)[group_campaign]

        limit = np.minimum(problem.campaign_max_cost * (1 + OVERSHOOT_TOLERANCE), campaigns.daily_budget)
        self.campaign_exceeds_tolerance = (campaign_cost > limit * (1 + ROUNDING_TOLERANCE))[group_campaign]
        max_cost = self.optimizer.max_cost * (1 + 2 * ROUNDING_TOLERANCE)
        self.is_above_band = self.campaign_exceeds_tolerance | (self.cost > max_cost)
        self.exceeds_tolerance = self.campaign_exceeds_tolerance | (self.cost > max_cost * (1 + OVERSHOOT_TOLERANCE))
        self.is_below_band = self.cost < self.optimizer.min_cost * (1 - ROUNDING_TOLERANCE)
        ad_can_decrease = problem.is_adjustable & (self.take_rates != problem.min_rate)
        self.can_decrease = problem.sum_by_group(ad_can_decrease) > 0

    @staticmethod
    def from_baseline(problem: BiddingProblem, curves: Curves) -> "IterationState":
        """Return the state in which every ad bids its keyword bids. It needs no replay."""
        is_planned = np.zeros(problem.group_count, bool)
        return IterationState(problem, curves, problem.neutral_rate, is_planned, problem.ads.base_totals, 0)

    def replay_update(self, update: RateUpdate) -> ReplaySolver["IterationState"]:
        """Apply `update`, yield the new take rates for a joint replay, and return the next state.

        A group stops for one round at the lower end of its step range, so that it exceeds `max_step` only
        after a replay has shown the need.
        """
        problem = self.problem
        limited_rates = np.maximum(update.rates, problem.compute_min_next_rates(self.rates))
        rates = np.where(update.is_updated[problem.group_index], limited_rates, self.rates)
        is_planned = (self.is_planned & ~update.is_reverted) | update.is_updated
        totals = yield _build_take_rates(problem, rates, is_planned)
        return IterationState(problem, self.curves, rates, is_planned, totals, self.round_index + 1)


def _build_take_rates(problem: BiddingProblem, rates: Floats, is_planned: Mask) -> Floats:
    return np.where(problem.is_adjustable & is_planned[problem.group_index], rates, KEYWORD_BIDS)
