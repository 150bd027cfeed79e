"""Single steps of the search. A campaign of one ad has the band 95 to 100, and costs `100 * r**2`."""

import numpy as np
import pytest

from bidwright.analyses.bidding.equilibrium.bracket import CostBracket
from bidwright.analyses.bidding.equilibrium.search import EquilibriumSearch
from bidwright.analyses.bidding.equilibrium.state import IterationState


def propose_update(state, bracket=None):
    return EquilibriumSearch(state.problem, bracket or CostBracket(state.problem)).propose_update(state)


def test_search_first_step_matches_exhaustive_search(make_market):
    market = make_market([[3, 4]])
    update = propose_update(IterationState.from_baseline(market.problem, market.curves))
    grid_rates = np.concatenate([np.arange(32, 64) / 64, np.arange(32, 64) / 32])
    first, second = np.meshgrid(grid_rates, grid_rates)
    assert update.rates @ [3, 4] == (3 * first + 4 * second)[first**2 + second**2 <= 2].max()
    assert update.rates @ update.rates <= 2


def test_search_damps_reallocation_of_planned_group(make_market):
    update = propose_update(make_market([[1, 4]], max_step=3).make_state(1.0, round_index=1))
    assert update.rates[1] / update.rates[0] == pytest.approx(4**0.6, rel=0.1)
    assert 190 <= 100 * (update.rates**2).sum() <= 200


def test_search_updates_only_groups_outside_band_after_exploration(make_market):
    update = propose_update(make_market([[4], [4], [4]]).make_state([0.9, 0.99, 1.1]))
    assert update.is_updated.tolist() == [True, False, True]
    cost = 100 * update.rates[[0, 2]] ** 2
    assert ((cost > 95) & (cost < 100)).all()


def test_search_stops_when_all_groups_are_in_band(make_market):
    assert propose_update(make_market([[2, 4]]).make_state(0.99)) is None


def test_search_stops_at_max_rounds(make_market):
    market = make_market([[4]], max_rounds=6)
    assert propose_update(market.make_state(1.2, round_index=5)) is not None
    assert propose_update(market.make_state(1.2, round_index=6)) is None


@pytest.mark.parametrize(("rate", "should_stop"), [(0.9, True), (1.1, False)])
def test_search_ignores_one_percent_of_groups_unless_above_tolerance(make_market, rate, should_stop):
    state = make_market(np.full((100, 1), 4)).make_state([rate] + [0.99] * 99)
    assert (propose_update(state) is None) == should_stop


def test_search_leaves_keyword_bids_that_alpha_min_excludes(make_market):
    market = make_market([[4]], alpha_min=1.2)
    update = propose_update(IterationState.from_baseline(market.problem, market.curves))
    assert update.is_updated.all()
    assert update.rates.tolist() == [1.2]


def test_search_interpolates_bracket_to_band_center(make_market):
    market = make_market([[4]])
    bracket = CostBracket(market.problem)
    for rate in (0.8, 1.25):
        state = market.make_state(rate)
        bracket.record_round(state, np.array([True]))
    expected_rate = np.exp(np.interp(97.5, [64, 156.25], np.log([0.8, 1.25])))
    assert propose_update(state, bracket).rates == pytest.approx([expected_rate])


def test_search_takes_fallback_step_where_curve_is_flat(make_market):
    market = make_market([[4]])
    market.curves.cost[:] = 0
    assert propose_update(market.make_state(1.2)).rates == pytest.approx([1.2 * (97.5 / 144) ** (1 / 3)])
