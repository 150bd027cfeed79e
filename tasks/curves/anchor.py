"""The baseline of a truncated log, from a replay of the traffic that bid its keyword bids."""

import numpy as np
import pyarrow.compute as pc

from bidwright.analyses.bidding.problem import divide_or_default
from bidwright.analyses.bidding.truncation import estimate_baseline
from bidwright.analyses.kernels import Floats, Mask
from bidwright.analyses.replay.auction import CANDIDATE_SUMS, MEASURES, add_candidate_sums
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.batches import ReplayBatch, list_batches
from bidwright.tasks.replay.truncation import has_keyword_bids_only, sample_log
from bidwright.tasks.replay.window import Window

MAX_KEYWORD_BID_CHANGE = 1.25  # a factor on an ad's mean keyword bid, beyond which the anchor does not describe it


def replay_anchor_batch(batch: ReplayBatch, control_buckets: list[int] | None) -> tuple[Floats, Floats, int]:
    """Replay keyword bids in `control_buckets`, or everywhere if it is None.

    Returns:
        Each ad's totals there, its CANDIDATE_SUMS over all rows, and the number of auctions replayed.
    """
    totals, sums = np.zeros((batch.ad_count, len(MEASURES))), np.zeros((batch.ad_count, len(CANDIDATE_SUMS)))
    auction_count = 0
    for auctions, table in batch.iter_auctions(["bucket"] if control_buckets else []):
        is_anchor = np.ones(len(auctions.starts) - 1, bool)
        if control_buckets:
            is_anchor = np.isin(table["bucket"].fill_null(-1).to_numpy()[auctions.starts[:-1]] + 1, control_buckets)
        bids = auctions.keyword_bid * np.repeat(is_anchor, np.diff(auctions.starts))
        batch.rank_candidates(auctions, bids).add_totals(totals)
        add_candidate_sums(auctions, sums)
        auction_count += int(is_anchor.sum())
    return totals, sums, auction_count


def compute_anchored_baseline(
    context: StageContext, window: Window, anchor: Window, replayed: Floats, keyword_bid: Floats, is_active: Mask
) -> Floats:
    """Return the daily totals of the ads of `window` on keyword bids, shape (ad_count, measure_count).

    Args:
        anchor: The window of the anchor's days.
        replayed: The daily totals that a replay of keyword bids on `window` gives.
        keyword_bid: (ad_count,) the mean in `window`, weighted by pctr.
        is_active: (ad_count,) the ad is in the last log of `window`.
    """
    buckets_by_day = [
        None if has_keyword_bids_only(context.store, log) else sample_log(context, log).control_buckets
        for log in anchor.logs
    ]
    batches, anchor_ad_count = list_batches(context, anchor), len(anchor.ad_ids)
    label, buckets = f"Measuring the baseline for {context.day}", [buckets_by_day[batch.day_index] for batch in batches]
    # The extra row stays zero, for the ads that the anchor lacks.
    totals, sums = np.zeros((anchor_ad_count + 1, len(MEASURES))), np.zeros((anchor_ad_count + 1, len(CANDIDATE_SUMS)))
    auction_counts, has_started = np.zeros(anchor_ad_count + 1), np.zeros(anchor_ad_count + 1, bool)
    results = context.map_items(label, replay_anchor_batch, batches, buckets)
    for batch, (batch_totals, batch_sums, auction_count) in zip(batches, results, strict=True):
        ad_indices = anchor.ad_indices[batch.day_index]
        totals[ad_indices] += batch_totals
        sums[ad_indices] += batch_sums
        has_started[ad_indices] = True
        auction_counts += auction_count * has_started

    rows = pc.index_in(window.ad_ids, anchor.ad_ids).fill_null(anchor_ad_count).to_numpy()
    day_counts = auction_counts[rows] / np.mean(
        [AuctionsMetadata.from_manifest(log).auction_count for log in window.logs]
    )
    anchor_sums = dict(zip(CANDIDATE_SUMS, sums[rows].T, strict=True))
    bid_ratio = divide_or_default(keyword_bid * anchor_sums["pctr"], anchor_sums["keyword_score"])
    is_comparable = is_active & (bid_ratio < MAX_KEYWORD_BID_CHANGE) & (bid_ratio > 1 / MAX_KEYWORD_BID_CHANGE)
    return estimate_baseline(
        replayed, divide_or_default(totals[rows], day_counts[:, None], 0.0), day_counts, is_comparable
    )
