"""Beta-binomial simulations of a segment's results, at a fixed cost per impression.

Each funnel step draws a probability from its beta posterior, and then one binomial count for the whole
segment. The prior has the weight of half a success, at the overall rate.
"""

from itertools import pairwise

import numpy as np

from bidwright.analyses.results.observations import Floats, MethodFit, NotApplicableError, Observations


def fit_one_step(rows: Observations) -> MethodFit:
    """Fit the funnel from impressions to results."""
    return _fit_funnel(rows, impressions=rows.impressions, results=rows.results)


def fit_two_step(rows: Observations) -> MethodFit:
    """Fit the funnel from impressions to clicks to results."""
    return _fit_funnel(rows, impressions=rows.impressions, clicks=rows.clicks, results=rows.results)


def _fit_funnel(rows: Observations, **funnel: Floats) -> MethodFit:
    for name, counts in funnel.items():
        if np.isnan(counts).any() or (name != "results" and not counts.any()):
            raise NotApplicableError(f"it needs {name}, which the export lacks")
    for (previous, trials), (name, successes) in reversed(list(pairwise(funnel.items()))):
        if error_count := np.count_nonzero(successes > trials):
            raise NotApplicableError(f"{name} exceed {previous} in {error_count:,} of {len(trials):,} rows")
    beta_parameters = []
    for trials, successes in pairwise(map(rows.sum_by_segment, funnel.values())):
        odds = (successes.sum() + 0.5) / (trials.sum() - successes.sum() + 0.5)
        beta_parameters.append((successes + 0.5, trials - successes + 0.5 / odds))
    spend, impressions = rows.sum_by_segment(rows.spend), rows.sum_by_segment(rows.impressions)
    impressions_per_spend = np.full(len(spend), impressions.sum() / spend.sum())
    np.divide(impressions, spend, out=impressions_per_spend, where=impressions > 0)
    rates = impressions_per_spend * np.prod([a / (a + b) for a, b in beta_parameters], axis=0)

    def draw_results(rng: np.random.Generator, draw_count: int) -> Floats:
        expected = (impressions_per_spend * spend)[:, None]
        counts = np.rint(expected).astype(np.int64)
        for a, b in beta_parameters:
            probabilities = rng.beta(a[:, None], b[:, None], (rows.segment_count, draw_count))
            counts, expected = rng.binomial(counts, probabilities), expected * probabilities
        # A count of 0 is replaced by its expected value, at most 0.5, so that the cost is finite.
        return np.where(counts > 0, counts, np.clip(expected, 1e-12, 0.5))

    return MethodFit(lambda new_rows: rates[new_rows.segment_index] * new_rows.spend, draw_results)
