import numpy as np
import pytest

from bidwright.analyses.gate.profile import DayProfiler, replace_outliers, summarize_partition

AD_COUNT, ROW_COUNT = 100, 40_000


def draw_rows(seed=0):
    rng = np.random.default_rng(seed)
    ad_index = rng.integers(AD_COUNT - 1, size=ROW_COUNT)  # the last ad has no rows
    return ad_index, rng.lognormal(3, 0.5, AD_COUNT)[ad_index] * rng.lognormal(0, 0.3, ROW_COUNT)


def profile_rows(ad_index, values, column="item_price"):
    profiler = DayProfiler(AD_COUNT)
    for rows in np.array_split(np.arange(len(values)), 3):
        profiler.add_partition(summarize_partition(ad_index[rows], {column: values[rows]}, AD_COUNT))
    return profiler.compute_levels()[column], profiler.find_outliers().get(column)


def test_clean_column_has_its_mean_as_level_and_no_outliers():
    ad_index, values = draw_rows()
    assert profile_rows(ad_index, values) == (pytest.approx(values.mean()), None)


@pytest.mark.parametrize("outlier_count", [1, 20, 200])
def test_outliers_barely_move_level_and_are_replaced_by_ad_mean(outlier_count):
    ad_index, clean_values = draw_rows()
    values, rows = clean_values.copy(), np.random.default_rng(1).choice(ROW_COUNT, outlier_count, replace=False)
    values[rows] = 1e15
    level, limits = profile_rows(ad_index, values)
    assert level == pytest.approx(clean_values.mean(), rel=0.15)
    assert limits.row_count.sum() == outlier_count
    expected = clean_values.copy()
    expected[rows] = [values[(ad_index == ad) & (values < 1e15)].mean() for ad in ad_index[rows]]
    np.testing.assert_allclose(replace_outliers(ad_index, values, limits), expected)


def test_expensive_ad_has_no_outliers():
    ad_index, values = draw_rows()
    assert profile_rows(ad_index, np.where(ad_index == 7, values * 1000, values))[1] is None


def test_extreme_bid_of_ad_with_one_row_is_replaced_by_level():
    ad_index, values = draw_rows()
    ad_index[5], values[5] = AD_COUNT - 1, 9999
    level, limits = profile_rows(ad_index, values, "bid")
    assert replace_outliers(ad_index, values, limits)[5] == level


def test_heavy_tail_without_gap_has_no_outliers():
    pctr = np.minimum(np.random.default_rng(0).lognormal(-10, 3, ROW_COUNT), 1)
    assert profile_rows(np.zeros(ROW_COUNT, int), pctr, "pctr")[1] is None


def test_extreme_bid_of_ad_with_one_other_row_is_replaced():
    ad_index, values = draw_rows()
    ad_index[5:7], values[5:7] = AD_COUNT - 1, (9999, 2)
    assert replace_outliers(ad_index, values, profile_rows(ad_index, values, "bid")[1])[5] == 2
