"""Walk-forward validation: each ad is predicted from the days before its round began, without its own family."""

from dataclasses import dataclass

import numpy as np

from bidwright.analyses.creatives.clusters import Clusters, fit_clusters
from bidwright.analyses.creatives.history import MAX_DAY, CreativeHistory
from bidwright.analyses.creatives.rates import METHODS, NEIGHBOR_COUNT, RateEstimator, estimate_dispersion
from bidwright.analyses.creatives.search import find_neighbors, list_group_members
from bidwright.analyses.kernels import Floats, Ints

ROUND_DAYS = 7
MIN_TRAINING_DESIGNS = 10
MIN_TEST_DESIGNS = 20
MAX_PERIODS = 12


@dataclass(frozen=True)
class WalkForwardResult:
    """Each ad's round, prediction day and predicted rate by method (NaN if training data was insufficient)."""

    round_index: Ints
    day: Ints
    predictions: dict[str, Floats]


@dataclass(frozen=True)
class MethodAccuracy:
    """A method's accuracy on designs of unseen families. `error` is the weighted RMSE over the mean rate."""

    design_count: int
    rank_correlation: float
    error: float
    dispersion: float


def assign_rounds(campaign: Ints, first_day: Ints) -> tuple[Ints, Ints]:
    """Return each ad's round and its start day. A round is the ads that join a campaign in the same week."""
    week = (first_day - _compute_group_min(campaign, first_day)[campaign]) // ROUND_DAYS
    round_index = np.unique(campaign.astype(np.int64) << 32 | week, return_inverse=True)[1]
    return round_index, _compute_group_min(round_index, first_day)[round_index]


def run_walk_forward(
    history: CreativeHistory, round_index: Ints, start_day: Ints, max_clusters: int
) -> WalkForwardResult:
    """Predict each ad with every method, from the counts of the days before its `start_day`."""
    designs, counts, first_click_day = history.designs, history.daily_counts, history.first_click_day
    # One query per distinct pair of start day and design.
    keys = start_day.astype(np.int64) << 32 | history.ads.design_index
    keys, query_by_ad = np.unique(keys, return_inverse=True)
    query_day, query_design = keys >> 32, keys & 0xFFFFFFFF
    queries = designs.to_points(query_day, query_design)
    neighbors = find_neighbors(queries, designs.to_points(first_click_day), NEIGHBOR_COUNT)

    design_count, end = len(first_click_day), 0
    designs_by_category = list_group_members(designs.category, int(designs.category.max()) + 1)
    clicks, conversions = np.zeros(design_count), np.zeros(design_count)
    cluster = designs.category.astype(np.int64) * max_clusters
    fitted: dict[int, Clusters] = {}
    predictions = {method: np.full(len(keys), np.nan) for method in METHODS}
    days, day_index = np.unique(query_day, return_inverse=True)
    for day, query_indices in zip(days, list_group_members(day_index, len(days)), strict=True):
        new_rows = slice(end, end := int(np.searchsorted(counts.day, counts.day.dtype.type(day))))
        clicks += np.bincount(counts.design_index[new_rows], counts.clicks[new_rows], design_count)
        conversions += np.bincount(counts.design_index[new_rows], counts.conversions[new_rows], design_count)
        if (first_click_day < day).sum() < MIN_TRAINING_DESIGNS:
            continue
        design = query_design[query_indices]
        for category in np.unique(designs.category[design]).tolist():
            members = designs_by_category[category]
            rows = designs.image_index[members[first_click_day[members] < day]]
            if len(rows) and (category not in fitted or fitted[category].needs_refit(len(rows))):
                fitted[category] = fit_clusters(designs.features, rows, max_clusters, category * max_clusters)
                cluster[members] = fitted[category].assign_ids(designs.features, designs.image_index[members])
        estimator = RateEstimator(designs.category, cluster, clicks, conversions)
        for method in METHODS:
            predictions[method][query_indices] = estimator.predict_rates(
                method, designs.category[design], cluster[design], design, neighbors[query_indices]
            )
    ad_predictions = {method: rates[query_by_ad] for method, rates in predictions.items()}
    return WalkForwardResult(round_index, start_day, ad_predictions)


def evaluate_methods(history: CreativeHistory, result: WalkForwardResult) -> dict[str, MethodAccuracy]:
    """Return each method's accuracy; empty with fewer than MIN_TEST_DESIGNS test designs or no conversions."""
    order = np.argsort(result.day, kind="stable")
    first_ad = order[np.unique(history.ads.design_index[order], return_index=True)[1]]
    family, day = history.designs.family, result.day[first_ad]
    clicks, conversions = history.sum_by_design()
    is_unseen = day <= _compute_group_min(family, history.first_click_day)[family]
    is_tested = is_unseen & (clicks > 0) & np.isfinite(result.predictions["category"][first_ad])
    clicks, conversions = clicks[is_tested], conversions[is_tested]
    day, first_ad = day[is_tested], first_ad[is_tested]
    if len(day) < MIN_TEST_DESIGNS or not conversions.any():
        return {}
    mean_rate, actual = conversions.sum() / clicks.sum(), conversions / clicks
    weight = clicks / (1 + estimate_dispersion(conversions, clicks * mean_rate) * clicks * mean_rate)
    period_count = min(MAX_PERIODS, len(day) // MIN_TEST_DESIGNS)
    periods = list_group_members(np.searchsorted(np.sort(day), day) * period_count // len(day), period_count)
    accuracy = {}
    for method in METHODS:
        predicted = result.predictions[method][first_ad]
        correlation = sum(len(rows) * _compute_spearman(predicted[rows], actual[rows]) for rows in periods)
        error = np.sqrt(np.average((predicted - actual) ** 2, weights=weight)) / mean_rate
        dispersion = estimate_dispersion(conversions, clicks * predicted)
        accuracy[method] = MethodAccuracy(len(day), correlation / len(day), float(error), dispersion)
    return accuracy


def _compute_spearman(a: Floats, b: Floats) -> float:
    """Return Spearman's rank correlation, or 0 if either array is constant or has fewer than 3 values."""
    from scipy.stats import spearmanr

    return float(spearmanr(a, b).statistic) if len(a) > 2 and np.ptp(a) and np.ptp(b) else 0.0


def _compute_group_min(group: Ints, days: Ints) -> Ints:
    minimums = np.full(int(group.max()) + 1, MAX_DAY)
    np.minimum.at(minimums, group, days.astype(np.int64))
    return minimums
