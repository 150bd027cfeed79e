"""The efficient frontier of one campaign: its maximum GMV as a function of its budget."""

import numpy as np

from bidwright.analyses.bidding.knapsack import compute_upper_bound, solve_knapsack
from bidwright.analyses.bidding.optimizer import BidOptimizer
from bidwright.analyses.bidding.problem import BiddingProblem, divide_or_default
from bidwright.analyses.bidding.response import RateRange, build_options
from bidwright.analyses.bidding.tables import MARGINAL_ROI_STEP, Columns
from bidwright.analyses.replay.curves import ROUNDING_TOLERANCE, Curves

BETAS = np.arange(1, 31) / 10  # the budgets, as multiples of the baseline cost


def compute_frontier(problem: BiddingProblem, curves: Curves) -> Columns:
    """Return one row per budget for a `problem` with one campaign, within its alpha limits but not `max_step`."""
    optimizer = BidOptimizer.from_baseline(problem, curves)
    response, bounds = optimizer.response, RateRange(problem.min_rate, problem.max_rate, problem.neutral_rate)
    offsets, _, costs, gmvs = build_options(response, bounds, problem.group_members.ad_index)
    fixed_cost, base_cost = response.cost_offset[0], problem.base_cost[0]
    min_cost, max_cost = fixed_cost + costs[offsets[:-1]].sum(), fixed_cost + costs[offsets[1:] - 1].sum()

    budget = np.unique(np.clip(BETAS * (base_cost or max_cost / BETAS[-1]), min_cost, max_cost))
    capacities = budget * (1 + ROUNDING_TOLERANCE) - fixed_cost
    choices = np.array([solve_knapsack(offsets, costs, gmvs, 0.0, capacity) for capacity in capacities])
    cost, gmv = fixed_cost + costs[choices].sum(axis=1), response.gmv_offset[0] + gmvs[choices].sum(axis=1)
    # The upper bound is concave in the budget, so its slope is free of the noise of discrete options.
    lower, upper = np.clip([budget / MARGINAL_ROI_STEP, budget * MARGINAL_ROI_STEP], min_cost, max_cost)
    lower_gmv, upper_gmv = (
        np.array([compute_upper_bound(offsets, costs, gmvs, capacity) for capacity in budgets - fixed_cost])
        for budgets in (lower, upper)
    )
    min_step_cost = optimizer.predict_totals(problem.min_step_rate)[0][0] * (1 - ROUNDING_TOLERANCE)
    max_step_cost = optimizer.predict_totals(problem.max_step_rate)[0][0] * (1 + ROUNDING_TOLERANCE)
    return {
        "budget": budget,
        "beta": divide_or_default(budget, np.full(len(budget), base_cost)),
        "cost": cost,
        "gmv": gmv,
        "roi": divide_or_default(gmv, cost),
        "marginal_roi": divide_or_default(upper_gmv - lower_gmv, upper - lower),
        "within_max_step": (budget >= min_step_cost) & (budget <= max_step_cost),
    }
