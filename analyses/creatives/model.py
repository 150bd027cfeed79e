"""Selection of a prediction method on holdout designs, and the model that predicts with it."""

from dataclasses import dataclass

import numpy as np

from bidwright.analyses.creatives.backtest import BacktestResult, run_backtest
from bidwright.analyses.creatives.history import MAX_DAY, CreativeHistory, Designs
from bidwright.analyses.creatives.parameters import CreativeSettings
from bidwright.analyses.creatives.rates import NEIGHBOR_COUNT, GammaPosterior, RateEstimator
from bidwright.analyses.creatives.search import SAME_CATEGORY_BONUS, Neighbors, SearchPoints, find_neighbors
from bidwright.analyses.creatives.validation import MethodAccuracy, assign_rounds, evaluate_methods, run_walk_forward
from bidwright.analyses.kernels import Floats, Ints, Mask

FOLD_COUNT = 10
MIN_NOVELTY_THRESHOLD, MAX_NOVELTY_THRESHOLD = 0.55, 0.85


@dataclass(frozen=True)
class MethodSelection:
    """The selected method. `split` is "time", or "family" if too few designs can be tested in time order."""

    split: str
    method: str
    accuracy: dict[str, MethodAccuracy]
    backtest: BacktestResult | None


def select_method(history: CreativeHistory, settings: CreativeSettings) -> MethodSelection:
    """Validate and backtest the methods. Select `settings.method`, or for "auto" the lowest error."""
    round_index, start_day = assign_rounds(history.ads.campaign_index, history.ads.first_day)
    split, result = "time", run_walk_forward(history, round_index, start_day, settings.max_clusters)
    if not (accuracy := evaluate_methods(history, result)):
        split, history = "family", history.with_folds_as_days(FOLD_COUNT)
        result = run_walk_forward(history, round_index, history.ads.first_day, settings.max_clusters)
        accuracy = evaluate_methods(history, result)
    best_method = min(accuracy, key=lambda method: accuracy[method].error, default="neighbours")
    method = best_method if settings.method == "auto" else settings.method
    return MethodSelection(split, method, accuracy, run_backtest(history, result, settings.replace_share))


@dataclass(frozen=True)
class CreativeModel:
    """Predicts rates from images. `dispersion` is that of new designs around the predictions of `method`."""

    designs: Designs
    estimator: RateEstimator
    method: str
    dispersion: float

    def find_similar_designs(self, queries: SearchPoints) -> Neighbors:
        """Return each query's neighbors among the designs that have clicks. `queries.time` must be 1."""
        points = self.designs.to_points(np.where(self.estimator.clicks > 0, 0, MAX_DAY))
        return find_neighbors(queries, points, NEIGHBOR_COUNT)

    def compute_similarity(self, category: Ints, neighbors: Neighbors) -> Floats:
        """Return each query's highest cosine, without the category bonus; NaN if it has no neighbor."""
        is_same_category = self.designs.category[neighbors.index] == category[:, None]
        cosines = neighbors.score - is_same_category * np.float32(SAME_CATEGORY_BONUS)
        return np.where(neighbors.index[:, 0] < 0, np.nan, np.minimum(cosines.max(1).astype(np.float64), 1))

    def predict_prior(
        self, category: Ints, cluster: Ints, excluded_design: Ints, neighbors: Neighbors, is_novel: Mask
    ) -> GammaPosterior:
        """Return each image's rate distribution. A novel image gets its category's rate and twice the dispersion."""
        rates = self.estimator.predict_rates(self.method, category, cluster, excluded_design, neighbors)
        return GammaPosterior(
            np.where(is_novel, self.estimator.category_rates[category], rates),
            np.where(is_novel, 2 * max(self.dispersion, self.estimator.dispersion), self.dispersion),
        )


def compute_novelty_threshold(similarity: Floats) -> float:
    """Return the cosine below which an image is novel: Tukey's lower fence of the designs' `similarity`."""
    finite = similarity[np.isfinite(similarity)]
    low, high = np.quantile(finite, [0.25, 0.75]) if len(finite) else (0, 0)
    return float(np.clip(low - 1.5 * (high - low), MIN_NOVELTY_THRESHOLD, MAX_NOVELTY_THRESHOLD))
