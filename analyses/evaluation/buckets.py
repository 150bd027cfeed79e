"""The logged outcomes of each bucket (arm) of an A/B test."""

from collections.abc import Sequence

import numpy as np

from bidwright.analyses.bidding.problem import divide_or_default
from bidwright.analyses.evaluation.comparison import BLOCKS_PER_DAY, build_comparison_columns, compute_metrics
from bidwright.analyses.kernels import Floats, Ints, Mask
from bidwright.analyses.replay.auction import CLICKS, CONVERSIONS, COST, GMV, IMPRESSIONS, MEASURES, Auctions

CONTROL_BUCKET = "control"
# A bucket's totals have the columns of MEASURES, and then these two.
AUCTIONS, KEYWORD_BID_AUCTIONS = len(MEASURES), len(MEASURES) + 1
BUCKET_MEASURE_COUNT = len(MEASURES) + 2


def sum_logged_outcomes(
    auctions: Auctions,
    group_index: Ints,
    group_count: int,
    is_shown: Mask,
    is_clicked: Mask,
    paid: Floats | None,
    sale: Floats | None,
) -> Floats:
    """Return totals by group, shape (group_count, BUCKET_MEASURE_COUNT), from arrays of shape (row_count,).

    `paid` or `sale` is None if it is not logged. An auction whose rows are in several groups is divided among
    them, so a test may split ads instead of auctions.
    """
    auction_sizes, click_rows = np.diff(auctions.starts), np.flatnonzero(is_clicked & is_shown)
    row_weight = np.repeat(1 / auction_sizes, auction_sizes)
    is_keyword_bid = auctions.bid == auctions.keyword_bid
    totals = np.zeros((group_count, BUCKET_MEASURE_COUNT))
    totals[:, AUCTIONS] = np.bincount(group_index, row_weight, group_count)
    totals[:, KEYWORD_BID_AUCTIONS] = np.bincount(group_index, row_weight * is_keyword_bid, group_count)
    totals[:, IMPRESSIONS] = np.bincount(group_index[is_shown], minlength=group_count)
    totals[:, CLICKS] = np.bincount(group_index[click_rows], minlength=group_count)
    if paid is not None:
        totals[:, COST] = np.bincount(group_index[click_rows], paid[click_rows], group_count)
    if sale is not None:
        sale_rows = np.flatnonzero(is_shown & (sale > 0))
        totals[:, CONVERSIONS] = np.bincount(group_index[sale_rows], minlength=group_count)
        totals[:, GMV] = np.bincount(group_index[sale_rows], sale[sale_rows], group_count)
    return totals


def project_final_sales(totals: Floats, group_index: Ints, sale: Floats, maturity: float) -> Floats:
    """Return `totals` with each group's sales replaced by their expected final value.

    `group_index` and `sale` have shape (click_count,), and `maturity` is the share of sales that has arrived.
    """
    totals = totals.copy()
    totals[:, CONVERSIONS] = np.bincount(group_index, sale > 0, len(totals)) / maturity
    totals[:, GMV] = np.bincount(group_index, sale, len(totals)) / maturity
    return totals


def build_ab_test_columns(
    bucket_names: Sequence[str], totals: Floats, *, has_paid: bool, has_sale: bool, maturity: float = 1.0
) -> dict[str, Floats]:
    """Return the columns of the `ab_test` table, from `sum_logged_outcomes` by bucket and then by block.

    The first row is the control: the bucket of that name, or else the one that most often bids keyword_bid.
    If the sales in `totals` are projected with `maturity`, the column `conversions` counts those that have arrived.
    """
    totals = totals.reshape(len(bucket_names), BLOCKS_PER_DAY, BUCKET_MEASURE_COUNT)
    sums = totals.sum(axis=1)
    keyword_bid_share = divide_or_default(sums[:, KEYWORD_BID_AUCTIONS], sums[:, AUCTIONS], 0.0).round(6)
    indices = range(len(bucket_names))
    control_index = max(
        indices, key=lambda index: (bucket_names[index].casefold() == CONTROL_BUCKET, keyword_bid_share[index])
    )
    order = [control_index, *(index for index in indices if index != control_index)]
    nan_if_unlogged = np.zeros(BUCKET_MEASURE_COUNT)
    nan_if_unlogged[COST] = 0 if has_paid else np.nan
    nan_if_unlogged[[CONVERSIONS, GMV]] = 0 if has_sale else np.nan
    sums = sums[order] + nan_if_unlogged

    def compute_metrics_per_auction(amounts: Floats) -> dict[str, Floats]:
        return compute_metrics(divide_or_default(amounts + nan_if_unlogged, amounts[:, [AUCTIONS]]))

    return {
        "bucket": np.array(bucket_names, object)[order],
        "auctions": sums[:, AUCTIONS].round(3),
        "impressions": sums[:, IMPRESSIONS].astype(np.int64),
        "clicks": sums[:, CLICKS].astype(np.int64),
        "conversions": (sums[:, CONVERSIONS] * maturity).round(),
        # The changes are per auction, but the metrics themselves are totals.
        **build_comparison_columns(compute_metrics_per_auction, totals[order]) | compute_metrics(sums),
    }
