"""The backtest of blocking each campaign's worst ads, and the comparison that selects ads to replace."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, stdtrit

from bidwright.analyses.creatives.history import CreativeHistory
from bidwright.analyses.creatives.rates import GammaPosterior
from bidwright.analyses.creatives.validation import MIN_TEST_DESIGNS, WalkForwardResult
from bidwright.analyses.kernels import Floats, Ints, Mask

CONFIDENCE_LEVEL = 0.99  # strict, because the test is repeated every night and enables the recommendations
RANDOM_DRAW_COUNT = 200
MIN_P_WORSE = 0.8

Change = tuple[float, float, float]  # estimate, lower bound, upper bound


@dataclass(frozen=True)
class BacktestResult:
    """The tested ads' totals, and absolute changes by strategy. Profit is NaN if any revenue or cost is."""

    campaign_count: int
    ad_count: int
    conversions: float
    profit: float
    conversions_change: dict[str, Change]
    profit_change: dict[str, Change]

    def has_significant_gain(self, method: str) -> bool:
        """Return whether the lower bound for `method` exceeds both 0 and the mean of random blocking."""
        change = self.conversions_change
        return method in change and change[method][1] > max(change["random"][0], 0)


def select_lowest(group: Ints, rate: Floats, share: float) -> Mask:
    """Mask the lowest `share` of each group by `rate`, rounded, but never a whole group. Ties break randomly."""
    shuffled = np.random.default_rng(0).permutation(len(group))
    order = shuffled[np.lexsort((rate[shuffled], group[shuffled]))]
    sizes = np.bincount(group)
    rank = np.empty(len(group), np.int64)
    rank[order] = np.arange(len(group)) - (np.cumsum(sizes) - sizes)[group[order]]
    return rank < np.minimum(np.floor(share * sizes + 0.5), sizes - 1)[group]


def compute_gains(group: Ints, is_blocked: Mask, clicks: Floats, outcome: Floats) -> Floats:
    """Return each ad's contribution to the change in `outcome` if blocked clicks go pro rata to its group.

    Contributions are centered on the group's rate, which preserves their sum and allows a variance estimate.
    """
    total_clicks = np.bincount(group, clicks)[group]
    moved_clicks = np.bincount(group, clicks * is_blocked)[group]
    residual = outcome - clicks * np.bincount(group, outcome)[group] / total_clicks
    return np.where(is_blocked, -1, moved_clicks / (total_clicks - moved_clicks)) * residual


def run_backtest(history: CreativeHistory, result: WalkForwardResult, share: float) -> BacktestResult | None:
    """Simulate blocking the lowest predicted `share` of each round. Returns None with too few families."""
    ads = history.ads
    is_tested = np.isfinite(result.predictions["category"]) & (ads.clicks > 0)
    is_tested &= np.bincount(result.round_index, is_tested)[result.round_index] > 1
    group, family = (
        np.unique(codes[is_tested], return_inverse=True)[1]
        for codes in (result.round_index, history.designs.family[ads.design_index])
    )
    if len(np.unique(family)) < MIN_TEST_DESIGNS:
        return None
    # A moved click keeps its cost, so the change in profit equals the change in revenue.
    clicks, outcomes = ads.clicks[is_tested], (ads.conversions[is_tested], ads.revenue[is_tested])
    changes: tuple[dict[str, Change], dict[str, Change]] = ({}, {})
    for method in ("neighbours", "kmeans"):
        is_blocked = select_lowest(group, result.predictions[method][is_tested], share)
        for change, outcome in zip(changes, outcomes, strict=True):
            change[method] = _estimate_total(compute_gains(group, is_blocked, clicks, outcome), group, family)
    rng, draws = np.random.default_rng(0), np.empty((2, RANDOM_DRAW_COUNT))
    mask_in_group_order = is_blocked[np.argsort(group, kind="stable")]
    for draw_index in range(RANDOM_DRAW_COUNT):  # shuffle the mask within each group
        is_blocked[np.argsort(group + rng.random(len(group)))] = mask_in_group_order
        draws[:, draw_index] = [compute_gains(group, is_blocked, clicks, values).sum() for values in outcomes]
    for change, gains in zip(changes, draws, strict=True):
        low, high = np.quantile(gains, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
        change["random"] = (float(gains.mean()), float(low), float(high))
    profit = float((ads.revenue - ads.cost)[is_tested].sum())
    campaign_count = len(np.unique(ads.campaign_index[is_tested]))
    return BacktestResult(campaign_count, len(group), float(outcomes[0].sum()), profit, *changes)


def _estimate_total(gains: Floats, *clusterings: Ints) -> Change:
    """Return the sum of `gains` with a t interval, from the largest cluster-robust variance of `clusterings`."""
    total, variance = float(gains.sum()), 0.0
    for cluster in clusterings:
        sums = np.bincount(cluster, gains - gains.mean())
        variance = float(np.maximum(variance, (sums**2).sum() * len(sums) / max(len(sums) - 1, 1)))
    margin = float(stdtrit(len(sums) - 1, (1 + CONFIDENCE_LEVEL) / 2)) * variance**0.5
    return total, total - margin, total + margin


@dataclass(frozen=True)
class CampaignComparison:
    """Each ad against the ads that its campaign would keep. All arrays have shape (ad_count,).

    Attributes:
        kept_rate: The mean rate of the kept ads.
        p_worse: The probability that the ad's rate is below `kept_rate`, by a log-normal approximation.
        should_replace: The ad is not kept, and `p_worse` is at least MIN_P_WORSE.
        best_ad_index: The campaign's ad with the highest rate.
    """

    kept_rate: Floats
    p_worse: Floats
    should_replace: Mask
    best_ad_index: Ints


def compare_within_campaigns(campaign: Ints, rates: GammaPosterior, share: float) -> CampaignComparison:
    """Compare each ad with its campaign's ads outside the lowest `share` by posterior mean."""
    is_kept = ~select_lowest(campaign, rates.mean, share)
    kept_count, variance = np.bincount(campaign, is_kept)[campaign], rates.mean**2 * rates.dispersion
    kept_rate = np.bincount(campaign, rates.mean * is_kept)[campaign] / kept_count
    kept_dispersion = np.bincount(campaign, variance * is_kept)[campaign] / (kept_count * kept_rate) ** 2
    log_variance = np.log1p(rates.dispersion) + np.log1p(kept_dispersion)
    p_worse = ndtr(np.log(kept_rate / rates.mean) / np.sqrt(log_variance))
    order = np.argsort(rates.mean, kind="stable")
    best_ad = np.zeros(int(campaign.max(initial=0)) + 1, np.int64)
    best_ad[campaign[order]] = order
    return CampaignComparison(kept_rate, p_worse, ~is_kept & (p_worse >= MIN_P_WORSE), best_ad[campaign])
