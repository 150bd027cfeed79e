"""Spend-weighted regressions of results per unit of spend on the factors, and the raw ratio.

The outcome is the inverse of cost per result, because the cost is undefined in a row without results.
"""

from collections.abc import Callable

import numpy as np

from bidwright.analyses.results.effects import EffectsPosterior, GaussianEvidence, select_terms
from bidwright.analyses.results.observations import Floats, MethodFit, NotApplicableError, Observations

FLAT_PRIOR_VARIANCE = 1e4  # in units of the residual variance; large enough to cause no shrinkage
MIN_RELATIVE_RATE = 0.01  # a fraction of the overall rate, since a linear prediction can be negative


def fit_linear(rows: Observations) -> MethodFit:
    """Fit weighted least squares of results per unit of spend."""
    outcome = rows.results / rows.spend / rows.overall_rate - 1
    return _fit_regression(rows, outcome, lambda y: rows.overall_rate * np.maximum(y + 1, MIN_RELATIVE_RATE))


def fit_log_linear(rows: Observations) -> MethodFit:
    """Fit weighted least squares of log((results + 0.5) / spend), rescaled to match the total results."""
    outcome = np.log((rows.results + 0.5) / rows.spend / rows.overall_rate)
    fit = _fit_regression(rows, outcome, lambda y: np.exp(np.clip(y, -30, 30)))
    scale = rows.overall_rate * rows.spend.sum() / fit.predict_results(rows).sum()
    return MethodFit(
        lambda new_rows: scale * fit.predict_results(new_rows), lambda *args: scale * fit.draw_results(*args)
    )


def predict_raw_results(rows: Observations, new_rows: Observations) -> Floats:
    """Predict `new_rows` from each segment's ratio in `rows`, or the overall ratio where it has no rows."""
    spend, results = rows.sum_by_segment(rows.spend), rows.sum_by_segment(rows.results)
    rates = np.divide(results, spend, np.full(len(spend), rows.overall_rate), where=spend > 0)
    return np.maximum(rates, MIN_RELATIVE_RATE * rows.overall_rate)[new_rows.segment_index] * new_rows.spend


def _fit_regression(rows: Observations, outcome: Floats, to_rate: Callable[[Floats], Floats]) -> MethodFit:
    terms, weight = select_terms(rows.levels, include_interactions=False), rows.spend / rows.spend.mean()
    precision = rows.sum_by_segment(weight)
    mean_outcome = rows.sum_by_segment(weight * outcome) / np.maximum(precision, 1e-300)
    evidence = GaussianEvidence(mean_outcome, precision, np.zeros(len(precision)), 1 / FLAT_PRIOR_VARIANCE)
    posterior = EffectsPosterior(terms, np.array([FLAT_PRIOR_VARIANCE] * len(terms) + [1e-12]), evidence)
    degrees_of_freedom = len(outcome) - precision @ posterior.variance
    if degrees_of_freedom < 0.5:
        raise NotApplicableError("there are no more rows than effects to estimate")
    sigma = np.sqrt(weight @ (outcome - posterior.mean[rows.segment_index]) ** 2 / degrees_of_freedom)

    def draw_results(rng: np.random.Generator, draw_count: int) -> Floats:
        values = posterior.mean[:, None] + sigma * posterior.draw_errors(rng, draw_count)[0]
        return rows.sum_by_segment(rows.spend)[:, None] * to_rate(values)

    rates = to_rate(posterior.mean)
    return MethodFit(lambda new_rows: rates[new_rows.segment_index] * new_rows.spend, draw_results)
