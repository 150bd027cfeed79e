"""Computes the increments of every ad's response curve in one pass over the log.

An ad wins a slot when its take rate exceeds a threshold: the score to beat, divided by its own
`pctr * pcvr * item_price`. So each row gives one threshold per slot, with an increment in each measure.
Increments are summed by ad and grid point, in chunks of the log that fit in cache, by loops that vectorize.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from bidwright.analyses.kernels import Floats, Ints, compile_kernel, inline_kernel
from bidwright.analyses.replay.auction import NO_ROW, Auctions, Ranking, compute_capped_bid, compute_floor
from bidwright.analyses.replay.grid import FRACTION_MASK, MIN_POINT, POINT_COUNT, POINT_SHIFT, to_bits, to_take_rate
from bidwright.analyses.replay.increments import POINT_BITS, IncrementHashTable, resolve_keys
from bidwright.analyses.replay.intrinsics import LANE_COUNT, add_to_row, fill_lanes, prefetch_row, select_branchless

INCREMENTS_PER_CHUNK = 30_000
ROUNDING_ULPS = 64  # this close to a grid point, rounding may put a threshold on the wrong side of it
PREFETCH_DISTANCE = 128  # in rows
UNREACHABLE_POINT = POINT_COUNT  # no take rate wins the slot
AMBIGUOUS_KEY = -1  # the grid point must be found by `_find_first_winning_point`


def accumulate_increments(
    rankings: Iterable[Ranking], max_bid_ratio: float, ad_range: range, max_block_count: int
) -> Iterator[IncrementHashTable]:
    """Sum the curve increments of the ads in `ad_range`, with rivals bidding as in `rankings`.

    Yields:
        Hash tables that number these ads from 0. A new table starts when `max_block_count` blocks are in use.
    """
    table = IncrementHashTable.create_empty(len(ad_range), max_block_count)
    for ranking in rankings:
        auctions, shares, reserve = (ranking.auctions, np.array(ranking.settings.slots), ranking.settings.reserve)
        starts, rows_per_chunk = auctions.starts, max(INCREMENTS_PER_CHUNK // len(shares), 1)
        edges = np.searchsorted(starts, np.arange(0, starts[-1], rows_per_chunk))
        arguments = (auctions, ranking.score, ranking.top_rows, shares, reserve, max_bid_ratio)
        for first_auction, end_auction in pairwise(np.unique([*edges, len(starts) - 1]).tolist()):
            while not _try_add_chunk(*arguments, first_auction, end_auction, ad_range.start, table):
                yield table
                del table  # free it before allocating the next
                increment_count = (starts[end_auction] - starts[first_auction]) * len(shares)
                table = IncrementHashTable.create_empty(len(ad_range), max(max_block_count, increment_count))
    yield table


@compile_kernel
def _try_add_chunk(
    auctions: Auctions,
    score: Floats,
    top_rows: Ints,
    shares: Floats,
    reserve: float,
    max_bid_ratio: float,
    first_auction: int,
    end_auction: int,
    first_ad: int,
    table: IncrementHashTable,
) -> bool:
    """Add the increments of auctions `first_auction:end_auction`. If `table` is full, add none: return False."""
    start, end, slot_count = auctions.starts[first_auction], auctions.starts[end_auction], len(shares)
    chunk = Auctions(
        auctions.starts[first_auction : end_auction + 1],
        auctions.ad_index[start:end],
        auctions.bid[start:end],
        auctions.pctr[start:end],
        auctions.pcvr[start:end],
        auctions.item_price[start:end],
        auctions.keyword_bid[start:end],
        auctions.market_price[start:end],
    )
    row_count, ad_span = end - start, (first_ad, table.bucket_head.shape[1] - 1)
    prices = np.empty((slot_count + 1, row_count + LANE_COUNT))
    keys = np.empty((slot_count, row_count + PREFETCH_DISTANCE), np.int64)
    for slot in range(slot_count):
        _fill_rival_scores(chunk.starts, score, top_rows[first_auction:end_auction], slot, prices[slot])
        if _compute_threshold_keys(chunk, reserve, max_bid_ratio, ad_span, prices[slot], keys[slot]):
            for auction in range(first_auction, end_auction):
                for row in range(auctions.starts[auction], auctions.starts[auction + 1]):
                    if keys[slot, row - start] == AMBIGUOUS_KEY:
                        price, rival = prices[slot, row - start], _get_rival_row(top_rows[auction], slot, row)
                        wins_ties = rival == NO_ROW or price > score[rival] or row < rival
                        point = _find_first_winning_point(auctions, row, max_bid_ratio, price, wins_ties)
                        keys[slot, row - start] = _make_key(auctions.ad_index[row], point, ad_span)
        if not resolve_keys(table, keys[slot, :row_count]):
            return False
    prices[slot_count] = 0.0
    for slot in range(slot_count):
        next_share = shares[slot + 1] if slot + 1 < slot_count else 0.0
        _add_slot(chunk, keys[slot], shares[slot], prices[slot], next_share, prices[slot + 1], table.cells)
    return True


@inline_kernel
def _make_key(ad: int, point: int, ad_span: tuple[int, int]) -> int:
    """Return the cell's key. Unreachable points and ads outside `ad_span` map to the table's extra ad."""
    first_ad, ad_count = ad_span
    is_discarded = (point >= UNREACHABLE_POINT) | (ad < first_ad) | (ad >= first_ad + ad_count)
    return ad_count << POINT_BITS | UNREACHABLE_POINT if is_discarded else (ad - first_ad) << POINT_BITS | point


@inline_kernel
def _get_rival_row(ranked_rows: Ints, slot: int, row: int) -> int:
    """Return the row that `row` must beat for `slot`: the one that would win it if `row` were absent."""
    for rank in range(slot + 1):
        if ranked_rows[rank] == row:
            return int(ranked_rows[slot + 1])
    return int(ranked_rows[slot])


@compile_kernel
def _fill_rival_scores(starts: Ints, score: Floats, top_rows: Ints, slot: int, out: Floats) -> None:
    """Write the score of each row's `_get_rival_row`. The next auction overwrites any excess lanes."""
    for auction in range(len(top_rows)):
        winner, next_row = top_rows[auction, slot], top_rows[auction, slot + 1]
        winner_score = select_branchless(winner == NO_ROW, 0.0, score[np.uint64(max(winner, 0))])
        row, end = starts[auction] - starts[0], starts[auction + 1] - starts[0]
        while row < end:
            fill_lanes(out, row, winner_score)
            row += LANE_COUNT
        for rank in range(slot + 1):
            ranked_row = top_rows[auction, rank]
            index = np.uint64(select_branchless(ranked_row == NO_ROW, end, ranked_row - starts[0]))
            out[index] = select_branchless(next_row == NO_ROW, 0.0, score[np.uint64(max(next_row, 0))])


@compile_kernel
def _compute_threshold_keys(
    chunk: Auctions, reserve: float, max_bid_ratio: float, ad_span: tuple[int, int], prices: Floats, keys: Ints
) -> bool:
    """Raise the rival scores in `prices` to the floor, and fill `keys`. Return whether any is AMBIGUOUS_KEY."""
    _, ad_index, _, pctr, pcvr, item_price, keyword_bid, market_price = chunk
    ambiguous_count = 0
    for row in range(len(ad_index)):
        price = prices[row] = max(prices[row], compute_floor(pctr[row], market_price[row], reserve))
        max_score = pctr[row] * (max_bid_ratio * keyword_bid[row])
        threshold_bits = to_bits(price / (pctr[row] * pcvr[row] * item_price[row]))
        point = UNREACHABLE_POINT if max_score < price else max((threshold_bits >> POINT_SHIFT) + 1, MIN_POINT)
        is_near_point = (threshold_bits + ROUNDING_ULPS) & FRACTION_MASK <= 2 * ROUNDING_ULPS
        is_ambiguous = is_near_point | (max_score == price)
        keys[row] = AMBIGUOUS_KEY if is_ambiguous else _make_key(ad_index[row], point, ad_span)
        ambiguous_count += is_ambiguous
    return ambiguous_count > 0


@inline_kernel
def _find_first_winning_point(auctions: Auctions, row: int, max_bid_ratio: float, price: float, wins_ties: bool) -> int:
    """Resolve an ambiguous threshold with the same floating-point operations as a joint replay."""
    pctr, pcvr, item_price = auctions.pctr[row], auctions.pcvr[row], auctions.item_price[row]
    value, max_bid = pctr * pcvr * item_price, max_bid_ratio * auctions.keyword_bid[row]
    if value == 0:
        return UNREACHABLE_POINT
    nearest_point = max((to_bits(price / value) + ROUNDING_ULPS) >> POINT_SHIFT, MIN_POINT)
    for point in range(nearest_point, min(nearest_point + 2, POINT_COUNT)):
        score = pctr * compute_capped_bid(to_take_rate(point), pcvr, item_price, max_bid)
        if score > price or (score == price and wins_ties and score > 0):
            return point
    return UNREACHABLE_POINT


@compile_kernel
def _add_slot(
    chunk: Auctions,
    cell_rows: Ints,
    share: float,
    prices: Floats,
    next_share: float,
    next_prices: Floats,
    cells: Floats,
) -> None:
    """Add each row's gain from moving up to a slot from the next one, or from no slot if `next_share` is 0."""
    _, _, _, pctr, pcvr, item_price, _, _ = chunk
    impressions = 0.0 if next_share else 1.0
    for row in range(len(pctr)):
        prefetch_row(cells, cell_rows[np.uint64(row + PREFETCH_DISTANCE)])
        prefetch_row(cells, cell_rows[np.uint64(row + PREFETCH_DISTANCE)] + 1)
        clicks = (share - next_share) * pctr[row]
        conversions, cost = clicks * pcvr[row], share * prices[row] - next_share * next_prices[row]
        gmv = conversions * item_price[row]
        add_to_row(cells, cell_rows[row], (impressions, clicks, conversions, cost, gmv))
