"""The detection of truncated logs, and the baseline from their anchor."""

import numpy as np
import pytest

from bidwright.analyses.bidding.truncation import estimate_baseline, find_candidate_limit
from bidwright.analyses.replay.auction import Auctions


def build_auctions(bids, is_logged, market_price=0.0):
    ones = np.ones(is_logged.sum())
    columns = dict.fromkeys(Auctions._fields[1:], ones) | {"bid": bids[is_logged], "market_price": market_price * ones}
    return Auctions.from_arrays(starts=np.unique([0, *is_logged.sum(axis=1).cumsum()]), **columns)


@pytest.mark.parametrize("distribution", ["lognormal", "exponential", "uniform"])
@pytest.mark.parametrize("candidate_count", [2, 3, 4, 10, 30])
def test_find_candidate_limit_accepts_complete_constant_count(distribution, candidate_count):
    bids = getattr(np.random.default_rng(1), distribution)(size=(2000, candidate_count))
    assert find_candidate_limit(build_auctions(bids, bids > 0), slot_count=3) is None


@pytest.mark.parametrize("limit", [3, 4, 6])
def test_find_candidate_limit_detects_top_candidates_of_uneven_auctions(limit):
    rng = np.random.default_rng(1)
    bids = rng.lognormal(size=(2000, 20)) * (rng.random((2000, 20)) < 0.5)
    rank = (-bids).argsort(axis=1).argsort(axis=1)
    assert find_candidate_limit(build_auctions(bids, (bids > 0) & (rank < limit)), slot_count=3) == limit
    assert find_candidate_limit(build_auctions(bids, bids > 0), slot_count=3) is None


def test_find_candidate_limit_tells_winners_from_bid_requests():
    bids = np.random.default_rng(1).lognormal(size=(2000, 1))
    assert find_candidate_limit(build_auctions(bids, bids > 1, market_price=1), slot_count=1) == 1
    assert find_candidate_limit(build_auctions(bids, bids > 0, market_price=1), slot_count=1) is None


def test_estimate_baseline_beats_both_biased_replay_and_noisy_anchor():
    rng, day_count = np.random.default_rng(1), 0.1
    true_totals = rng.uniform(50, 400, (500, 1))
    replayed, anchored = true_totals * rng.normal(0.7, 0.1, (500, 1)), rng.poisson(true_totals * day_count) / day_count
    is_comparable = np.arange(500) >= 50
    baseline = estimate_baseline(replayed, anchored, np.full(500, day_count), is_comparable)
    errors = [np.abs(totals - true_totals).mean() for totals in (baseline, replayed / 0.7, anchored)]
    assert errors[0] < 0.9 * min(errors[1:])
    assert baseline[~is_comparable].sum() == pytest.approx(true_totals[~is_comparable].sum(), rel=0.05)
