"""The study's baseline strategies, whose bids do not depend on the individual impression."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bidwright.analyses.bidding.equilibrium.state import OVERSHOOT_TOLERANCE, ReplaySolver
from bidwright.analyses.bidding.problem import BiddingProblem, divide_or_default
from bidwright.analyses.kernels import Floats, Ints, Mask, compile_kernel
from bidwright.analyses.replay.auction import CLICKS, COST, KEYWORD_BIDS, Auctions
from bidwright.analyses.replay.intrinsics import prefetch_row, select_branchless

PRIOR_AUCTION_COUNT = 3  # at this many auctions, the data and the prior have equal weight
PREFETCH_DISTANCE_ROWS = 32
MAX_ROUNDS = 30
MIN_IN_BAND_SHARE = 0.98
INITIAL_GAIN = 0.3  # the change in log bid per unit of error in log cost
MAX_LOG_BID_STEP = 0.5


def sum_by_ad_and_keyword(
    auctions: Auctions, ad_index: Ints, keyword_index: Ints, shape: tuple[int, int]
) -> sparse.csr_array:
    """Return predicted clicks (real part) and their GMV (imaginary part), shape (ad_count, keyword_count)."""
    amounts = auctions.pctr * (1 + 1j * auctions.pcvr * auctions.item_price)
    return sparse.csr_array((amounts, (ad_index, keyword_index)), shape)


@dataclass(frozen=True)
class KeywordValueModel:
    """The mean value of a click by ad and keyword: `ad_value * keyword_factor + pair_residual`.

    A take rate times this value is the keyword bid that gives all of an ad's keywords the same marginal ROI.
    The residual of a rare pair is shrunk toward 0, and that of an unseen pair is 0.
    """

    ad_value: Floats
    keyword_factor: Floats
    pair_residual: sparse.csc_array

    @staticmethod
    def from_sums(sums: sparse.csr_array, auctions_per_ad: Floats) -> "KeywordValueModel":
        """Fit the model to the result of `sum_by_ad_and_keyword`."""
        (ad_count, keyword_count), pairs = sums.shape, sums.tocoo()
        ad_index, keyword_index, clicks, gmv = pairs.row, pairs.col, pairs.data.real, pairs.data.imag
        ad_clicks = np.bincount(ad_index, clicks, ad_count).astype(float)
        ad_value = divide_or_default(np.bincount(ad_index, gmv, ad_count).astype(float), ad_clicks, 0.0)
        # A pair's weight estimates its auction count from its share of the ad's clicks.
        weight = divide_or_default(clicks * auctions_per_ad[ad_index], ad_clicks[ad_index], 0.0)
        lift = weight * divide_or_default(gmv, clicks * ad_value[ad_index], 1.0)
        lift_sum, weight_sum = (np.bincount(keyword_index, term, keyword_count) for term in (lift, weight))
        keyword_factor = (lift_sum + PRIOR_AUCTION_COUNT) / (weight_sum + PRIOR_AUCTION_COUNT)
        residual = divide_or_default(gmv, clicks, 0.0) - ad_value[ad_index] * keyword_factor[keyword_index]
        residual = residual * weight / (weight + PRIOR_AUCTION_COUNT)
        pair_residual = sparse.csc_array((residual, (ad_index, keyword_index)), sums.shape)
        return KeywordValueModel(ad_value, keyword_factor, pair_residual)

    def predict_values(self, ad_index: Ints, keyword_index: Ints) -> Floats:
        """Return the value of a click for each pair of `ad_index` and `keyword_index`."""
        pairs = self.pair_residual
        residual = _lookup_csc_values(pairs.indptr, pairs.indices, pairs.data, ad_index, keyword_index)
        return np.maximum(self.ad_value.take(ad_index) * self.keyword_factor.take(keyword_index) + residual, 0)


@compile_kernel
def _lookup_csc_values(indptr: Ints, indices: Ints, data: Floats, rows: Ints, columns: Ints) -> Floats:
    """Return `matrix[rows, columns]` by binary search. SciPy's indexing is slower, and holds the GIL."""
    values = np.empty(len(rows))
    for index in range(len(rows)):
        prefetch_offset = indptr[columns[min(index + PREFETCH_DISTANCE_ROWS, len(rows) - 1)]] + 8 * (index & 3)
        prefetch_row(indices, prefetch_offset)
        prefetch_row(data, prefetch_offset)
        row, column = rows[index], columns[index]
        offset, size = np.int64(indptr[column]), indptr[column + 1] - indptr[column]
        while size > 1:
            half = size >> 1
            offset = select_branchless(indices[np.uint64(offset + half)] <= row, offset + half, offset)
            size = size - half
        values[index] = data[offset] if size and indices[offset] == row else 0.0
    return values


def is_in_band(problem: BiddingProblem, cost: Floats) -> Mask:
    """Return whether each campaign's `cost` is in its band, allowing the equilibrium solver's overshoot."""
    return (cost >= problem.campaign_min_cost) & (cost <= problem.campaign_max_cost * (1 + OVERSHOOT_TOLERANCE))


def solve_equal_bids(problem: BiddingProblem) -> ReplaySolver[tuple[Floats, Floats, int]]:
    """Find one bid per click for all of each campaign's ads, such that its cost is in its band.

    Yields bids instead of take rates, shape (ad_count,). Returns the last bids, their totals and the round count.
    """
    campaign_index = problem.ads.campaign_index
    min_cost, max_cost = problem.campaign_min_cost, problem.campaign_max_cost
    campaign_bid = divide_or_default(max_cost, problem.sum_by_campaign(problem.ads.base_totals[:, CLICKS]), 0.0)
    uses_campaign_bid = problem.is_adjustable & (campaign_bid > 0)[campaign_index]
    is_adjustable = problem.sum_by_campaign(uses_campaign_bid) > 0
    gain, previous_error = np.full(len(max_cost), INITIAL_GAIN), np.zeros(len(max_cost))
    for round_count in range(1, MAX_ROUNDS + 1):
        bids = np.where(uses_campaign_bid, campaign_bid[campaign_index], KEYWORD_BIDS)
        totals = yield bids
        cost = problem.sum_by_campaign(totals[:, COST])
        out_of_band_count = (is_adjustable & ~is_in_band(problem, cost)).sum()
        if out_of_band_count <= (1 - MIN_IN_BAND_SHARE) * is_adjustable.sum() or round_count == MAX_ROUNDS:
            break
        error = np.log(divide_or_default(cost, 0.75 * max_cost + 0.25 * min_cost, 1.0).clip(0.1, 10))
        gain = np.minimum(gain * np.where(error * previous_error < 0, 0.5, 1.3), 1)  # halve after an overshoot
        campaign_bid = campaign_bid * np.exp(np.clip(-gain * error, -MAX_LOG_BID_STEP, MAX_LOG_BID_STEP))
        previous_error = error
    return bids, totals, round_count
