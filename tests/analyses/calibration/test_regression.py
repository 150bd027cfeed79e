"""The count model and its screening, against simulated counts whose true parameters are known."""

import numpy as np
import pytest

from bidwright.analyses.calibration.features import FEATURE_STEP, compute_features
from bidwright.analyses.calibration.regression import CountData, fit_counts, sample_rows
from bidwright.analyses.calibration.screening import find_anomalous_counts, fit_order_values

AD_COUNT, CATEGORY_COUNT = 60, 6


def simulate_counts(seed, coefficients, row_count=30_000, ad_sigma=0.0, category_sigma=0.0):
    """Return the data, and each ad's true expected count."""
    rng = np.random.default_rng(seed)
    ad_index, category_index = rng.integers(AD_COUNT, size=row_count), np.arange(AD_COUNT) % CATEGORY_COUNT
    ad_feature, row_feature = rng.normal(0, 0.4, AD_COUNT)[ad_index], rng.normal(0, 0.5, row_count)
    features = np.column_stack([np.ones(row_count), ad_feature, row_feature])
    log_factors = rng.normal(0, ad_sigma, AD_COUNT) + rng.normal(0, category_sigma, CATEGORY_COUNT)[category_index]
    predicted = 0.1 * np.exp(ad_feature + row_feature)
    rates = predicted * np.exp(features @ coefficients + log_factors[ad_index])
    counts = rng.poisson(rates)
    data = CountData(
        features, predicted, ad_index, counts @ features, np.bincount(ad_index, counts, AD_COUNT), category_index
    )
    return data, np.bincount(ad_index, rates, AD_COUNT)


def test_fit_counts_recovers_slopes_and_beats_raw_ad_counts():
    data, true_counts = simulate_counts(1, [-0.3, 0, -0.7], ad_sigma=0.1, category_sigma=0.4)
    fit = fit_counts(data)
    assert fit.coefficients[1:] == pytest.approx([0, -0.7], abs=0.08)
    assert np.std(np.log(fit.fitted / true_counts)) < 0.8 * np.std(np.log(data.counts / true_counts))


def test_fit_counts_leaves_calibrated_predictions_unchanged():
    data, true_counts = simulate_counts(2, [0, 0, 0])
    fit = fit_counts(data)
    assert fit.coefficients == pytest.approx(0, abs=0.02)
    assert fit.fitted == pytest.approx(true_counts, rel=0.02)


def test_fit_counts_shrinks_few_events_and_reports_wide_interval():
    fit = fit_counts(simulate_counts(3, [0, 0, -0.7], row_count=40)[0])
    assert fit.coefficients == pytest.approx(0, abs=0.3)
    assert (np.sqrt(fit.covariance.diagonal()) > 0.3).all()


def test_fit_counts_intervals_cover_true_slopes():
    truth, errors = np.array([0.2, -0.5, -0.4]), []
    for seed in range(40):
        fit = fit_counts(simulate_counts(seed, truth, 6000, ad_sigma=0.3, category_sigma=0.3)[0])
        errors.append((fit.coefficients - truth) / np.sqrt(fit.covariance.diagonal()))
    assert np.sqrt(np.mean(np.square(errors), axis=0))[1:] == pytest.approx(1, abs=0.3)


def test_sample_rows_keeps_ad_totals_and_fitted_slopes():
    data, _ = simulate_counts(4, [0, -0.5, -0.7])
    rows, weights = sample_rows(data.predicted, data.ad_index, 5000)
    assert len(rows) <= 5000 + AD_COUNT
    assert np.bincount(data.ad_index[rows], weights) == pytest.approx(np.bincount(data.ad_index, data.predicted))
    sample = data._replace(features=data.features[rows], predicted=weights, ad_index=data.ad_index[rows])
    assert fit_counts(sample).coefficients == pytest.approx(fit_counts(data).coefficients, abs=0.04)


def test_compute_features_recovers_each_part():
    rng, row_count = np.random.default_rng(5), 40_000
    ad_index, auction_index = rng.integers(50, size=row_count), np.arange(row_count) // 20
    indices = ad_index, ad_index * 20 + rng.integers(20, size=row_count), auction_index, np.arange(row_count)
    parts = np.column_stack([rng.normal(0, 0.4, index.max() + 1)[index] for index in indices])
    features = compute_features(parts.sum(axis=1).astype(np.float32), *indices[:3]) * FEATURE_STEP
    assert features.sum(axis=1) == pytest.approx(parts.sum(axis=1), abs=2 * FEATURE_STEP + 1e-5)
    assert all(np.corrcoef(feature, part)[0, 1] > 0.9 for feature, part in zip(features.T, parts.T, strict=True))


@pytest.mark.parametrize(
    ("counts", "expected_indices"),
    [([100, 0, 90, 400, 110, 80], [1, 3]), ([0, 0, 0, 0, 100, 90], [0, 1, 2, 3]), ([0, 1, 0, 3, 0, 0], [])],
)
def test_find_anomalous_counts_flags_only_significant_days(counts, expected_indices):
    assert np.flatnonzero(find_anomalous_counts(np.array(counts, float), np.ones(6))).tolist() == expected_indices


def test_fit_order_values_finds_large_baskets_and_rejects_other_units():
    rng = np.random.default_rng(6)
    ads_by_day = list(rng.integers(10, size=(5, 400)))
    ratios_by_day = [np.where(ads == 0, 3, 1) * rng.gamma(10, 0.1, 400) for ads in ads_by_day]
    assert fit_order_values(ratios_by_day, ads_by_day, 11)[1] == pytest.approx([3, *[1] * 9, 1.2], rel=0.07)
    assert fit_order_values([100 * ratios for ratios in ratios_by_day], ads_by_day, 11) is None
