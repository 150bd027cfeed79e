"""The solver's entry point, which runs the search and then the repair. See the package docstring."""

from collections.abc import Callable
from dataclasses import dataclass

from bidwright.analyses.bidding.equilibrium.bracket import CostBracket
from bidwright.analyses.bidding.equilibrium.repair import FeasibilityRepair
from bidwright.analyses.bidding.equilibrium.search import EXPLORATION_ROUND_COUNT, EquilibriumSearch
from bidwright.analyses.bidding.equilibrium.state import IterationState, ReplaySolver
from bidwright.analyses.bidding.problem import BiddingProblem
from bidwright.analyses.bidding.shrinkage import compute_max_rates
from bidwright.analyses.kernels import Floats, Mask
from bidwright.analyses.replay.curves import ROUNDING_TOLERANCE, Curves


@dataclass(frozen=True)
class EquilibriumResult:
    """A plan.

    Attributes:
        final_state: Its `take_rates` are the bids to publish, and its `totals` are their joint replay.
        is_roi_limited: (group_count,) `min_roi` limits the group's cost.
        is_unsolved: (group_count,) OSQP found no solution for the group's style goal.
        round_count: The number of joint replays, in both phases.
    """

    final_state: IterationState
    is_roi_limited: Mask
    is_unsolved: Mask
    round_count: int


def solve_equilibrium(
    problem: BiddingProblem, curves: Curves, get_min_gain: Callable[[Floats], float] = lambda take_rates: 0.0
) -> ReplaySolver[EquilibriumResult]:
    """Find a plan for `problem`, from `curves` that assume rivals bid as logged.

    This is a generator. Each round yields take rates, shape (ad_count,), and must be sent the daily totals of
    their joint replay, shape (ad_count, measure_count). Its return value is the plan. It first caps the rates of
    campaigns with thin curves. `get_min_gain` maps the final take rates to the relative GMV gain below which
    keyword bids are preferred, if they are feasible.
    """
    problem.cap_rates(compute_max_rates(problem, curves))
    state = IterationState.from_baseline(problem, curves)
    violates_limits = state.is_above_band | state.is_below_band | state.is_below_min_roi
    is_baseline_feasible = problem.allows_keyword_bids & ~violates_limits
    bracket = CostBracket(problem)
    search = EquilibriumSearch(problem, bracket)
    for phase in (search, FeasibilityRepair(problem, bracket, is_baseline_feasible)):
        while update := phase.propose_update(state):
            state = yield from state.replay_update(update)
            # In round 1 all rivals change at once, so its costs are not valid bracket endpoints.
            if state.round_index >= EXPLORATION_ROUND_COUNT:
                bracket.record_round(state, update.is_updated)

    round_count = state.round_index
    # The curves can predict a gain that disappears in the joint replay.
    if (
        state.is_planned.any()
        and is_baseline_feasible[state.is_planned].all()
        and not _has_net_gain(state, get_min_gain(state.take_rates))
    ):
        state = IterationState.from_baseline(problem, curves)
    is_roi_limited = search.is_roi_limited | state.optimizer.roi_lowers_band[problem.group_campaign]
    return EquilibriumResult(state, is_roi_limited & state.is_planned, search.is_unsolved, round_count)


def _has_net_gain(state: IterationState, min_gmv_gain: float) -> bool:
    """Return whether the planned groups' total GMV, or their total style objective, exceeds the baseline's."""
    problem = state.problem
    gain = state.objective - problem.base_objective * (1 + ROUNDING_TOLERANCE + min_gmv_gain * ~problem.has_style_goal)
    goal_masks = (problem.has_style_goal, ~problem.has_style_goal)  # their objectives have different units
    return any(gain[state.is_planned & goal_mask].sum() > 0 for goal_mask in goal_masks)
