import numpy as np
import pytest

from bidwright.analyses.evaluation.buckets import AUCTIONS, BUCKET_MEASURE_COUNT, build_ab_test_columns
from bidwright.analyses.evaluation.comparison import BLOCKS_PER_DAY, build_comparison_columns, compute_metrics
from bidwright.analyses.evaluation.forecast import TrafficForecast, forecast_campaigns, forecast_gain, forecast_traffic
from bidwright.analyses.replay.auction import CONVERSIONS, COST, GMV


def forecast_from_costs(daily_costs, budget=np.inf, traffic=None):
    totals = np.array([daily_costs, 5 * np.array(daily_costs)], float)
    traffic = traffic or TrafficForecast(np.ones(totals.shape[2]))
    return forecast_campaigns(totals.mean(2), totals, np.full(totals.shape[1], budget), traffic)


@pytest.mark.parametrize("day_count", [2, 7, 28])
def test_forecast_interval_has_80_percent_coverage(day_count):
    costs = np.random.default_rng(0).gamma(50, size=(5000, day_count + 1))
    cost, _ = forecast_from_costs(costs[:, :-1])
    assert np.mean((cost.low <= costs[:, -1]) & (costs[:, -1] <= cost.high)) == pytest.approx(0.8, abs=0.02)


def test_forecast_interval_matches_t_table():
    cost, _ = forecast_from_costs([[9, 10, 11]])
    assert cost.high[0] == pytest.approx(10 + 1.886 * (4 / 3) ** 0.5, abs=1e-3)


def test_forecast_needs_two_days_and_ignores_days_before_first_win():
    assert np.isnan(forecast_from_costs([[4]])[0].low).all()
    assert np.isnan(forecast_gain(0.1, np.array([11.0]), np.array([10.0]))).all()
    (with_leading_zeros, _), (reference, _) = (
        forecast_from_costs([[0, 0, 9, 10, 11]]),
        forecast_from_costs([[9, 10, 11]]),
    )
    assert with_leading_zeros.high - with_leading_zeros.expected == pytest.approx(reference.high - reference.expected)


@pytest.mark.parametrize(("sunday_factor", "traffic_sigma"), [(1.5, 0.03), (1.0, 0.1)])
def test_forecast_keeps_coverage_with_and_without_weekly_seasonality(sunday_factor, traffic_sigma):
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        traffic = 1000 * random.lognormal(0, traffic_sigma, 15) * np.where(np.arange(15) % 7, 1, sunday_factor)
        costs = traffic * random.gamma(400, size=(10, 15))
        cost, _ = forecast_from_costs(costs[:, 7:14], traffic=forecast_traffic(traffic[:14], np.arange(7, 14)))
        covered.append((cost.low <= costs[:, -1]) & (costs[:, -1] <= cost.high))
    assert 0.74 < np.mean(covered) < 0.86


def test_forecast_is_capped_at_daily_budget():
    cost, gmv = forecast_from_costs([[8, 10, 12]], budget=10)
    assert (cost.expected[0], cost.high[0], gmv.expected[0]) == pytest.approx((28 / 3, 10, 5 * 28 / 3))


@pytest.mark.parametrize("block_count", [20, BLOCKS_PER_DAY])
def test_comparison_interval_covers_true_change_despite_block_effects(block_count):
    random, covered, widths = np.random.default_rng(0), [], []
    for _ in range(200):
        block_effect = random.lognormal(0, 0.5, (block_count, 1))
        blocks = block_effect * random.gamma(100, size=(2, block_count, 5)) * np.array([1, 1.05])[:, None, None]
        columns = build_comparison_columns(compute_metrics, blocks)
        covered += [columns[f"{name}_low"][1] < 0.05 < columns[f"{name}_high"][1] for name in ("cost", "gmv")]
        widths.append(columns["gmv_high"][1] - columns["gmv_low"][1])
    assert 0.92 <= np.mean(covered) <= 0.98
    assert np.mean(widths) * block_count**0.5 < 0.8  # unpaired, it would be 3


def test_comparison_interval_matches_naive_jackknife():
    blocks = np.random.default_rng(0).gamma(5, size=(2, 12, 5))
    blocks[:, 10:] = 0  # empty blocks must not count as samples
    log_ratios = []
    for block in range(10):
        baseline, strategy = np.delete(blocks, block, axis=1).sum(axis=1)
        log_ratios.append(np.log(strategy[GMV] / strategy[COST] * baseline[COST] / baseline[GMV]))
    margin = 2.262157 * np.sqrt(
        9 / 10 * np.sum((log_ratios - np.mean(log_ratios)) ** 2)
    )  # t quantile, 9 degrees of freedom
    change, low, high = (
        build_comparison_columns(compute_metrics, blocks)[f"roi_{suffix}"][1] for suffix in ("change", "low", "high")
    )
    assert np.log1p([low, high]) - np.log1p(change) == pytest.approx([-margin, margin])


def test_comparison_is_nan_with_too_few_blocks_or_zero_baseline():
    blocks = np.zeros((2, BLOCKS_PER_DAY, 5))
    blocks[:, :4] = 1
    assert build_comparison_columns(compute_metrics, blocks)["gmv_change"][1] == 0
    assert np.isnan(build_comparison_columns(compute_metrics, blocks)["gmv_low"]).all()
    blocks[0], blocks[1] = 0, 1
    assert np.isnan(
        [build_comparison_columns(compute_metrics, blocks)[name][1] for name in ("gmv_change", "gmv_low", "roi_change")]
    ).all()


@pytest.mark.parametrize("expected_sales", [1, 4, 30])
def test_ab_test_limits_false_positives_with_few_sales(expected_sales):
    """Both buckets have the same sales rate, and the control expects 100 sales."""
    random, false_positives = np.random.default_rng(0), []
    for _ in range(200):
        totals = np.zeros((2, BLOCKS_PER_DAY, BUCKET_MEASURE_COUNT))
        totals[..., AUCTIONS] = [[100], [expected_sales]]
        totals[..., CONVERSIONS] = totals[..., GMV] = random.poisson(totals[..., AUCTIONS] / BLOCKS_PER_DAY)
        columns = build_ab_test_columns(["control", "plan"], totals, has_paid=False, has_sale=True)
        false_positives.append(columns["gmv_high"][1] < 0 or columns["gmv_low"][1] > 0)
    assert np.mean(false_positives) <= 0.07
