"""Response curves calibrated to a joint replay, and the kernels that optimize groups on them.

In the kernels, `rates` has shape (ad_count,). Cost bounds, `min_roi` and `group_mask` have (group_count,).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bidwright.analyses.bidding.knapsack import compute_upper_bound, solve_knapsack
from bidwright.analyses.bidding.problem import BiddingProblem, GroupMembers, divide_or_default
from bidwright.analyses.kernels import Floats, Ints, Mask, compile_kernel, inline_kernel
from bidwright.analyses.replay.auction import COST, GMV, IMPRESSIONS
from bidwright.analyses.replay.curves import (
    ROUNDING_TOLERANCE,
    Curves,
    find_cell_after,
    get_cell_point,
    interpolate_measure,
    locate_rate,
)
from bidwright.analyses.replay.grid import POINT_SHIFT, to_bits, to_grid_points, to_take_rate

BISECTION_COUNT = 40
ROI_SCAN_STEP_COUNT = 64
PRIOR_WEIGHT = 0.2  # shrinks a calibration factor toward 1; a share of the ad's baseline or observed totals
MIN_SHIFT_GMV_RATIO = 1.25  # a campaign's observed over predicted GMV, above which its curves are shifted
CURVE_MEASURES = [COST, GMV, IMPRESSIONS]
COST_ROW, GMV_ROW, IMPRESSIONS_ROW = range(len(CURVE_MEASURES))


@dataclass(frozen=True)
class CalibratedCurves:
    """The curves `offset + factor * curve`, which pass through the totals of a joint replay.

    Attributes:
        factor, offset: (3, ad_count) for cost, GMV and impressions. A fixed ad has a factor of 0.
    """

    curves: Curves
    factor: Floats
    offset: Floats

    @staticmethod
    def from_replay(curves: Curves, problem: BiddingProblem, take_rates: Floats, totals: Floats) -> "CalibratedCurves":
        """Calibrate `curves` to the `totals`, shape (ad_count, measure_count), that `take_rates` produced.

        An adjustable ad on KEYWORD_BIDS is at no point of its curve, so its curve is left unchanged.
        """
        has_rate, rates = ~np.isnan(take_rates), np.nan_to_num(take_rates)
        observed, baseline = totals.T[CURVE_MEASURES], problem.ads.base_totals.T[CURVE_MEASURES]
        curves = _shift_curves(curves, problem, rates, observed[GMV_ROW] * has_rate)
        predicted = np.array(curves.interpolate_totals(np.arange(len(rates)), rates))
        # An ad that is down to a few wins gives little evidence about the rest of its curve.
        prior = PRIOR_WEIGHT * np.maximum(baseline, observed)
        ratio = divide_or_default(observed + prior, predicted + prior, 1.0)
        factor = np.where(has_rate, ratio, problem.is_adjustable)
        offset = np.where(has_rate, observed - factor * predicted, observed * ~problem.is_adjustable)
        return CalibratedCurves(curves, factor, offset)

    def predict_totals(self, rates: Floats) -> Floats:
        """Return each ad's cost, GMV and impressions at `rates`, shape (3, ad_count)."""
        totals = np.array(self.curves.interpolate_totals(np.arange(len(rates)), rates))
        return self.offset + self.factor * totals

    def invert_calibration(self, row: int, values: Floats) -> Floats:
        """Convert calibrated `values` of the measure in `row` to values on the uncalibrated curves."""
        return np.maximum(divide_or_default(values - self.offset[row], self.factor[row], 0.0), 0)

    def build_response(self, members: GroupMembers, sum_ads: Callable[[Floats], Floats]) -> "GroupResponse":
        """Arrange the curves for the kernels. `sum_ads` sums per-ad values over the groups of `members`."""
        cost_factor, gmv_factor, _ = map(np.array, self.factor)
        cost_offset, gmv_offset = sum_ads(self.offset[COST_ROW]), sum_ads(self.offset[GMV_ROW])
        return GroupResponse(self.curves, members, cost_factor, gmv_factor, cost_offset, gmv_offset)


def _shift_curves(curves: Curves, problem: BiddingProblem, rates: Floats, observed_gmv: Floats) -> Curves:
    """Shift curves to lower take rates in campaigns that won much more GMV than their curves predict.

    When rivals lower their bids, the same auctions are won at lower rates, where the original curve may be
    flat. No affine calibration gives a flat segment a slope.
    """
    ad_index = np.arange(len(rates))
    _, predicted_gmv, _ = curves.interpolate_totals(ad_index, rates)
    gmv_threshold = MIN_SHIFT_GMV_RATIO * problem.sum_by_campaign(predicted_gmv * (rates > 0))
    needs_shift = (problem.sum_by_campaign(observed_gmv) > gmv_threshold)[problem.ads.campaign_index]
    if not needs_shift.any():
        return curves
    equivalent_rates = np.maximum(curves.find_min_rate(curves.gmv, ad_index, observed_gmv), rates)
    point_shift = to_grid_points(equivalent_rates) - to_grid_points(rates)
    return curves._replace(point_shift=point_shift * needs_shift)


class GroupResponse(NamedTuple):
    """Calibrated curves in the form that the kernels take.

    Attributes:
        cost_factor, gmv_factor: (ad_count,) calibration factors.
        cost_offset, gmv_offset: (group_count,) summed calibration offsets, which include the fixed ads' totals.
    """

    curves: Curves
    members: GroupMembers
    cost_factor: Floats
    gmv_factor: Floats
    cost_offset: Floats
    gmv_offset: Floats


class RateRange(NamedTuple):
    """Each ad's allowed take rates, and the one to prefer among rates that give the same totals."""

    lower: Floats
    upper: Floats
    preferred: Floats


@compile_kernel
def get_group_ads(members: GroupMembers, group: int) -> Ints:
    """Return the indices of the group's adjustable ads."""
    return members.ad_index[members.offsets[group] : members.offsets[group + 1]]


@inline_kernel
def _predict_scaled_totals(
    response: GroupResponse, rates: Floats, bounds: RateRange, group: int, scale: float
) -> tuple[float, float]:
    """Return the group's cost and GMV with its rates multiplied by `scale` and clipped to `bounds`."""
    curves, members = response.curves, response.members
    cost, gmv = response.cost_offset[group], response.gmv_offset[group]
    for member in range(members.offsets[group], members.offsets[group + 1]):
        ad = members.ad_index[member]
        rate = min(max(rates[ad] * scale, bounds.lower[ad]), bounds.upper[ad])
        cell, fraction = locate_rate(curves, ad, rate)
        cost += response.cost_factor[ad] * interpolate_measure(curves, curves.cost, ad, cell, fraction)
        gmv += response.gmv_factor[ad] * interpolate_measure(curves, curves.gmv, ad, cell, fraction)
    return cost, gmv


@compile_kernel
def scale_groups(
    response: GroupResponse, rates: Floats, bounds: RateRange, cost: Floats, min_roi: Floats, group_mask: Mask
) -> Floats:
    """Scale each selected group's rates by one factor, to spend as much as `cost` and `min_roi` allow."""
    scaled_rates = rates.copy()
    for group in range(len(group_mask)):
        ads = get_group_ads(response.members, group)
        if not group_mask[group] or len(ads) == 0:
            continue
        min_scale, max_scale = 1.0, 1.0
        for ad in ads:
            min_scale = min(min_scale, bounds.lower[ad] / rates[ad])
            max_scale = max(max_scale, bounds.upper[ad] / rates[ad])
        scale = _find_scale_for_cost(response, rates, bounds, group, min_scale, max_scale, cost[group])
        if min_roi[group] > 0:
            scale = _find_scale_for_roi(response, rates, bounds, group, min_scale, scale, min_roi[group])
        for ad in ads:
            scaled_rates[ad] = min(max(rates[ad] * scale, bounds.lower[ad]), bounds.upper[ad])
    return scaled_rates


@compile_kernel
def _find_scale_for_cost(
    response: GroupResponse, rates: Floats, bounds: RateRange, group: int, low: float, high: float, target: float
) -> float:
    """Bisect the scale from `low` to `high` for a cost of `target`. Never scale up past the curves' peak."""
    peak_cost, peak_gmv = _predict_scaled_totals(response, rates, bounds, group, high)
    scale = 1.0
    for _ in range(BISECTION_COUNT):
        cost, gmv = _predict_scaled_totals(response, rates, bounds, group, scale)
        if cost > target:
            high = scale
        elif scale < 1 or cost < peak_cost or gmv < peak_gmv:
            low = scale
        elif scale == 1:
            return 1.0
        else:
            high = scale
        scale = np.sqrt(low * high)
    return high if peak_cost <= target else low


@compile_kernel
def _find_scale_for_roi(
    response: GroupResponse, rates: Floats, bounds: RateRange, group: int, low: float, high: float, min_roi: float
) -> float:
    """Return the largest scale from `low` to `high` that meets `min_roi`, or else the one with the best ROI.

    A fixed ad with a low ROI makes the group's ROI non-monotonic in the scale, so scan first, then bisect.
    """
    best_roi, best_scale, infeasible_scale = 0.0, high, high
    for step in range(ROI_SCAN_STEP_COUNT + 1):
        scale = high * (low / high) ** (step / ROI_SCAN_STEP_COUNT) if step < ROI_SCAN_STEP_COUNT else low
        cost, gmv = _predict_scaled_totals(response, rates, bounds, group, scale)
        if gmv >= min_roi * cost:
            for _ in range(BISECTION_COUNT if step else 0):
                middle = np.sqrt(scale * infeasible_scale)
                cost, gmv = _predict_scaled_totals(response, rates, bounds, group, middle)
                scale, infeasible_scale = (middle, infeasible_scale) if gmv >= min_roi * cost else (scale, middle)
            return scale
        if gmv > best_roi * cost * (1 + ROUNDING_TOLERANCE):
            best_roi, best_scale = gmv / cost, scale
        infeasible_scale = scale
    return best_scale


@compile_kernel
def maximize_gmv(
    response: GroupResponse, rates: Floats, bounds: RateRange, min_cost: Floats, max_cost: Floats, group_mask: Mask
) -> Floats:
    """Return `rates` with each selected group at the curve points that maximize its GMV within its band."""
    best_rates = rates.copy()
    for group in range(len(group_mask)):
        if group_mask[group]:
            ads, cost_offset = get_group_ads(response.members, group), response.cost_offset[group]
            offsets, option_rates, cost, gmv = build_options(response, bounds, ads)
            capacity = max_cost[group] * (1 + ROUNDING_TOLERANCE) - cost_offset
            choice = solve_knapsack(offsets, cost, gmv, min_cost[group] - cost_offset, capacity)
            for index, ad in enumerate(ads):
                best_rates[ad] = option_rates[choice[index]]
    return best_rates


@compile_kernel
def compute_gmv_bounds(response: GroupResponse, bounds: RateRange, max_cost: Floats, group_mask: Mask) -> Floats:
    """Return an upper bound on each selected group's GMV within `max_cost`, and NaN for other groups."""
    gmv_bounds = np.full(len(group_mask), np.nan)
    for group in range(len(group_mask)):
        if group_mask[group]:
            offsets, _, cost, gmv = build_options(response, bounds, get_group_ads(response.members, group))
            capacity = max_cost[group] - response.cost_offset[group]
            gmv_bounds[group] = response.gmv_offset[group] + compute_upper_bound(offsets, cost, gmv, capacity)
    return gmv_bounds


@compile_kernel
def build_options(response: GroupResponse, bounds: RateRange, ads: Ints) -> tuple[Ints, Floats, Floats, Floats]:
    """List the knapsack options of `ads`: each distinct curve point within `bounds`, at least one per ad.

    Returns:
        Offsets of shape (len(ads) + 1,), then the options' take rates, costs and GMVs.
    """
    curves, capacity = response.curves, 0
    for ad in ads:
        capacity += curves.offsets[ad + 1] - curves.offsets[ad] + 1
    offsets, count = np.zeros(len(ads) + 1, np.int64), 0
    rates, cost, gmv = np.empty(capacity), np.empty(capacity), np.empty(capacity)
    for index, ad in enumerate(ads):
        point = ((to_bits(bounds.lower[ad]) - 1) >> POINT_SHIFT) + 1  # rounds up to a grid point
        last_point = to_bits(bounds.upper[ad]) >> POINT_SHIFT
        cell, fraction = find_cell_after(curves, ad, point), 0.0
        while point <= last_point or count == offsets[index]:
            next_point = get_cell_point(curves, ad, cell) if cell < curves.offsets[ad + 1] else last_point + 1
            if point <= last_point:  # the curve is flat from `point` to `next_point - 1`
                segment_end = to_take_rate(min(next_point - 1, last_point))
                rates[count] = min(max(bounds.preferred[ad], to_take_rate(point)), segment_end)
            else:  # the whole range lies between two grid points
                rates[count] = bounds.preferred[ad]
                cell, fraction = locate_rate(curves, ad, rates[count])
            cost[count] = response.cost_factor[ad] * interpolate_measure(curves, curves.cost, ad, cell, fraction)
            gmv[count] = response.gmv_factor[ad] * interpolate_measure(curves, curves.gmv, ad, cell, fraction)
            point, cell, count = max(next_point, point + 1), cell + 1, count + 1
        offsets[index + 1] = count
    return offsets, rates[:count], cost[:count], gmv[:count]
