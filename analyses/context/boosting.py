"""Gradient boosting on top of the logistic regression, over target encodings and click history.

No training row sees its own label: its base logit and target encodings come from the other folds, and its
click history from earlier days.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from bidwright.analyses.context.features import ContextFeature, FeatureMatrix, filter_counts, get_values
from bidwright.analyses.context.logistic import Examples, LogisticModel
from bidwright.analyses.context.metrics import compute_click_rate
from bidwright.analyses.context.trees import BIN_COUNT, MAX_TREES, Bins, TreeEnsemble, fit_trees
from bidwright.analyses.kernels import Floats, Ints

PRIOR_CLICKS = 4.0
HISTORY_HALF_LIFE_DAYS = 3.0
TEXT_COMPONENT_COUNT = 6
MAX_FIVE_FOLD_ROWS = 200_000
MAX_QUANTILE_ROWS = 20_000


@dataclass(frozen=True)
class BoostingModel:
    """Trees that correct `base`. They read lookup features, then dense ones: its logit and text components.

    Attributes:
        lookups: Shape (lookup_count, 2): the index of the base model's term, and an offset in `lookup_bins`.
        lookup_bins: The bin of each code, concatenated over the lookup features.
        dense_edges: The bin edges of the dense features, shape (dense_count, BIN_COUNT - 1).
    """

    base: LogisticModel
    lookups: Ints
    lookup_bins: Bins
    dense_edges: Floats
    trees: TreeEnsemble

    def predict_logits(self, matrix: FeatureMatrix) -> Floats:
        """Return the click logit of each row."""
        return self.trees.predict_logits(*self.encode_rows(matrix))

    def encode_rows(self, matrix: FeatureMatrix) -> tuple[Bins, Floats]:
        """Return the trees' binned features, shape (feature_count, row_count), and the base logits."""
        codes = self.base.encode_terms(matrix)
        base_logits = self.base.predict_logits(matrix, codes)
        bins = np.empty((len(self.lookups) + len(self.dense_edges), len(matrix)), np.uint8)
        for index, (term_index, offset) in enumerate(self.lookups):
            self.lookup_bins[offset:].take(codes[term_index], out=bins[index], mode="clip")
        for index, (values, indices) in enumerate(_iter_dense_features(self.base, matrix, base_logits)):
            bins[len(self.lookups) + index] = np.searchsorted(self.dense_edges[index], values)[indices]
        return bins, base_logits


def fit_boosting(
    base: LogisticModel,
    features: Sequence[ContextFeature],
    training: Examples,
    days: Ints,
    counts: pa.Table,
    stopping: int | Examples,
) -> BoostingModel:
    """Fit trees to the out-of-fold residuals of `base`, which is already fitted to `training`.

    Args:
        days: The day ordinal of each training row.
        counts: The exact value counts of the training period, which give the click history.
        stopping: The number of trees, or a validation set for early stopping.
    """
    fold_count = 3 if len(days) > MAX_FIVE_FOLD_ROWS else 5
    folds, codes = np.arange(len(days)) % fold_count, base.encode_terms(training.matrix)
    logits = np.empty(len(days))
    for fold in range(fold_count):
        fold_model = base.fit_weights(training.select_rows(np.flatnonzero(folds != fold)))
        holdout = slice(fold, None, fold_count)
        logits[holdout] = fold_model.predict_logits(training.matrix.select_rows(holdout))
    tables: list[Bins] = []
    bins, lookups, edges = [], [], []
    for term_index, table, variants in _iter_lookups(base, features, training, codes, folds, days, counts):
        cells = variants * table.shape[1] + codes[term_index]
        binned_table = np.searchsorted(_compute_bin_edges(table.ravel(), cells), table).astype(np.uint8)
        bins.append(binned_table.take(cells))
        lookups.append((term_index, sum(map(len, tables))))
        tables.append(binned_table[-1])
    for values, indices in _iter_dense_features(base, training.matrix, logits):
        edges.append(_compute_bin_edges(values, indices))
        bins.append(np.searchsorted(edges[-1], values).astype(np.uint8)[indices])
    no_trees = TreeEnsemble(np.empty(0, np.int64), np.empty(0))
    model = BoostingModel(base, np.array(lookups), np.concatenate(tables), np.array(edges), no_trees)
    if isinstance(stopping, int):
        return replace(model, trees=fit_trees(np.array(bins), logits, training, stopping))
    validation_set = (*model.encode_rows(stopping.matrix), stopping)
    return replace(model, trees=fit_trees(np.array(bins), logits, training, MAX_TREES, validation_set))


def _iter_lookups(
    base: LogisticModel,
    features: Sequence[ContextFeature],
    training: Examples,
    codes: Ints,
    folds: Ints,
    days: Ints,
    counts: pa.Table,
) -> Iterator[tuple[int, Floats, Ints | int]]:
    """Yield each lookup feature's term index, its table (variant_count, code_count) and each row's variant.

    A variant excludes one fold, or one day and all later days. The last excludes nothing and is for scoring.
    """
    for index, code_count in enumerate(np.diff(base.offsets)):
        yield index, encode_target(codes[index], code_count, folds, training), folds
    calendar = np.unique(counts["day"].to_numpy())
    day_indices = np.searchsorted(calendar, days)
    for index, feature in enumerate(features):
        value_counts, code_count = filter_counts(counts, feature.column), feature.code_count
        value_codes = feature.encode_values(get_values(value_counts))
        if feature.is_ordered:
            yield index, np.arange(code_count, dtype=np.float64)[None], 0
        else:
            frequencies = np.bincount(value_codes, value_counts["rows"].to_numpy(), code_count)
            yield index, frequencies.astype(float)[None], 0
        if len(calendar) > 1 and feature.column not in ("@weekday", "@minute"):
            cells = np.searchsorted(calendar, value_counts["day"].to_numpy()) * code_count + value_codes
            sums = [
                np.bincount(cells, value_counts[name].to_numpy(), len(calendar) * code_count).astype(float)
                for name in ("clicks", "impressions")
            ]
            yield index, encode_history(calendar, *np.reshape(sums, (2, len(calendar), -1))), day_indices


def encode_target(codes: Ints, code_count: int, folds: Ints, examples: Examples) -> Floats:
    """Return each code's lift, shape (fold_count + 1, code_count): without each fold, then on all rows."""
    cells, variant_count = folds * code_count + codes, folds.max() + 2
    clicks, impressions = (
        np.bincount(cells, weights, variant_count * code_count).reshape(variant_count, code_count)
        for weights in (examples.clicks, examples.impressions)
    )
    rate = compute_click_rate(examples.clicks, examples.impressions)
    return _compute_lift(clicks.sum(axis=0) - clicks, (impressions.sum(axis=0) - impressions) * rate)


def encode_history(calendar: Ints, clicks: Floats, impressions: Floats) -> Floats:
    """Return each code's exponentially weighted lift before each day of `calendar`, and after the last.

    The counts have shape (day_count, code_count), and the result (day_count + 1, code_count).
    """
    daily_rate = clicks.sum(axis=1, keepdims=True) / np.maximum(impressions.sum(axis=1, keepdims=True), 1)
    age_days = np.append(calendar, calendar[-1] + 1)[:, None] - calendar
    weights = np.where(age_days > 0, 0.5 ** (np.abs(age_days - 1) / HISTORY_HALF_LIFE_DAYS), 0.0)
    return _compute_lift(weights @ clicks, weights @ (impressions * daily_rate))


def _compute_lift(clicks: Floats, expected_clicks: Floats) -> Floats:
    return (clicks + PRIOR_CLICKS) / (expected_clicks + PRIOR_CLICKS)


def _iter_dense_features(
    base: LogisticModel, matrix: FeatureMatrix, base_logits: Floats
) -> Iterator[tuple[Floats, Ints | slice]]:
    """Yield `(values, indices)` for each dense feature, where `values[indices]` has one value per row."""
    yield base_logits, slice(None)
    for text in base.get_texts(matrix):
        for component in text.vectors.T[:TEXT_COMPONENT_COUNT]:
            yield component, text.indices


def _compute_bin_edges(values: Floats, indices: Ints | slice) -> Floats:
    sample = values[:MAX_QUANTILE_ROWS] if isinstance(indices, slice) else values[indices[:MAX_QUANTILE_ROWS]]
    return np.quantile(sample, np.arange(1, BIN_COUNT) / BIN_COUNT, method="lower")
