"""The group knapsack against HiGHS and exhaustive search."""

import itertools

import numpy as np
import pytest

from benchmarks.optimizer import maximize_gmv_with_highs
from bidwright.analyses.bidding.knapsack import compute_upper_bound, solve_knapsack

SHAPES = ("concave", "irregular", "dominant_ad", "decreasing")


def generate_knapsack(shape, ad_count, seed, max_option_count=12):
    rng = np.random.default_rng([ad_count, seed])
    option_counts, scales = rng.integers(1, max_option_count + 1, ad_count), rng.lognormal(0, 1, ad_count)
    if shape == "dominant_ad":
        scales[0] = 5 * scales.sum()
    cost, gmv = [], []
    for count, scale in zip(option_counts, scales, strict=True):
        if shape == "irregular":
            increments, roi = scale * rng.lognormal(0, 1.5, count), rng.lognormal(0, 1, count)
        else:
            increments, roi = (scale * rng.uniform(0.8, 1.2, count), rng.uniform(2, 8) / np.arange(1, count + 1))
        if shape == "decreasing":  # GMV falls as cost rises, so only `min_cost` selects the costlier options
            roi = np.where(np.arange(count) < count / 3, roi, -0.1 * rng.random(count))
        cost.append(increments.cumsum())
        gmv.append((increments * roi).cumsum().clip(0))
    lowest, highest = sum(ad_cost[0] for ad_cost in cost), sum(ad_cost[-1] for ad_cost in cost)
    max_cost = lowest + rng.uniform(0.3, 0.9) * (highest - lowest) + 1e-6
    offsets = np.append(0, option_counts.cumsum())
    return offsets, np.concatenate(cost), np.concatenate(gmv), 0.95 * max_cost, max_cost


def assert_matches_highs(shape, ad_count, seed):
    offsets, cost, gmv, min_cost, max_cost = knapsack = generate_knapsack(shape, ad_count, seed)
    choice = solve_knapsack(*knapsack)
    assert ((offsets[:-1] <= choice) & (choice < offsets[1:])).all()
    optimal_gmv = maximize_gmv_with_highs(*knapsack)
    if np.isnan(optimal_gmv):
        optimal_gmv = maximize_gmv_with_highs(offsets, cost, gmv, 0.0, max_cost)
    else:
        assert cost[choice].sum() >= min_cost
    assert cost[choice].sum() <= max_cost
    assert gmv[choice].sum() >= 0.999 * optimal_gmv
    assert compute_upper_bound(offsets, cost, gmv, max_cost) >= optimal_gmv * (1 - 1e-9)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ad_count", [1, 2, 8, 40, 500])
def test_solve_knapsack_matches_highs(shape, ad_count):
    for seed in range(3 if ad_count < 40 else 1):
        assert_matches_highs(shape, ad_count, seed)


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("ad_count", [3, 5, 15, 30, 100, 250])
def test_solve_knapsack_matches_highs_on_many_seeds(shape, ad_count):
    for seed in range(10):
        assert_matches_highs(shape, ad_count, seed)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("shape", SHAPES)
def test_solve_knapsack_matches_exhaustive_search_at_any_scale(shape, unit):
    for seed in range(40):
        offsets, cost, gmv, min_cost, max_cost = generate_knapsack(shape, 4, seed, max_option_count=5)
        all_choices = np.array(list(itertools.product(*map(range, offsets[:-1], offsets[1:]))))
        total_cost, total_gmv = cost[all_choices].sum(axis=1), gmv[all_choices].sum(axis=1)
        is_in_band = (min_cost <= total_cost) & (total_cost <= max_cost)
        optimal_gmv = total_gmv[is_in_band if is_in_band.any() else total_cost <= max_cost].max()
        choice = solve_knapsack(offsets, cost * unit, gmv * unit, min_cost * unit, max_cost * unit)
        assert gmv[choice].sum() == pytest.approx(optimal_gmv, rel=3e-4)


def test_solve_knapsack_returns_cheapest_options_when_infeasible():
    offsets, cost = np.array([0, 2, 4]), np.array([2.0, 3.0, 1.0, 5.0])
    assert solve_knapsack(offsets, cost, 2 * cost, 0.5, 1.0).tolist() == [0, 2]


def test_solve_knapsack_takes_zero_cost_gmv_with_zero_budget():
    choice = solve_knapsack(np.array([0, 3]), np.array([0.0, 0.0, 1.0]), np.array([0.0, 4.0, 9.0]), 0.0, 0.0)
    assert choice.tolist() == [1]
