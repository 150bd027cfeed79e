"""The input and output types that all estimation methods share."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Codes = NDArray[np.intp]

METRICS = ("spend", "results", "impressions", "clicks")  # both stored columns and fields of Observations


class NotApplicableError(Exception):
    """A method cannot be fitted to the observations. The message is published in `result_methods.note`."""


@dataclass(frozen=True)
class Observations:
    """Export rows of one result type and currency. The methods require spend above 0 in every row.

    Attributes:
        spend, results, impressions, clicks: Shape (row_count,). NaN where the export has no such column.
        segment_index: Each row's segment, shape (row_count,).
        levels: Each segment's level of each factor, numbered from 0, shape (factor_count, segment_count).
    """

    spend: Floats
    results: Floats
    impressions: Floats
    clicks: Floats
    segment_index: Codes
    levels: Codes

    @property
    def segment_count(self) -> int:
        return int(self.levels.shape[1])

    @property
    def overall_rate(self) -> float:
        """Results per unit of spend, counting half a result if there are none."""
        return float(max(self.results.sum(), 0.5) / self.spend.sum())

    def sum_by_segment(self, values: Floats) -> Floats:
        """Sum `values`, shape (row_count,), to shape (segment_count,)."""
        return np.asarray(np.bincount(self.segment_index, values, self.segment_count), float)

    def select_rows(self, indices: Codes) -> "Observations":
        """Return the rows at `indices`, with the same segment numbering."""
        return replace(self, **{name: getattr(self, name)[indices] for name in (*METRICS, "segment_index")})

    def merge_rows(self) -> "Observations":
        """Return one row of totals for each segment that has rows."""
        segments = np.unique(self.segment_index)
        totals = {name: self.sum_by_segment(getattr(self, name))[segments] for name in METRICS}
        return Observations(**totals, segment_index=segments, levels=self.levels)


@dataclass(frozen=True)
class MethodFit:
    """A fitted method. Only the pooled model has a `slope` and a `dispersion`.

    Attributes:
        predict_results: Maps other rows of the same segments to their expected results, given their spend.
        draw_results: Maps (rng, draw_count) to joint draws of each segment's results at its observed spend,
            shape (segment_count, draw_count).
    """

    predict_results: Callable[[Observations], Floats]
    draw_results: Callable[[np.random.Generator, int], Floats]
    slope: float | None = None
    dispersion: float | None = None


def combine_codes(*columns: Codes) -> Codes:
    """Return each row's index among the sorted distinct combinations of `columns`."""
    combined = np.zeros(len(columns[0]), np.intp)
    for codes in columns:
        combined = np.unique(combined * (codes.max() + 1) + codes, return_inverse=True)[1]
    return combined
