"""The reference study's one-class models: an isolation forest or a local outlier factor, fitted to clicks only."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product, starmap
from typing import Any

import numpy as np

from bidwright.analyses.context.features import MISSING_CODE, RARE_CODE, ContextFeature, FeatureMatrix
from bidwright.analyses.context.parameters import ContextSettings
from bidwright.analyses.context.text import Vectors
from bidwright.analyses.kernels import Floats, Ints, Mask

TREE_COUNT, NEIGHBOR_COUNT = 300, 20
MIN_CLICKS = 25
TIME_OF_DAY_COLUMNS = ("@hour", "@minute", "@part_of_day", "hour", "minute")
SCORING_BATCH_SIZE = 1 << 15


@dataclass(frozen=True)
class OneClassConfig:
    """The hyperparameters of a one-class model. A `component_count` of 0 disables PCA."""

    family: str
    component_count: int
    uses_time_of_day: bool

    @property
    def name(self) -> str:
        pca_suffix = f"_pca{self.component_count}" if self.component_count else ""
        return self.family + pca_suffix + "_time" * self.uses_time_of_day


DEFAULT_CONFIGS = (OneClassConfig("isolation_forest", 50, False), OneClassConfig("lof", 50, True))
FULL_GRID = tuple(starmap(OneClassConfig, product(("isolation_forest", "lof"), (50, 25, 0), (False, True))))


@dataclass(frozen=True)
class OneClassModel:
    """A scikit-learn pipeline over the features at `feature_indices`. `modes` replace missing codes."""

    pipeline: Any
    feature_indices: Ints
    modes: Ints
    score_quantiles: Floats

    def score_rows(self, matrix: FeatureMatrix) -> Floats:
        """Return each row's decision function. A negative score is an outlier, which predicts no click."""
        batches = matrix.iter_batches(SCORING_BATCH_SIZE)
        points = (_to_points(batch, self.feature_indices, self.modes) for batch in batches)
        return np.concatenate([*map(self.pipeline.decision_function, points)], dtype=np.float64)

    def to_percentiles(self, scores: Floats) -> Floats:
        """Return the fraction of training clicks that score below each of `scores`."""
        return np.searchsorted(self.score_quantiles, scores) / len(self.score_quantiles)


def _to_points(matrix: FeatureMatrix, feature_indices: Ints, modes: Ints) -> Vectors:
    """Return dense rows of unscaled codes and text vectors, as in the reference study."""
    blocks = []
    for index in feature_indices:
        codes = matrix.codes[index]
        blocks.append(np.where(codes == MISSING_CODE, modes[index], codes)[:, None])
        if text := matrix.texts.get(index):
            blocks.append(text.vectors[text.indices])
    return np.hstack(blocks, dtype=np.float32)


def sample_clicks(
    matrix: FeatureMatrix, clicks: Floats, app_index: int | None, settings: ContextSettings
) -> tuple[Ints, list[str]]:
    """Sample the clicks that pass the `max_missing` filter, and `min_app_clicks` on the feature `app_index`.

    Returns:
        The row index of each sampled click, and the filters skipped because too few clicks would pass.
    """
    missing_shares = (matrix.codes == MISSING_CODE).mean(axis=0)
    filters: dict[str, Mask] = {"max_missing": missing_shares <= settings.max_missing}
    if app_index is not None:
        codes = matrix.codes[app_index]
        app_clicks = np.where(codes == RARE_CODE, 0, np.bincount(codes, clicks)[codes])
        filters["min_app_clicks"] = app_clicks >= settings.min_app_clicks
    skipped_filters = []
    for name, passes in filters.items():
        if clicks[passes].sum() >= max(MIN_CLICKS, 0.1 * clicks.sum()):
            clicks = clicks * passes
        else:
            skipped_filters.append(name)
    click_count, rng = round(clicks.sum()), np.random.default_rng(0)
    click_indices = rng.choice(click_count, min(click_count, settings.one_class_rows), replace=False)
    return np.searchsorted(clicks.cumsum(), click_indices, "right").clip(max=len(clicks) - 1), skipped_filters


def fit_one_class(
    config: OneClassConfig, features: Sequence[ContextFeature], clicked_rows: FeatureMatrix
) -> OneClassModel:
    """Fit the model that `config` describes to `clicked_rows`."""
    from sklearn.decomposition import PCA
    from sklearn.ensemble import IsolationForest
    from sklearn.neighbors import LocalOutlierFactor
    from sklearn.pipeline import make_pipeline

    untimed = [index for index, feature in enumerate(features) if feature.column not in TIME_OF_DAY_COLUMNS]
    feature_indices = np.array(untimed if untimed and not config.uses_time_of_day else range(len(features)))
    modes = np.array([feature.mode for feature in features])
    points = _to_points(clicked_rows, feature_indices, modes)
    component_count = min(config.component_count, *points.shape)
    steps = [PCA(component_count, svd_solver="full")] if config.component_count else []
    if config.family == "lof":
        steps.append(LocalOutlierFactor(NEIGHBOR_COUNT, algorithm="brute", novelty=True))
    else:
        steps.append(IsolationForest(n_estimators=TREE_COUNT, random_state=0))
    with warnings.catch_warnings(action="ignore"):  # categorical data always triggers duplicate-row warnings
        pipeline = make_pipeline(*steps).fit(points)
    score_quantiles = np.quantile(pipeline.decision_function(points[:2000]), np.linspace(0, 1, 200))
    return OneClassModel(pipeline, feature_indices, modes, score_quantiles)


def project_rows(matrix: FeatureMatrix, features: Sequence[ContextFeature]) -> Floats:
    """Return the rows on their first two principal components, shape (row_count, 2)."""
    points = _to_points(matrix, np.arange(len(features)), np.array([feature.mode for feature in features]))
    centered = points - points.mean(axis=0, dtype=np.float64)
    left_vectors, singular_values, _ = np.linalg.svd(centered, full_matrices=False)
    return np.pad(left_vectors * singular_values, ((0, 0), (0, 1)))[:, :2]
