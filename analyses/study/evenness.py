"""The metrics of the style comparison: how evenly a campaign's ads share impressions and cost."""

import numpy as np

from bidwright.analyses.bidding.problem import compute_relative_deviation
from bidwright.analyses.kernels import Floats, Ints
from bidwright.analyses.replay.auction import COST, IMPRESSIONS


def compute_deviation_metrics(campaign_index: Ints, totals: Floats) -> dict[str, Floats]:
    """Return the mean coefficient of variation within campaigns that have several ads and some wins.

    `totals` has shape (sample_count, ad_count, measure_count), and each metric has shape (sample_count,).
    """
    has_several_ads = np.bincount(campaign_index) > 1

    def compute_mean_deviation(amounts: Floats) -> float:
        deviations = compute_relative_deviation(amounts, campaign_index, len(has_several_ads))[has_several_ads]
        return np.nan if np.isnan(deviations).all() else float(np.nanmean(deviations))

    return {
        name: np.array([compute_mean_deviation(ad_totals[:, measure]) for ad_totals in totals])
        for name, measure in (("impression_deviation", IMPRESSIONS), ("cost_deviation", COST))
    }
