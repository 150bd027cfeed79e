"""Paired comparison of two strategies on the same auctions, with a confidence interval for the change."""

from collections.abc import Callable, Iterable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from bidwright.analyses.bidding.problem import divide_or_default
from bidwright.analyses.kernels import Floats
from bidwright.analyses.replay.auction import CLICKS, CONVERSIONS, COST, GMV

BLOCKS_PER_DAY = 200  # a block is a range of consecutive auctions
CONFIDENCE_LEVEL = 0.95
MIN_BLOCKS = 5

# Maps totals of shape (sample_count, ..., measure_count) to named metrics of shape (sample_count,).
MetricFunction = Callable[[Floats], dict[str, Floats]]


class Comparison(NamedTuple):
    """`change` is `value / baseline_value - 1`, with the interval `low` to `high`. NaN means unknown."""

    value: float
    baseline_value: float
    change: float
    low: float
    high: float


def compute_metrics(totals: Floats) -> dict[str, Floats]:
    """Return cost, GMV, ROI, conversion rate and price per click, from totals whose last axis is MEASURES."""
    clicks, conversions, cost, gmv = (totals[..., measure] for measure in (CLICKS, CONVERSIONS, COST, GMV))
    return {
        "cost": cost,
        "gmv": gmv,
        "roi": divide_or_default(gmv, cost),
        "cvr": divide_or_default(conversions, clicks),
        "ppc": divide_or_default(cost, clicks),
    }


def compare_totals(metric_function: MetricFunction, totals: Floats, baseline: Floats) -> dict[str, Comparison]:
    """Compare each metric of `totals` with that of `baseline`, both of shape (block_count, ..., measure_count).

    The interval is a delete-one-block jackknife of the log ratio (Kunsch, 1989). The same block is deleted
    from both strategies, so time-of-day effects cancel.
    """
    is_nonempty = np.logical_or(totals, baseline).reshape(len(totals), -1).any(axis=1)
    metrics = metric_function(_build_jackknife_samples(totals[is_nonempty]))
    baseline_metrics = metric_function(_build_jackknife_samples(baseline[is_nonempty]))
    return {name: _estimate_change(metrics[name], baseline_metrics[name]) for name in metrics}


def build_comparison_columns(metric_function: MetricFunction, strategy_totals: Floats) -> dict[str, Floats]:
    """Compare each strategy with the first, from totals of shape (strategy_count, block_count, measure_count).

    Each metric gives the columns `NAME`, `NAME_change`, `NAME_low` and `NAME_high`, with a row per strategy.
    """
    rows = [compare_totals(metric_function, totals, strategy_totals[0]) for totals in strategy_totals]
    columns: dict[str, Floats] = {}
    for name in rows[0]:
        value, _, change, low, high = np.array([row[name] for row in rows]).T
        columns |= {name: value, f"{name}_change": change, f"{name}_low": low, f"{name}_high": high}
    return columns


def widen_intervals(columns: dict[str, Floats], names: Iterable[str], log_errors: Floats) -> dict[str, Floats]:
    """Return `columns` with independent standard errors, one for each strategy, added to the metrics `names`."""
    columns, quantile = dict(columns), NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2)
    for name in names:
        ratio = 1 + columns[f"{name}_change"]
        margin = np.exp(np.hypot(np.log(divide_or_default(1 + columns[f"{name}_high"], ratio)), quantile * log_errors))
        columns |= {f"{name}_low": ratio / margin - 1, f"{name}_high": ratio * margin - 1}
    return columns


def _build_jackknife_samples(block_totals: Floats) -> Floats:
    """Return the sum of all blocks, followed by the sum without each block in turn."""
    total = block_totals.sum(axis=0, keepdims=True)
    return np.concatenate([total, total - block_totals])


def _estimate_change(samples: Floats, baseline_samples: Floats) -> Comparison:
    from scipy.special import stdtrit

    ratios, block_count, margin = divide_or_default(samples, baseline_samples), len(samples) - 1, np.nan
    # A ratio is 0 or NaN if one block contains a strategy's whole total, such as its only sale.
    if block_count >= MIN_BLOCKS and (ratios > 0).all():
        standard_error = np.sqrt((block_count - 1) * np.var(np.log(ratios[1:])))
        margin = np.exp(stdtrit(block_count - 1, (1 + CONFIDENCE_LEVEL) / 2) * standard_error)
    ratio = ratios[0]
    return Comparison(samples[0], baseline_samples[0], ratio - 1, ratio / margin - 1, ratio * margin - 1)
