import numpy as np
import pytest

from bidwright.analyses.bidding.value_level import estimate_log_change, forecast_value_scales

WEEK = [0.9, 0.9, 1.0, 1.0, 1.1, 1.3, 0.7]


def forecast_level(levels, noise=0.003):
    log_levels = np.log(levels) + np.random.default_rng(0).normal(0, noise, len(levels))
    window = np.flatnonzero(~np.isnan(log_levels))[-7:]
    return np.exp(log_levels[window[-1]]) * forecast_value_scales(log_levels, window, 0.01)[-1]


@pytest.mark.parametrize(
    ("levels", "expected_level"),
    [
        pytest.param([1] * 7 + [2], 2, id="a rise applies at once"),
        pytest.param([1] * 7 + [2, 1], 1, id="a one-day rise is forgotten"),
        pytest.param([1] * 7 + [0.5], 1, id="a one-day drop is ignored"),
        pytest.param([1] * 7 + [0.5, 0.5], 0.5, id="a drop applies on its second day"),
        pytest.param([1] * 7 + [2] + [1] * 6, 1, id="a promotion is not repeated a week later"),
        pytest.param([1] * 14 + [2] + [1] * 6, 1, id="nor with three weeks of history"),
        pytest.param(1.03 ** np.arange(14), 1.03**14, id="rising trend"),
        pytest.param(0.97 ** np.arange(14), 0.97**14, id="falling trend"),
        pytest.param(WEEK * 3 + WEEK[:5], 1.3, id="weekday peak"),
        pytest.param(WEEK * 3 + WEEK[:6], 0.7, id="weekday trough"),
        pytest.param([*WEEK * 2, np.nan, *WEEK[1:], *WEEK[:5]], 1.3, id="weekday peak with a missing day"),
    ],
)
def test_forecast_matches_next_level(levels, expected_level):
    assert forecast_level(np.array(levels, float)) == pytest.approx(expected_level, rel=0.025)


@pytest.mark.parametrize("seed", range(10))
def test_stationary_level_is_not_scaled(seed):
    log_levels = np.random.default_rng(seed).normal(0, 0.005, 29)
    assert (forecast_value_scales(log_levels, np.arange(22, 29), 0.01) == 1).all()


def test_level_change_ignores_new_and_repriced_ads():
    earlier = np.random.default_rng(0).lognormal(0, 1, 50)
    later = 1.2 * earlier
    earlier[:5], later[5:7] = np.nan, 100 * later[5:7]
    assert estimate_log_change(earlier, later, np.ones(50)) == pytest.approx(np.log(1.2))
