"""Prediction metrics for weighted binomial rows. Intervals are 95%, and treat rows as independent."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from bidwright.analyses.kernels import Floats, Mask

Z_95 = 1.96
CALIBRATION_BIN_COUNT = 10


@dataclass(frozen=True)
class Estimate:
    """A value with its standard error."""

    value: float
    standard_error: float

    @staticmethod
    def from_ratio(numerators: Floats, denominators: Floats) -> "Estimate":
        """Estimate `sum(numerators) / sum(denominators)`, with a delta-method standard error."""
        value, influences = _compute_ratio(numerators, denominators)
        return Estimate(value, _compute_standard_error(influences))

    def to_columns(self, name: str, minimum: float = -np.inf, maximum: float = np.inf) -> dict[str, float]:
        """Return the value as `name`, and its clipped interval as `name_low` and `name_high`."""
        margin = Z_95 * self.standard_error
        low, high = np.clip([self.value - margin, self.value + margin], minimum, maximum)
        return {name: self.value, f"{name}_low": float(low), f"{name}_high": float(high)}


def compute_click_rate(clicks: Floats, impressions: Floats) -> float:
    """Return the overall click rate, kept half a click away from 0 and 1."""
    return float(np.clip(clicks.sum(), 0.5, max(impressions.sum() - 0.5, 0.5)) / max(impressions.sum(), 1))


def compute_log_losses(logits: Floats, clicks: Floats, impressions: Floats) -> Floats:
    """Return each row's log loss, summed over its impressions."""
    return impressions * (np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))) - clicks * logits


def compute_dispersion(rates: Floats, clicks: Floats, impressions: Floats) -> float:
    """Return the ratio of residual variance to binomial variance, at least 1. Sampling weights raise it."""
    squared_error = ((clicks - impressions * rates) ** 2).sum()
    return max(float(squared_error / (impressions @ (rates * (1 - rates)))), 1.0)


def estimate_auc(scores: Floats, clicks: Floats, impressions: Floats) -> Estimate:
    """Estimate the area under the ROC curve, with DeLong's standard error. Ties count half."""
    non_clicks = impressions - clicks
    if not (clicks.sum() and non_clicks.sum()):
        return Estimate(np.nan, np.nan)
    ranks = np.unique(scores, return_inverse=True)[1]
    positive, negative = (np.bincount(ranks, counts) / counts.sum() for counts in (clicks, non_clicks))
    value, positive_influences = _compute_ratio(clicks * (negative.cumsum() - negative / 2)[ranks], clicks)
    share_above = (1 - positive.cumsum() + positive / 2)[ranks]
    _, negative_influences = _compute_ratio(non_clicks * share_above, non_clicks)
    return Estimate(value, _compute_standard_error(positive_influences + negative_influences))


def estimate_balanced_accuracy(predicts_click: Mask, clicks: Floats, impressions: Floats) -> Estimate:
    """Estimate the mean of recall and specificity, which is the accuracy on a balanced test set."""
    non_clicks = impressions - clicks
    recall, positive_influences = _compute_ratio(clicks * predicts_click, clicks)
    specificity, negative_influences = _compute_ratio(non_clicks * ~predicts_click, non_clicks)
    standard_error = _compute_standard_error(positive_influences + negative_influences) / 2
    return Estimate((recall + specificity) / 2, standard_error)


def compute_calibration(rates: Floats, clicks: Floats, impressions: Floats) -> list[dict[str, float]]:
    """Return the predicted and observed click rates in bins of `rates` with equal impression counts."""
    levels = np.arange(1, CALIBRATION_BIN_COUNT) / CALIBRATION_BIN_COUNT
    bins = np.searchsorted(np.quantile(rates, levels, weights=impressions, method="inverted_cdf"), rates)
    return [
        {
            "share": impressions[is_in_bin].sum() / impressions.sum(),
            "predicted": np.average(rates[is_in_bin], weights=impressions[is_in_bin]),
            **Estimate.from_ratio(clicks[is_in_bin], impressions[is_in_bin]).to_columns("observed", 0, 1),
        }
        for is_in_bin in (bins == bin_index for bin_index in np.unique(bins))
    ]


def fit_platt_scaling(
    scores: Floats, clicks: Floats, impressions: Floats, mean_rate: float, slope_prior: tuple[float, float]
) -> tuple[float, float]:
    """Return the slope and intercept that map `scores` to logits.

    Args:
        mean_rate: The mean prediction that fixes the intercept, since one period's rate is a poor forecast.
        slope_prior: The mean and standard deviation of the slope's normal prior.
    """
    from scipy.optimize import brentq, minimize_scalar

    def solve_intercept(slope: float, rate: float) -> float:
        bound = abs(logit(rate)) + slope * np.abs(scores).max() + 1
        return brentq(lambda x: np.average(expit(slope * scores + x), weights=impressions) - rate, -bound, bound)

    def compute_logits(slope: float) -> Floats:
        return slope * scores + solve_intercept(slope, compute_click_rate(clicks, impressions))

    prior_mean, prior_std = slope_prior
    dispersion = compute_dispersion(expit(compute_logits(prior_mean)), clicks, impressions)

    def compute_objective(slope: float) -> float:
        loss = compute_log_losses(compute_logits(slope), clicks, impressions).sum()
        return loss / dispersion + ((slope - prior_mean) / prior_std) ** 2 / 2

    bounds = (0, prior_mean + 5 * prior_std)
    slope = float(minimize_scalar(compute_objective, bounds=bounds, options={"xatol": 1e-3}).x)
    return slope, float(solve_intercept(slope, mean_rate))


def _compute_ratio(numerators: Floats, denominators: Floats) -> tuple[float, Floats]:
    """Return the ratio of the sums, and each row's influence on it."""
    total = denominators.sum() or np.nan
    value = float(numerators.sum() / total)
    return value, (numerators - value * denominators) / total


def _compute_standard_error(influences: Floats) -> float:
    return float(np.sqrt((influences**2).sum())) if len(influences) > 1 else np.nan
