"""Each LLVM intrinsic against numpy. An intrinsic can be called only from compiled code."""

import numba
import numpy as np
import pytest

from bidwright.analyses.replay import intrinsics
from bidwright.analyses.replay.intrinsics import LANE_COUNT

add_to_row = numba.njit(lambda array, row, values: intrinsics.add_to_row(array, row, values))
select_branchless = numba.njit(
    lambda condition, if_true, if_false: intrinsics.select_branchless(condition, if_true, if_false)
)
fill_lanes = numba.njit(lambda array, start, value: intrinsics.fill_lanes(array, start, value))
find_first_max = numba.njit(lambda array, start, count: intrinsics.find_first_max(array, start, count))
prefetch_row = numba.njit(lambda array, row: intrinsics.prefetch_row(array, row))
set_row = numba.njit(lambda array, row, values: intrinsics.set_row(array, row, values))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("value_count", [3, 5])
def test_set_row_matches_slice_assignment(rng, value_count):
    actual = rng.normal(size=(4, 5))
    expected = actual.copy()
    for row in (3, 0, 2):
        values = rng.normal(size=value_count)
        set_row(actual, row, tuple(values))
        expected[row, :value_count] = values
        assert np.array_equal(actual, expected)


@pytest.mark.parametrize(("value_count", "index_type"), [(3, np.int64), (5, np.uint32)])
def test_add_to_row_matches_add_at(rng, value_count, index_type):
    actual = rng.normal(size=(4, 5))
    expected = actual.copy()
    rows, values = rng.integers(0, 4, 50).astype(index_type), rng.normal(size=(50, value_count))
    for row, row_values in zip(rows, values, strict=True):
        add_to_row(actual, row, tuple(row_values))
    np.add.at(expected[:, :value_count], rows, values)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("values", [[-1, 0, 7, 2**62], [np.nan, -np.inf, 0.0, 1.5]])
def test_choose_matches_where(rng, values):
    conditions, (if_true, if_false) = rng.random(50) < 0.5, rng.choice(values, (2, 50))
    actual = list(map(select_branchless, conditions, if_true, if_false))
    assert np.array_equal(actual, np.where(conditions, if_true, if_false), equal_nan=True)


@pytest.mark.parametrize("start", [0, 3, LANE_COUNT])
def test_fill_lanes_matches_slice_assignment(rng, start):
    actual = rng.normal(size=2 * LANE_COUNT)
    expected = actual.copy()
    fill_lanes(actual, start, 2.5)
    expected[start : start + LANE_COUNT] = 2.5
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize("value_limit", [1, 4, 2**63], ids=["zeros", "ties", "full_range"])
def test_find_first_max_matches_max_and_argmax(rng, value_limit):
    array = rng.integers(0, value_limit, 3 * LANE_COUNT)
    for start in range(2 * LANE_COUNT + 1):
        for count in range(1, LANE_COUNT + 3):
            values = array[start : start + min(count, LANE_COUNT)]
            assert find_first_max(array, start, count) == (values.max(), values.argmax())


def test_prefetch_row_leaves_array_unchanged_at_any_index(rng):
    array = rng.normal(size=(4, 5))
    expected = array.copy()
    for row in (-1, 0, 3, 4, 10**9):
        prefetch_row(array, row)
    assert np.array_equal(array, expected)
