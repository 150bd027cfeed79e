"""Prediction intervals for tomorrow, which is modeled as one more sample of the window's days."""

from typing import NamedTuple

import numpy as np

from bidwright.analyses.bidding.problem import divide_or_default
from bidwright.analyses.kernels import Floats, Ints, Mask

FORECAST_LEVEL = 0.8
DAYS_PER_WEEK = 7
MIN_WEEKLY_PAIRS = 3


class PredictionInterval(NamedTuple):
    """A forecast at FORECAST_LEVEL. `low` and `high` are NaN for a series of fewer than two days."""

    expected: Floats
    low: Floats
    high: Floats


class TrafficForecast(NamedTuple):
    """`scale`, shape (day_count,), is tomorrow's traffic divided by that of each day of the window."""

    scale: Floats
    relative_error: float = 0.0


def forecast_traffic(auction_counts: Floats, window_indices: Ints) -> TrafficForecast:
    """Predict tomorrow's traffic as that of a week earlier, if that has been more accurate than the mean.

    Args:
        auction_counts: One count per day, for at least a week up to today. NaN for a missing or excluded day.
        window_indices: The indices of the window's days in `auction_counts`.
    """
    window_counts, predicted_count = auction_counts[window_indices], auction_counts[-DAYS_PER_WEEK]
    errors = np.log(auction_counts[DAYS_PER_WEEK:] / auction_counts[:-DAYS_PER_WEEK])
    errors = errors[np.isfinite(errors)]
    if len(errors) >= MIN_WEEKLY_PAIRS and np.isfinite(predicted_count):
        relative_error = float(np.sqrt(np.mean(errors**2)))
        if relative_error < np.log(window_counts).std():  # false if a count in the window is NaN
            return TrafficForecast(predicted_count / window_counts, relative_error)
    return TrafficForecast(np.ones(len(window_counts)))


def predict_next_day(
    expected: Floats, daily_values: Floats, is_observed: Mask, relative_error: Floats | float = 0.0
) -> PredictionInterval:
    """Return Student's prediction interval, `expected ± t * s * sqrt(1 + 1/n)`.

    Args:
        expected: The point forecasts, shape (series_count,).
        daily_values: The values on the window's days, shape (series_count, day_count).
        is_observed: Which of `daily_values` to use.
        relative_error: An additional standard error, as a fraction of `expected`.
    """
    from scipy.special import stdtrit

    day_count = is_observed.sum(axis=1).astype(float)
    mean = divide_or_default((daily_values * is_observed).sum(axis=1), day_count)
    deviations = np.where(is_observed, daily_values - mean[:, None], 0)
    variance = divide_or_default((deviations**2).sum(axis=1), day_count - 1)
    variance *= 1 + divide_or_default(np.ones_like(day_count), day_count)
    t_quantile = stdtrit(np.maximum(day_count - 1, 1), (1 + FORECAST_LEVEL) / 2)
    margin = t_quantile * np.sqrt(variance + (relative_error * expected) ** 2)
    return PredictionInterval(expected, expected - margin, expected + margin)


def forecast_campaigns(
    means: Floats,
    daily_totals: Floats,
    daily_budget: Floats,
    traffic: TrafficForecast,
    calibration_errors: Floats | float = 0.0,
) -> tuple[PredictionInterval, PredictionInterval]:
    """Forecast each campaign's cost and GMV. Each day is scaled by `traffic`, and capped at the budget.

    Args:
        means: The plan's mean daily cost and GMV, shape (2, campaign_count).
        daily_totals: Cost and GMV by day, oldest first, shape (2, campaign_count, day_count). Days before a
            campaign's first win are ignored.
        daily_budget: Shape (campaign_count,), infinite for a campaign without a budget.
        calibration_errors: The relative standard errors of `means`.
    """
    has_wins = (daily_totals[0] > 0) | (daily_totals[1] > 0)
    is_observed = np.logical_or.accumulate(has_wins, axis=1) | ~has_wins.any(axis=1, keepdims=True)
    budget = np.broadcast_to(daily_budget[:, None], has_wins.shape)
    scaled = daily_totals * np.minimum(divide_or_default(budget, daily_totals[0], np.inf), traffic.scale)
    expected = means * divide_or_default(scaled.sum(axis=2), daily_totals.sum(axis=2), 1.0)
    errors = np.broadcast_to(np.hypot(traffic.relative_error, calibration_errors), means.shape)
    cost = predict_next_day(expected[0], scaled[0], is_observed, errors[0])
    gmv = predict_next_day(expected[1], scaled[1], is_observed, errors[1])
    return PredictionInterval(*np.clip(cost, 0, daily_budget)), PredictionInterval(*np.maximum(gmv, 0))


def forecast_gain(
    mean_gain: float, daily_gmv: Floats, daily_base_gmv: Floats, calibration_error: float = 0.0
) -> tuple[float, float]:
    """Return the interval of tomorrow's GMV gain over keyword bids. Traffic cancels in each day's ratio.

    `calibration_error` is the relative standard error of `1 + mean_gain`.
    """
    ratios, mean_ratio = divide_or_default(daily_gmv, daily_base_gmv)[None], np.array([1 + mean_gain])
    _, low, high = predict_next_day(mean_ratio, np.nan_to_num(ratios), np.isfinite(ratios), calibration_error)
    return float(low[0] - 1), float(high[0] - 1)
