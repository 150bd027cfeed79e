"""The replay's inner loops, tuned with SIMD, prefetching and cache blocking. The rule is in `auction`.

Indices are cast to unsigned types, or masked, so that numba omits its check for negative indices.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from bidwright.analyses.kernels import Floats, Ints, compile_kernel, inline_kernel
from bidwright.analyses.replay.intrinsics import LANE_COUNT, add_to_row, find_first_max, prefetch_row, select_branchless

if TYPE_CHECKING:
    from bidwright.analyses.replay.auction import Auctions

NO_ROW = -1
AUCTIONS_PER_BLOCK = 256  # a block's scores stay in cache while all its ranks are filled
PREFETCH_DISTANCE = 8  # in auctions: about one memory latency

# The columns that `add_candidate_sums` writes: the inputs to `tk` and to the checks on the log.
CANDIDATE_SUMS = ("auctions", "keyword_score", "value", "pctr", "pcvr")


@inline_kernel
def gather_by_row(ad_values: Floats, ad_index: Ints) -> Floats:
    """Return `ad_values[ad_index]`. A separate gather lets the compiler vectorize the caller's loop."""
    row_values = np.empty(len(ad_index))
    for row in range(len(row_values)):
        row_values[row] = ad_values[np.uint32(ad_index[row])]
    return row_values


@compile_kernel
def find_top_rows(starts: Ints, score: Floats, rank_count: int) -> Ints:
    """Return each auction's rows by descending `score`, shape (auction_count, rank_count).

    The earlier row wins a tie. Rows with a score of 0 are omitted, and NO_ROW pads the result.
    """
    top_rows = np.empty((len(starts) - 1, rank_count), np.int32)
    unranked = np.empty(len(score) + LANE_COUNT, np.int64)  # a block's scores; 0 once a row is ranked
    for first_auction in range(0, len(top_rows), AUCTIONS_PER_BLOCK):
        block = range(first_auction, min(first_auction + AUCTIONS_PER_BLOCK, len(top_rows)))
        first_row = starts[first_auction]
        # Non-negative floats have the same order as their bit patterns.
        score_bits = score[first_row : starts[block.stop]].view(np.int64)
        for row in range(len(score_bits)):
            unranked[row] = score_bits[row]
        for rank in range(rank_count):
            for auction in block:
                start = starts[np.uint64(auction)] - first_row
                end = starts[np.uint64(auction + 1)] - first_row
                best_bits, lane = find_first_max(unranked, start, end - start)
                best_row = start + lane
                for offset in range(start + LANE_COUNT, end, LANE_COUNT):
                    bits, lane = find_first_max(unranked, offset, end - offset)
                    best_row = select_branchless(bits > best_bits, offset + lane, best_row)
                    best_bits = max(best_bits, bits)
                top_rows[np.uint64(auction), rank] = select_branchless(best_bits > 0, first_row + best_row, NO_ROW)
                unranked[np.uint64(best_row)] = 0
    return top_rows


@inline_kernel
def add_winner_outcomes(
    compute_outcome: Callable[..., tuple[float, ...]],
    auctions: "Auctions",
    score: Floats,
    top_rows: Ints,
    shares: Floats,
    reserve: float,
    totals: Floats,
) -> None:
    """Add `compute_outcome(auctions, score, row, next_row, share, reserve)` to each winning ad's `totals`."""
    for auction in range(len(top_rows)):
        prefetch_auction = min(auction + PREFETCH_DISTANCE, len(top_rows) - 1)
        for slot in range(len(shares)):
            prefetch_ad = auctions.ad_index[np.uint32(max(top_rows[prefetch_auction, slot], 0))]
            prefetch_row(totals, prefetch_ad)
            prefetch_row(totals, prefetch_ad + 1)  # the row may end in the next cache line
            if top_rows[auction, slot] == NO_ROW:
                break
            row, next_row = top_rows[auction, slot] & 0x7FFFFFFF, top_rows[auction, slot + 1]
            ad = auctions.ad_index[row]
            add_to_row(totals, ad, compute_outcome(auctions, score, row, next_row, shares[slot], reserve))


@compile_kernel
def add_candidate_sums(auctions: "Auctions", sums: Floats) -> None:
    """Add every row, winning or not, to its ad's `sums`, shape (ad_count, len(CANDIDATE_SUMS))."""
    for row in range(len(auctions.ad_index)):
        ad, pctr, pcvr = np.uint32(auctions.ad_index[row]), auctions.pctr[row], auctions.pcvr[row]
        value = pctr * pcvr * auctions.item_price[row]
        add_to_row(sums, ad, (1.0, pctr * auctions.keyword_bid[row], value, pctr, pcvr))
