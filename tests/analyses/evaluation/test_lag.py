import numpy as np
import pytest

from bidwright.analyses.evaluation.lag import MAX_LAG_DAYS, compute_max_lags, find_outages, fit_lag

LAG_SAMPLERS = {
    "exponential": lambda generator, size: generator.exponential(3, size),
    "spike_and_tail": lambda generator, size: np.where(
        generator.random(size) < 0.49, generator.random(size) / 24, generator.weibull(0.65, size) * 5
    ),
    "immediate": lambda generator, size: np.zeros(size),
    "fixed_delay": lambda generator, size: generator.uniform(4, 5, size),
}


def fit_sample(name, day_count, sale_count, seed=1):
    """Return the fit to the sales that arrive in `day_count` days of growing traffic, and the true shares."""
    generator = np.random.default_rng(seed)
    lags = (generator.random(sale_count) + LAG_SAMPLERS[name](generator, sale_count)).astype(int)
    max_lags = np.minimum(generator.triangular(0, 0, day_count, sale_count).astype(int), MAX_LAG_DAYS)
    is_observed = lags <= max_lags
    counts = np.bincount(lags, minlength=MAX_LAG_DAYS + 1)[: MAX_LAG_DAYS + 1]
    return fit_lag(lags[is_observed], max_lags[is_observed]), counts.cumsum() / counts.sum()


@pytest.mark.parametrize("name", LAG_SAMPLERS)
def test_fit_lag_recovers_distribution_from_truncated_sales(name):
    lag, expected = fit_sample(name, 28, 40_000)
    assert lag.cumulative_shares == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("name", ["exponential", "spike_and_tail"])
@pytest.mark.parametrize(("day_count", "sale_count"), [(4, 2000), (8, 2000), (28, 500)])
def test_fit_lag_interval_covers_same_day_share(name, day_count, sale_count):
    fits = [fit_sample(name, day_count, sale_count, seed) for seed in range(10)]
    rows = [(lag.build_rows()[0], expected[0]) for lag, expected in fits]
    assert sum(row["low"] <= expected <= row["high"] for row, expected in rows) >= 8


@pytest.mark.parametrize(("sale_count", "expected"), [(1, [0, 0, 0, 0, 0, 0]), (50, [0, 1, 0, 0, 1, 1])])
def test_find_outages_reports_missing_days_only_where_sales_were_likely(sale_count, expected):
    is_stored = np.array([1, 0, 1, 1, 0, 0], bool)
    assert find_outages(is_stored, is_stored * sale_count).tolist() == expected


def test_compute_max_lags_ends_at_first_unreported_day():
    assert compute_max_lags(np.array([1, 1, 0, 1, 1, 1], bool)).tolist() == [1, 0, -1, 2, 1, 0]
