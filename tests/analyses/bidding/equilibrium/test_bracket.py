"""The cost bracket of a campaign with one ad, which has the band 95 to 100 and costs `100 * r**2`."""

import numpy as np
import pytest

from bidwright.analyses.bidding.equilibrium.bracket import CostBracket, compute_fallback_rates


@pytest.fixture
def market(make_market):
    return make_market([[4]], max_step=3)


def record_rates(market, rates, is_updated=True):
    bracket = CostBracket(market.problem)
    for rate in rates:
        bracket.record_round(market.make_state(rate), np.array([is_updated]))
    return bracket


@pytest.mark.parametrize(
    ("rates", "is_valid"),
    [
        pytest.param([0.5], False, id="lower_only"),
        pytest.param([2, 1.5], False, id="upper_only"),
        pytest.param([0.5, 2], True, id="both_sides"),
        pytest.param([0.5, 2, 0.99], False, id="cleared_in_band"),
        pytest.param([0.5, 2, 1.8], True, id="streak_of_two"),
        pytest.param([0.5, 2, 1.8, 1.6], False, id="stale_lower"),
        pytest.param([2, 0.5, 0.6, 0.7], False, id="stale_upper"),
        pytest.param([2, 1.8, 0.5, 1.6], True, id="streak_reset"),
    ],
)
def test_bracket_is_valid_with_recent_endpoints_on_both_sides(market, rates, is_valid):
    assert record_rates(market, rates).is_valid.tolist() == [is_valid]


def test_bracket_does_not_expire_while_group_is_not_updated(market):
    assert record_rates(market, [0.5, 2, 2, 2], is_updated=False).is_valid.all()


@pytest.mark.parametrize(("upper_rate", "is_collapsed"), [(0.9005, True), (0.91, False)])
def test_bracket_collapses_at_cost_discontinuity(market, upper_rate, is_collapsed):
    bracket = record_rates(market, [0.9])
    bracket.record_round(market.make_state(upper_rate, cost_factor=2), np.array([True]))
    assert bracket.is_collapsed.tolist() == [is_collapsed]


@pytest.mark.parametrize(
    ("target_cost", "step_size", "expected_rate"),
    [(212.5, 1, 1), (212.5, 0.5, 0.5**0.5), (212.5, 0, 0.5), (0, 1, 0.5 * 4**0.15), (999, 1, 0.5 * 4**0.85)],
)
def test_interpolate_rates_is_linear_in_log_rate(market, target_cost, step_size, expected_rate):
    bracket = record_rates(market, [0.4, 0.5, 2])  # the latest endpoints cost 25 and 400
    assert bracket.interpolate_rates(np.array([target_cost], float), step_size) == pytest.approx([expected_rate])


@pytest.mark.parametrize(("cost_ratio", "expected_scale"), [(0.729, 0.9), (0.0, 0.6), (8.0, 1.0)])
def test_compute_fallback_rates_scales_by_bounded_cube_root(make_market, cost_ratio, expected_scale):
    rates = compute_fallback_rates(make_market([[2, 4]]).problem, np.array([1.0, 2.0]), np.array([cost_ratio]))
    assert rates == pytest.approx([expected_scale, 2 * expected_scale])
