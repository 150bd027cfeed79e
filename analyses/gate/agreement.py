"""Agreement between a replay of the logged bids and the logged slots and prices."""

from dataclasses import dataclass

import numpy as np

from bidwright.analyses.kernels import Floats, Ints, Mask, compile_kernel
from bidwright.analyses.replay import auction
from bidwright.analyses.replay.auction import Ranking

TICK_SIZES = (1.0, 0.1, 0.01, 0.001, 0.0001)
TICK_SAMPLE_SIZE = 1000


def infer_tick_size(amounts: Floats) -> float:
    """Return the unit that `amounts` were rounded to, or 0. It is at most a quarter of their median."""
    sample = amounts[:: max(len(amounts) // TICK_SAMPLE_SIZE, 1)]
    sample = sample[sample > 0]
    for tick in TICK_SIZES if len(sample) else ():
        if 4 * tick <= np.median(sample) and np.allclose(sample / tick, np.round(sample / tick), 1e-6, 0):
            return tick
    return 0.0


@dataclass(frozen=True)
class LoggedOutcomes:
    """The logged result of each row. A column is None if the log lacks it.

    Attributes:
        slot: The slot, from 1, or 0 for a row that lost.
        paid: The price per click, or NaN for an empty cell.
        price_tolerance: The largest relative difference at which two prices agree.
    """

    slot: Ints | None
    paid: Floats | None
    price_tolerance: float

    @property
    def is_winner(self) -> Mask:
        """A new mask of the rows that won according to the log. Requires `slot` or `paid`."""
        if self.slot is not None:
            return self.slot > 0
        assert self.paid is not None
        return self.paid > 0

    def find_mismatches(self, ranking: Ranking) -> tuple[Mask, Mask]:
        """Return masks of the rows that win in the log or in `ranking`, and of those where the two differ."""
        rows, rank, price = ranking.get_winners()
        agrees = np.ones(len(rows), bool) if self.slot is None else self.slot[rows] == rank + 1
        if self.paid is not None:
            paid = self.paid[rows]
            agrees &= self._is_same_price(paid, price / ranking.auctions.pctr[rows]) | np.isnan(paid)
        is_compared, is_mismatch = self.is_winner, self.is_winner
        is_compared[rows], is_mismatch[rows] = True, ~agrees
        return is_compared, is_mismatch

    def find_mismatches_with_budgets(self, ranking: Ranking, is_exhausted: Mask) -> tuple[Mask, Mask]:
        """Like `find_mismatches`, but a losing row that `is_exhausted` may have been dropped for its budget.

        Platforms differ on whether such a row still sets the price of the winner above it, so each auction
        uses the interpretation with the fewest mismatches.
        """
        auctions, is_winner = ranking.auctions, self.is_winner
        starts, sizes = auctions.starts[:-1], np.diff(auctions.starts)
        min_winning_score = np.minimum.reduceat(np.where(is_winner, ranking.score, np.inf), starts)
        is_full = np.add.reduceat(is_winner, starts, dtype=int) >= len(ranking.settings.slots)
        has_winning_score = ranking.score >= np.repeat(np.where(is_full, min_winning_score, 0), sizes)
        is_compared, is_mismatch = self.find_mismatches(ranking)
        for is_dropped in (is_exhausted & ~is_winner, is_exhausted & ~is_winner & has_winning_score):
            bids = np.where(is_dropped, 0, auctions.bid)
            alternative = self.find_mismatches(auction.rank_candidates(auctions, bids, ranking.settings))
            mismatch_count = np.add.reduceat(is_mismatch, starts, dtype=int)
            is_better = np.repeat(np.add.reduceat(alternative[1], starts, dtype=int) < mismatch_count, sizes)
            is_compared, is_mismatch = np.where(is_better, alternative, (is_compared, is_mismatch))
        return is_compared, is_mismatch

    def count_uncontested(self, ranking: Ranking) -> Ints:
        """Count all winners, and those with no runner-up or market price, by slot: shape (2, slot_count)."""
        auctions, slot_count = ranking.auctions, len(ranking.settings.slots)
        rows, rank, price = ranking.get_winners()
        winners_per_auction = (ranking.top_rows[:, :-1] != auction.NO_ROW).sum(axis=1)
        is_last_row = np.repeat(np.diff(auctions.starts), winners_per_auction) == rank + 1
        is_uncontested = is_last_row & (auctions.market_price[rows] == 0)
        if self.paid is not None:  # in a thin market, `paid` confirms that the reserve is the price
            is_uncontested &= ~(self._is_same_price(self.paid[rows], price / auctions.pctr[rows]) & (price > 0))
        return np.array([np.bincount(ranks, minlength=slot_count) for ranks in (rank, rank[is_uncontested])])

    def _is_same_price(self, paid: Floats, price: Floats) -> Mask:
        tolerance = np.maximum(self.price_tolerance * price, infer_tick_size(paid))
        return np.abs(paid - price) <= tolerance * 1.001 + 1e-12


def estimate_residual_wins(win_counts: Ints) -> Ints:
    """Return how many cheap wins each campaign may still get after it first cannot afford a win."""
    return 5 + win_counts // 100


@compile_kernel
def mark_exhausted_rows(campaign_index: Ints, is_winner: Mask, remaining_wins: Ints) -> Mask:
    """Mark the rows whose campaign has no `remaining_wins`, shape (campaign_count,), decrementing it in place."""
    is_exhausted = np.empty(len(is_winner), np.bool_)
    for row in range(len(is_winner)):
        is_exhausted[row] = remaining_wins[campaign_index[row]] <= 0
        remaining_wins[campaign_index[row]] -= is_winner[row]
    return is_exhausted
