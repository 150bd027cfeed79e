"""The shrinkage of thin curves toward the pooled curve of similar campaigns.

On a curve of a dozen wins, the optimizer raises each rate to just below the next logged win, which other days do not
repeat. So the rates of a campaign with few wins are capped where its shrunk curve is unlikely to overspend.
"""

import numpy as np

from bidwright.analyses.bidding.problem import BiddingProblem, divide_or_default
from bidwright.analyses.kernels import Floats
from bidwright.analyses.replay.auction import COST
from bidwright.analyses.replay.curves import Curves

MIN_POOL_SIZE, MAX_POOL_COUNT = 100, 8  # fewer campaigns do not determine a pool's two variances
LOG_ALPHAS = np.log(2) * np.linspace(-3, 3, 25)
MAX_OVERSPEND, OVERSPEND_QUANTILE = 1.2, 1.645  # over a window's days, with a probability of 5% in a normal model


def compute_max_rates(problem: BiddingProblem, curves: Curves) -> Floats:
    """Return each ad's highest safe take rate; infinity outside the `gmv` campaigns with few wins."""
    max_rates = np.full(problem.ad_count, np.inf)
    is_thin = (problem.goal == "gmv") & ~problem.has_many_wins
    ads = np.flatnonzero(is_thin[problem.group_index] & problem.is_adjustable)
    groups, member_index = np.unique(problem.group_index[ads], return_inverse=True)
    pool_count = min(len(groups) // MIN_POOL_SIZE, MAX_POOL_COUNT)
    if not pool_count:
        return max_rates
    tk, day_count = problem.ads.tk[ads], np.broadcast_to(problem.ads.day_count, problem.ad_count)[ads]
    base_cost = np.bincount(member_index, problem.ads.base_totals[ads, COST]).astype(float)

    def sum_curves(log_alpha: Floats) -> tuple[Floats, Floats]:
        """Return each group's daily cost, and the mean of its window's wins there and on keyword bids."""
        cost, _, impressions = curves.interpolate_totals(ads, tk * np.exp(log_alpha))
        win_count = (np.bincount(member_index, impressions * day_count) + problem.win_count[groups]) / 2
        return np.bincount(member_index, cost).astype(float), win_count

    # A take rate spreads an ad's bids, which adds more wins the more rarely it wins. So pools are by win rate.
    win_rate = sum_curves(np.zeros(1))[1] / np.bincount(member_index, problem.ads.auction_count[ads])
    pools = np.array_split(np.argsort(win_rate, kind="stable"), pool_count)
    cost_curves = np.array([sum_curves(log_alpha)[0] for log_alpha in LOG_ALPHAS])

    def invert_pooled_curves(cost_ratio: Floats) -> Floats:
        """Return the log alpha at which each group's pool spends `cost_ratio` times its baseline."""
        log_alpha = np.empty(len(groups))
        for pool in pools:
            pooled_cost = cost_curves[:, pool].sum(axis=1)
            log_alpha[pool] = np.interp(cost_ratio[pool] * base_cost[pool].sum(), pooled_cost, LOG_ALPHAS)
        return log_alpha

    cost, win_count = sum_curves(invert_pooled_curves(np.ones(len(groups)))[member_index])
    deviation = divide_or_default(2 * (cost - base_cost), cost + base_cost, 0.0)  # a bounded log ratio
    log_margin = np.empty(len(groups))
    for pool in pools:
        shrunk_deviation, error = _shrink_deviations(deviation[pool], np.maximum(win_count[pool], 1))
        log_margin[pool] = shrunk_deviation + OVERSPEND_QUANTILE * error
    fixed_cost = problem.base_cost[groups] - base_cost
    allowed_ratio = divide_or_default(MAX_OVERSPEND * problem.max_cost[groups] - fixed_cost, base_cost, 1.0)
    log_alpha = invert_pooled_curves(allowed_ratio * np.exp(-log_margin))[member_index]
    max_rates[ads] = np.where(log_alpha < LOG_ALPHAS[-1], tk * np.exp(log_alpha), np.inf)
    return max_rates


def _shrink_deviations(deviation: Floats, win_count: Floats) -> tuple[Floats, Floats]:
    """Return each group's expected deviation from its pool on other days, and the standard error of that.

    A deviation's variance is `between + sampling / win_count`. Both terms are fitted by least squares.
    """
    design, scaled_squares = np.column_stack([np.ones(len(win_count)), win_count]), deviation**2 * win_count
    sampling, between = np.linalg.lstsq(design, scaled_squares)[0].clip(0)
    weight = divide_or_default(between * win_count, between * win_count + sampling, 0.0)
    return weight * deviation, np.sqrt(scaled_squares.mean() / win_count)
