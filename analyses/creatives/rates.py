"""A gamma-Poisson model of conversion rates.

Conversions are Poisson with mean clicks * rate, and the rate is gamma-distributed around its prediction.
`dispersion` is that distribution's variance over its squared mean. `expected` is clicks * predicted rate.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import gammaincinv

from bidwright.analyses.creatives.search import Neighbors
from bidwright.analyses.kernels import Floats, Ints

METHODS = ("neighbours", "kmeans", "category")
NEIGHBOR_COUNT = 40
BANDWIDTH = 0.04  # a neighbor whose score is this far below the best has 1/e of its weight
CATEGORY_WEIGHT = 2.0  # the weight of the category's rate; a best neighbor with many clicks has weight 1
MIN_DISPERSION, DEFAULT_DISPERSION, MAX_DISPERSION = 0.01, 0.25, 10.0
DEFAULT_FAMILY_DISPERSION = 0.04  # used until enough designs have several ads
CREDIBLE_LEVEL = 0.9


def estimate_dispersion(conversions: Floats, expected: Floats) -> float:
    """Estimate the dispersion by the method of moments, weighting each count by its precision."""
    has_clicks = expected > 0
    conversions, expected, dispersion = conversions[has_clicks], expected[has_clicks], DEFAULT_DISPERSION
    for _ in range(4 if len(expected) > 1 else 0):
        weight = (1 + dispersion * expected) ** -2
        excess = (weight * ((conversions - expected) ** 2 - expected)).sum() / (weight * expected**2).sum()
        dispersion = float(np.clip(excess, MIN_DISPERSION, MAX_DISPERSION))
    return dispersion


def shrink_counts(conversions: Floats, expected: Floats, dispersion: float) -> tuple[Floats, Floats]:
    """Return a member's effective counts as evidence for its group's rate; `expected` tends to 1 / dispersion."""
    weight = (expected > 0) / (1 + dispersion * expected)
    return conversions * weight, expected * weight


def estimate_group_ratios(group: Ints, group_count: int, conversions: Floats, expected: Floats) -> Floats:
    """Return each group's ratio of observed to expected conversions, shrunk toward 1."""
    effective_counts = shrink_counts(conversions, expected, estimate_dispersion(conversions, expected))
    group_conversions, group_expected = (
        np.bincount(group, counts, group_count).astype(np.float64) for counts in effective_counts
    )
    dispersion = estimate_dispersion(group_conversions, group_expected)
    return (1 + dispersion * group_conversions) / (1 + dispersion * group_expected)


@dataclass(frozen=True)
class RateEstimator:
    """Predicts an image's conversion rate from the designs' totals. Each array has shape (design_count,)."""

    category: Ints
    cluster: Ints
    clicks: Floats
    conversions: Floats

    @cached_property
    def category_rates(self) -> Floats:
        """The rate of each category. The last entry, for category -1, is the overall rate."""
        rate = float(max(self.conversions.sum(), 0.5) / self.clicks.sum())
        group_count = int(self.category.max()) + 2
        return rate * estimate_group_ratios(self.category, group_count, self.conversions, self.clicks * rate)

    @cached_property
    def expected(self) -> Floats:
        """Each design's expected conversions at its category's rate."""
        return self.clicks * self.category_rates[self.category]

    @cached_property
    def dispersion(self) -> float:
        """The dispersion of the designs around their category's rate."""
        return estimate_dispersion(self.conversions, self.expected)

    def predict_rates(
        self, method: str, category: Ints, cluster: Ints, excluded_design: Ints, neighbors: Neighbors
    ) -> Floats:
        """Return each image's rate by `method`, one of METHODS. The other arguments have one row per image.

        The counts of `excluded_design` (the image's own design, or -1) are subtracted from its cluster's.
        """
        base_rate = self.category_rates[category]
        if method == "neighbours":
            effective_counts = shrink_counts(self.conversions, self.expected, self.dispersion)
            with np.errstate(invalid="ignore"):
                kernel = np.exp((neighbors.score - neighbors.score[:, :1]) / BANDWIDTH)
            weight = np.where(neighbors.index < 0, 0, kernel) * self.dispersion
            conversions, expected = ((weight * counts[neighbors.index]).sum(1) for counts in effective_counts)
            return base_rate * (conversions + CATEGORY_WEIGHT) / (expected + CATEGORY_WEIGHT)
        if method == "kmeans":
            is_new = excluded_design < 0
            clicks, conversions = (
                np.bincount(self.cluster, counts)[cluster] - np.where(is_new, 0, counts[excluded_design])
                for counts in (self.clicks, self.conversions)
            )
            return (conversions + 0.5) / (clicks + 0.5 / base_rate)  # the pseudo-count keeps rates positive
        return base_rate


@dataclass(frozen=True)
class GammaPosterior:
    """An array of gamma distributions over conversion rates."""

    mean: Floats
    dispersion: Floats

    def __getitem__(self, indices: Ints) -> "GammaPosterior":
        return GammaPosterior(self.mean[indices], self.dispersion[indices])

    def update_posterior(self, conversions: Floats, expected: Floats) -> "GammaPosterior":
        """Return the posterior after observing `conversions`, where `mean` predicted `expected`."""
        shape = 1 / self.dispersion + conversions
        return GammaPosterior(self.mean * shape / (1 / self.dispersion + expected), 1 / shape)

    def add_dispersion(self, dispersion: float) -> "GammaPosterior":
        """Return the distribution of a group member whose rate varies around this one by `dispersion`."""
        return GammaPosterior(self.mean, self.dispersion + dispersion * (1 + self.dispersion))

    def compute_interval(self) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of the equal-tailed interval at CREDIBLE_LEVEL."""
        low, high = (
            gammaincinv(1 / self.dispersion, quantile) * self.mean * self.dispersion
            for quantile in ((1 - CREDIBLE_LEVEL) / 2, (1 + CREDIBLE_LEVEL) / 2)
        )
        # A rate may exceed 1 only where conversions exceed clicks.
        return low, np.where(self.mean < 1, np.clip(high, self.mean, 1), high)


def estimate_ad_rates(
    image_prior: GammaPosterior, design: Ints, campaign: Ints, clicks: Floats, conversions: Floats
) -> tuple[GammaPosterior, float]:
    """Update `image_prior` with each ad's campaign, then its design's other ads, then its own counts.

    All arguments have shape (ad_count,). Returns the posteriors, and the dispersion of ads within a design.
    """
    conversions = np.where(clicks > 0, conversions, 0)
    ratios = estimate_group_ratios(campaign, int(campaign.max()) + 1, conversions, clicks * image_prior.mean)
    prior = GammaPosterior(image_prior.mean * ratios[campaign], image_prior.dispersion)
    expected = clicks * prior.mean
    family_dispersion = _estimate_family_dispersion(design, conversions, expected)
    sibling_counts = (
        np.maximum(np.bincount(design, counts)[design] - counts, 0)
        for counts in shrink_counts(conversions, expected, family_dispersion)
    )
    prior = prior.update_posterior(*sibling_counts).add_dispersion(family_dispersion)
    return prior.update_posterior(conversions, clicks * prior.mean), family_dispersion


def _estimate_family_dispersion(design: Ints, conversions: Floats, expected: Floats) -> float:
    share = expected / np.maximum(np.bincount(design, expected)[design], 1e-300)
    fitted = share * np.bincount(design, conversions)[design]
    is_informative = (fitted > 0) & (share < 0.9)
    if is_informative.sum() < 10:
        return DEFAULT_FAMILY_DISPERSION
    # Leverage correction: an ad contributes to its design's fitted rate, which shrinks its residual.
    residual = (conversions - fitted)[is_informative] / np.sqrt(1 - share[is_informative])
    return estimate_dispersion(fitted[is_informative] + residual, fitted[is_informative])
