"""Empirical Bayes click rates by placement, so that noise on few impressions does not dominate the ranking."""

import numpy as np
from scipy.special import betaincinv, betaln

from bidwright.analyses.context.metrics import compute_click_rate
from bidwright.analyses.kernels import Floats

PRIOR_CLICKS_GRID = np.geomspace(0.25, 256, 21)


def estimate_placement_rates(clicks: Floats, impressions: Floats) -> dict[str, Floats]:
    """Return posterior means and 95% intervals, under the beta prior of highest marginal likelihood."""
    rate, non_clicks = compute_click_rate(clicks, impressions), impressions - clicks
    priors = [(prior_clicks, prior_clicks * (1 - rate) / rate) for prior_clicks in PRIOR_CLICKS_GRID]
    log_likelihoods = [(betaln(a + clicks, b + non_clicks) - betaln(a, b)).sum() for a, b in priors]
    prior_clicks, prior_non_clicks = priors[np.argmax(log_likelihoods)]
    a, b = prior_clicks + clicks, prior_non_clicks + non_clicks
    return {"ctr": a / (a + b), "low": betaincinv(a, b, 0.025), "high": betaincinv(a, b, 0.975)}
