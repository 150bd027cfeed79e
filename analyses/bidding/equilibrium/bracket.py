"""Rate updates that use only replayed costs, for groups whose curves are inaccurate after rivals' changes."""

import numpy as np

from bidwright.analyses.bidding.equilibrium.state import IterationState
from bidwright.analyses.bidding.problem import BiddingProblem, divide_or_default
from bidwright.analyses.kernels import Floats, Mask

LOWER, UPPER = 0, 1  # the endpoints: cost below the band, and cost above it
MAX_STREAK = 3  # after this many consecutive updates on one side, the other endpoint is stale
MIN_FRACTION = 0.15  # an interpolated point is at least this fraction of the bracket from either endpoint
MIN_LOG_WIDTH = 1e-3  # in log take rate: a narrower bracket has collapsed
COST_ELASTICITY = 3  # a fallback step assumes that cost is proportional to take rate to this power
MIN_FALLBACK_SCALE = 0.6  # a fallback step multiplies rates by at least this


class CostBracket:
    """Each group's latest rates on either side of its band, for root finding by false position.

    Attributes, indexed first by LOWER or UPPER:
        rates: (2, ad_count) the rates at each endpoint.
        cost: (2, group_count) the replayed cost there; NaN if the endpoint is unknown or stale.
        streak: (2, group_count) the number of consecutive updates that ended on that side.
    """

    def __init__(self, problem: BiddingProblem) -> None:
        self.problem = problem
        self.rates = np.tile(problem.neutral_rate, (2, 1))
        self.cost = np.full((2, problem.group_count), np.nan)
        self.streak = np.zeros((2, problem.group_count), int)

    def record_round(self, state: IterationState, is_updated: Mask) -> None:
        """Store `state` as an endpoint of each planned group outside its band. Clear all other brackets."""
        is_upper = state.is_planned & state.is_above_band
        is_lower = state.is_planned & state.is_below_band & ~state.is_above_band
        for side, is_on_side in ((LOWER, is_lower), (UPPER, is_upper)):
            self.rates[side] = np.where(is_on_side[self.problem.group_index], state.rates, self.rates[side])
            self.cost[side, is_on_side] = state.cost[is_on_side]
            self.streak[side, is_on_side & is_updated] += 1
            self.streak[1 - side, is_on_side] = 0
            self.cost[1 - side, self.streak[side] >= MAX_STREAK] = np.nan
        self.cost[:, ~(is_lower | is_upper)] = np.nan

    @property
    def is_valid(self) -> Mask:
        """Whether both endpoints are known and their costs are in order."""
        return self.cost[LOWER] < self.cost[UPPER]

    @property
    def is_collapsed(self) -> Mask:
        """Whether a valid bracket's endpoints have almost equal rates: cost jumps across the band there."""
        is_wide = np.abs(np.log(self.rates[UPPER] / self.rates[LOWER])) > MIN_LOG_WIDTH
        return self.is_valid & (self.problem.sum_by_group(is_wide) == 0)

    def interpolate_rates(self, target_cost: Floats, step_size: float | Floats = 1.0) -> Floats:
        """Return the rates that give `target_cost` if cost is linear in log rate. Only valid brackets apply.

        `step_size` scales the distance from the lower endpoint: 0 gives that endpoint.
        """
        problem = self.problem
        fraction = divide_or_default(target_cost - self.cost[LOWER], self.cost[UPPER] - self.cost[LOWER], 0.0)
        fraction = step_size * fraction.clip(MIN_FRACTION, 1 - MIN_FRACTION)
        rates = self.rates[LOWER] * (self.rates[UPPER] / self.rates[LOWER]) ** fraction[problem.group_index]
        return rates.clip(problem.compute_min_next_rates(self.rates[UPPER]), problem.max_step_rate)


def compute_fallback_rates(problem: BiddingProblem, rates: Floats, cost_ratio: Floats) -> Floats:
    """Lower `rates` so as to multiply each group's cost by `cost_ratio`, assuming COST_ELASTICITY."""
    scale = np.maximum(cost_ratio.clip(0, 1) ** (1 / COST_ELASTICITY), MIN_FALLBACK_SCALE)
    return rates * scale[problem.group_index]
