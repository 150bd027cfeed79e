"""Gradient boosting of symmetric (oblivious) trees on binned features, for binomial rows.

All nodes at one level of a tree use the same split, so prediction has no branches.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bidwright.analyses.context.logistic import Examples
from bidwright.analyses.kernels import Floats, Ints, compile_kernel

BIN_COUNT, DEPTH = 32, 5
MAX_TREES, EARLY_STOPPING_ROUNDS = 400, 30
LEAF_PENALTY = 30.0
MAX_SEARCH_ROWS = 100_000  # splits are chosen on at most this many rows; leaf values are fitted on all
PREDICTION_BATCH_SIZE = 1024

Bins = NDArray[np.uint8]  # shape (feature_count, row_count)


@dataclass(frozen=True)
class TreeEnsemble:
    """Boosted trees with `leaf_values` of shape (tree_count, 2**DEPTH).

    `splits` has shape (tree_count, DEPTH, 2): a feature index, and the bin above which a row goes right.
    """

    splits: Ints
    leaf_values: Floats

    def predict_logits(self, bins: Bins, base_logits: Floats) -> Floats:
        """Return `base_logits` plus the output of every tree."""
        logits = base_logits.copy()
        _add_trees(bins, self.splits, self.leaf_values, logits)
        return logits


def fit_trees(
    bins: Bins,
    base_logits: Floats,
    training: Examples,
    max_trees: int = MAX_TREES,
    validation_set: tuple[Bins, Floats, Examples] | None = None,
) -> TreeEnsemble:
    """Fit trees that correct `base_logits` on `training`, whose rows must be in random order.

    With a `validation_set` (bins, base logits, examples), keep the number of trees that minimizes its loss.
    """
    rng, row_count = np.random.default_rng(0), len(base_logits)
    learning_rate = 0.04 if row_count < MAX_SEARCH_ROWS else 0.15
    search_count = min(MAX_SEARCH_ROWS, (2 * row_count + 2) // 3)
    splits, leaf_values = np.zeros((max_trees, DEPTH, 2), np.int64), np.zeros((max_trees, 1 << DEPTH))
    logits, odds, leaves = base_logits.copy(), np.empty(row_count), np.empty(row_count, np.uint8)
    if validation_set:
        validation_bins, validation_logits, validation = validation_set
        losses = [validation.compute_loss(validation_logits)]
    for index in range(max_trees):
        np.exp(logits, out=odds)
        first_row = int(rng.integers(row_count - search_count + 1))
        features = np.sort(rng.permutation(len(bins))[: max(len(bins) // 2, 8)])
        row_arrays = (odds, training.clicks, training.impressions)
        _choose_splits(bins, features, first_row, search_count, *row_arrays, splits[index])
        _find_leaves(bins, 0, splits[index], leaves)
        _fit_leaves(leaves, *row_arrays, learning_rate, leaf_values[index], logits)
        if validation_set:
            tree = TreeEnsemble(splits[index : index + 1], leaf_values[index : index + 1])
            validation_logits = tree.predict_logits(validation_bins, validation_logits)
            losses.append(validation.compute_loss(validation_logits))
            earlier_losses, recent_losses = losses[:-EARLY_STOPPING_ROUNDS], losses[-EARLY_STOPPING_ROUNDS:]
            if earlier_losses and min(recent_losses) > min(earlier_losses) * (1 - 5e-5):
                break
    tree_count = int(np.argmin(losses)) if validation_set else max_trees
    return TreeEnsemble(splits[:tree_count], leaf_values[:tree_count])


@compile_kernel
def _choose_splits(
    bins: Bins,
    features: Ints,
    first_row: int,
    row_count: int,
    odds: Floats,
    clicks: Floats,
    impressions: Floats,
    splits: Ints,
) -> None:
    # Residual and curvature form one complex number, so that a histogram update is a single addition.
    gradients, node_offsets = np.empty(row_count, np.complex128), np.zeros(row_count, np.uint16)
    for row in range(row_count):
        rate = odds[first_row + row] / (1 + odds[first_row + row])
        expected_clicks = impressions[first_row + row] * rate
        gradients[row] = complex(clicks[first_row + row] - expected_clicks, expected_clicks * (1 - rate))
    for level in range(DEPTH):
        best_gain = -1.0
        for feature in features:
            histogram = np.zeros(BIN_COUNT << level, np.complex128)
            feature_bins = bins[feature, first_row : first_row + row_count]
            for row in range(row_count):
                histogram[np.uint32(node_offsets[row] + feature_bins[row])] += gradients[row]
            gains = _compute_gains(histogram.reshape(-1, BIN_COUNT))
            if gains.max() > best_gain:
                best_gain, splits[level, 0], splits[level, 1] = gains.max(), feature, gains.argmax()
        feature_bins = bins[splits[level, 0], first_row : first_row + row_count]
        for row in range(row_count):
            node_offsets[row] += (feature_bins[row] > splits[level, 1]) * (BIN_COUNT << level)


@compile_kernel
def _compute_gains(node_histograms: NDArray[np.complex128]) -> Floats:
    gains = np.zeros(BIN_COUNT)
    for histogram in node_histograms:
        left, total = 0j, histogram.sum()
        for threshold in range(BIN_COUNT):
            left += histogram[threshold]
            right = total - left
            left_gain = left.real**2 / (left.imag + LEAF_PENALTY)
            gains[threshold] += left_gain + right.real**2 / (right.imag + LEAF_PENALTY)
    return gains


@compile_kernel
def _find_leaves(bins: Bins, first_row: int, splits: Ints, leaves: Bins) -> None:
    leaves[:] = 0
    for level in range(DEPTH):
        feature_bins = bins[splits[level, 0], first_row:]
        threshold, bit = np.uint8(splits[level, 1]), np.uint8(1 << level)
        for row in range(len(leaves)):
            leaves[row] |= bit if feature_bins[row] > threshold else np.uint8(0)


@compile_kernel
def _fit_leaves(
    leaves: Bins,
    odds: Floats,
    clicks: Floats,
    impressions: Floats,
    learning_rate: float,
    leaf_values: Floats,
    logits: Floats,
) -> None:
    """Set `leaf_values` (initially zero) to a clipped Newton step, and add them to `logits`."""
    curvatures = np.full(len(leaf_values), LEAF_PENALTY)
    for row in range(len(leaves)):
        rate = odds[row] / (1 + odds[row])
        leaf_values[leaves[row]] += clicks[row] - impressions[row] * rate
        curvatures[leaves[row]] += impressions[row] * rate * (1 - rate)
    for leaf in range(len(leaf_values)):
        leaf_values[leaf] = learning_rate * min(max(leaf_values[leaf] / curvatures[leaf], -3.0), 3.0)
    for row in range(len(leaves)):
        logits[row] += leaf_values[leaves[row]]


@compile_kernel
def _add_trees(bins: Bins, splits: Ints, leaf_values: Floats, logits: Floats) -> None:
    for first_row in range(0, len(logits), PREDICTION_BATCH_SIZE):
        batch_logits = logits[first_row : first_row + PREDICTION_BATCH_SIZE]
        leaves = np.empty(len(batch_logits), np.uint8)
        for tree_index in range(len(leaf_values)):
            _find_leaves(bins, first_row, splits[tree_index], leaves)
            for row in range(len(batch_logits)):
                batch_logits[row] += leaf_values[tree_index, leaves[row]]
