"""Model selection: fit on the training rows, tune and select on the validation rows, report on the test rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from scipy.special import expit, logit

from bidwright.analyses.context import metrics, one_class
from bidwright.analyses.context.boosting import BoostingModel, fit_boosting
from bidwright.analyses.context.columns import find_column, search_columns
from bidwright.analyses.context.features import ContextFeature, FeatureMatrix, filter_counts
from bidwright.analyses.context.logistic import Examples, LogisticConfig, LogisticModel, tune_logistic
from bidwright.analyses.context.metrics import Estimate
from bidwright.analyses.context.one_class import OneClassConfig, OneClassModel
from bidwright.analyses.context.parameters import ContextSettings
from bidwright.analyses.context.sampling import TEST, TOTALS_COLUMN, TRAINING, VALIDATION
from bidwright.analyses.kernels import Floats, Ints, Mask

CONSTANT = "constant"
MAX_HOLDOUT_ROWS = 60_000
MIN_GAIN_STANDARD_ERRORS = 2.0  # by which a model must beat the constant on the validation rows
LOGIT_SLOPE_PRIOR, PERCENTILE_SLOPE_PRIOR = (1.0, 0.1), (0.0, 2.0)  # for Platt scaling
APP_COLUMN_PATTERNS = ("(^|_)app_?(id|bundle)$", "^app(_name)?$")

Learner = LogisticModel | BoostingModel | OneClassModel
Hyperparameters = OneClassConfig | LogisticConfig | None  # None for the constant
Candidate = OneClassConfig | str  # a string is SUPERVISED (logistic and boosting) or WITHOUT_TEXT
SUPERVISED, WITHOUT_TEXT = "supervised", "logistic_without_text"


@dataclass(frozen=True)
class ClickModel:
    """A learner (None for the constant) with Platt scaling. `intercept` is NaN for a clicks-only log."""

    learner: Learner | None
    slope: float
    intercept: float

    def score_rows(self, matrix: FeatureMatrix) -> Floats:
        """Return each row's raw score: an uncalibrated logit, or a one-class decision function."""
        if isinstance(self.learner, OneClassModel):
            return self.learner.score_rows(matrix)
        return self.learner.predict_logits(matrix) if self.learner else np.zeros(len(matrix))

    def normalize_scores(self, scores: Floats) -> Floats:
        """Return the input of Platt scaling: percentiles for a one-class model, or else `scores`."""
        return self.learner.to_percentiles(scores) if isinstance(self.learner, OneClassModel) else scores

    def to_logits(self, scores: Floats) -> Floats:
        """Return the calibrated click logits of raw `scores`."""
        return self.slope * self.normalize_scores(scores) + self.intercept


@dataclass(frozen=True)
class CandidateResult:
    """One model's metrics and test predictions, and the tuned values needed to refit it."""

    name: str
    metrics: dict[str, float]
    calibration: list[dict[str, float]]
    predicts_click: Mask
    scaling: tuple[float, float]
    config: Hyperparameters
    tree_count: int | None


@dataclass(frozen=True)
class ModelSelection:
    """Fits and evaluates candidates on `examples`, which are shuffled and weighted to represent the window.

    Attributes:
        periods, days: Each example's period (TRAINING, VALIDATION or TEST) and day ordinal.
        counts: The exact value counts of the training period.
        negative_sampling_rate: The sampling rate of unclicked rows relative to clicked rows; NaN for a
            clicks-only log. Fitting at this rate and shifting the logits is more stable than large weights.
    """

    settings: ContextSettings
    features: Sequence[ContextFeature]
    examples: Examples
    periods: Ints
    days: Ints
    counts: pa.Table
    negative_sampling_rate: float

    @property
    def has_rates(self) -> bool:
        return not np.isnan(self.negative_sampling_rate)

    @cached_property
    def training(self) -> Examples:
        rows = np.flatnonzero(self.periods == TRAINING)
        examples = self.examples if len(rows) == len(self.periods) else self.examples.select_rows(rows)
        return self._scale_negatives(examples)

    @cached_property
    def validation(self) -> Examples:
        return self.examples.select_rows(np.flatnonzero(self.periods == VALIDATION)[:MAX_HOLDOUT_ROWS])

    @cached_property
    def test(self) -> Examples:
        return self.examples.select_rows(np.flatnonzero(self.periods == TEST)[:MAX_HOLDOUT_ROWS])

    @cached_property
    def click_rate(self) -> float:
        totals = filter_counts(self.counts, TOTALS_COLUMN)
        clicks, impressions = totals["clicks"].to_numpy(), totals["impressions"].to_numpy()
        return metrics.compute_click_rate(clicks, impressions) if self.has_rates else np.nan

    @cached_property
    def click_sample(self) -> tuple[Ints, list[str]]:
        """The training rows of the one-class models, and the names of the filters that were skipped."""
        columns, name = [feature.column for feature in self.features], self.settings.app_column
        app_column = find_column(name, columns) if name else search_columns(columns, *APP_COLUMN_PATTERNS)
        app_index = columns.index(app_column) if app_column else None
        return one_class.sample_clicks(self.training.matrix, self.training.clicks, app_index, self.settings)

    def list_candidates(self) -> list[Candidate]:
        """Return the enabled candidates that have enough data, slowest first."""
        if not (self.features and len(self.validation.clicks) and len(self.test.clicks)):
            return []
        candidates: list[Candidate] = []
        families = self.settings.models
        if self.has_rates and self.training.clicks.any():
            if "logistic" in families or "boosting" in families:
                candidates.append(SUPERVISED)
            if "logistic" in families and len(self._text_indices):
                candidates.append(WITHOUT_TEXT)
        if self.training.clicks.sum() >= one_class.MIN_CLICKS:
            configs = one_class.FULL_GRID if self.settings.full_grid else one_class.DEFAULT_CONFIGS
            candidates += [config for config in configs if config.family in families]
        return candidates

    def evaluate_candidate(self, candidate: Candidate) -> Iterator[CandidateResult]:
        """Fit `candidate`, and yield the result of each of its models."""
        if isinstance(candidate, OneClassConfig):
            yield self._evaluate_model(candidate.name, self._fit_one_class(candidate), candidate)
            return
        text_indices = self._text_indices if candidate == SUPERVISED else self._text_indices[:0]
        validation = self._scale_negatives(self.validation)
        base = tune_logistic(self._code_counts, text_indices, self.training, validation)
        if "logistic" in self.settings.models:
            name = "logistic" if candidate == SUPERVISED else candidate
            yield self._evaluate_model(name, base, base.config)
        if candidate == SUPERVISED and "boosting" in self.settings.models:
            boosting = self._fit_boosting(base, validation)
            yield self._evaluate_model("boosting", boosting, base.config, len(boosting.trees.leaf_values))

    def evaluate_constant(self) -> CandidateResult:
        """Return the result of predicting the training period's click rate for every row."""
        return self._evaluate_model(CONSTANT, None, None)

    def refit_model(self, result: CandidateResult) -> ClickModel:
        """Fit a model to this selection's training rows, with the hyperparameters and scaling of `result`."""
        if (config := result.config) is None:
            return ClickModel(None, 0.0, float(logit(self.click_rate)))
        if isinstance(config, OneClassConfig):
            return ClickModel(self._fit_one_class(config), *result.scaling)
        base = LogisticModel.from_config(self._code_counts, config, self.training.matrix)
        base = base.fit_weights(self.training)
        learner = self._fit_boosting(base, result.tree_count) if result.tree_count else base
        return ClickModel(learner, *result.scaling)

    @property
    def _code_counts(self) -> Ints:
        return np.array([feature.code_count for feature in self.features])

    @property
    def _text_indices(self) -> Ints:
        """The embedded input columns. For a supervised model, a weekday's vector adds nothing to its code."""
        texts = self.examples.matrix.texts
        return np.array([index for index in texts if not self.features[index].is_derived], np.int64)

    def _scale_negatives(self, examples: Examples) -> Examples:
        non_clicks = (examples.impressions - examples.clicks) * self.negative_sampling_rate
        return replace(examples, impressions=examples.clicks + non_clicks)

    def _fit_one_class(self, config: OneClassConfig) -> OneClassModel:
        clicked_rows = self.training.matrix.select_rows(self.click_sample[0])
        return one_class.fit_one_class(config, self.features, clicked_rows)

    def _fit_boosting(self, base: LogisticModel, stopping: int | Examples) -> BoostingModel:
        days = self.days[self.periods == TRAINING]
        return fit_boosting(base, self.features, self.training, days, self.counts, stopping)

    def _evaluate_model(
        self, name: str, learner: Learner | None, config: Hyperparameters, tree_count: int | None = None
    ) -> CandidateResult:
        model = ClickModel(learner, 0.0, constant_logit := float(logit(self.click_rate)))
        validation_scores, scores = map(model.score_rows, (self.validation.matrix, self.test.matrix))
        if learner and self.has_rates:
            model = self._calibrate_model(model, validation_scores)
        logits, clicks, impressions = model.to_logits(scores), self.test.clicks, self.test.impressions
        rates, non_clicks = expit(logits), impressions - clicks
        predicts_click = scores >= 0 if isinstance(learner, OneClassModel) else logits > constant_logit
        loss, gain = self._estimate_loss_and_gain(logits, self.test)
        accuracy = metrics.estimate_balanced_accuracy(predicts_click, clicks, impressions)
        columns = (
            metrics.estimate_auc(scores, clicks, impressions).to_columns("auc", 0, 1)
            | loss.to_columns("log_loss", 0)
            | gain.to_columns("gain")
            | Estimate.from_ratio(clicks, rates * impressions).to_columns("calibration", 0)
            | accuracy.to_columns("balanced_accuracy", 0, 1)
            | {"click_recall": Estimate.from_ratio(clicks * predicts_click, clicks).value}
            | {"false_alarms": Estimate.from_ratio(non_clicks * predicts_click, non_clicks).value}
            | self._compute_validation_metrics(model, validation_scores)
        )
        has_bins = self.has_rates and len(rates)
        bins = metrics.compute_calibration(rates, clicks, impressions) if has_bins else []
        scaling = (model.slope, model.intercept)
        return CandidateResult(name, columns, bins, predicts_click, scaling, config, tree_count)

    def _calibrate_model(self, model: ClickModel, validation_scores: Floats) -> ClickModel:
        clicks, impressions = self.validation.clicks, self.validation.impressions
        if isinstance(model.learner, OneClassModel):
            mean_rate, prior = self.click_rate, PERCENTILE_SLOPE_PRIOR
        else:
            rates = expit(validation_scores + np.log(self.negative_sampling_rate))
            mean_rate, prior = float(np.average(rates, weights=impressions)), LOGIT_SLOPE_PRIOR
        scores = model.normalize_scores(validation_scores)
        slope, intercept = metrics.fit_platt_scaling(scores, clicks, impressions, mean_rate, prior)
        return ClickModel(model.learner, slope, intercept)

    def _compute_validation_metrics(self, model: ClickModel, scores: Floats) -> dict[str, float]:
        loss, gain = self._estimate_loss_and_gain(model.to_logits(scores), self.validation)
        recall = Estimate.from_ratio(self.validation.clicks * (scores >= 0), self.validation.clicks)
        return {
            "validation_log_loss": loss.value,
            "validation_gain": gain.value,
            "validation_gain_error": gain.standard_error,
            "validation_recall": recall.value if isinstance(model.learner, OneClassModel) else np.nan,
        }

    def _estimate_loss_and_gain(self, logits: Floats, examples: Examples) -> tuple[Estimate, Estimate]:
        """Return the mean log loss, and its relative reduction from that of the constant."""
        clicks, impressions = examples.clicks, examples.impressions
        losses = metrics.compute_log_losses(logits, clicks, impressions)
        constant_logits = np.full(len(logits), logit(self.click_rate))
        baseline = metrics.compute_log_losses(constant_logits, clicks, impressions)
        return Estimate.from_ratio(losses, impressions), Estimate.from_ratio(baseline - losses, baseline)


def choose_model(results: Sequence[CandidateResult], has_rates: bool) -> CandidateResult:
    """Return the best of `results` on the validation rows, or the first (the constant) if it fails the test."""
    constant, *candidates = results
    if not has_rates:
        return max(candidates, key=lambda result: result.metrics["validation_recall"], default=constant)
    significant = [
        result
        for result in candidates
        if result.metrics["validation_gain"]
        > max(MIN_GAIN_STANDARD_ERRORS * result.metrics["validation_gain_error"], 1e-6)
    ]
    if any(result.name == "logistic" for result in significant):
        # The two regressions tie on known texts, and only the one with text vectors can score a new text.
        significant = [result for result in significant if result.name != WITHOUT_TEXT]
    best = max(significant, key=lambda result: result.metrics["validation_gain"], default=constant)
    return best if best.metrics["gain"] > 0 else constant
