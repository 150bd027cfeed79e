"""The cost-per-result methods, against exact solutions and synthetic data with known rates."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from bidwright.analyses.results.effects import EffectsPosterior, GaussianEvidence, select_terms
from bidwright.analyses.results.estimates import CostEstimator
from bidwright.analyses.results.methods import METHODS, compare_methods, compute_poisson_deviance
from bidwright.analyses.results.observations import NotApplicableError, Observations
from bidwright.analyses.results.pooled import fit_pooled
from bidwright.analyses.results.synthetic import simulate_results


def make_observations(spend, results, impressions=None, clicks=None):
    """Return observations with one factor, and one row per segment."""
    columns = [np.array(values or [np.nan] * len(spend), float) for values in (spend, results, impressions, clicks)]
    return Observations(*columns, np.arange(len(spend)), np.arange(len(spend))[None])


def estimate_segment_costs(rows, method="pooled"):
    return CostEstimator(rows, METHODS[method](rows)).summarize_costs(np.arange(rows.segment_count))


def test_effects_posterior_matches_dense_solution():
    rng = np.random.default_rng(0)
    terms = select_terms(np.indices((3, 4, 2)).reshape(3, -1), include_interactions=True)
    variances = rng.uniform(0.1, 1, len(terms) + 1)
    evidence = GaussianEvidence(rng.normal(size=24), rng.uniform(0, 9, 24), rng.normal(size=24), 0.3, 0.8, 5)
    blocks = [np.eye(term.level_count)[term.level_index] for term in terms] + [np.eye(24)]
    design = np.column_stack([np.ones(24), evidence.covariate, *blocks])
    block_sizes = [block.shape[1] for block in blocks]
    prior_precision = np.diag([0.3, 5, *np.repeat(1 / variances, block_sizes)])
    covariance = np.linalg.inv(design.T * evidence.precision @ design + prior_precision)
    effects = covariance @ (design.T @ (evidence.precision * evidence.value) + 0.8 * prior_precision[1])

    posterior = EffectsPosterior(terms, variances, evidence)

    assert len(terms) == 6
    assert posterior.slope == pytest.approx(effects[1])
    assert posterior.mean == pytest.approx(design @ effects)
    assert posterior.variance == pytest.approx(np.diag(design @ covariance @ design.T))
    offsets = np.cumsum([0, *block_sizes[:-1]])
    assert posterior.sums_of_squares == pytest.approx(np.add.reduceat(effects[2:] ** 2, offsets))
    expected_degrees_of_freedom = np.add.reduceat(1 - np.diag(covariance @ prior_precision)[2:], offsets)
    assert posterior.degrees_of_freedom == pytest.approx(expected_degrees_of_freedom)
    sample_covariance = np.cov(posterior.draw_errors(rng, 100_000)[0])
    assert sample_covariance == pytest.approx(design @ covariance @ design.T, abs=0.02)


@pytest.mark.parametrize(("slope", "dispersion"), [(0.5, 0.4), (1.05, 0.05)])
def test_fit_pooled_recovers_slope_and_dispersion(slope, dispersion):
    fit = fit_pooled(simulate_results(1, (5, 4, 2), 40_000, slope=slope, dispersion=dispersion)[0])
    assert (fit.slope, fit.dispersion) == pytest.approx((slope, dispersion), abs=0.025)


@pytest.mark.parametrize(
    ("level_counts", "row_count", "options"),
    [((4, 5, 3), 1500, {}), ((4, 5, 3), 400, {"slope": 0.5}), ((8, 6), 900, {"slope": 1.05, "dispersion": 0.05})],
)
def test_pooled_intervals_have_nominal_coverage_at_every_segment_size(level_counts, row_count, options):
    is_covered, spend = [], []
    for seed in range(80):
        rows, expected = simulate_results(seed, level_counts, row_count, **options)
        draws = fit_pooled(rows).draw_results(np.random.default_rng(seed), 600)
        low, high = np.quantile(draws, [0.1, 0.9], axis=1)
        true_results = rows.sum_by_segment(expected)
        is_covered += list((low < true_results) & (true_results < high))
        spend += list(rows.sum_by_segment(rows.spend))
    for tercile in np.array_split(np.array(is_covered)[np.argsort(spend)], 3):
        assert 0.76 <= tercile.mean() <= 0.84


def test_pooled_probability_of_best_segment_is_calibrated():
    probabilities, is_correct = [], []
    for seed in range(150):
        rows, expected = simulate_results(seed, (3, 3), 90)
        spend = rows.sum_by_segment(rows.spend)
        draws = fit_pooled(rows).draw_results(np.random.default_rng(0), 400)
        win_counts = np.bincount((draws.T / spend).argmax(1))
        probabilities.append(win_counts.max() / 400)
        is_correct.append(win_counts.argmax() == np.argmax(rows.sum_by_segment(expected) / spend))
    assert np.mean(is_correct) == pytest.approx(np.mean(probabilities), abs=0.08)


@pytest.mark.parametrize("results", [[0, 0, 0], [0, 40, 25], [0, 3e7, 0.5]])
def test_pooled_interval_is_finite_and_wide_without_results(results):
    costs = estimate_segment_costs(make_observations([30, 500, 400], results))
    assert np.isfinite([costs.low, costs.high]).all()
    assert costs.high[0] > 2 * costs.low[0] > 0
    assert costs.p_best.sum() == pytest.approx(1)


def test_pooled_slope_is_robust_to_one_noisy_replicate():
    rows = make_observations([100, 101, 300, 500, 900], [2000, 9000, 15_000, 26_000, 44_000])
    rows = replace(rows, segment_index=np.array([0, 0, 1, 2, 3]), levels=np.arange(4)[None])
    assert fit_pooled(rows).slope == pytest.approx(1, abs=0.2)


def test_pooled_costs_scale_with_currency_unit():
    rows, _ = simulate_results(2, (3, 4), 200)
    scaled_costs = estimate_segment_costs(replace(rows, spend=rows.spend * 25_000))
    assert scaled_costs.high == pytest.approx(estimate_segment_costs(rows).high * 25_000, rel=1e-4)


def test_regressions_match_weighted_least_squares():
    rows, _ = simulate_results(3, (3, 4), 600, slope=1)
    design = np.hstack([np.eye(level.max() + 1)[level[rows.segment_index]] for level in rows.levels])
    sqrt_weight = np.sqrt(rows.spend)
    for method, outcome, inverse_link in (
        ("linear", rows.results / rows.spend, lambda value: value),
        ("log_linear", np.log((rows.results + 0.5) / rows.spend), np.exp),
    ):
        coefficients = np.linalg.lstsq(design * sqrt_weight[:, None], outcome * sqrt_weight)[0]
        expected = inverse_link(design @ coefficients) * rows.spend
        expected *= rows.results.sum() / expected.sum()
        expected = np.maximum(expected, 0.01 * rows.overall_rate * rows.spend)
        assert METHODS[method](rows).predict_results(rows) == pytest.approx(expected, rel=1e-3)


def test_one_step_draws_beta_binomial_counts():
    rows = make_observations([100, 100], [200, 200], [10**9, 10**9])
    draws = METHODS["one_step"](rows).draw_results(np.random.default_rng(0), 20_000)[0]
    expected = stats.nbinom(200.5, 0.5)  # the beta-binomial's limit for many impressions
    assert np.quantile(draws, [0.1, 0.5, 0.9]) == pytest.approx(expected.ppf([0.1, 0.5, 0.9]), abs=1.5)


def test_two_step_cost_matches_raw_ratio():
    rows = make_observations([100, 300], [200, 300], [10**5, 10**5], [2000, 900])
    assert estimate_segment_costs(rows, "two_step").cost_per_result == pytest.approx([0.5, 1], rel=0.01)


def test_inapplicable_method_raises_error_with_reason():
    with pytest.raises(NotApplicableError, match="results exceed clicks in 1 of 2 rows"):
        METHODS["two_step"](make_observations([1, 1], [3, 1], [90, 90], [2, 5]))
    with pytest.raises(NotApplicableError, match="needs impressions"):
        METHODS["one_step"](make_observations([1, 1], [3, 1]))
    with pytest.raises(NotApplicableError, match="no more rows than effects"):
        METHODS["linear"](make_observations([1, 1], [3, 1]))


def test_compare_methods_gives_pooled_the_lowest_deviance():
    rows, _ = simulate_results(4, (4, 5, 3), 600)
    deviances = {score.method: score.deviance for score in compare_methods(rows)}
    assert min(deviances, key=deviances.get) == "pooled"


def test_poisson_deviance_matches_closed_form():
    assert compute_poisson_deviance(np.array([0.0, 2]), np.array([1.0, 1])) == pytest.approx(2 * np.log(2))
