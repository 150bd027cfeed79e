"""The distribution of the lag from a click to its sale, in calendar days, fitted to right-truncated counts.

The sales of one click day are multinomial over the lags that have been observable, given their total, so the
fit does not depend on each day's traffic or conversion rate. Each lag has its own parameter. These are shrunk
toward a same-day spike with a gamma-shaped tail, which extrapolates the lags that no click has reached yet.
"""

from dataclasses import dataclass

import numpy as np

from bidwright.analyses.evaluation.comparison import CONFIDENCE_LEVEL
from bidwright.analyses.kernels import Floats, Ints, Mask

MAX_LAG_DAYS = 30  # the attribution window: a later sale is not counted
LAGS = np.arange(MAX_LAG_DAYS + 1)
SAMPLE_COUNT = 1000
MIN_OUTAGE_SALES = 5  # a Poisson count with this mean is zero less than 1% of the time

# The terms of a lag's log probability: the spike, exponential decay, power-law decay, and its own deviation.
_DESIGN = np.column_stack([LAGS == 0, -LAGS, -np.log(np.maximum(LAGS, 1)), np.eye(len(LAGS))])
_SHAPE_COUNT = 3
_PRIOR_MEAN, _PRIOR_SCALE = np.array([1.5, 0.15, 0.5]), np.array([2.0, 0.2, 0.7])
_LOWER_BOUNDS = np.array([-np.inf, 0, 0, *[-np.inf] * len(LAGS)])  # an extrapolated tail must not rise
# A deviation has a smoothed Laplace prior, so any shape is fitted to within about _DEVIATION_RATE sales a lag.
_DEVIATION_RATE, _DEVIATION_SMOOTHING = 3.0, 0.05


@dataclass(frozen=True)
class LagDistribution:
    """The share of sales that arrive up to each of LAGS.

    Attributes:
        cumulative_shares: The estimate, shape (lag_count,).
        samples: Draws from its posterior, shape (SAMPLE_COUNT, lag_count).
    """

    cumulative_shares: Floats
    samples: Floats

    def get_maturity(self, max_lags: Ints) -> Floats:
        """Return the share of sales that arrive up to each of `max_lags`, in which -1 gives 0."""
        return np.append(self.cumulative_shares, 0.0)[max_lags]

    def compute_log_error(self, max_lags: Ints) -> float:
        """Return the standard error of the log of the mean of `get_maturity(max_lags)`."""
        counts = np.bincount(max_lags[max_lags >= 0], minlength=len(LAGS))
        return float(np.log(self.samples @ counts).std()) if counts.any() else 0.0

    def build_rows(self) -> list[dict[str, str | float]]:
        """Return rows of `quantity`, `estimate`, `low` and `high` that summarize the distribution."""
        shares = np.vstack([self.cumulative_shares, self.samples])
        quantities = {
            "same_day_share": shares[:, 0],
            "share_by_next_day": shares[:, 1],
            "share_within_7_days": shares[:, 7],
            "mean_lag_days": (1 - shares).sum(axis=1),
        }
        rows: list[dict[str, str | float]] = []
        for name, values in quantities.items():
            low, high = np.quantile(values[1:], [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
            estimate = float(values[0])
            low, high = min(float(low), estimate), max(float(high), estimate)
            rows.append({"quantity": name, "estimate": estimate, "low": low, "high": high})
        return rows


def find_outages(is_stored: Mask, sale_counts: Ints) -> Mask:
    """Return the days on which the feed was down, from arrays of shape (day_count,).

    A run of days that are not stored is an outage, unless sales are so rare that it may have had none.
    """
    stored_indices, is_outage = np.flatnonzero(is_stored), ~is_stored
    if not sale_counts.any():
        return is_outage
    daily_rate = sale_counts.sum() / (np.ptp(stored_indices) + 1)
    run_index = np.cumsum(is_stored)
    run_lengths = np.bincount(run_index, is_outage)[run_index]
    return is_outage & (run_lengths * daily_rate >= MIN_OUTAGE_SALES)


def compute_max_lags(is_reported: Mask) -> Ints:
    """Return the longest observed lag of each click day, or -1 if that day itself is not reported.

    Observation ends at the first unreported day, because the file after a gap may or may not make up for it.
    """
    days, end_indices = np.arange(len(is_reported)), np.flatnonzero(np.append(~is_reported, True))
    return np.minimum(end_indices[np.searchsorted(end_indices, days)] - days - 1, MAX_LAG_DAYS)


def fit_lag(lags: Ints, max_lags: Ints) -> LagDistribution:
    """Fit the distribution to each sale's lag and the longest lag at which it would have been observed."""
    from scipy.optimize import Bounds, minimize
    from scipy.special import softmax
    from threadpoolctl import threadpool_limits

    lag_counts, cohort_counts = (np.bincount(values, minlength=len(LAGS)) for values in (lags, max_lags))

    def compute_cohort_shares(parameters: Floats) -> tuple[Floats, float]:
        logits = _DESIGN @ parameters
        log_totals = np.logaddexp.accumulate(logits)
        shares = np.tril(np.exp(np.minimum(logits - log_totals[:, None], 0)))
        return shares, lag_counts @ logits - cohort_counts @ log_totals

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        shares, log_likelihood = compute_cohort_shares(parameters)
        scores, deviations = (parameters[:_SHAPE_COUNT] - _PRIOR_MEAN) / _PRIOR_SCALE, parameters[_SHAPE_COUNT:]
        magnitudes = np.hypot(deviations, _DEVIATION_SMOOTHING)
        loss = scores @ scores / 2 + _DEVIATION_RATE * magnitudes.sum() - log_likelihood
        prior_gradient = np.concatenate([scores / _PRIOR_SCALE, _DEVIATION_RATE * deviations / magnitudes])
        return loss, prior_gradient + (cohort_counts @ shares - lag_counts) @ _DESIGN

    start, options = np.append(_PRIOR_MEAN, np.zeros(len(LAGS))), {"ftol": 1e-13, "maxcor": 30}
    with threadpool_limits(1):  # waking BLAS threads costs far more than these small products
        bounds = Bounds(_LOWER_BOUNDS)
        mode = minimize(compute_loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options).x

    # The Laplace approximation, with each deviation's prior replaced by the normal that is tangent to it.
    shares, _ = compute_cohort_shares(mode)
    information = np.diag(cohort_counts @ shares) - shares.T * cohort_counts @ shares
    deviation_precision = _DEVIATION_RATE / np.hypot(mode[_SHAPE_COUNT:], _DEVIATION_SMOOTHING)
    precision = _DESIGN.T @ information @ _DESIGN + np.diag(np.append(_PRIOR_SCALE**-2, deviation_precision))
    noise = np.random.default_rng(0).standard_normal((len(mode), SAMPLE_COUNT))
    samples = mode + np.linalg.solve(np.linalg.cholesky(precision).T, noise).T
    logits = np.vstack([mode, samples]) @ _DESIGN.T
    # Draws ignore the bounds, so their extrapolated tails are kept from rising here.
    last_lag = max(max_lags.max(initial=0), 1)
    logits[1:, last_lag:] = np.minimum.accumulate(logits[1:, last_lag:], axis=1)
    cumulative_shares = np.minimum(softmax(logits, axis=1).cumsum(axis=1), 1)
    return LagDistribution(cumulative_shares[0], cumulative_shares[1:])
