"""The decomposition of log `pcvr` into parts, each of which can be informative or be noise."""

import numpy as np
from numpy.typing import NDArray

from bidwright.analyses.kernels import Floats, Ints, compile_kernel

PARTS = ("ad", "ad_keyword", "auction", "residual")
FEATURE_STEP = 1 / 16  # a part is stored as an int8 multiple of this, so a replay can use lookup tables
MAX_LOG_RATIO = 5.0  # log(pcvr / level) is clipped to this magnitude, because pcvr can be 0

Features = NDArray[np.int8]  # shape (row_count, len(PARTS))


def compute_log_ratios(pcvr: Floats, level: float) -> NDArray[np.float32]:
    """Return the clipped `log(pcvr / level)`, where `level` is the day's mean `pcvr`."""
    ratios = pcvr / (level or 1.0)
    return np.log(ratios.clip(np.exp(-MAX_LOG_RATIO), np.exp(MAX_LOG_RATIO)), dtype=np.float32)


def compute_features(
    log_ratios: NDArray[np.float32], ad_index: Ints, ad_keyword_index: Ints, auction_index: Ints
) -> Features:
    """Split `log_ratios` into PARTS. Each index array numbers the rows' groups from 0.

    Each part is its group's mean of what the earlier parts leave, shrunk toward 0 if the group has few rows.
    The mean of all rows belongs to the auction part, because it reflects the time of day.
    """
    features, mean = np.empty((len(log_ratios), len(PARTS)), np.int8), log_ratios.mean(dtype=float)
    residuals = log_ratios - np.float32(mean)
    for part, (group_index, offset) in enumerate(((ad_index, 0), (ad_keyword_index, 0), (auction_index, mean))):
        means = shrink_means(*_sum_groups(residuals, group_index, int(group_index.max()) + 1))
        _subtract_means(residuals, group_index, means, _quantize_values(means + offset), features, part)
    features[:, -1] = _quantize_values(residuals)
    return features


def shrink_means(sums: Floats, counts: Floats, square_sum: float) -> Floats:
    """Return each group's posterior mean under a one-way random-effects model with a prior mean of 0.

    Args:
        sums, counts: Each group's sum and number of values, shape (group_count,).
        square_sum: The sum of the squares of all values. The variances are method-of-moments estimates.
    """
    value_count, group_count = counts.sum(), np.count_nonzero(counts)
    if value_count == group_count:
        return np.zeros(len(sums))
    explained = (sums**2 / np.maximum(counts, 1)).sum()
    within_variance = max(square_sum - explained, 0) / (value_count - group_count)
    between_variance = (explained - group_count * within_variance) / value_count
    if between_variance <= 0:
        return np.zeros(len(sums))
    means: Floats = sums / (np.maximum(counts, 1) + within_variance / between_variance)
    return means


def _quantize_values(values: NDArray[np.floating]) -> NDArray[np.int8]:
    return np.rint(values / FEATURE_STEP).clip(-127, 127).astype(np.int8)


@compile_kernel
def _sum_groups(values: NDArray[np.float32], group_index: Ints, group_count: int) -> tuple[Floats, Floats, float]:
    totals, square_sum = np.zeros((group_count, 2)), 0.0
    for row in range(len(values)):
        group, value = np.uint32(group_index[row]), np.float64(values[row])
        totals[group, 0] += value
        totals[group, 1] += 1
        square_sum += value * value
    return totals[:, 0], totals[:, 1], square_sum


@compile_kernel
def _subtract_means(
    residuals: NDArray[np.float32], group_index: Ints, means: Floats, codes: Features, features: Features, part: int
) -> None:
    for row in range(len(residuals)):
        group = np.uint32(group_index[row])
        residuals[row] -= means[group]
        features[row, part] = codes[group]
