"""The default method: a hierarchical negative binomial model, fitted by empirical Bayes.

    results ~ NegativeBinomial(mean, variance = mean + dispersion * mean**2)
    log mean = intercept + slope * log spend + factor effects + interaction effects + segment effect

Each iteration takes one Newton step on the effects, then updates their variances (MacKay's fixed point) and
the dispersion. The likelihood is averaged over each segment's posterior. Evaluating it at the mode would
overestimate the rate of segments with few results.
"""

import numpy as np
from scipy import special

from bidwright.analyses.results.effects import EffectsPosterior, GaussianEvidence, select_terms
from bidwright.analyses.results.observations import Floats, MethodFit, Observations

# Prior scales, in natural logarithms: normal for the intercept and slope, half-normal for the effects' sigmas.
INTERCEPT_SCALE, SLOPE_SCALE, FACTOR_SCALE, INTERACTION_SCALE = 2.0, 0.5, 1.0, 0.5
MIN_DISPERSION, MAX_DISPERSION = 1e-6, 100.0
# A weight of 0 gives the posterior mode of sigma, which is often 0 and makes intervals too narrow. A weight
# of 1 gives the mode of log sigma, which makes them too wide. This value calibrates them in simulations.
JACOBIAN_WEIGHT = 0.75
MAX_ITERATIONS, TOLERANCE = 100, 2e-3


def fit_pooled(rows: Observations) -> MethodFit:
    """Fit the model. The dispersion is estimated only if most spend is in segments with several rows."""
    # Otherwise overdispersion is confounded with the segment effects. The few replicates are then merged,
    # since their noise would bias the slope.
    is_replicated = np.bincount(rows.segment_index)[rows.segment_index] > 1
    has_replicates = np.average(is_replicated, weights=rows.spend) > 0.5
    rows = rows if has_replicates else rows.merge_rows()
    terms = select_terms(rows.levels, include_interactions=True)
    is_segment_a_factor = any(len(np.unique(level)) == rows.segment_count for level in rows.levels)
    is_interaction = [*(term.is_interaction for term in terms), not is_segment_a_factor]
    scales = np.where(is_interaction, INTERACTION_SCALE, FACTOR_SCALE)
    variances = (scales / 2) ** 2
    mean_log_spend = np.average(np.log(rows.spend), weights=rows.spend)
    log_spend = np.log(rows.spend) - mean_log_spend  # centered
    offset = np.log(rows.overall_rate) + mean_log_spend
    dispersion = 0.1 if has_replicates else MIN_DISPERSION
    histogram = np.unique(rows.results, return_counts=True)

    # Each segment's intercept, relative to `offset`, and the posterior standard deviation of its log mean.
    results_at_overall_rate = rows.sum_by_segment(rows.spend) * rows.overall_rate
    intercepts = np.log((rows.sum_by_segment(rows.results) + 1) / (results_at_overall_rate + 1))
    slope, sigmas = 1.0, np.zeros(rows.segment_count)
    for _ in range(MAX_ITERATIONS):
        medians = np.exp(offset + intercepts[rows.segment_index] + slope * log_spend)
        multipliers = np.exp(sigmas)[rows.segment_index]
        node_means = medians * multipliers, medians / multipliers  # two-point Gauss-Hermite quadrature
        evidence = _linearize_likelihood(rows, log_spend, node_means, dispersion, intercepts, slope)
        posterior = EffectsPosterior(terms, variances, evidence)
        intercept_steps = posterior.mean - posterior.slope * evidence.covariate - intercepts
        slope_step = posterior.slope - slope
        step_sizes = np.abs(intercept_steps + slope_step * evidence.covariate)
        damping = 1 / max(1, step_sizes.max(), 4 * abs(slope_step))
        intercepts, slope = intercepts + damping * intercept_steps, slope + damping * slope_step
        sigma_steps = np.sqrt(posterior.variance) - sigmas
        sigmas = sigmas + sigma_steps / 2  # a full step can oscillate
        if np.max((step_sizes + np.abs(sigma_steps)) / sigmas) < TOLERANCE:
            break
        if damping == 1:
            sums_of_squares = posterior.sums_of_squares + JACOBIAN_WEIGHT * variances
            variances = sums_of_squares / (posterior.degrees_of_freedom + variances / scales**2)
            if has_replicates:
                dispersion = _update_dispersion(rows.results, histogram, node_means, dispersion)

    def predict_results(new_rows: Observations) -> Floats:
        log_means = offset + intercepts + sigmas**2 / 2
        return np.exp(log_means[new_rows.segment_index] + slope * (np.log(new_rows.spend) - mean_log_spend))

    fitted = np.exp(offset + intercepts[rows.segment_index] + slope * log_spend)
    totals = rows.sum_by_segment(fitted)
    slope_leverage = rows.sum_by_segment(fitted * log_spend) / np.maximum(totals, 1e-300) - evidence.covariate

    def draw_results(rng: np.random.Generator, draw_count: int) -> Floats:
        errors, slope_errors = posterior.draw_errors(rng, draw_count)
        return totals[:, None] * np.exp(errors + np.outer(slope_leverage, slope_errors))

    return MethodFit(predict_results, draw_results, slope, dispersion if has_replicates else None)


def _linearize_likelihood(
    rows: Observations,
    log_spend: Floats,
    node_means: tuple[Floats, ...],
    dispersion: float,
    intercepts: Floats,
    slope: float,
) -> GaussianEvidence:
    """Return the Gaussian evidence with the log likelihood's gradient and curvature, averaged over the nodes."""
    score, weight = np.zeros(len(log_spend)), np.zeros(len(log_spend))
    for mean in node_means:
        variance_ratio = 1 + dispersion * mean
        score += (rows.results - mean) / variance_ratio / len(node_means)
        weight += (1 + dispersion * rows.results) * mean / variance_ratio**2 / len(node_means)
    precision = np.maximum(rows.sum_by_segment(weight), 1e-12)
    segment_log_spend = rows.sum_by_segment(weight * log_spend) / precision
    deviations = log_spend - segment_log_spend[rows.segment_index]
    slope_precision = float(weight @ deviations**2) + SLOPE_SCALE**-2
    return GaussianEvidence(
        value=intercepts + slope * segment_log_spend + rows.sum_by_segment(score) / precision,
        precision=precision,
        covariate=segment_log_spend,
        intercept_precision=INTERCEPT_SCALE**-2,
        slope=slope + (float(score @ deviations) + (1 - slope) * SLOPE_SCALE**-2) / slope_precision,
        slope_precision=slope_precision,
    )


def _update_dispersion(
    results: Floats, histogram: tuple[Floats, np.ndarray], node_means: tuple[Floats, ...], dispersion: float
) -> float:
    """Take one bounded Newton step on the logarithm of the shape, 1 / dispersion, under an exponential prior."""
    shape, (values, frequencies) = 1 / dispersion, histogram
    first_derivative = frequencies @ (special.digamma(values + shape) - special.digamma(shape))
    second_derivative = frequencies @ (special.polygamma(1, values + shape) - special.polygamma(1, shape))
    for mean in node_means:
        denominator = shape + mean
        residual = (mean - results) / denominator
        first_derivative += (residual - np.log1p(mean * dispersion)).sum() / len(node_means)
        second_derivative += ((mean * dispersion - residual) / denominator).sum() / len(node_means)
    gradient = shape * first_derivative + dispersion
    curvature = shape * first_derivative + shape**2 * second_derivative - dispersion
    step = gradient / max(-curvature, abs(gradient), 1e-12)
    return float(np.clip(dispersion * np.exp(-step), MIN_DISPERSION, MAX_DISPERSION))
