"""The solver's first phase: move each group toward its goal and into its band.

In each round, a group is unchanged or takes one of three steps:

- Proposal step: toward the rates that the optimizer proposes on the calibrated curves, with damping.
- Bracket step: between its latest rates on either side of its band, once it has crossed the band.
- Fallback step: down, if its cost exceeds the tolerance and the curves predict no better rates.
"""

import numpy as np

from bidwright.analyses.bidding.equilibrium.bracket import CostBracket, compute_fallback_rates
from bidwright.analyses.bidding.equilibrium.state import IterationState, RateUpdate
from bidwright.analyses.bidding.optimizer import Proposal
from bidwright.analyses.bidding.problem import NEGLIGIBLE_SHARE, BiddingProblem, divide_or_default
from bidwright.analyses.kernels import Floats, Mask
from bidwright.analyses.replay.curves import ROUNDING_TOLERANCE

MIN_MARGIN, MAX_MARGIN = 0.2, 0.45  # in band widths: how far inside its band a proposal aims, after round 0
MARGIN_NOISE_SCALE = 10  # the margin is this over sqrt(win_count), because fewer wins give a noisier cost
DAMPING = 0.6  # the fraction of the distance to a proposal that a step covers, in log take rate
EXPLORATION_ROUND_COUNT = 2  # after this round, a group that meets its limits is not optimized again
MIN_OBJECTIVE_GAIN = 0.002  # the relative gain for which a planned group is updated again
MIN_ROI_SLACK = 0.05  # an ROI-limited group this far above `min_roi` may increase its cost again
MIN_PROGRESS = 1e-4  # a smaller relative change in cost or ROI does not justify a replay


class EquilibriumSearch:
    """Chooses the updates of the search phase.

    Attributes:
        is_roi_limited, is_unsolved: The flags of each group's latest `Proposal`.
        margin: How far inside its band each group aims, in band widths.
    """

    def __init__(self, problem: BiddingProblem, bracket: CostBracket) -> None:
        self.problem, self.bracket = problem, bracket
        self.is_roi_limited, self.is_unsolved = np.zeros((2, problem.group_count), bool)
        noise = MARGIN_NOISE_SCALE / np.sqrt(problem.win_count + 1)
        self.margin = np.where(problem.has_many_wins, noise.clip(MIN_MARGIN, MAX_MARGIN), MIN_MARGIN)

    def propose_update(self, state: IterationState) -> RateUpdate | None:
        """Return the next update, or None at convergence or after `max_rounds`."""
        problem, bracket, optimizer = self.problem, self.bracket, state.optimizer
        if state.round_index >= problem.settings.max_rounds:
            return None

        # Find the groups that need new rates. `min_roi` takes priority over the band's lower end.
        is_exploring = state.round_index <= EXPLORATION_ROUND_COUNT
        has_roi_slack = state.is_below_band & self.is_roi_limited & (state.roi_ratio > 1 + MIN_ROI_SLACK)
        should_increase = (state.is_below_band & ~self.is_roi_limited) | has_roi_slack
        must_leave_keyword_bids = ~state.is_planned & ~problem.allows_keyword_bids
        misses_band = state.is_above_band | should_increase
        violates_limits = misses_band | state.is_below_min_roi | problem.is_below_step_range(state.take_rates)
        # A bracket tracks only cost, so it cannot serve a group that `min_roi` constrains.
        is_roi_constrained = state.is_below_min_roi | self.is_roi_limited
        uses_bracket = bracket.is_valid & misses_band & ~is_roi_constrained & (not is_exploring)
        needs_rates = violates_limits | must_leave_keyword_bids | is_exploring
        needs_proposal = problem.has_adjustable_ads & needs_rates & ~uses_bracket

        proposal = optimizer.propose_rates(needs_proposal, self.margin * (state.round_index > 0))
        self.is_unsolved = np.where(needs_proposal, proposal.is_unsolved, self.is_unsolved)
        self.is_roi_limited = np.where(needs_proposal, proposal.is_roi_limited, self.is_roi_limited)

        # Assign each group at most one kind of step.
        is_improvement = _is_improvement(proposal, state, should_increase, is_exploring)
        follows_proposal = needs_proposal & (must_leave_keyword_bids | is_improvement)
        # After its rivals lower their bids, an ad can win at rates where its curve is still flat.
        must_decrease = state.is_planned & state.exceeds_tolerance & state.can_decrease
        needs_fallback_step = needs_proposal & ~follows_proposal & must_decrease
        uses_bracket &= ~bracket.is_collapsed
        is_updated = follows_proposal | needs_fallback_step | uses_bracket
        is_urgent = state.exceeds_tolerance | state.is_below_min_roi | must_leave_keyword_bids
        if not is_updated.any() or (state.round_index > 0 and self._has_converged(is_updated, is_urgent)):
            return None

        band_center = (optimizer.max_cost + optimizer.min_cost) / 2
        cost_ratio = divide_or_default(band_center, state.cost, 1.0)
        rates = np.select(
            [uses_bracket[problem.group_index], needs_fallback_step[problem.group_index]],
            [bracket.interpolate_rates(band_center), compute_fallback_rates(problem, state.rates, cost_ratio)],
            _compute_damped_rates(proposal, state, follows_proposal),
        )
        max_rates = state.rates * np.where(has_roi_slack, state.roi_ratio, np.inf)[problem.group_index]
        return RateUpdate(is_updated, np.minimum(rates, max_rates))

    def _has_converged(self, is_updated: Mask, is_urgent: Mask) -> bool:
        """Return whether the updated groups are too few to justify a replay, and none is urgent."""
        problem = self.problem
        # Groups with few wins may never all be in their bands, so ignore them if their spend is negligible.
        if problem.is_negligible_spend(is_updated & ~problem.has_many_wins):
            is_updated = is_updated & problem.has_many_wins
        is_negligible = is_updated.sum() <= NEGLIGIBLE_SHARE * np.count_nonzero(problem.has_adjustable_ads)
        return bool(is_negligible and not (is_updated & is_urgent).any())


def _is_improvement(proposal: Proposal, state: IterationState, should_increase: Mask, is_exploring: bool) -> Mask:
    """Return whether `proposal` reduces each group's violation or, while exploring, raises its objective."""
    problem = state.problem
    meets_max_cost = proposal.cost <= state.optimizer.max_cost * (1 + 2 * ROUNDING_TOLERANCE)
    is_feasible = meets_max_cost & (proposal.gmv >= problem.min_roi * proposal.cost * (1 - ROUNDING_TOLERANCE))
    lowers_cost = proposal.cost < state.cost * (1 - MIN_PROGRESS)
    raises_cost = proposal.cost > state.cost * (1 + MIN_PROGRESS)
    raises_roi = proposal.gmv * state.cost >= state.gmv * proposal.cost * (1 + MIN_PROGRESS)
    min_gain = np.where(state.is_planned, MIN_OBJECTIVE_GAIN, ROUNDING_TOLERANCE)
    raises_objective = proposal.objective > state.objective * (1 + min_gain)
    restores_step = problem.is_below_step_range(state.take_rates) & ~problem.is_below_step_range(proposal.rates)
    return (
        (state.is_above_band & lowers_cost)
        | (state.is_below_min_roi & meets_max_cost & raises_roi)
        | (is_feasible & restores_step)
        | (should_increase & is_feasible & raises_cost)
        | (is_exploring & is_feasible & raises_objective)
    )


def _compute_damped_rates(proposal: Proposal, state: IterationState, group_mask: Mask) -> Floats:
    """Blend the current and proposed rates, then rescale the selected groups to the proposed cost.

    So only the allocation among a group's ads is damped. A group's first step is not damped, nor is a group
    with few wins, whose curves are unreliable between the proposed points.
    """
    problem = state.problem
    blended_rates = state.rates * (proposal.rates / state.rates) ** DAMPING
    blended_rates = np.clip(blended_rates, problem.min_rate, problem.max_step_rate)
    is_damped = state.is_planned & problem.has_many_wins
    rates = np.where(is_damped[problem.group_index], blended_rates, proposal.rates)
    return state.optimizer.scale_to_cost(rates, proposal.cost, group_mask & is_damped)
