"""The value level of a day, and the forecast of tomorrow's.

A take rate's bid is proportional to `pcvr * item_price`, so spend follows the level of that product: across a model
release, a promotion, a weekday or a trend. Each day of the window is therefore replayed at tomorrow's level.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

DAYS_PER_WEEK = 7
HISTORY_DAYS = 4 * DAYS_PER_WEEK + 1  # four changes for each weekday
MIN_CHANGE = 0.02  # a smaller change of log level is not worth correcting
MIN_CHANGE_COUNT = 5  # the fewest daily changes from which noise and trend are estimated
SIGNIFICANCE = 2.5  # in standard deviations
MAD_TO_DEVIATION = 1.4826
MAX_WEEKLY_ERROR_RATIO = 0.8  # the weekly pattern must predict this much better than the trend alone
TRIMMED_SHARE = 0.1
MAX_SELECTION_BIAS = 2  # the factor by which truncation can raise the logged value level


def estimate_log_change(earlier_values: Values, later_values: Values, weights: Values) -> float:
    """Return the change of log level between two days, from the mean value of each ad on both; NaN if unknown.

    Comparing each ad with itself means that ads that start or stop do not move the level, and winsorizing means that
    a few repriced ads do not.
    """
    is_usable = (earlier_values > 0) & (later_values > 0) & (weights > 0)
    if not is_usable.any():
        return np.nan
    changes, weights = np.log(later_values[is_usable] / earlier_values[is_usable]), weights[is_usable]
    bounds = np.quantile(changes, [TRIMMED_SHARE, 1 - TRIMMED_SHARE], weights=weights, method="inverted_cdf")
    return float(np.average(changes.clip(*bounds), weights=weights))


def remove_selection_bias(log_levels: Values, is_planned: NDArray[np.bool_]) -> Values:
    """Return the `log_levels` of a truncated log as keyword bids would have logged them.

    Take rates select rows with a higher value, which raises the level of the days where `is_planned`. That step is
    measured at each switch over several spans of days, so that an unusual day next to a switch does not set it.
    """
    switch_indices = np.flatnonzero(np.diff(is_planned)) + 1
    steps = [
        (np.median(later[:day_count]) - np.median(earlier[-day_count:])) * (1 if is_planned[index] else -1)
        for index, (earlier, later) in zip(switch_indices, pairwise(np.split(log_levels, switch_indices)), strict=True)
        for day_count in range(1, DAYS_PER_WEEK + 1)
    ]
    bias = float(np.clip(np.median(steps), 0, np.log(MAX_SELECTION_BIAS))) if steps else 0.0
    return log_levels - bias * is_planned


def forecast_value_scales(log_levels: Values, window_indices: NDArray[np.intp], sampling_error: float) -> Values:
    """Return the factor that brings each window day to tomorrow's level. All are 1 if none differs significantly.

    Args:
        log_levels: The log level of consecutive days that end today, with NaN for a day without a usable log.
        window_indices: The indices in `log_levels` of the window's days, none of which is NaN.
        sampling_error: The standard error of one day's log level, due to its finite number of auctions.
    """
    expected_levels, noise = _fit_calendar(log_levels)
    threshold = max(MIN_CHANGE, SIGNIFICANCE * max(noise, sampling_error))
    residuals = (log_levels - expected_levels[:-1])[~np.isnan(log_levels)]
    # A rise applies at once and a drop only once it has lasted two days: a forecast that is too low overspends.
    residual = max(residuals[-1], np.median(residuals[-3:]) if len(residuals) > 2 else residuals[0])
    recent_residuals = residuals[-DAYS_PER_WEEK:]
    forecast = expected_levels[-1] + recent_residuals[np.abs(recent_residuals - residual) <= threshold].mean()
    log_scales = forecast - log_levels[window_indices]
    return np.exp(log_scales) if np.abs(log_scales).max() > threshold else np.ones(len(window_indices))


def _fit_calendar(log_levels: Values) -> tuple[Values, float]:
    """Return the levels that the trend and the weekdays explain, for each day and tomorrow, and the remaining noise.

    Both are medians of day-to-day changes, which a lasting step or a single promotion does not move.
    """
    changes = np.diff(log_levels)
    known_changes = changes[~np.isnan(changes)]
    if len(known_changes) < MIN_CHANGE_COUNT:
        return np.zeros(len(log_levels) + 1), 0.0
    median_change = float(np.median(known_changes))
    noise = MAD_TO_DEVIATION * float(np.median(np.abs(known_changes - median_change)))
    weekday_changes = np.full(DAYS_PER_WEEK, median_change if _is_trend(known_changes) else 0.0)

    weekly_errors = np.abs(changes[DAYS_PER_WEEK:] - changes[:-DAYS_PER_WEEK])
    weekly_errors = weekly_errors[~np.isnan(weekly_errors)]
    trend_error = np.abs(known_changes - median_change).mean()
    if len(weekly_errors) >= DAYS_PER_WEEK - 1 and weekly_errors.mean() < MAX_WEEKLY_ERROR_RATIO * trend_error:
        for weekday in range(DAYS_PER_WEEK):
            samples = changes[weekday::DAYS_PER_WEEK]
            samples = samples[~np.isnan(samples)]
            # With an even count, the trend breaks the tie between a usual week and one with a promotion.
            weekday_changes[weekday] = np.median(samples if len(samples) % 2 else np.append(samples, median_change))
        noise = MAD_TO_DEVIATION * float(np.median(weekly_errors)) / np.sqrt(2)
    return np.append(0.0, np.resize(weekday_changes, len(log_levels)).cumsum()), noise / np.sqrt(2)


def _is_trend(changes: Values) -> bool:
    """Return whether the daily changes lean one way by more than chance: a sign test."""
    return bool(abs(np.sign(changes).sum()) > 2 * np.sqrt(len(changes)))
