"""The style goals: make impressions or cost as equal across a campaign's ads as its band allows.

Between two take rates, an ad's impressions and cost are modeled as a line segment. The most equal point on
those segments is the solution of one quadratic program. For cost the model is exact. For impressions the
program is solved again on successively shorter segments around the last solution.
"""

import signal
import threading
from typing import NamedTuple

import numpy as np

from bidwright.analyses.bidding.problem import BiddingProblem, divide_or_default
from bidwright.analyses.bidding.response import COST_ROW, IMPRESSIONS_ROW, CalibratedCurves
from bidwright.analyses.kernels import Floats, Ints, Mask

LINEARIZATION_COUNT = 7
SEGMENT_SHRINK_FACTOR = 0.55  # per linearization, in log take rate
MAX_ADS_PER_PROGRAM = 1024  # small campaigns share a program, because setup costs more than solving
# A fixed interval between changes of rho keeps the result independent of the machine's speed.
OSQP_SETTINGS = {"eps_abs": 1e-4, "eps_rel": 1e-4, "max_iter": 20_000, "adaptive_rho_interval": 50}
# OSQP replaces the SIGINT handler while it solves. Overlapping calls would leave its handler installed.
_SOLVE_LOCK = threading.Lock()


class LineSegments(NamedTuple):
    """One segment per ad, sorted by group. `amount` is the measure to equalize.

    At position `u` from 0 to 1, an ad has `amount + u * amount_delta` and `cost + u * cost_delta`.
    """

    group_index: Ints
    amount: Floats
    amount_delta: Floats
    cost: Floats
    cost_delta: Floats


def equalize_ads(
    problem: BiddingProblem, calibrated: CalibratedCurves, min_cost: Floats, max_cost: Floats, group_mask: Mask
) -> tuple[Floats, Mask]:
    """Return take rates within `max_step` for the selected groups, and the groups that OSQP did not solve."""
    curves, group_index, ad_index = calibrated.curves, problem.group_index, np.arange(problem.ad_count)
    ads_by_group = np.argsort(group_index, kind="stable")
    lower, upper = problem.min_step_rate, problem.max_step_rate
    radius = upper / lower
    best_rates, best_objective = problem.neutral_rate, np.full(problem.group_count, -np.inf)
    is_active, amount_row = group_mask, np.where(problem.equalizes_impressions, IMPRESSIONS_ROW, COST_ROW)
    for _ in range(LINEARIZATION_COUNT):
        start = calibrated.predict_totals(lower)
        delta = calibrated.predict_totals(upper) - start
        columns = start[amount_row, ad_index], delta[amount_row, ad_index], start[COST_ROW], delta[COST_ROW]
        ads = ads_by_group[is_active[group_index[ads_by_group]]]
        segments = LineSegments(group_index[ads], *(column[ads] for column in columns))
        position = np.zeros(problem.ad_count)
        position[ads] = minimize_deviation(segments, min_cost, max_cost)
        is_active = is_active & (problem.sum_by_group(np.isnan(position)) == 0)

        # Inverting the cost curve keeps the band exact, however far impressions are from the segment.
        target = start + np.nan_to_num(position) * delta
        cost, impressions = (calibrated.invert_calibration(row, target[row]) for row in (COST_ROW, IMPRESSIONS_ROW))
        cost_rates = curves.find_rate(curves.cost, ad_index, cost, problem.neutral_rate)
        impression_rates = curves.find_rate(curves.impressions, ad_index, impressions, cost_rates)
        has_free_impressions = (delta[COST_ROW] == 0) & problem.equalizes_impressions
        rates = np.clip(np.where(has_free_impressions, impression_rates, cost_rates), lower, upper)
        objective = problem.compute_objective(*calibrated.predict_totals(rates))
        is_better = is_active & (objective > best_objective)
        best_rates = np.where(is_better[group_index], rates, best_rates)
        best_objective = np.where(is_better, objective, best_objective)

        is_active = is_active & (problem.goal == "style")
        if not is_active.any():
            break
        radius = radius**SEGMENT_SHRINK_FACTOR
        lower = np.maximum(rates / radius, problem.min_step_rate)
        upper = np.minimum(rates * radius, problem.max_step_rate)
    return best_rates, group_mask & np.isinf(best_objective)


def minimize_deviation(segments: LineSegments, min_cost: Floats, max_cost: Floats) -> Floats:
    """Return each ad's position from 0 to 1 on its segment; NaN in a group that OSQP does not solve.

    A group that cannot reach its band gets the nearer end of its segments.
    """
    group_index = segments.group_index
    start_cost, cost_delta, end_amount = (
        np.bincount(group_index, column, len(max_cost))
        for column in (segments.cost, segments.cost_delta, segments.amount + segments.amount_delta)
    )
    is_above_band = (start_cost >= max_cost) & (start_cost + cost_delta > max_cost)
    is_below_band = (start_cost + cost_delta <= min_cost) & (start_cost < min_cost)
    position = np.where(is_above_band, 0.0, is_below_band | (end_amount <= 0))[group_index]
    batches = [np.flatnonzero(~(is_above_band | is_below_band | (end_amount <= 0))[group_index])]
    while batches:
        ads = batches.pop()
        groups, first_ad, local_index = np.unique(group_index[ads], return_index=True, return_inverse=True)
        if len(groups) == 1 or 0 < len(ads) <= MAX_ADS_PER_PROGRAM:
            batch = LineSegments(local_index, *(column[ads] for column in segments[1:]))
            position[ads] = _solve_program(batch, min_cost[groups], max_cost[groups])
        # Splitting also isolates a group that makes a shared program fail.
        if len(groups) > 1 and (len(ads) > MAX_ADS_PER_PROGRAM or np.isnan(position[ads[0]])):
            batches += np.split(ads, [first_ad[len(groups) // 2]])
    return position


def _solve_program(segments: LineSegments, min_cost: Floats, max_cost: Floats) -> Floats:
    """Minimize standard deviation over mean, which a change of variables makes a quadratic program.

    With `t` the reciprocal of a group's mean amount and `w = t * u`, an ad's amount over the mean is
    `y = t * amount + w * amount_delta`. Minimize the sum of `y ** 2`, where the mean of `y` is 1,
    `0 <= w <= t`, and `t * min_cost <= t * cost <= t * max_cost`. The variables are every `w`, then every `t`.
    """
    import osqp
    from scipy import sparse

    group_index, ad_count, group_count = segments.group_index, len(segments.group_index), len(max_cost)
    w_index, t_index, variable_count = np.arange(ad_count), ad_count + group_index, ad_count + group_count
    size, ones = np.bincount(group_index), np.ones(ad_count)

    def build_matrix(row_count: int, *blocks: tuple[Ints, Floats, Floats]) -> "sparse.csc_matrix":
        """A block gives, for each ad, a row and the coefficients there of its `w` and its group's `t`."""
        rows = np.concatenate([np.tile(block[0], 2) for block in blocks])
        columns = np.tile(np.append(w_index, t_index), len(blocks))
        values = np.concatenate([coefficients for block in blocks for coefficients in block[1:]])
        return sparse.csc_matrix((values, (rows, columns)), (row_count, variable_count))

    # OSQP's tolerances are absolute, so amounts and costs are normalized to those of an average ad.
    amount_unit = (np.bincount(group_index, segments.amount + segments.amount_delta / 2) / size)[group_index]
    amount, amount_delta = segments.amount / amount_unit, segments.amount_delta / amount_unit
    cost_scale = divide_or_default(size.astype(float), max_cost, 1.0)[group_index]
    cost, cost_delta = segments.cost * cost_scale, segments.cost_delta * cost_scale
    y = build_matrix(ad_count, (w_index, amount_delta, amount))
    mean_rows = 2 * ad_count + group_index
    constraints = build_matrix(
        2 * ad_count + 3 * group_count,
        (w_index, ones, 0 * ones),
        (ad_count + w_index, -ones, ones),
        (mean_rows, amount_delta / size[group_index], amount / size[group_index]),
        (mean_rows + group_count, cost_delta, cost - (min_cost / size)[group_index] * cost_scale),
        (mean_rows + 2 * group_count, -cost_delta, (max_cost / size)[group_index] * cost_scale - cost),
    )
    lower, upper = np.zeros(constraints.shape[0]), np.full(constraints.shape[0], np.inf)
    lower[mean_rows] = upper[mean_rows] = 1
    hessian = sparse.triu(y.T @ y, format="csc")
    while True:
        solver = osqp.OSQP(algebra="builtin")
        solver.setup(hessian, np.zeros(variable_count), constraints, lower, upper, verbose=False, **OSQP_SETTINGS)
        with _SOLVE_LOCK:
            result = solver.solve(raise_error=False)
            if result.info.status_val != osqp.SolverStatus.OSQP_SIGINT:
                break
            signal.raise_signal(signal.SIGINT)  # forward it to the process's own handler; if that returns, retry
    if result.info.status_val != osqp.SolverStatus.OSQP_SOLVED:
        return np.full(ad_count, np.nan)
    return np.clip(divide_or_default(result.x[w_index], result.x[t_index]), 0, 1)
