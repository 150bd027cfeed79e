"""For 30 days, each night's published bids produce the next day's log."""

import numpy as np
import pytest

from bidwright.analyses.replay.auction import COST, GMV
from bidwright.analyses.simulator.market import Market
from tests.support.closed_loop import run_closed_loop

SMALL_MARKET = {"campaign_count": 16, "ads_per_campaign": 4, "auction_count": 4000}


@pytest.mark.parametrize("beta", [1.0, pytest.param(0.8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("market_options", [SMALL_MARKET, pytest.param({}, marks=pytest.mark.slow)])
def test_closed_loop_keeps_spend_stable_and_increases_true_gmv(tmp_path, market_options, beta):
    result = run_closed_loop(tmp_path, Market(**market_options), beta)
    assert result.hold_reasons == []
    assert result.compute_daily_ratios(GMV).min() > 1.03
    assert all(0.72 <= result.compute_coverage(name) <= 0.88 for name in ("cost", "gmv"))

    # Conversion rates, and so spend, have weekly seasonality: compare whole weeks or equal weekdays.
    daily_spend = result.compute_daily_ratios(COST) / beta
    weekly_spend = daily_spend[2:].reshape(4, 7).mean(axis=1)
    assert ((weekly_spend > 0.95) & (weekly_spend < 1.01)).all()
    assert np.ptp(weekly_spend) < 0.02
    assert np.abs(daily_spend[7:] - daily_spend[:-7]).max() < 0.06  # plans start to correct for weekdays
    assert np.abs(np.diff(result.planned_cost_ratios)).max() < 0.02
    live_cost, keyword_cost = result.live_totals[2:, :, COST], result.keyword_totals[2:, :, COST]
    campaign_spend = live_cost.sum(axis=0) / keyword_cost.sum(axis=0) / beta
    assert np.mean((campaign_spend > 0.94) & (campaign_spend < 1.04)) >= 0.85


@pytest.mark.slow
def test_closed_loop_shows_no_gain_in_optimal_market(tmp_path):
    result = run_closed_loop(tmp_path, Market(bids_follow_value=True, **SMALL_MARKET), 1.0)
    assert result.hold_reasons == []
    assert np.abs([result.compute_gain(GMV), result.compute_gain(COST), *result.expected_gains]).max() < 0.001
