"""Finds the take rates that meet each group's goal on calibrated curves, with rivals' bids constant.

`rates` has shape (ad_count,). Costs, `min_roi`, `margin` and `group_mask` have shape (group_count,).
"""

from dataclasses import dataclass

import numpy as np

from bidwright.analyses.bidding.problem import BiddingProblem
from bidwright.analyses.bidding.response import (
    COST_ROW,
    CalibratedCurves,
    RateRange,
    compute_gmv_bounds,
    maximize_gmv,
    scale_groups,
)
from bidwright.analyses.bidding.style import equalize_ads
from bidwright.analyses.kernels import Floats, Mask
from bidwright.analyses.replay.auction import KEYWORD_BIDS
from bidwright.analyses.replay.curves import ROUNDING_TOLERANCE, Curves

ROI_MARGIN = 0.005  # the target ROI is this fraction above `min_roi`
ROI_STEP_COUNT = 8  # a group below `min_roi` reduces its target cost in this many steps
MAX_TARGET_SHORTFALL = 0.2  # in band widths: a knapsack solution further below its target cost is scaled up
MIN_INTERPOLATION_MARGIN = 0.05  # in band widths, for rates between grid points, where curves are inexact


@dataclass(frozen=True)
class Proposal:
    """Proposed `rates`, shape (ad_count,), and their predicted results, shape (group_count,).

    Attributes:
        is_roi_limited: The group's cost was reduced to meet `min_roi`.
        is_unsolved: OSQP found no solution, so the group's rates were only scaled by a common factor.
    """

    rates: Floats
    cost: Floats
    gmv: Floats
    objective: Floats
    is_roi_limited: Mask
    is_unsolved: Mask


class BidOptimizer:
    """Optimizes each group independently, on one calibration of the curves.

    Attributes:
        step_range: The rates within `max_step`. `extended_range` lowers its lower end to `alpha_min`.
        min_cost, max_cost: (group_count,) the bands. In a `per_ad` campaign they can be below the problem's.
        roi_lowers_band: (campaign_count,) `min_roi` lowers the bands of this `per_ad` campaign's ads.
    """

    def __init__(self, problem: BiddingProblem, calibrated: CalibratedCurves) -> None:
        self.problem, self.calibrated = problem, calibrated
        self.response = calibrated.build_response(problem.group_members, problem.sum_by_group)
        self.step_range = RateRange(problem.min_step_rate, problem.max_step_rate, problem.neutral_rate)
        self.extended_range = self.step_range._replace(lower=problem.min_rate)
        self.max_cost, self.roi_lowers_band = self._allocate_per_ad_bands()
        self.min_cost = self.max_cost * problem.min_cost_ratio

    @staticmethod
    def from_baseline(problem: BiddingProblem, curves: Curves) -> "BidOptimizer":
        """Return the optimizer for the state in which every ad bids its keyword bids."""
        take_rates, totals = np.full(problem.ad_count, KEYWORD_BIDS), problem.ads.base_totals
        return BidOptimizer(problem, CalibratedCurves.from_replay(curves, problem, take_rates, totals))

    def propose_rates(self, group_mask: Mask, margin: Floats) -> Proposal:
        """Optimize the selected groups, `margin` band widths inside their bands to absorb rivals' changes."""
        problem, width = self.problem, self.max_cost - self.min_cost
        # Knapsack solutions are grid points. Style solutions and scaled rates lie between grid points.
        interpolation_inset = np.maximum(margin, MIN_INTERPOLATION_MARGIN) * width
        inset = np.where(problem.has_style_goal, interpolation_inset, margin * width)
        target, scaling_target = self.max_cost - inset, self.max_cost - interpolation_inset
        rates, is_unsolved = self._solve_goals(problem.neutral_rate, group_mask, self.min_cost + inset, target)

        cost, _ = self.predict_totals(rates)
        can_reach_target = problem.has_many_wins & ~problem.has_style_goal
        min_accepted = np.where(can_reach_target, target - MAX_TARGET_SHORTFALL * width, self.min_cost)
        is_too_low = cost < min_accepted * (1 - ROUNDING_TOLERANCE)
        is_too_high = cost > self.max_cost * (1 + ROUNDING_TOLERANCE)
        rates = self.scale_to_cost(rates, scaling_target, group_mask & (is_too_low | is_too_high | is_unsolved))

        target_roi = problem.min_roi * (1 + ROI_MARGIN)
        is_roi_limited = group_mask & self._is_below_roi(rates, np.where(margin > 0, target_roi, problem.min_roi))
        if is_roi_limited.any():
            rates = self._reduce_cost_for_roi(rates, is_roi_limited, target, target_roi)
            rates = self.scale_to_cost(rates, scaling_target, is_roi_limited, target_roi)
        ad_totals = self.calibrated.predict_totals(rates)
        cost, gmv = map(problem.sum_by_group, ad_totals[:2])
        return Proposal(rates, cost, gmv, problem.compute_objective(*ad_totals), is_roi_limited, is_unsolved)

    def scale_to_cost(self, rates: Floats, target: Floats, group_mask: Mask, min_roi: Floats | None = None) -> Floats:
        """Scale the selected groups to cost `target`; beyond `max_step` only for `max_cost` or `min_roi`."""
        min_roi = np.zeros(len(target)) if min_roi is None else min_roi
        rates = scale_groups(self.response, rates, self.step_range, target, min_roi, group_mask)
        cost, _ = self.predict_totals(rates)
        is_above_band = cost > self.max_cost * (1 + ROUNDING_TOLERANCE)
        is_infeasible = is_above_band | self._is_below_roi(rates, self.problem.min_roi)
        return scale_groups(self.response, rates, self.extended_range, target, min_roi, group_mask & is_infeasible)

    def predict_totals(self, rates: Floats) -> tuple[Floats, Floats]:
        """Return each group's predicted cost and GMV at `rates`."""
        cost, gmv, _ = self.calibrated.predict_totals(rates)
        return self.problem.sum_by_group(cost), self.problem.sum_by_group(gmv)

    def compute_gmv_bounds(self, rates: Floats, max_cost: Floats, group_mask: Mask) -> Floats:
        """Bound the selected groups' GMV within `max_cost`, over the step range widened to include `rates`."""
        return compute_gmv_bounds(self.response, self._extend_step_range(rates), max_cost, group_mask)

    def can_meet_min_roi(self, rates: Floats, campaign_mask: Mask) -> Mask:
        """Return whether each campaign is selected and some scaling of its `rates` meets its `min_roi`."""
        scaled_rates = self._scale_campaigns(rates, self.extended_range, campaign_mask)
        cost, gmv, _ = self.calibrated.predict_totals(scaled_rates)
        return campaign_mask & ~self.problem.is_below_min_roi(cost, gmv)

    def _extend_step_range(self, rates: Floats) -> RateRange:
        return self.step_range._replace(lower=np.minimum(self.step_range.lower, rates))

    def _is_below_roi(self, rates: Floats, min_roi: Floats) -> Mask:
        cost, gmv = self.predict_totals(rates)
        return gmv < min_roi * cost * (1 - ROUNDING_TOLERANCE)

    def _reduce_cost_for_roi(self, rates: Floats, group_mask: Mask, target: Floats, min_roi: Floats) -> Floats:
        """Solve each group's goal at ever lower costs than `target`, within `max_step`, until `min_roi` holds."""
        lowest_cost, _ = self.predict_totals(self.problem.min_step_rate)
        is_pending, width = group_mask & (lowest_cost < target), self.max_cost - self.min_cost
        for fraction in np.linspace(1, 0, ROI_STEP_COUNT + 1)[1:]:
            cost = lowest_cost + fraction * (target - lowest_cost)
            rates, _ = self._solve_goals(rates, is_pending, cost - width, cost)
            is_pending = is_pending & self._is_below_roi(rates, min_roi)
        return rates

    def _solve_goals(self, rates: Floats, group_mask: Mask, min_cost: Floats, max_cost: Floats) -> tuple[Floats, Mask]:
        """Return `rates` with the selected groups optimized, and the groups that OSQP did not solve."""
        problem = self.problem
        gmv_mask, style_mask = group_mask & ~problem.has_style_goal, group_mask & problem.has_style_goal
        # A `per_ad` group is a knapsack of one ad.
        rates = maximize_gmv(self.response, rates, self.step_range, min_cost, max_cost, gmv_mask)
        if not style_mask.any():
            return rates, style_mask
        style_rates, is_unsolved = equalize_ads(problem, self.calibrated, min_cost, max_cost, style_mask)
        return np.where(style_mask[problem.group_index], style_rates, rates), is_unsolved

    def _allocate_per_ad_bands(self) -> tuple[Floats, Mask]:
        """Return `max_cost` and `roi_lowers_band`.

        If every ad of a `per_ad` campaign spent its own `max_cost`, the campaign could miss `min_roi`, or exceed
        its band because fixed ads or ads at `alpha_min` overspend. The ads' bands are then lowered.
        """
        problem, calibrated, curves = self.problem, self.calibrated, self.calibrated.curves
        is_per_ad = problem.campaigns.goal == "per_ad"
        if not is_per_ad.any():
            return problem.max_cost, is_per_ad
        ad_max_cost = calibrated.invert_calibration(COST_ROW, problem.max_cost[problem.group_index])
        rates = curves.find_max_rate(curves.cost, np.arange(problem.ad_count), ad_max_cost)
        rates = np.clip(rates, problem.min_rate, problem.max_step_rate)
        roi_lowers_band = is_per_ad & problem.is_below_min_roi(*calibrated.predict_totals(rates)[:2])
        needs_lowering = is_per_ad & self._is_campaign_infeasible(rates)
        rates = self._scale_campaigns(rates, self._extend_step_range(rates), needs_lowering)
        is_still_infeasible = needs_lowering & self._is_campaign_infeasible(rates)
        cost, _ = self.predict_totals(self._scale_campaigns(rates, self.extended_range, is_still_infeasible))
        lowered_cost = cost.clip(0, problem.max_cost)
        return np.where(needs_lowering[problem.group_campaign], lowered_cost, problem.max_cost), roi_lowers_band

    def _is_campaign_infeasible(self, rates: Floats) -> Mask:
        problem, (cost, gmv, _) = self.problem, self.calibrated.predict_totals(rates)
        max_cost = problem.campaign_max_cost * (1 + 10 * ROUNDING_TOLERANCE)
        return (problem.sum_by_campaign(cost) > max_cost) | problem.is_below_min_roi(cost, gmv)

    def _scale_campaigns(self, rates: Floats, bounds: RateRange, campaign_mask: Mask) -> Floats:
        problem, min_roi = self.problem, self.problem.campaigns.min_roi
        response = self.calibrated.build_response(problem.campaign_members, problem.sum_by_campaign)
        return scale_groups(response, rates, bounds, problem.campaign_max_cost, min_roi, campaign_mask)
