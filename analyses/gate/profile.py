"""The profile of one day's log: a robust mean of each column that prices depend on, and its outlier rows.

Ingest computes it, so this module must not import numba.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PROFILED_COLUMNS = ("bid", "keyword_bid", "pctr", "pcvr", "item_price", "market_price")
BID_COLUMNS = ("bid", "keyword_bid")
SAMPLE_ROWS = 4096
TAIL_QUANTILE, TAIL_FACTOR = 0.95, 10  # a tail value is above this multiple of the partition's quantile
# An outlier is a tail value above both this multiple of its ad's mean, and this share of its ad's daily sum.
OUTLIER_FACTOR, OUTLIER_SHARE = 20, 0.01
OUTLIER_GAP = 10  # it is also this far above the ad's next value: real heavy tails, such as those of pctr, have no gap
MAX_STRAY_ROWS = 2  # an ad with no more rows than this, all in the tail, has no mean of its own

Values = NDArray[np.float64]
Indices = NDArray[np.integer[Any]]


class OutlierLimits(NamedTuple):
    """For each of `ad_index`, values of one column above `limit` are read as `replacement`."""

    ad_index: Indices
    limit: Values
    replacement: Values
    row_count: Indices


class ColumnSummary(NamedTuple):
    """One column of one partition.

    Attributes:
        clipped_sum: The sum of all values, with the tail clipped to its threshold.
        body_sums: Each ad's sum of the values that are not in the tail, shape (ad_count,).
        tail_ads, tail_values: The ad and the value of each row in the tail.
    """

    clipped_sum: float
    body_sums: Values
    tail_ads: Indices
    tail_values: Values


class PartitionSummary(NamedTuple):
    """`row_counts` has shape (ad_count,)."""

    row_counts: Indices
    columns: dict[str, ColumnSummary]


def summarize_partition(ad_index: Indices, columns: Mapping[str, Values], ad_count: int) -> PartitionSummary:
    """Summarize one partition, given each row's ad and its values in those PROFILED_COLUMNS that are logged."""
    ad_index = ad_index.astype(np.intp)
    sample_rows = np.random.default_rng(0).integers(len(ad_index), size=SAMPLE_ROWS)
    summaries = {}
    for name, values in columns.items():
        sample = values[sample_rows]
        sample = sample[sample > 0]
        threshold = TAIL_FACTOR * float(np.quantile(sample, TAIL_QUANTILE, method="lower")) if len(sample) else np.inf
        tail_rows = np.flatnonzero(values > threshold)
        body = values
        if len(tail_rows):
            body = values.copy()
            body[tail_rows] = 0
        body_sums = np.bincount(ad_index, body, ad_count).astype(float)
        clipped_sum = float(body_sums.sum() + (len(tail_rows) and threshold * len(tail_rows)))
        summaries[name] = ColumnSummary(clipped_sum, body_sums, ad_index[tail_rows], values[tail_rows])
    return PartitionSummary(np.bincount(ad_index, minlength=ad_count), summaries)


class DayProfiler:
    """Adds up the summaries of a day's partitions, in order."""

    def __init__(self, ad_count: int) -> None:
        self._row_counts = np.zeros(ad_count, np.int64)
        self._clipped_sums: dict[str, float] = {}
        self._body_sums: dict[str, Values] = {}
        self._tails: dict[str, list[tuple[Indices, Values]]] = {}

    def add_partition(self, summary: PartitionSummary) -> None:
        """Add the next partition."""
        self._row_counts += summary.row_counts
        for name, column in summary.columns.items():
            self._clipped_sums[name] = self._clipped_sums.get(name, 0.0) + column.clipped_sum
            self._body_sums[name] = self._body_sums.get(name, 0.0) + column.body_sums
            self._tails.setdefault(name, []).append((column.tail_ads, column.tail_values))

    def compute_levels(self) -> dict[str, float]:
        """Return each column's mean with its tail clipped, which a few rows cannot move."""
        return {name: total / int(self._row_counts.sum()) for name, total in self._clipped_sums.items()}

    def compute_ad_values(self) -> tuple[Values, Indices]:
        """Return each ad's mean `pcvr` times its mean `item_price`, both without the tail, and its row count."""
        values = np.ones(len(self._row_counts))
        for name in self._body_sums.keys() & {"pcvr", "item_price"}:
            tail_counts = np.bincount(np.concatenate([ads for ads, _ in self._tails[name]]), minlength=len(values))
            values *= self._body_sums[name] / np.maximum(self._row_counts - tail_counts, 1)
        return values, self._row_counts

    def find_outliers(self) -> dict[str, OutlierLimits]:
        """Return the limits of the ads that have outliers, for each column that has any.

        A high `market_price` only makes an auction unwinnable, so it is never an outlier.
        """
        limits = {name: self._find_column_outliers(name) for name in self._tails if name != "market_price"}
        return {name: column_limits for name, column_limits in limits.items() if len(column_limits.ad_index)}

    def _find_column_outliers(self, name: str) -> OutlierLimits:
        ad_index, values = map(np.concatenate, zip(*self._tails[name], strict=True))
        row_counts = self._row_counts
        tail_counts = np.bincount(ad_index, minlength=len(row_counts))
        means = self._body_sums[name] / np.maximum(row_counts - tail_counts, 1)
        # An ad that is mostly in the tail, such as a luxury item, has no outliers.
        has_typical_value = 2 * tail_counts <= row_counts
        if name in BID_COLUMNS:  # even a stray ad's bid sets its rivals' prices
            is_stray = (tail_counts == row_counts) & (row_counts <= MAX_STRAY_ROWS)
            means[is_stray] = self.compute_levels()[name]
            has_typical_value |= is_stray
        min_limits = np.where(has_typical_value & (means > 0), means, np.inf)
        min_limits *= np.maximum(OUTLIER_FACTOR, OUTLIER_SHARE * row_counts)
        order = np.lexsort((values, ad_index))
        ad_index, values = ad_index[order], values[order]
        lower_values = np.where(np.diff(ad_index, prepend=-1) == 0, np.roll(values, 1), means[ad_index])
        gap_limits = np.maximum(OUTLIER_GAP * lower_values, min_limits[ad_index])
        limits, is_above_gap = np.full(len(row_counts), np.inf), values > gap_limits
        np.minimum.at(limits, ad_index[is_above_gap], gap_limits[is_above_gap])
        is_outlier = values > limits[ad_index]
        ads, outlier_counts = np.unique(ad_index[is_outlier], return_counts=True)
        return OutlierLimits(ads, limits[ads], means[ads], outlier_counts)


def replace_outliers(ad_index: Indices, values: Values, limits: OutlierLimits) -> Values:
    """Return `values` with each outlier replaced by its ad's mean. The input is not modified."""
    rows = np.flatnonzero(values > limits.limit.min())
    entries = np.searchsorted(limits.ad_index, ad_index[rows]).clip(max=len(limits.ad_index) - 1)
    is_outlier = (limits.ad_index[entries] == ad_index[rows]) & (values[rows] > limits.limit[entries])
    if is_outlier.any():
        values = values.copy()
        values[rows[is_outlier]] = limits.replacement[entries[is_outlier]]
    return values
