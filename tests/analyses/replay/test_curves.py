"""The take rate grid, and lookups on response curves."""

import numpy as np
import pytest

from bidwright.analyses.replay import grid
from bidwright.analyses.replay.curves import Curves

STEP = 1 / 32
# Ad 0 has increments at 1, at the next grid point, and at 2. Ad 1 never wins.
POINTS = grid.to_grid_points(np.array([1, 1 + STEP, 2]))
COST = np.array([2.0, 4.0, 10.0])
CURVES = Curves.from_cells(2, np.zeros(3, np.int32), POINTS, COST, 3 * COST, COST)


def test_grid_has_32_points_per_doubling_at_every_scale():
    rates = np.array([1e-60, 1e-9, 0.3, 150.0, 1e200])
    assert (grid.to_grid_points(2 * rates) - grid.to_grid_points(rates) == 32).all()
    assert (grid.to_take_rates(grid.to_grid_points(rates)) <= rates).all()
    assert (grid.to_take_rates(grid.to_grid_points(rates) + 1) > rates).all()


@pytest.mark.parametrize(
    ("rate", "expected_cost"), [(0, 0), (0.9, 0), (1, 2), (1 + STEP / 4, 2.5), (1.5, 4), (2 - STEP / 2, 7), (99, 10)]
)
def test_interpolate_totals_is_linear_between_grid_points(rate, expected_cost):
    cost, gmv, _ = CURVES.interpolate_totals(np.array([0, 1]), np.array([rate, rate]))
    assert (cost.tolist(), gmv.tolist()) == ([expected_cost, 0], [3 * expected_cost, 0])


@pytest.mark.parametrize(
    ("cost", "preferred_rate", "expected_rate"),
    [(3, 9, 1 + STEP / 2), (4, 1.5, 1.5), (4, 0.1, 1 + STEP), (4, 9, 2 - STEP), (0, 0.5, 0.5), (99, 1, 2), (10, 5, 5)],
)
def test_find_rate_returns_solution_closest_to_preferred_rate(cost, preferred_rate, expected_rate):
    rates = CURVES.find_rate(CURVES.cost, np.array([0, 1]), np.full(2, cost, float), np.full(2, preferred_rate))
    assert rates == pytest.approx([expected_rate, preferred_rate])


def test_clip_to_rates_preserves_lookups_within_range():
    rng = np.random.default_rng(1)
    ad_index = np.sort(rng.integers(0, 20, 600)).astype(np.int32)
    point_offsets = [np.sort(rng.choice(200, count, replace=False)) for count in np.bincount(ad_index)]
    points = np.concatenate(point_offsets) + POINTS[0] - 100
    cost = rng.random(600).cumsum()
    curves, min_rate = Curves.from_cells(20, ad_index, points, cost, cost, cost), rng.uniform(0.1, 2, 20)
    clipped = curves.clip_to_rates(min_rate, 2 * min_rate)
    query_ads = np.repeat(np.arange(20), 50)
    rates = min_rate[query_ads] * np.tile(np.linspace(1, 2, 50), 20)
    assert len(clipped.grid_point) < len(points) / 3
    assert np.array_equal(clipped.interpolate_totals(query_ads, rates), curves.interpolate_totals(query_ads, rates))


def test_point_shift_of_one_doubling_halves_rates_of_that_ad_only():
    curves = Curves.concat_ads([CURVES, CURVES._replace(point_shift=np.array([32, 0], np.int32))], 100)
    rates, cost = np.linspace(0.5, 2.5, 301), np.linspace(0, 11, 301)
    original_ad, shifted_ad = np.zeros(301, int), np.full(301, 2)
    expected_totals = CURVES.interpolate_totals(original_ad, rates)
    assert np.array_equal(curves.interpolate_totals(original_ad, rates), expected_totals)
    assert np.array_equal(curves.interpolate_totals(shifted_ad, rates / 2), expected_totals)
    assert np.array_equal(
        2 * curves.find_min_rate(curves.cost, shifted_ad, cost), curves.find_min_rate(curves.cost, original_ad, cost)
    )
