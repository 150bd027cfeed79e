"""Single steps of the repair. A campaign of one ad has the band 95 to 100, and costs `100 * r**2`."""

import numpy as np
import pytest

from bidwright.analyses.bidding.equilibrium.bracket import CostBracket
from bidwright.analyses.bidding.equilibrium.repair import FeasibilityRepair


def make_repair(market, is_baseline_feasible=False):
    problem = market.problem
    return FeasibilityRepair(problem, CostBracket(problem), np.full(problem.group_count, is_baseline_feasible))


@pytest.mark.parametrize(
    ("cost", "daily_budget", "needs_repair"),
    [(50, np.inf, False), (100.9, np.inf, False), (101.1, np.inf, True), (100.1, 100, True)],
)
def test_repair_tolerates_one_percent_above_band_but_not_budget(make_market, cost, daily_budget, needs_repair):
    market = make_market([[4]], daily_budget=daily_budget)
    update = make_repair(market).propose_update(market.make_state((cost / 100) ** 0.5))
    assert (update is not None) == needs_repair


@pytest.mark.parametrize(("win_count", "expected_costs"), [(10_000, [99.5, 99]), (10, [95, 90])])
def test_repair_doubles_reduction_of_violating_group(make_market, win_count, expected_costs):
    market = make_market([[4], [4]], win_count=win_count)
    repair, state = make_repair(market), market.make_state([1.25, 0.99])
    for expected_cost in expected_costs:
        update = repair.propose_update(state)
        assert update.is_updated.tolist() == [True, False]
        assert 100 * update.rates[0] ** 2 == pytest.approx(expected_cost, rel=2e-4)


def test_repair_escalates_to_alpha_min_and_stops_there(make_market):
    market = make_market([[4]])
    repair, state = make_repair(market), market.make_state(1.25)
    rates = [repair.propose_update(state).rates[0] for _ in range(9)]
    assert rates == sorted(rates, reverse=True)
    assert rates[-1] == 0.25
    assert repair.propose_update(market.make_state(0.25, cost_factor=100)) is None


def test_repair_tries_half_step_then_lower_endpoint_of_bracket(make_market):
    market = make_market([[4]])
    repair = make_repair(market)
    for rate in (0.8, 1.25):
        state = market.make_state(rate)
        repair.bracket.record_round(state, np.array([True]))
    interpolated_rate = np.exp(np.interp(99.5, [64, 156.25], np.log([0.8, 1.25])))
    assert repair.propose_update(state).rates == pytest.approx([(0.8 * interpolated_rate) ** 0.5])
    assert repair.propose_update(state).rates == pytest.approx([0.8])


def test_repair_lowers_rates_to_meet_min_roi(make_market):
    market = make_market([[4]], min_roi=5)
    update = make_repair(market).propose_update(market.make_state(1.0))
    assert 4 / update.rates[0] == pytest.approx(5 * 1.005, rel=2e-4)  # ROI is 4 / r


@pytest.mark.parametrize(("is_baseline_feasible", "win_count"), [(False, 10), (True, 10_000)])
def test_repair_does_not_revert_infeasible_baseline_or_many_wins(make_market, is_baseline_feasible, win_count):
    market = make_market([[4]], win_count=win_count)
    assert make_repair(market, is_baseline_feasible).propose_update(market.make_state(0.8)) is None


def test_repair_reverts_group_with_few_wins_once(make_market):
    market = make_market([[4], [4]], win_count=10)
    repair, state = make_repair(market, is_baseline_feasible=True), market.make_state([0.8, 0.99])
    update = repair.propose_update(state)
    assert (update.is_reverted.tolist(), update.is_updated.tolist()) == ([True, False], [False, False])
    assert repair.propose_update(state) is None
