"""The whole solver on the analytic market, against closed-form answers."""

import numpy as np
import pytest

from bidwright.analyses.bidding.equilibrium.solver import solve_equilibrium
from bidwright.analyses.replay.auction import COST, GMV


def run_solver(market, replay_bids=None):
    """Return the result, and the take rates of each round."""
    solver, history, totals = solve_equilibrium(market.problem, market.curves), [], None
    for _ in range(100):
        try:
            history.append(solver.send(totals))
        except StopIteration as stop:
            return stop.value, np.array(history)
        totals = (replay_bids or market.compute_totals)(history[-1])
    pytest.fail("solve_equilibrium did not terminate in 100 rounds")


def test_solver_reaches_closed_form_optimum(make_market):
    values = np.random.default_rng(0).uniform(2, 6, (5, 4))
    result, _ = run_solver(make_market(values, max_step=3))
    assert ((result.final_state.cost >= 380) & (result.final_state.cost <= 400 * (1 + 1e-9))).all()
    # By Cauchy-Schwarz, the maximum of `100 * values @ r` with `r @ r = 4` is `200 * norm(values)`.
    assert result.final_state.gmv == pytest.approx(200 * np.linalg.norm(values, axis=1), rel=2e-3)


@pytest.mark.parametrize("coupling", [-0.8, 0.5, 1.5])
def test_solver_reaches_bands_when_costs_depend_on_rivals(make_market, coupling):
    beta = np.array([0.7, 1.3, 1.5])
    market = make_market(np.random.default_rng(1).uniform(2, 6, (3, 2)), beta=beta, max_step=3)

    def replay_bids(take_rates):
        rates = np.nan_to_num(take_rates, nan=1.0)
        rival_rates = (rates.sum() - rates) / (len(rates) - 1)
        return market.compute_totals(rates, rival_rates**coupling)

    result, history = run_solver(market, replay_bids)
    totals = replay_bids(result.final_state.take_rates)
    cost_ratio = totals[:, COST].reshape(3, 2).sum(axis=1) / 200
    assert ((cost_ratio >= beta - 0.05) & (cost_ratio <= beta * 1.01)).all()
    assert np.array_equal(result.final_state.totals, totals)
    assert 1 < result.round_count == len(history)


def test_solver_needs_no_replay_when_keyword_bids_are_optimal(make_market):
    result, history = run_solver(make_market([[3, 3]]))
    assert np.isnan(result.final_state.take_rates).all()
    assert result.round_count == len(history) == 0


def test_solver_returns_keyword_bids_when_replay_shows_no_gain(make_market):
    market = make_market([[2, 4]])

    def replay_with_halved_gmv(take_rates):
        totals = market.compute_totals(take_rates)
        totals[:, GMV] /= 2
        return totals

    result, _ = run_solver(market, replay_with_halved_gmv)
    assert result.round_count > 0
    assert np.isnan(result.final_state.take_rates).all()
    assert result.final_state.totals[:, GMV].tolist() == [200, 400]


def test_solver_lowers_cost_to_meet_min_roi(make_market):
    result, _ = run_solver(make_market([[4]], min_roi=5))
    assert 0.79 <= result.final_state.take_rates[0] <= 0.8  # ROI is 4 / r
    assert result.is_roi_limited.tolist() == [True]


def test_solver_replays_max_step_limit_before_exceeding_it(make_market):
    result, history = run_solver(make_market([[4]], daily_budget=25, max_step=0.25))
    assert history[0].tolist() == [0.8]
    assert 0.5 * 0.95**0.5 <= result.final_state.take_rates[0] <= 0.5


def test_solver_counts_frozen_ad_toward_budget(make_market):
    result, history = run_solver(make_market([[4, 4]], daily_budget=164, frozen=[True, False]))
    assert np.isnan(history[:, 0]).all()
    assert 0.95 * 164 - 100 <= 100 * result.final_state.take_rates[1] ** 2 <= 64 * (1 + 1e-9)


def test_solver_keeps_each_per_ad_group_in_its_own_band(make_market):
    result, _ = run_solver(make_market([[2, 6]], goal="per_ad", beta=0.8))
    cost = result.final_state.totals[:, COST]
    assert ((cost >= 75) & (cost <= 80)).all()


def test_solver_ends_at_alpha_min_when_cost_never_decreases(make_market):
    market = make_market([[2, 4]], daily_budget=150, max_rounds=2)
    result, _ = run_solver(market, lambda _: market.compute_totals(np.ones(2)))
    assert result.final_state.take_rates.tolist() == [0.25, 0.25]
