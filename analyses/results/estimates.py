"""Cost per result of segments and of factor levels, summarized from a method's joint draws."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bidwright.analyses.results.observations import Codes, Floats, MethodFit, Observations

QUANTILES = (0.1, 0.5, 0.9)
MAX_SEGMENTS = 250_000
_DRAW_BATCH_SIZE = 200


@dataclass(frozen=True)
class CostSummary:
    """Each group's median cost per result, 80% interval and probability of being cheapest. NaN without spend."""

    low: Floats
    cost_per_result: Floats
    high: Floats
    p_best: Floats


class CostEstimator:
    """Seeded draws of every segment's results: 10,000, or as few as 200 when there are many segments."""

    def __init__(self, rows: Observations, fit: MethodFit) -> None:
        rng = np.random.default_rng(0)
        batch_count = int(np.clip(20_000_000 // _DRAW_BATCH_SIZE // rows.segment_count, 1, 50))
        self._spend = rows.sum_by_segment(rows.spend)
        self._draws = np.empty((rows.segment_count, batch_count * _DRAW_BATCH_SIZE), np.float32)
        for start in range(0, self._draws.shape[1], _DRAW_BATCH_SIZE):
            self._draws[:, start : start + _DRAW_BATCH_SIZE] = fit.draw_results(rng, _DRAW_BATCH_SIZE)

    def summarize_costs(self, group_index: Codes) -> CostSummary:
        """Summarize each group's total spend over its total results. `group_index` has shape (segment_count,)."""
        segments = np.arange(len(group_index))
        membership = sparse.csr_array((np.ones(len(segments), np.float32), (group_index, segments)))
        spend = np.bincount(group_index, self._spend)
        rates = membership @ self._draws
        rates /= np.where(spend > 0, spend, np.inf)[:, None]
        is_best = rates == rates.max(axis=0)
        best_groups, draw_indices = np.nonzero(is_best)
        p_best = np.bincount(best_groups, 1 / is_best.sum(axis=0)[draw_indices], len(spend)) / rates.shape[1]
        rates.sort(axis=1)
        # Averaging the two order statistics around each quantile keeps antithetic draws symmetric.
        ranks = np.rint(np.array(QUANTILES[::-1]) * rates.shape[1]).astype(int)
        quantiles = np.maximum((rates[:, ranks - 1].astype(float) + rates[:, ranks]) / 2, 1e-38)
        return CostSummary(*np.where(spend > 0, np.vstack([1 / quantiles.T, p_best]), np.nan))
