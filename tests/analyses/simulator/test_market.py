from datetime import timedelta

import numpy as np
import pytest

from bidwright.analyses.replay.auction import CLICKS, COST, GMV
from bidwright.analyses.simulator.effects import MarketEffects
from bidwright.analyses.simulator.market import Market
from tests.support.projects import MONDAY


def test_market_traffic_is_independent_of_bids():
    market = Market(campaign_count=8, auction_count=500)
    keyword_log, plan_log = market.log(MONDAY), market.log(MONDAY, np.full(len(market.ad_ids), 0.2))
    for name in ("auction_id", "ad_id", "pctr", "pcvr", "keyword_bid"):
        assert np.array_equal(keyword_log[name], plan_log[name])
    assert plan_log["bid"] == pytest.approx(
        np.minimum(0.2 * plan_log["pcvr"] * plan_log["item_price"], 10 * keyword_log["bid"])
    )


def test_market_log_converges_to_true_totals():
    market = Market(campaign_count=8, auction_count=60_000, depth=5)
    log, true_totals = market.log(MONDAY), market.compute_true_totals(MONDAY).sum(axis=0)
    assert (log["clicked"].sum(), log["paid"] @ log["clicked"]) == pytest.approx(true_totals[[CLICKS, COST]], rel=0.05)
    assert log["sale"].sum() == pytest.approx(true_totals[GMV], rel=0.25)


def create_market(auction_count=2000, **effects):
    return Market(campaign_count=8, auction_count=auction_count, effects=MarketEffects(**effects))


def test_pcvr_errors_leave_true_outcomes_unchanged():
    exact, noisy = create_market(), create_market(pcvr_bias=1.3, pcvr_noise_sigma=0.4)
    assert np.array_equal(exact.compute_true_totals(MONDAY), noisy.compute_true_totals(MONDAY))
    ratios = noisy.log(MONDAY)["pcvr"] / exact.log(MONDAY)["pcvr"]
    assert (ratios.mean(), np.log(ratios).std()) == pytest.approx((1.3, 0.4), rel=0.02)


@pytest.mark.parametrize(
    ("effect", "value", "pcvr_levels", "true_levels"),
    [
        ("pcvr_shift", 1.5, [1, 1.5, 1.5], [1, 1, 1]),
        ("promotion", 1.5, [1, 1.5, 1], [1, 1.5, 1]),
        ("trend", 0.1, [1, 1, 1.1], [1, 1, 1.1]),
    ],
)
def test_level_effects_scale_rates_from_their_day(effect, value, pcvr_levels, true_levels):
    days = [MONDAY + timedelta(offset) for offset in range(3)]
    steady, changed = create_market(), create_market(**{effect: (days[1], value)})
    for day, pcvr_level, true_level in zip(days, pcvr_levels, true_levels, strict=True):
        before, after = steady.generate_traffic(day), changed.generate_traffic(day)
        assert np.median(after.auctions.pcvr / before.auctions.pcvr) == pytest.approx(pcvr_level)
        assert np.median(after.true_cvr / before.true_cvr) == pytest.approx(true_level)


def test_lag_moves_sales_from_log_to_conversions():
    complete_log = create_market(40_000).log(MONDAY)
    log, conversions = create_market(40_000, mean_lag_days=3).generate_logs(MONDAY)
    has_sale = complete_log["sale"] > 0
    assert "sale" not in log
    for name in ("auction_id", "ad_id", "sale"):
        assert np.array_equal(conversions[name], complete_log[name][has_sale])
    lag_days = (conversions["timestamp"] - log["timestamp"][has_sale]) / np.timedelta64(1, "D")
    assert (np.mean(lag_days < 1 / 24), lag_days.mean()) == pytest.approx((0.5, 3), rel=0.35)


def test_campaign_leaves_log_when_its_budget_is_spent():
    market = create_market(10_000, budget_share=0.5)
    cost, log = np.bincount(market.campaign_index, market.compute_true_totals(MONDAY)[:, COST]), market.log(MONDAY)
    assert cost[::4] == pytest.approx(market.daily_budgets[::4], rel=0.02)
    last_auctions = [log["auction_id"][log["campaign_id"] == name].max() for name in market.campaign_ids]
    assert (np.array(last_auctions) < 0.7 * max(last_auctions)).tolist() == [True, False, False, False] * 2


def test_truncated_log_keeps_top_candidates():
    complete, truncated = create_market(200).log(MONDAY), create_market(200, logged_candidate_count=4).log(MONDAY)
    for auction_id in np.unique(complete["auction_id"]):
        expected, actual = (
            np.sort((log["bid"] * log["pctr"])[log["auction_id"] == auction_id]) for log in (complete, truncated)
        )
        assert np.array_equal(actual, expected[-4:])
