"""Truncated logs, which keep only each auction's top candidates, so that the live bids select the rows.

A replay of keyword bids on such rows lacks the candidates that only keyword bids would rank high. The baseline is
therefore measured on an anchor: traffic that did bid its keyword bids.
"""

import numpy as np

from bidwright.analyses.bidding.problem import MIN_WINNER_SHARE, divide_or_default
from bidwright.analyses.kernels import Floats, Ints, Mask
from bidwright.analyses.replay.auction import IMPRESSIONS, Auctions

MIN_AUCTION_COUNT = 200  # at the candidate limit; a mean gap then has a standard error of about 7%
MIN_SHARE_AT_LIMIT = 0.2
# In complete auctions the lowest two log scores are about as far apart as the highest two, and at least a quarter
# further than the next pair. Truncation cuts off the lower tail, which gives about 0.5 and at most 1.1.
MAX_GAP_RATIO_TO_TOP, MAX_GAP_RATIO_TO_NEXT = 0.75, 1.15
MIN_CONTROL_AUCTION_COUNT = 20


def find_candidate_limit(auctions: Auctions, slot_count: int) -> int | None:
    """Return the number of top candidates to which `auctions` are cut, or None if they appear complete."""
    sizes = np.diff(auctions.starts)
    size_counts, limit = np.bincount(sizes), int(sizes.max())
    if size_counts[limit] < max(MIN_SHARE_AT_LIMIT * len(sizes), size_counts[limit - 1]):
        return None
    rows = auctions.starts[:-1][sizes == limit, None] + np.arange(limit)
    scores = np.sort(auctions.bid[rows] * auctions.pctr[rows], axis=1)
    scores = scores[scores[:, 0] > 0]
    if len(scores) < MIN_AUCTION_COUNT:
        return None
    if limit == 1:  # with a complete log of bid requests, some bids are below the market price
        has_won = (auctions.market_price > 0) & (auctions.bid * auctions.pctr >= auctions.market_price)
        return limit if has_won.mean() >= MIN_WINNER_SHARE else None
    if limit == 2:  # one gap has no shape, but a winner and its runner-up is the usual form of a truncated log
        return limit if slot_count == 1 else None
    gaps = np.diff(np.log(scores), axis=1).mean(axis=0)
    return limit if gaps[0] < min(MAX_GAP_RATIO_TO_TOP * gaps[-1], MAX_GAP_RATIO_TO_NEXT * gaps[1]) else None


def find_control_buckets(auctions: Auctions, bucket_index: Ints) -> list[int]:
    """Return the buckets in whose auctions every candidate bids its keyword bid. `bucket_index` is by row."""
    starts = auctions.starts[:-1]
    has_other_bids = np.logical_or.reduceat(auctions.bid != auctions.keyword_bid, starts)
    auction_counts, other_counts = np.bincount(bucket_index[starts]), np.bincount(bucket_index[starts], has_other_bids)
    return np.flatnonzero((auction_counts >= MIN_CONTROL_AUCTION_COUNT) & (other_counts == 0)).tolist()


def estimate_baseline(replayed: Floats, anchored: Floats, anchor_day_counts: Floats, is_comparable: Mask) -> Floats:
    """Return each ad's daily totals on keyword bids, shape (ad_count, measure_count).

    The market's totals are the anchor's. An ad with few wins there is shrunk toward its replayed totals times the
    market's correction, by a Gamma-Poisson model whose variance is fitted to the ads.

    Args:
        replayed: The daily totals of keyword bids on the truncated log.
        anchored: The same on the anchor.
        anchor_day_counts: (ad_count,) the ad's traffic in the anchor, in days.
        is_comparable: (ad_count,) the anchor describes the ad as it is now. Other ads get the market's correction.
    """
    anchored_total = anchored[is_comparable].sum(axis=0)
    prior = replayed * divide_or_default(anchored_total, replayed[is_comparable].sum(axis=0), 1.0)
    observed, expected = (totals[:, IMPRESSIONS] * anchor_day_counts * is_comparable for totals in (anchored, prior))
    variance = max(((observed - expected) ** 2 - expected).sum() / max((expected**2).sum(), 1), 0)
    weight = (expected * variance / (1 + expected * variance))[:, None]
    baseline: Floats = weight * anchored + (1 - weight) * prior
    baseline[is_comparable] *= divide_or_default(anchored_total, baseline[is_comparable].sum(axis=0), 1.0)
    return baseline
