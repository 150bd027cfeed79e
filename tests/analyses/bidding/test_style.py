"""The style goals against exhaustive search, and their behavior when OSQP fails."""

import os
import signal
import threading

import numpy as np
import pytest

from bidwright.analyses.bidding import style
from bidwright.analyses.bidding.optimizer import BidOptimizer
from bidwright.analyses.bidding.parameters import BidSettings
from bidwright.analyses.bidding.problem import AdArrays, BiddingProblem, CampaignArrays
from bidwright.analyses.bidding.response import COST_ROW, IMPRESSIONS_ROW
from bidwright.analyses.replay import grid
from bidwright.analyses.replay.curves import Curves

POINTS = np.arange(*grid.to_grid_points(np.array([1 / 8, 8.0])))
RATES = grid.to_take_rates(POINTS)


def make_optimizer(ads_per_campaign, goal, campaign_count=30, max_step=1.0, unit=1.0, frozen=False):
    """Build ads whose impressions saturate, at prices that rise with the take rate."""
    rng, ad_count = np.random.default_rng(ads_per_campaign), ads_per_campaign * campaign_count
    volume, midpoint, price = (rng.lognormal(0, sigma, (ad_count, 1)) for sigma in (0.7, 0.5, 0.6))
    impressions = 1000 * volume / (1 + (midpoint / RATES) ** 3)
    cost = (unit * price * (np.diff(impressions, prepend=0) * RATES).cumsum(axis=1)).ravel()
    ad_index, ones = np.arange(ad_count), np.ones(ad_count)
    curves = Curves.from_cells(
        ad_count, ad_index.repeat(len(POINTS)), np.tile(POINTS, ad_count), cost, cost, impressions.ravel()
    )
    base_cost, base_gmv, base_impressions = curves.interpolate_totals(ad_index, ones)
    base_totals = np.column_stack([base_impressions, ones, ones, base_cost, base_gmv])
    campaign_index, counts = ad_index // ads_per_campaign, 1e4 * ones
    is_frozen = frozen & (ad_index % ads_per_campaign == 0)
    ads = AdArrays(campaign_index, counts, counts, ones > 0, ones, ones, base_totals, ones / 4, ones * 4, is_frozen)
    limits = (np.full(campaign_count, value) for value in (1.0, 0.05, np.inf, 0.0))
    campaigns = CampaignArrays(np.full(campaign_count, goal, object), *limits)
    return BidOptimizer.from_baseline(BiddingProblem(ads, campaigns, BidSettings(max_step=max_step)), curves)


def find_min_deviation(optimizer, group, row, rate_count):
    """Search every combination of `rate_count` take rates per ad."""
    problem, ads = optimizer.problem, np.flatnonzero(optimizer.problem.group_index == group)
    candidates = np.geomspace(problem.min_step_rate, problem.max_step_rate, rate_count)
    totals = np.array([optimizer.calibrated.predict_totals(rates) for rates in candidates])
    cost, amounts = (np.array(np.meshgrid(*totals[:, index, ads].T)) for index in (COST_ROW, row))
    total_cost = cost.sum(axis=0)
    is_in_band = (total_cost >= optimizer.min_cost[group]) & (total_cost <= optimizer.max_cost[group])
    return (amounts.std(axis=0) / amounts.mean(axis=0))[is_in_band].min()


def equalize_all_groups(optimizer):
    problem, band = optimizer.problem, (optimizer.min_cost, optimizer.max_cost)
    return style.equalize_ads(problem, optimizer.calibrated, *band, problem.has_adjustable_ads)


@pytest.mark.parametrize(("goal", "row"), [("style", IMPRESSIONS_ROW), ("style_cost", COST_ROW)])
@pytest.mark.parametrize(
    ("ads_per_campaign", "rate_count", "options"),
    [(2, 150, {}), (3, 40, {"max_step": 3.0}), (3, 40, {"max_step": 0.2, "unit": 1e-9}), (4, 16, {"frozen": True})],
)
def test_equalize_ads_matches_exhaustive_search(goal, row, ads_per_campaign, rate_count, options):
    optimizer = make_optimizer(ads_per_campaign, goal, **options)
    rates, is_unsolved = equalize_all_groups(optimizer)
    assert not is_unsolved.any()
    assert ((optimizer.problem.min_step_rate <= rates) & (rates <= optimizer.problem.max_step_rate)).all()
    cost, _ = optimizer.predict_totals(rates)
    assert ((cost >= optimizer.min_cost * 0.999) & (cost <= optimizer.max_cost * 1.001)).all()
    for group, amounts in enumerate(optimizer.calibrated.predict_totals(rates)[row].reshape(-1, ads_per_campaign)):
        assert amounts.std() / amounts.mean() <= find_min_deviation(optimizer, group, row, rate_count) + 0.005


def test_minimize_deviation_returns_nearer_end_when_band_is_unreachable():
    ones = np.ones(4)
    segments = style.LineSegments(np.array([0, 0, 1, 1]), ones, ones, ones, ones)
    positions = style.minimize_deviation(segments, np.array([0.5, 9.0]), np.array([1.0, 10.0]))
    assert positions.tolist() == [0, 0, 1, 1]


def test_propose_rates_flags_and_scales_unsolved_campaigns(monkeypatch):
    monkeypatch.setitem(style.OSQP_SETTINGS, "max_iter", 1)
    optimizer = make_optimizer(3, "style", campaign_count=4)
    proposal = optimizer.propose_rates(np.ones(4, bool), np.full(4, 0.2))
    assert proposal.is_unsolved.all()
    assert proposal.cost == pytest.approx(0.99 * optimizer.max_cost)
    assert np.ptp(proposal.rates.reshape(4, 3), axis=1).max() == 0


def test_equalize_ads_isolates_unsolved_campaign(monkeypatch):
    optimizer, solve_program = make_optimizer(3, "style_cost", campaign_count=9), style._solve_program
    expected_rates, _ = equalize_all_groups(optimizer)

    def solve_except_campaign_5(segments, min_cost, max_cost):
        return solve_program(segments, min_cost, max_cost) * (np.nan if optimizer.max_cost[5] in max_cost else 1)

    def compute_objective(rates):
        return optimizer.problem.compute_objective(*optimizer.calibrated.predict_totals(rates))

    monkeypatch.setattr(style, "_solve_program", solve_except_campaign_5)
    rates, is_unsolved = equalize_all_groups(optimizer)
    assert np.flatnonzero(is_unsolved).tolist() == [5]
    expected_objective = compute_objective(expected_rates)[~is_unsolved]
    assert compute_objective(rates)[~is_unsolved] == pytest.approx(expected_objective, abs=2e-3)


def test_minimize_deviation_raises_keyboard_interrupt_on_sigint(monkeypatch):
    endless_settings = {"check_termination": 0, "max_iter": 10**9, "time_limit": 10}
    ones, amounts = np.ones(50), np.arange(1.0, 51)
    segments = style.LineSegments(np.zeros(50, int), amounts, amounts, ones, ones)
    limits = np.array([60.0]), np.array([70.0])
    assert np.isfinite(style.minimize_deviation(segments, *limits)).all()  # also imports OSQP
    monkeypatch.setattr(style, "OSQP_SETTINGS", style.OSQP_SETTINGS | endless_settings)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    timer.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            style.minimize_deviation(segments, *limits)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous_handler)
