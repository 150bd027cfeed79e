"""The auction rule: generalized second price (GSP), paid per click. docs/bidding.md has a worked example.

1. A candidate's score is `pctr * bid`. It is eligible if the score is positive and at least its floor.
2. Eligible candidates fill the slots by descending score. The earlier row wins a tie.
3. A winner's price per impression is the next score in the ranking, or its own floor if that is higher.
4. A slot's click share scales the winner's expected clicks, conversions, cost and GMV.

The loops that are tuned for the hardware are in `ranking_kernels`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bidwright.analyses.kernels import Floats, Ints, compile_kernel, inline_kernel
from bidwright.analyses.replay.parameters import AuctionSettings
from bidwright.analyses.replay.ranking_kernels import CANDIDATE_SUMS as CANDIDATE_SUMS
from bidwright.analyses.replay.ranking_kernels import NO_ROW as NO_ROW
from bidwright.analyses.replay.ranking_kernels import add_candidate_sums as add_candidate_sums
from bidwright.analyses.replay.ranking_kernels import add_winner_outcomes, find_top_rows, gather_by_row

# The columns of every array of totals.
MEASURES = ("impressions", "clicks", "conversions", "cost", "gmv")
IMPRESSIONS, CLICKS, CONVERSIONS, COST, GMV = range(len(MEASURES))

# Sentinel take rates: the ad bids its `keyword_bid` column, or its logged `bid` column.
KEYWORD_BIDS = np.nan
LOGGED_BIDS = -1.0


class Auctions(NamedTuple):
    """Complete auctions in time order, one row per candidate. Auction `a` is rows `starts[a]:starts[a + 1]`.

    An auction's rows are sorted by `ad_index`, which numbers the ads in the text order of their ids.
    """

    starts: Ints
    ad_index: Ints
    bid: Floats
    pctr: Floats
    pcvr: Floats
    item_price: Floats
    keyword_bid: Floats
    market_price: Floats

    @staticmethod
    def from_arrays(**arrays: NDArray[Any]) -> "Auctions":
        """Build auctions from read-only views of `arrays`, one per field."""
        return Auctions(**{name: _as_read_only(array) for name, array in arrays.items()})

    def with_columns(self, **arrays: NDArray[Any]) -> "Auctions":
        """Return these auctions with the named columns replaced."""
        return self._replace(**{name: _as_read_only(array) for name, array in arrays.items()})


@dataclass(frozen=True)
class Ranking:
    """The highest-scoring candidates of each auction.

    Attributes:
        score: (row_count,) each row's score, or 0 if it is not eligible.
        top_rows: (auction_count, slot_count + 1) the winners' rows, then the runner-up's, padded with NO_ROW.
    """

    auctions: Auctions
    settings: AuctionSettings
    score: Floats
    top_rows: Ints

    def add_totals(self, totals: Floats) -> None:
        """Add each ad's expected results to `totals`, shape (ad_count, measure_count)."""
        shares = np.array(self.settings.slots)
        _add_totals(self.auctions, self.score, self.top_rows, shares, self.settings.reserve, totals)

    def get_winners(self) -> tuple[Ints, Ints, Floats]:
        """Return each winner's row, slot index and price per impression before the slot's click share."""
        auction_index, slot = np.nonzero(self.top_rows[:, :-1] != NO_ROW)
        rows, next_rows = self.top_rows[auction_index, slot], self.top_rows[auction_index, slot + 1]
        return rows, slot, _compute_prices(self.auctions, self.score, rows, next_rows, self.settings.reserve)

    def apply_budgets(self, budgets: "Budgets") -> None:
        """Charge `budgets` in auction order, and drop from `top_rows` each winner that cannot pay."""
        shares = np.array(self.settings.slots)
        _apply_budgets(self.auctions, self.score, self.top_rows, shares, self.settings.reserve, budgets)


class Budgets(NamedTuple):
    """The campaigns' remaining budgets, updated in place through one day's auctions.

    Attributes:
        campaign_index: (ad_count,) each ad's campaign.
        remaining: (campaign_count,) infinite for a campaign with no budget.
        exhausted_at: (campaign_count,) index of the first auction in which it could not pay, or NO_ROW.
        auction_count: (1,) the number of auctions processed so far.
    """

    campaign_index: Ints
    remaining: Floats
    exhausted_at: Ints
    auction_count: Ints

    @staticmethod
    def from_daily_budgets(campaign_index: Ints, daily_budget: Floats) -> "Budgets":
        """Return the state at the start of a day."""
        exhausted_at, auction_count = np.full(len(daily_budget), NO_ROW, np.int64), np.zeros(1, np.int64)
        return Budgets(campaign_index.astype(np.int64), daily_budget.copy(), exhausted_at, auction_count)


def rank_candidates(auctions: Auctions, bids: Floats, settings: AuctionSettings) -> Ranking:
    """Rank the candidates of every auction, given per-click `bids` of shape (row_count,)."""
    score = _compute_scores(auctions, _as_read_only(bids), settings.reserve)
    return Ranking(auctions, settings, score, find_top_rows(auctions.starts, score, len(settings.slots) + 1))


@compile_kernel
def compute_bids(auctions: Auctions, take_rates: Floats, max_bid_ratio: float) -> Floats:
    """Return each row's bid. `take_rates` has shape (ad_count,), and may hold KEYWORD_BIDS or LOGGED_BIDS."""
    bids = gather_by_row(take_rates, auctions.ad_index)  # each row's take rate, until it is overwritten
    for row in range(len(bids)):
        rate, logged_bid, keyword_bid = bids[row], auctions.bid[row], auctions.keyword_bid[row]
        max_bid = max_bid_ratio * keyword_bid
        planned_bid = compute_capped_bid(rate, auctions.pcvr[row], auctions.item_price[row], max_bid)
        sentinel_bid = logged_bid if rate == LOGGED_BIDS else keyword_bid
        bids[row] = planned_bid if rate >= 0 else sentinel_bid
    return bids


@inline_kernel
def compute_capped_bid(take_rate: float, pcvr: float, item_price: float, max_bid: float) -> float:
    """Return the per-click bid of an ad that has a take rate."""
    return min(take_rate * pcvr * item_price, max_bid)


@inline_kernel
def compute_floor(pctr: float, market_price: float, reserve: float) -> float:
    """Return a candidate's minimum eligible score, which is also its minimum price per impression."""
    return max(reserve * pctr, market_price)


@compile_kernel
def _compute_scores(auctions: Auctions, bids: Floats, reserve: float) -> Floats:
    scores = np.empty(len(bids))
    for row in range(len(bids)):
        score = auctions.pctr[row] * bids[row]
        floor = compute_floor(auctions.pctr[row], auctions.market_price[row], reserve)
        scores[row] = score if (score > 0) & (score >= floor) else 0.0
    return scores


@inline_kernel
def _compute_price(auctions: Auctions, score: Floats, row: int, next_row: int, reserve: float) -> float:
    floor = compute_floor(auctions.pctr[row], auctions.market_price[row], reserve)
    return floor if next_row == NO_ROW else max(score[next_row], floor)


@inline_kernel
def compute_outcome(
    auctions: Auctions, score: Floats, row: int, next_row: int, share: float, reserve: float
) -> tuple[float, ...]:
    """Return the expected MEASURES of `row` in a slot whose click share is `share`."""
    clicks = share * auctions.pctr[row]
    cost = share * _compute_price(auctions, score, row, next_row, reserve)
    conversions = clicks * auctions.pcvr[row]
    return 1.0, clicks, conversions, cost, conversions * auctions.item_price[row]


@compile_kernel
def _compute_prices(auctions: Auctions, score: Floats, rows: Ints, next_rows: Ints, reserve: float) -> Floats:
    prices = np.empty(len(rows))
    for index in range(len(rows)):
        prices[index] = _compute_price(auctions, score, rows[index], next_rows[index], reserve)
    return prices


@compile_kernel
def _add_totals(
    auctions: Auctions, score: Floats, top_rows: Ints, shares: Floats, reserve: float, totals: Floats
) -> None:
    add_winner_outcomes(compute_outcome, auctions, score, top_rows, shares, reserve, totals)


@compile_kernel
def _apply_budgets(
    auctions: Auctions, score: Floats, top_rows: Ints, shares: Floats, reserve: float, budgets: Budgets
) -> None:
    slot_count, remaining = len(shares), budgets.remaining
    charged_campaign, budget_before_charge = np.empty(slot_count, np.int64), np.empty(slot_count)
    for auction in range(len(top_rows)):
        slot = 0
        while slot < slot_count and top_rows[auction, slot] != NO_ROW:
            row = top_rows[auction, slot]
            campaign = budgets.campaign_index[auctions.ad_index[row]]
            cost = shares[slot] * _compute_price(auctions, score, row, top_rows[auction, slot + 1], reserve)
            if cost <= remaining[campaign]:
                charged_campaign[slot], budget_before_charge[slot] = campaign, remaining[campaign]
                remaining[campaign] -= cost
                slot += 1
                continue
            if budgets.exhausted_at[campaign] == NO_ROW:
                budgets.exhausted_at[campaign] = budgets.auction_count[0] + auction
            runner_up = top_rows[auction, slot_count]
            for rank in range(slot, slot_count):
                top_rows[auction, rank] = top_rows[auction, rank + 1]
            if runner_up != NO_ROW:
                start, end = auctions.starts[auction], auctions.starts[auction + 1]
                top_rows[auction, slot_count] = _find_next_ranked_row(score, start, end, runner_up)
            if slot > 0:  # the dropped row set the previous winner's price, so refund it and charge it again
                slot -= 1
                remaining[charged_campaign[slot]] = budget_before_charge[slot]
    budgets.auction_count[0] += len(top_rows)


@inline_kernel
def _find_next_ranked_row(score: Floats, start: int, end: int, ranked_row: int) -> int:
    """Return the eligible row in `start:end` that ranks directly below `ranked_row`, or NO_ROW."""
    best_score, best_row = 0.0, NO_ROW
    for row in range(start, end):
        is_tied = score[row] == score[ranked_row]
        is_below = (score[row] < score[ranked_row]) | (is_tied & (row > ranked_row))
        candidate_score = score[row] if is_below else 0.0
        best_row = row if candidate_score > best_score else best_row
        best_score = max(best_score, candidate_score)
    return best_row


def _as_read_only(array: NDArray[Any]) -> NDArray[Any]:
    """numba recompiles for each mix of writable and read-only arrays, and Arrow's arrays are read-only."""
    view = array.view()
    view.flags.writeable = False
    return view
