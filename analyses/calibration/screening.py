"""Screening of logged outcomes, so that a tracking fault or a wrong unit cannot steer a calibration."""

import numpy as np

from bidwright.analyses.calibration.features import shrink_means
from bidwright.analyses.kernels import Floats, Ints, Mask

MAX_RATE_RATIO, SIGNIFICANCE = 1.5, 1e-4  # a day's count is anomalous if it is beyond both
MAX_DAILY_VALUE_RATIO = 3  # between a day's median order value and the usual one
MAX_VALUE_RATIO = 10  # between an order value and the median, and between the median and 1
PRIOR_ORDER_COUNT = 5  # the mean order value includes this many pseudo-orders at `item_price`


def find_anomalous_counts(counts: Floats, exposure: Floats) -> Mask:
    """Return the days whose Poisson `counts` do not fit the median rate per `exposure` of the days with any."""
    from scipy.special import gammainc, gammaincc

    has_events = (counts > 0) & (exposure > 0)
    if not has_events.any():
        return np.zeros(len(counts), bool)
    expected = exposure * np.quantile(counts[has_events] / exposure[has_events], 0.5, method="lower")
    is_low = (counts * MAX_RATE_RATIO < expected) & (gammaincc(counts + 1, expected) < SIGNIFICANCE)
    is_high = (counts > MAX_RATE_RATIO * expected) & (gammainc(counts, expected) < SIGNIFICANCE)
    # Consecutive days without events are also tested together: by the chance that all events fall on other days.
    run_index = has_events.cumsum()
    run_share = np.bincount(run_index, exposure * ~has_events)[run_index] / exposure.sum()
    is_outage = ~has_events & ((1 - run_share) ** counts.sum() < SIGNIFICANCE)
    is_anomalous: Mask = is_low | is_high | is_outage
    return is_anomalous


def fit_order_values(ratios_by_day: list[Floats], ads_by_day: list[Ints], ad_count: int) -> tuple[float, Floats] | None:
    """Return the mean of `sale / item_price` over all orders, and each ad's, shrunk toward it.

    Days in another unit and extreme orders are ignored. Returns None if `sale` is mostly in another unit.
    """
    days = [(ratios, ads) for ratios, ads in zip(ratios_by_day, ads_by_day, strict=True) if len(ratios)]
    medians = np.array([np.quantile(ratios, 0.5, method="lower") for ratios, _ in days])
    is_plausible = _is_within_factor(medians, MAX_VALUE_RATIO)
    if 2 * is_plausible.sum() < max(len(days), 1):
        return None
    usual = np.quantile(medians[is_plausible], 0.5, method="lower")
    kept_days = [days[index] for index in np.flatnonzero(_is_within_factor(medians / usual, MAX_DAILY_VALUE_RATIO))]
    ratios, ad_index = map(np.concatenate, zip(*kept_days, strict=True))
    is_kept = ratios <= MAX_VALUE_RATIO * usual
    ratios, ad_index = ratios[is_kept], ad_index[is_kept]
    mean = (ratios.sum() + PRIOR_ORDER_COUNT) / (len(ratios) + PRIOR_ORDER_COUNT)
    deviations = ratios / ratios.mean() - 1
    sums, counts = (np.bincount(ad_index, weights, ad_count).astype(float) for weights in (deviations, None))
    return float(mean), mean * (1 + shrink_means(sums, counts, deviations @ deviations))


def _is_within_factor(ratios: Floats, factor: float) -> Mask:
    return (ratios >= 1 / factor) & (ratios <= factor)
