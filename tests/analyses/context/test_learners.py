import numpy as np
import pytest
from scipy.special import expit
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, log_loss, roc_auc_score

from bidwright.analyses.context import metrics
from bidwright.analyses.context.boosting import PRIOR_CLICKS, encode_history, encode_target
from bidwright.analyses.context.features import MISSING_CODE, ContextFeature, FeatureMatrix, TextVectors
from bidwright.analyses.context.logistic import Examples, LogisticConfig, LogisticModel, tune_logistic
from bidwright.analyses.context.one_class import DEFAULT_CONFIGS, fit_one_class, sample_clicks
from bidwright.analyses.context.parameters import ContextSettings
from bidwright.analyses.context.placements import estimate_placement_rates
from bidwright.analyses.context.trees import fit_trees

NO_PAIRS, NO_TEXTS = np.empty((0, 2), int), np.empty(0, int)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw_examples(rng, matrix, logits, impressions=1):
    impressions = np.broadcast_to(impressions, len(logits))
    return Examples(matrix, rng.binomial(impressions, expit(logits)).astype(float), impressions.astype(float))


def test_logistic_fit_on_counts_matches_scikit_learn(rng):
    codes = rng.integers(6, size=(2, 500), dtype=np.int32)
    text = TextVectors(rng.normal(size=(9, 3)), rng.integers(9, size=500))
    matrix, row_vectors = FeatureMatrix(codes, {1: text}), text.vectors[text.indices]
    examples = draw_examples(rng, matrix, codes[0] / 3 - 2 + row_vectors[:, 0], rng.integers(1, 6, 500))
    config = LogisticConfig(NO_PAIRS, np.array([1]), np.array([3.0, 3.0]))
    model = LogisticModel.from_config(np.array([6, 6]), config, matrix).fit_weights(examples)
    dense = np.hstack([np.eye(6)[codes[0]], np.eye(6)[codes[1]], row_vectors])
    weights = np.concatenate([examples.clicks, examples.impressions - examples.clicks])
    oracle = LogisticRegression(C=1 / 3, tol=1e-9).fit(np.vstack([dense, dense]), np.repeat([1, 0], 500), weights)
    np.testing.assert_allclose(model.predict_logits(matrix), oracle.decision_function(dense), atol=0.02)


def test_tune_logistic_selects_only_interacting_pair(rng):
    codes = rng.integers(4, size=(4, 8000), dtype=np.int32)
    examples = draw_examples(rng, FeatureMatrix(codes, {}), (codes[1] + codes[3]) % 2 - 2.0)
    training, validation = examples.select_rows(slice(6000)), examples.select_rows(slice(6000, None))
    assert tune_logistic(np.full(4, 4), NO_TEXTS, training, validation).config.pairs.tolist() == [[1, 3]]


def test_fit_trees_learns_three_way_rule_and_stops_early_on_noise(rng):
    bins, base_logits = rng.integers(32, size=(5, 40_000), dtype=np.uint8), np.full(20_000, -1.0)
    rule_logits = 2.0 * ((bins[0] > 10) & (bins[2] <= 20) & (bins[4] > 5)) - 2
    training_bins, validation_bins = bins[:, :20_000].copy(), bins[:, 20_000:].copy()
    for logits in (rule_logits, np.full(40_000, -1.0)):
        examples = draw_examples(rng, FeatureMatrix(bins, {}), logits)
        training, validation = examples.select_rows(slice(20_000)), examples.select_rows(slice(20_000, None))
        validation_set = (validation_bins, base_logits, validation)
        trees = fit_trees(training_bins, base_logits, training, validation_set=validation_set)
        rates = expit(trees.predict_logits(validation_bins, base_logits))
        assert np.abs(rates - expit(logits[20_000:])).mean() < 0.02
    assert len(trees.leaf_values) < 15


def test_encode_target_excludes_each_fold(rng):
    codes, folds, clicks = rng.integers(4, size=200), np.arange(200) % 5, rng.binomial(1, 0.3, 200) * 1.0
    lifts = encode_target(codes, 4, folds, Examples(None, clicks, np.ones(200)))
    for fold, code in np.ndindex(lifts.shape):
        out_of_fold = clicks[(codes == code) & (folds != fold)]
        expected = (out_of_fold.sum() + PRIOR_CLICKS) / (len(out_of_fold) * clicks.mean() + PRIOR_CLICKS)
        assert lifts[fold, code] == pytest.approx(expected)


def test_encode_history_uses_earlier_days_with_three_day_half_life():
    lifts = encode_history(np.array([10, 13]), np.array([[20.0, 0.0], [0.0, 20.0]]), np.full((2, 2), 100.0))
    assert lifts[0].tolist() == [1, 1]
    assert lifts[1, 0] > 1 > lifts[1, 1]
    np.testing.assert_allclose(lifts[2], (np.array([10, 20]) + PRIOR_CLICKS) / (15 + PRIOR_CLICKS))


def test_isolation_forest_matches_reference_pipeline(rng):
    codes = rng.integers(2, 30, size=(3, 400), dtype=np.int32)
    codes[0, :5] = MISSING_CODE
    text = TextVectors(rng.normal(size=(400, 60)).astype(np.float32), np.arange(400))
    features = [ContextFeature(name, "categorical", None, 7, False, None) for name in ("site", "title", "@hour")]
    model = fit_one_class(DEFAULT_CONFIGS[0], features, matrix := FeatureMatrix(codes, {1: text}))
    points = np.column_stack([np.where(codes[0] == MISSING_CODE, 7, codes[0]), codes[1], text.vectors])
    components = PCA(50, svd_solver="full").fit_transform(points.astype(np.float32))
    forest = IsolationForest(n_estimators=300, random_state=0).fit(components)
    np.testing.assert_allclose(model.score_rows(matrix), forest.decision_function(components), atol=1e-3)


def test_sample_clicks_filters_rare_apps_and_sparse_rows_unless_too_few_remain():
    codes = np.full((5, 200), 2, np.int32)
    codes[0, 150:], codes[3, :10] = 3, MISSING_CODE
    matrix = FeatureMatrix(codes, {})
    rows, skipped_filters = sample_clicks(matrix, np.ones(200), 0, ContextSettings(min_app_clicks=100))
    assert (sorted(rows), skipped_filters) == (list(range(10, 150)), [])
    rows, skipped_filters = sample_clicks(matrix, np.ones(200), 0, ContextSettings())
    assert (sorted(rows), skipped_filters) == (list(range(10, 200)), ["min_app_clicks"])


def test_metrics_on_counts_match_scikit_learn(rng):
    scores = rng.normal(size=300).round(1)
    examples = draw_examples(rng, None, scores - 1, rng.integers(1, 9, 300))
    clicks, impressions = examples.clicks, examples.impressions
    labels, tiled_scores = np.repeat([1, 0], 300), np.tile(scores, 2)
    weights = np.concatenate([clicks, impressions - clicks])
    auc = roc_auc_score(labels, tiled_scores, sample_weight=weights)
    assert metrics.estimate_auc(scores, clicks, impressions).value == pytest.approx(auc)
    loss = log_loss(labels, expit(tiled_scores), sample_weight=weights)
    assert examples.compute_loss(scores) / impressions.sum() == pytest.approx(loss)
    accuracy = balanced_accuracy_score(labels, tiled_scores > 0, sample_weight=weights)
    assert metrics.estimate_balanced_accuracy(scores > 0, clicks, impressions).value == pytest.approx(accuracy)


def test_standard_errors_match_deviation_of_repeated_samples(rng):
    samples = []
    for _ in range(400):
        examples = draw_examples(rng, None, (scores := rng.normal(size=500)) - 1.5)
        counts = examples.clicks, examples.impressions
        estimates = (
            metrics.estimate_auc(scores, *counts),
            metrics.estimate_balanced_accuracy(scores > 0, *counts),
            metrics.Estimate.from_ratio(*counts),
        )
        samples.append([(estimate.value, estimate.standard_error) for estimate in estimates])
    values, standard_errors = np.array(samples).T
    np.testing.assert_allclose(standard_errors.mean(axis=1), values.std(axis=1), rtol=0.1)


def test_platt_scaling_corrects_overconfidence(rng):
    examples = draw_examples(rng, None, (true_logits := rng.normal(-2, 1, 50_000)))
    counts = examples.clicks, examples.impressions
    scaling = metrics.fit_platt_scaling(true_logits * 1.25, *counts, expit(true_logits).mean(), (1, 0.1))
    np.testing.assert_allclose(scaling, (0.8, 0), atol=0.05)


def test_placement_intervals_cover_true_rates_of_top_placements(rng):
    true_rates, impressions = rng.beta(4, 96, 3000), rng.integers(1, 400, 3000)
    clicks = rng.binomial(impressions, true_rates)
    estimates = estimate_placement_rates(clicks * 1.0, impressions * 1.0)
    is_covered = (estimates["low"] <= true_rates) & (true_rates <= estimates["high"])
    assert is_covered.mean() == pytest.approx(0.95, abs=0.02)
    assert is_covered[np.argsort(-clicks / impressions)[:200]].mean() > 0.88
