"""Past ads as arrays. A design is a family within a category; an ad is a creative's image in a campaign."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bidwright.analyses.creatives.search import Features, SearchPoints
from bidwright.analyses.kernels import Floats, Ints

MAX_DAY = 2**31 - 1  # sentinel, later than any real day


@dataclass(frozen=True)
class Designs:
    """`features` and `descriptors` have one row per image; `image_index` is each design's first image."""

    features: Features
    descriptors: Features
    image_index: Ints
    family: Ints
    category: Ints

    def to_points(self, time: Ints, indices: Ints | slice = slice(None)) -> SearchPoints:
        """Return the designs at `indices` as search points. `time` has one entry per returned point."""
        rows = self.image_index[indices]
        return SearchPoints(self.descriptors, rows, self.family[indices], self.category[indices], time)


@dataclass(frozen=True)
class AdTotals:
    """Each ad's totals over all days, shape (ad_count,). `revenue` and `cost` are NaN where unknown."""

    design_index: Ints
    campaign_index: Ints
    first_day: Ints
    clicks: Floats
    conversions: Floats
    revenue: Floats
    cost: Floats


@dataclass(frozen=True)
class DailyCounts:
    """Clicks and conversions by day and design, sorted by day. A day and design may have several entries."""

    day: Ints
    design_index: Ints
    clicks: Floats
    conversions: Floats


@dataclass(frozen=True)
class CreativeHistory:
    """The data that the creative model is trained and validated on."""

    designs: Designs
    ads: AdTotals
    daily_counts: DailyCounts

    def sum_by_design(self) -> tuple[Floats, Floats]:
        """Return each design's total clicks and total conversions."""
        clicks, conversions = (
            np.bincount(self.ads.design_index, counts, len(self.designs.family)).astype(np.float64)
            for counts in (self.ads.clicks, self.ads.conversions)
        )
        return clicks, conversions

    @cached_property
    def first_click_day(self) -> Ints:
        """The first day on which each design had a click, or MAX_DAY."""
        counts = self.daily_counts
        days, has_clicks = np.full(len(self.designs.family), MAX_DAY), counts.clicks > 0
        np.minimum.at(days, counts.design_index[has_clicks], counts.day[has_clicks].astype(np.int64))
        return days

    def with_folds_as_days(self, fold_count: int) -> "CreativeHistory":
        """Assign the families to random folds, and return the history with each day replaced by the fold."""
        family = self.designs.family
        fold = np.random.default_rng(0).permutation(int(family.max()) + 1)[family] % fold_count
        order = np.argsort(fold, kind="stable")
        counts = DailyCounts(fold[order], order, *(totals[order] for totals in self.sum_by_design()))
        return CreativeHistory(self.designs, replace(self.ads, first_day=fold[self.ads.design_index]), counts)
