"""Calibration of `pctr`: logged clicks against predicted clicks."""

import numpy as np

from bidwright.analyses.bidding.problem import divide_or_default
from bidwright.analyses.kernels import Floats, Mask

BINS_PER_DOUBLING = 8
BIN_COUNT = 30 * BINS_PER_DOUBLING  # down to a pctr of 1e-9
MAX_BANDS = 8
MIN_CLICKS_PER_BAND = 30
CONFIDENCE_LEVEL = 0.95


def build_click_histogram(pctr: Floats, slot_share: Floats, is_clicked: Mask) -> Floats:
    """Return impressions, expected clicks and clicks by bin of log `pctr`, shape (3, BIN_COUNT)."""
    with np.errstate(divide="ignore"):
        bin_index = np.clip(BIN_COUNT + BINS_PER_DOUBLING * np.log2(pctr), 0, BIN_COUNT - 1).astype(int)
    weights = (None, pctr * slot_share, is_clicked)
    return np.array([np.bincount(bin_index, weight, BIN_COUNT) for weight in weights], float)


def estimate_click_ratio(clicks: Floats, expected_clicks: Floats) -> tuple[Floats, ...]:
    """Return `clicks / expected_clicks`, and the low and high bounds of Garwood's exact Poisson interval."""
    from scipy.special import gammaincinv

    low = np.where(clicks > 0, gammaincinv(np.maximum(clicks, 1), (1 - CONFIDENCE_LEVEL) / 2), 0)
    high = gammaincinv(clicks + 1, (1 + CONFIDENCE_LEVEL) / 2)
    return tuple(divide_or_default(count, expected_clicks) for count in (clicks, low, high))


def build_calibration_columns(histogram: Floats) -> dict[str, Floats]:
    """Merge the bins of `histogram` into bands of about equal expected clicks, which must not all be 0."""
    used_bins = np.flatnonzero(histogram[0])
    weight = histogram[1, used_bins]
    band_count = np.clip(weight.sum() // MIN_CLICKS_PER_BAND, 1, MAX_BANDS)
    quantile = (np.cumsum(weight) - weight / 2) / weight.sum()
    band_index = np.minimum(quantile * band_count, band_count - 1).astype(int)
    band_starts = np.flatnonzero(np.diff(band_index, prepend=-1))
    impressions, expected_clicks, clicks = np.add.reduceat(histogram[:, used_bins], band_starts, axis=1)
    edges = 2.0 ** ((np.append(used_bins[band_starts], used_bins[-1] + 1) - BIN_COUNT) / BINS_PER_DOUBLING)
    ratios = estimate_click_ratio(clicks, expected_clicks)
    return {
        "pctr_from": edges[:-1],
        "pctr_to": edges[1:],
        "impressions": impressions.astype(np.int64),
        "expected_clicks": expected_clicks,
        "clicks": clicks.astype(np.int64),
        **dict(zip(("ratio", "ratio_low", "ratio_high"), ratios, strict=True)),
    }
