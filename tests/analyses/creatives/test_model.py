from dataclasses import replace

import numpy as np
import pytest

from bidwright.analyses.creatives.backtest import compare_within_campaigns, compute_gains, select_lowest
from bidwright.analyses.creatives.model import CreativeModel, select_method
from bidwright.analyses.creatives.parameters import CreativeSettings
from bidwright.analyses.creatives.rates import GammaPosterior, RateEstimator, estimate_ad_rates, estimate_dispersion
from bidwright.analyses.creatives.search import Neighbors
from bidwright.analyses.creatives.validation import assign_rounds, run_walk_forward
from tests.support.creatives import simulate_history

SETTINGS = CreativeSettings(max_clusters=5)


def validate_history(history):
    rounds = assign_rounds(history.ads.campaign_index, history.ads.first_day)
    return run_walk_forward(history, *rounds, SETTINGS.max_clusters)


def make_prior(ad_count, mean, dispersion):
    return GammaPosterior(np.full(ad_count, mean), np.full(ad_count, dispersion))


def test_compute_gains_matches_published_example():
    """Predicted rates 0.1, 0.4 and 0.2; actual 0.2, 0.25 and 0.3. The first ad's 100 clicks split 25 to 75."""
    group, clicks = np.zeros(3, int), np.array([100.0, 100, 300])
    is_blocked = select_lowest(group, np.array([0.1, 0.4, 0.2]), 0.3)
    assert is_blocked.tolist() == [True, False, False]
    change = compute_gains(group, is_blocked, clicks, clicks * [0.2, 0.25, 0.3]).sum()
    assert change == pytest.approx(25 * 0.25 + 75 * 0.3 - 100 * 0.2)


def test_select_lowest_rounds_share_and_never_selects_whole_group():
    group = np.repeat(np.arange(5), [1, 2, 4, 5, 10])
    assert np.bincount(group, select_lowest(group, np.zeros(22), 0.3)).tolist() == [0, 1, 1, 2, 3]
    assert np.bincount(group, select_lowest(group, np.zeros(22), 0.99)).tolist() == [0, 1, 3, 4, 9]


def test_walk_forward_does_not_leak_later_days_of_running_campaigns():
    history, _ = simulate_history(0, 0.3)
    counts = history.daily_counts
    changed_counts = replace(counts, conversions=counts.conversions + 50 * (counts.day >= 40))
    before, after = validate_history(history), validate_history(replace(history, daily_counts=changed_counts))
    is_earlier, is_later = before.day <= 40, before.day == 42
    for method, predicted in before.predictions.items():
        np.testing.assert_array_equal(predicted[is_earlier], after.predictions[method][is_earlier])
        assert (predicted[is_later] != after.predictions[method][is_later]).all()


def test_walk_forward_excludes_own_family():
    """With no image effect, only a design's own earlier ad could correlate with its true rate."""
    history, true_rates = simulate_history(1, 0, ads_per_design=2, mean_clicks=20_000)
    is_repeat, predictions = history.ads.campaign_index >= 40, validate_history(history).predictions
    for method in ("neighbours", "kmeans"):
        assert np.corrcoef(predictions[method][is_repeat], true_rates[is_repeat])[0, 1] < 0.15


@pytest.mark.parametrize(("launch_interval_days", "split"), [(2, "time"), (0, "family")])
def test_select_method_detects_simulated_effect(launch_interval_days, split):
    history, _ = simulate_history(2, 0.3, launch_interval_days=launch_interval_days)
    selection = select_method(history, SETTINGS)
    backtest = selection.backtest
    assert selection.split == split
    assert selection.accuracy[selection.method].rank_correlation > 0.6
    assert backtest.has_significant_gain(selection.method)
    _, low, high = backtest.conversions_change["random"]
    assert low < 0 < high
    assert backtest.profit_change["kmeans"][0] == pytest.approx(30 * backtest.conversions_change["kmeans"][0])


@pytest.mark.parametrize("seed_count", [5, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ads_per_design", [1, 3])
def test_backtest_finds_no_gain_without_effect(ads_per_design, seed_count):
    false_positive_count = 0
    for seed in range(seed_count):
        history, _ = simulate_history(seed, 0, campaign_count=15, ads_per_design=ads_per_design)
        selection = select_method(history, SETTINGS)
        false_positive_count += selection.backtest.has_significant_gain(selection.method)
    assert false_positive_count <= 0.02 * seed_count


def test_estimate_dispersion_recovers_true_value():
    rng = np.random.default_rng(0)
    expected = rng.lognormal(1, 1.5, 20_000)
    conversions = rng.poisson(expected * rng.gamma(1 / 0.2, 0.2, 20_000)).astype(float)
    assert estimate_dispersion(conversions, expected) == pytest.approx(0.2, rel=0.08)


def test_estimate_ad_rates_recovers_family_dispersion():
    rng, design = np.random.default_rng(0), np.arange(6000) // 3
    clicks = rng.integers(100, 900, 6000).astype(float)
    rate = 0.03 * rng.gamma(5, 0.2, 2000)[design] * rng.gamma(1 / 0.05, 0.05, 6000)
    conversions, prior = rng.poisson(clicks * rate).astype(float), make_prior(6000, 0.03, 0.2)
    _, family_dispersion = estimate_ad_rates(prior, design, np.zeros_like(design), clicks, conversions)
    assert family_dispersion == pytest.approx(0.05, rel=0.2)


def test_predict_rates_weights_designs_by_clicks():
    clicks, conversions = np.array([5.0, 5000, 5000, 5000]), np.array([2.0, 50, 150, 250])
    estimator = RateEstimator(np.zeros(4, int), np.zeros(4, int), clicks, conversions)
    query = {
        "category": np.array([0]),
        "cluster": np.array([0]),
        "excluded_design": np.array([-1]),
        "neighbors": Neighbors(np.array([[0, 1]]), np.array([[0.9, 0.9]])),
    }
    assert 0.01 < estimator.predict_rates("neighbours", **query)[0] < 0.04  # unweighted, it would be 0.2
    assert estimator.predict_rates("kmeans", **query)[0] == pytest.approx(452 / 15_005, rel=1e-3)


@pytest.mark.parametrize("click_count", [5, 300, 20_000])
def test_posterior_intervals_cover_true_rates(click_count):
    history, true_rates = simulate_history(3, 0.3, campaign_count=80)
    designs, ads, ad_count = history.designs, history.ads, len(true_rates)
    estimator = RateEstimator(designs.category, designs.category, ads.clicks, ads.conversions)
    dispersion = select_method(history, SETTINGS).accuracy["neighbours"].dispersion
    model = CreativeModel(designs, estimator, "neighbours", dispersion)
    neighbors = model.find_similar_designs(designs.to_points(np.ones(ad_count, int)))
    is_novel = np.zeros(ad_count, bool)
    prior = model.predict_prior(designs.category, designs.category, np.arange(ad_count), neighbors, is_novel)
    clicks = np.full(ad_count, click_count, float)
    conversions = np.random.default_rng(0).binomial(click_count, true_rates).astype(float)
    rates, _ = estimate_ad_rates(prior, ads.design_index, ads.campaign_index, clicks, conversions)
    low, high = rates.compute_interval()
    assert 0.85 < np.mean((low <= true_rates) & (true_rates <= high)) < 0.98


def test_estimate_ad_rates_moves_from_prior_to_observed_rate_with_clicks():
    clicks, design = np.array([0.0, 20, 500, 100_000, *[5000] * 50]), np.arange(54)
    conversions = clicks * np.where(design < 4, 0.1, 0.02)
    rates, _ = estimate_ad_rates(make_prior(54, 0.02, 0.1), design, np.zeros_like(design), clicks, conversions)
    assert (np.diff(rates.mean[:4]) > 0).all()
    assert rates.mean[[0, 3]] == pytest.approx([0.02, 0.1], rel=0.2)


def test_comparison_keeps_new_ad_in_high_converting_campaign():
    campaign, design = np.repeat(np.arange(10), 10), np.arange(100)
    clicks = np.where(design % 10, 5000.0, 0)
    conversions = clicks * np.where(campaign % 2, 0.05, 0.01)
    rates, _ = estimate_ad_rates(make_prior(100, 0.03, 0.05), design, campaign, clicks, conversions)
    assert not compare_within_campaigns(campaign, rates, 0.3).should_replace.any()
