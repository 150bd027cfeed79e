"""Poisson regression of observed on predicted counts, with nested Gamma-Poisson factors by category and ad.

A row's expected count is `predicted * exp(features @ coefficients) * category_factor * ad_factor`. Every
coefficient and both factors have a spike-and-slab prior, whose spike is the uncalibrated model. So an effect
that the data do not show is shrunk to nearly none, and a clear one is hardly shrunk.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from bidwright.analyses.kernels import Floats, Ints

PRIOR_SD = 0.5  # of each coefficient's slab; a slope of -1 cancels a part of log pcvr
VARIANCE_GRID = np.append(1e-7, np.geomspace(0.002, 2, 24))  # of a factor; the first is the spike
VARIANCE_LOG_PRIOR = np.log(np.append(len(VARIANCE_GRID) - 1, np.ones(len(VARIANCE_GRID) - 1)))
MAX_VARIANCE_GROUPS = 20_000  # an evenly spaced sample of this size estimates a variance
MAX_ITERATIONS, STEP_TOLERANCE, FACTOR_ITERATIONS = 25, 1e-3, 3


class CountData(NamedTuple):
    """The input of `fit_counts`. The rows may be a sample, weighted to give each ad's total prediction.

    Attributes:
        features: (row_count, feature_count) whose first column is ones, for the intercept.
        predicted, ad_index: (row_count,) each row's predicted count and ad.
        feature_totals: (feature_count,) the sum of the features over all observed events.
        counts, category_index: (ad_count,) each ad's observed events and category.
    """

    features: Floats
    predicted: Floats
    ad_index: Ints
    feature_totals: Floats
    counts: Floats
    category_index: Ints


class Factors(NamedTuple):
    """Posterior means of the factors, and variances of their logarithms, each of shape (ad_count,)."""

    ad: Floats
    category: Floats
    ad_variance: Floats
    category_variance: Floats


class CountFit(NamedTuple):
    """`covariance` is the slab posterior's second moment about `coefficients`. `fitted` is each ad's count."""

    coefficients: Floats
    covariance: Floats
    factors: Factors
    fitted: Floats


def fit_counts(data: CountData) -> CountFit:
    """Fit the model to `data`, which must have a positive observed and predicted total."""
    prior_precision = np.full(data.features.shape[1], PRIOR_SD**-2)
    coefficients = np.zeros(len(prior_precision))
    coefficients[0] = np.log(data.counts.sum() / data.predicted.sum())
    for _ in range(MAX_ITERATIONS):
        score, information = _compute_derivatives(data, coefficients)
        natural_mean = information @ coefficients + score
        covariance = np.linalg.inv(information + np.diag(prior_precision))
        step = covariance @ natural_mean - coefficients
        coefficients += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < STEP_TOLERANCE:
            break
    estimate = _average_submodels(natural_mean, information, prior_precision)
    _, expected = _predict_counts(data, estimate)
    factors, shrinkage = _fit_factors(data, expected), coefficients - estimate
    fitted = expected * factors.ad * factors.category
    return CountFit(estimate, covariance + np.outer(shrinkage, shrinkage), factors, fitted)


def sample_rows(predicted: Floats, ad_index: Ints, sample_size: int) -> tuple[Ints, Floats]:
    """Return at most `sample_size` rows plus one for each ad, and weights that sum to each ad's `predicted`.

    The sample is systematic and proportional to `predicted`, which must be positive, so it is unbiased.
    """
    if len(predicted) <= sample_size:
        return np.arange(len(predicted)), predicted
    order = np.argsort(ad_index, kind="stable")
    totals = np.bincount(ad_index, predicted)
    draw_counts = np.ceil(totals * sample_size / totals.sum()).astype(int)
    draw_ads = np.repeat(np.arange(len(totals)), draw_counts)
    weights = totals[draw_ads] / draw_counts[draw_ads]
    positions = np.cumsum(weights) - weights * np.random.default_rng(len(predicted)).random(len(weights))
    return order[np.searchsorted(np.cumsum(predicted[order]), positions).clip(max=len(order) - 1)], weights


def _predict_counts(data: CountData, coefficients: Floats) -> tuple[Floats, Floats]:
    """Return the expected counts without the factors, by row and by ad."""
    row_counts = data.predicted * np.exp(data.features @ coefficients)
    return row_counts, np.bincount(data.ad_index, row_counts, len(data.counts)).astype(float)


def _compute_derivatives(data: CountData, coefficients: Floats) -> tuple[Floats, Floats]:
    """Return the score and information of `coefficients`, with both factors profiled out (Schur complement)."""
    row_counts, expected = _predict_counts(data, coefficients)
    factors = _fit_factors(data, expected)
    ad_factor = factors.ad * factors.category
    weighted = data.features.T * (row_counts * ad_factor[data.ad_index])
    ad_sums = np.array([np.bincount(data.ad_index, values, len(expected)) for values in weighted])
    ad_weight = factors.ad_variance / factors.ad
    information = weighted @ data.features - (ad_sums * ad_weight) @ ad_sums.T
    # The part of an ad's sums that its own factor does not absorb is evidence on its category's.
    shared_sums = ad_sums * (1 - ad_weight * ad_sums[0]) * np.sqrt(factors.category_variance)
    category_sums = np.array([np.bincount(data.category_index, values) for values in shared_sums])
    eigenvalues, eigenvectors = np.linalg.eigh(information - category_sums @ category_sums.T)
    return data.feature_totals - ad_sums.sum(axis=1), eigenvectors * eigenvalues.clip(0) @ eigenvectors.T


def _fit_factors(data: CountData, expected: Floats) -> Factors:
    """Alternate between the two levels, given each ad's `expected` count without them."""
    counts, category_index = data.counts, data.category_index
    category_factor, category_variance = np.ones(len(counts)), np.zeros(len(counts))
    variance = _estimate_variance(counts, expected)
    for _ in range(FACTOR_ITERATIONS if np.ptp(category_index) else 0):
        weight = 1 / (1 + variance * expected * category_factor)
        observed, predicted = (
            np.bincount(category_index, weight * values).astype(float) for values in (counts, expected)
        )
        shape = 1 / _estimate_variance(observed, predicted)
        category_factor = ((shape + observed) / (shape + predicted))[category_index]
        category_variance = 1 / (shape + observed)[category_index]
        variance = _estimate_variance(counts, expected * category_factor)
    shape = 1 / variance
    ad_factor = (shape + counts) / (shape + expected * category_factor)
    return Factors(ad_factor, category_factor, ad_factor / (shape + counts), category_variance)


def _estimate_variance(counts: Floats, expected: Floats) -> float:
    """Return the posterior mean of the variance of Gamma factors with mean 1, given negative binomial `counts`."""
    from scipy.special import gammaln, softmax

    groups = np.flatnonzero(expected > 0)
    groups = groups[:: math.ceil(len(groups) / MAX_VARIANCE_GROUPS)]
    counts, expected, shape = counts[groups], expected[groups], 1 / VARIANCE_GRID[:, None]
    values, frequencies = np.unique(counts, return_counts=True)
    log_likelihood = (gammaln(values + shape) - gammaln(shape) - values * np.log(shape)) @ frequencies
    log_likelihood -= ((counts + shape) * np.log1p(expected / shape)).sum(axis=1)
    return float(softmax(log_likelihood + VARIANCE_LOG_PRIOR) @ VARIANCE_GRID)


def _average_submodels(natural_mean: Floats, information: Floats, prior_precision: Floats) -> Floats:
    """Return the posterior mean over all subsets of nonzero coefficients, under a Gaussian likelihood.

    Each subset size is equally likely a priori (Scott and Berger, 2010).
    """
    from scipy.special import softmax

    size, means, log_weights = len(natural_mean), [], []
    for subset in map(np.flatnonzero, product((0, 1), repeat=size)):
        precision, mean = information[np.ix_(subset, subset)] + np.diag(prior_precision[subset]), np.zeros(size)
        mean[subset] = np.linalg.solve(precision, natural_mean[subset])
        log_determinant = np.linalg.slogdet(precision)[1] - np.log(prior_precision[subset]).sum()
        log_weights.append((mean @ natural_mean - log_determinant) / 2 - math.log(math.comb(size, len(subset))))
        means.append(mean)
    estimate: Floats = softmax(log_weights) @ np.array(means)
    return estimate
