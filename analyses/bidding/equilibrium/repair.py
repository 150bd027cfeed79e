"""The solver's second phase: lower the rates of groups that still exceed a cost limit or miss `min_roi`.

A group's target is `1 - reduction` times the lesser of its cost and its `max_cost`. `reduction` doubles with
the group's escalation level. Lowering one group's rates can raise another's cost above `max_cost`, so every
level also rises with the round count, which guarantees termination at `alpha_min`.
"""

import numpy as np

from bidwright.analyses.bidding.equilibrium.bracket import COST_ELASTICITY, CostBracket, compute_fallback_rates
from bidwright.analyses.bidding.equilibrium.state import IterationState, RateUpdate
from bidwright.analyses.bidding.problem import BiddingProblem, divide_or_default
from bidwright.analyses.kernels import Floats, Mask
from bidwright.analyses.replay.auction import COST, GMV

MIN_REDUCTION = 0.005  # the first reduction is this fraction of cost, or about one win if that is more
WIN_COUNT_OFFSET = 10  # one win is `1 / (win_count + WIN_COUNT_OFFSET)` of cost
MAX_REDUCTION = 4  # from this reduction on, the group goes directly to `alpha_min`
MAX_LEVEL = 10  # MIN_REDUCTION * 2 ** MAX_LEVEL exceeds MAX_REDUCTION
ROUNDS_PER_LEVEL = 4
MAX_FEW_WINS_ROUNDS = 4  # rounds spent on groups with few wins, negligible spend and a feasible campaign


class FeasibilityRepair:
    """Chooses the updates of the repair phase.

    Attributes:
        can_revert: The group's keyword bids met all its limits, and it has not yet been reverted to them.
        round_count: The number of repair rounds so far.
        reduction_count: The number of times that each group has been reduced.
    """

    def __init__(self, problem: BiddingProblem, bracket: CostBracket, is_baseline_feasible: Mask) -> None:
        self.problem, self.bracket, self.can_revert = problem, bracket, is_baseline_feasible
        self.round_count, self.reduction_count = 0, np.zeros(problem.group_count, int)

    def propose_update(self, state: IterationState) -> RateUpdate | None:
        """Return the next update, or None when no group needs a reduction or a revert."""
        problem = self.problem
        has_few_wins, is_late_round = ~problem.has_many_wins, self.round_count >= MAX_FEW_WINS_ROUNDS
        needs_lower_cost = state.exceeds_tolerance & state.can_decrease
        if is_late_round and problem.is_negligible_spend(needs_lower_cost & has_few_wins):
            needs_lower_cost &= problem.has_many_wins | state.campaign_exceeds_tolerance

        can_meet_min_roi = state.optimizer.can_meet_min_roi(state.rates, state.campaign_is_below_min_roi)
        is_roi_feasible = can_meet_min_roi[problem.group_campaign]
        # Unless the fixed ads also miss `min_roi`, low enough rates meet it, whatever the curves predict.
        needs_roi_fallback = state.is_below_min_roi & ~is_roi_feasible & ~_are_fixed_ads_below_min_roi(state)
        needs_higher_roi = is_roi_feasible | needs_roi_fallback
        is_reduced = needs_lower_cost | (needs_higher_roi & state.can_decrease)

        # With few wins, there may be no take rate that is as good as the keyword bids.
        is_worse = state.is_planned & state.is_below_band & (state.objective < problem.base_objective)
        is_reverted = self.can_revert & has_few_wins & is_worse & ~is_reduced
        if problem.is_negligible_spend(is_reverted):
            if not is_reduced.any():
                return None
            if is_late_round:  # a revert can raise rivals' costs, which would prolong the repair
                is_reverted[:] = False

        rates = self._compute_reduced_rates(state, is_reduced, needs_higher_roi, needs_roi_fallback)
        self.can_revert = self.can_revert & ~is_reverted
        self.round_count, self.reduction_count = self.round_count + 1, self.reduction_count + is_reduced
        return RateUpdate(is_reduced, rates, is_reverted)

    def _compute_reduced_rates(
        self, state: IterationState, is_reduced: Mask, needs_higher_roi: Mask, needs_roi_fallback: Mask
    ) -> Floats:
        """Take the first that applies: `alpha_min`, a bracket step, a fallback step, or the curves' rates."""
        problem, optimizer, group_index = self.problem, state.optimizer, self.problem.group_index
        level = self.reduction_count + self.round_count // ROUNDS_PER_LEVEL
        first_reduction = np.maximum(MIN_REDUCTION, 1 / (problem.win_count + WIN_COUNT_OFFSET))
        reduction = first_reduction * 2.0 ** np.minimum(level, MAX_LEVEL)
        target = np.minimum(optimizer.max_cost, state.cost) * np.maximum(1 - reduction, 0)
        curve_rates = optimizer.scale_to_cost(state.rates, target, is_reduced, problem.min_roi * (1 + reduction))

        # A bracket gets two attempts: half of the interpolated step, and then its lower endpoint.
        uses_bracket = self.bracket.is_valid & ~needs_higher_roi & (level < 2)
        bracket_rates = self.bracket.interpolate_rates(target, np.where(level == 0, 0.5, 0))

        # The curves get two attempts, or one with few wins. After that, rates fall whatever they predict.
        needs_fallback_step = needs_roi_fallback | (level > np.where(problem.has_many_wins, 1, 0))
        roi_scale = np.where(needs_roi_fallback, state.roi_ratio, 1)
        cost_ratio = divide_or_default(target, state.cost, 0.0) * roi_scale**COST_ELASTICITY
        fallback_rates = np.minimum(curve_rates, compute_fallback_rates(problem, state.rates, cost_ratio))
        return np.select(
            [mask[group_index] for mask in (reduction >= MAX_REDUCTION, uses_bracket, needs_fallback_step)],
            [problem.min_rate, bracket_rates, fallback_rates],
            curve_rates,
        )


def _are_fixed_ads_below_min_roi(state: IterationState) -> Mask:
    """Return, for each group, whether the fixed ads of its campaign together miss `min_roi`."""
    problem = state.problem
    fixed_totals = state.totals * ~problem.is_adjustable[:, None]
    return problem.is_below_min_roi(fixed_totals[:, COST], fixed_totals[:, GMV])[problem.group_campaign]
