import numpy as np
import pytest

from bidwright.analyses.gate.agreement import infer_tick_size
from bidwright.analyses.gate.calibration import build_calibration_columns, build_click_histogram, estimate_click_ratio


def test_click_ratio_interval_matches_poisson_table():
    _, low, high = estimate_click_ratio(np.array([0.0, 10.0]), np.ones(2))
    assert [*low, *high] == pytest.approx([0, 4.795, 3.689, 18.39], abs=1e-3)


def test_calibration_bands_locate_miscalibrated_range():
    random = np.random.default_rng(0)
    pctr = random.uniform(0, 0.25, 200_000)
    clicked = random.random(len(pctr)) < 0.5 * pctr * np.where(pctr < 0.125, 1, 2)
    columns = build_calibration_columns(build_click_histogram(pctr, np.full(len(pctr), 0.5), clicked))
    assert (columns["ratio"][0], columns["ratio"][-1]) == pytest.approx((1, 2), rel=0.08)


@pytest.mark.parametrize(
    ("amounts", "expected_tick_size"),
    [([0.23, 0.31, 0], 0.01), ([40, 57], 1), ([0.23117, 0.3], 0), ([1.0, 1.0], 0.1), ([0.0], 0), ([], 0)],
)
def test_infer_tick_size_returns_rounding_unit(amounts, expected_tick_size):
    assert infer_tick_size(np.array(amounts, float)) == expected_tick_size
