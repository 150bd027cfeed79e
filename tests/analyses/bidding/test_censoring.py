"""The detection of exhausted budgets, on campaigns whose exits are simulated auction by auction."""

import numpy as np
import pytest

from bidwright.analyses.bidding.censoring import ACTIVITY_COLUMNS, concat_activity, detect_exhaustion, record_activity
from bidwright.analyses.replay.auction import Auctions

AUCTION_COUNT, CAMPAIGN_COUNT = 4000, 40


def record_day(is_candidate, times, value, batch_count=1):
    """Campaign `c` has the ads `2c` and `2c + 1`, which enter the same auctions. One more campaign enters all."""
    is_candidate = np.column_stack([is_candidate, np.ones(len(times), bool)]).repeat(2, axis=1)
    batches = []
    for batch in np.array_split(np.arange(len(times)), batch_count):
        auction_index, ad_index = np.nonzero(is_candidate[batch])
        columns = dict.fromkeys(Auctions._fields[2:], np.ones(len(ad_index))) | {
            "item_price": value[batch][auction_index]
        }
        starts = np.searchsorted(auction_index, np.arange(len(batch) + 1))
        auctions = Auctions.from_arrays(starts=starts, ad_index=ad_index.astype(np.int32), **columns)
        batches.append(np.zeros((is_candidate.shape[1] // 2, len(ACTIVITY_COLUMNS))))
        record_activity(auctions, times[batch], np.arange(is_candidate.shape[1]) // 2, batches[-1], np.zeros(2))
    return concat_activity(batches)[:-1]


def simulate_week(get_rate, budget=np.inf, declared_budget=np.inf, day_count=7):
    """Return the detection, and the true coverage. `get_rate(day, hour)` is the probability of entering an auction."""
    rng, days, true_coverage = np.random.default_rng(1), [], []
    for day in range(day_count):
        hours = np.sort(rng.beta(2, 1.5, AUCTION_COUNT)) * 24
        value = 1 + hours / 12
        is_eligible = rng.random((AUCTION_COUNT, CAMPAIGN_COUNT)) < np.reshape(get_rate(day, hours), (-1, 1))
        prices = is_eligible * rng.exponential(1, is_eligible.shape)
        has_budget = prices.cumsum(axis=0) - prices < budget
        is_candidate = is_eligible & has_budget
        activity, clicks = record_day(is_candidate, hours * 3600, value), is_candidate.sum(axis=0) / 10
        activity[clicks == 0] = np.nan
        days.append((activity, (prices * has_budget).sum(axis=0), clicks))
        true_coverage.append(value @ is_candidate / (value @ is_eligible).clip(1))
    activity, cost, clicks = map(np.array, zip(*days, strict=True))
    return detect_exhaustion(activity, cost, clicks, np.full(CAMPAIGN_COUNT, declared_budget)), np.array(true_coverage)


@pytest.mark.parametrize(("declared_budget", "day_count"), [(300.0, 1), (300.0, 7), (np.inf, 7)])
@pytest.mark.parametrize("first_hour", [0, 12])
def test_detect_exhaustion_recovers_coverage_and_budget(declared_budget, day_count, first_hour):
    exhaustion, true_coverage = simulate_week(
        lambda _, hour: 0.2 * (hour > first_hour), 300, declared_budget, day_count
    )
    assert exhaustion.is_exhausted.mean() > 0.97
    assert np.median(np.abs(exhaustion.coverage / true_coverage - 1)) < 0.04
    assert np.median(exhaustion.budget) == pytest.approx(300, rel=0.01)


@pytest.mark.parametrize("has_declared_budget", [False, True])
@pytest.mark.parametrize(
    ("get_rate", "mean_cost"),
    [
        pytest.param(lambda day, hour: 0.2, 800, id="all day"),
        pytest.param(lambda day, hour: 0.001, 4, id="small"),
        pytest.param(lambda day, hour: 0.2 * ((hour > 9) & (hour < 17)), 330, id="office hours"),
        pytest.param(lambda day, hour: 0.02 * (hour < 17), 50, id="small and day-parted"),
        pytest.param(lambda day, hour: 0.2 * (hour < (20 if day < 5 else 14)), 650, id="shorter weekends"),
        pytest.param(lambda day, hour: 0.2 * (hour < (14 if day == 5 else 24)), 800, id="paused once"),
        pytest.param(lambda day, hour: 0.9 * np.exp(-hour / 3), 200, id="fading demand"),
    ],
)
def test_detect_exhaustion_ignores_other_exits(get_rate, mean_cost, has_declared_budget):
    exhaustion, _ = simulate_week(get_rate, declared_budget=mean_cost if has_declared_budget else np.inf)
    assert not exhaustion.is_exhausted.any()
    assert (exhaustion.coverage == 1).all()


def test_concat_activity_equals_one_batch():
    rng = np.random.default_rng(2)
    day = rng.random((500, 30)) < np.geomspace(0.01, 0.5, 30), np.arange(500.0), rng.random(500)
    assert record_day(*day, batch_count=7) == pytest.approx(record_day(*day))
