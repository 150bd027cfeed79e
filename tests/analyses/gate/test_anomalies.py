from datetime import date, timedelta

import pytest

from bidwright.analyses.gate.anomalies import compare_days
from bidwright.analyses.gate.parameters import GateSettings

FIRST_DAY = date(2026, 3, 2)
USUAL = {"auctions": 1000, "rows": 9000, "bid": 1.0, "pctr": 0.05, "market_price": 0.0}


def find_anomalous_offsets(name, values, earlier_volumes=None):
    statistics = {FIRST_DAY + timedelta(offset): USUAL | {name: value} for offset, value in enumerate(values)}
    comparisons = compare_days(statistics, earlier_volumes or {}, GateSettings())
    return [(day - FIRST_DAY).days for day in statistics if comparisons[day][name].is_anomalous]


@pytest.mark.parametrize(
    ("factors", "expected_offsets"),
    [
        ([1], []),
        ([1, 2], [1]),
        ([1, 0.5, 1], [1]),
        ([1, 1, 0, 1], [2]),
        ([1, 1.4, 0.7, 1, 1.2], []),
        ([1, 1, 1, 1, 1, 2, 2], [5, 6]),
        ([1, 1, 1, 1, 2, 2, 2], [0, 1, 2, 3]),
        ([1, 1, 1, 1, 2, 9, 2], [4, 5, 6]),
        ([1, 1, 1, 2, 2, 2, 1], [3, 4, 5]),
    ],
)
def test_anomalous_days_are_those_unlike_current_regime(factors, expected_offsets):
    assert find_anomalous_offsets("pctr", [0.05 * factor for factor in factors]) == expected_offsets


def test_volume_like_that_of_two_earlier_weeks_is_normal():
    assert find_anomalous_offsets("auctions", [1000, 1000, 300]) == [2]
    week_earlier = {FIRST_DAY + timedelta(2 - 7): {"auctions": 330, "rows": 9000}}
    assert find_anomalous_offsets("auctions", [1000, 1000, 300], week_earlier) == [2]
    for count, expected_offsets in ((280, []), (1000, [2])):
        volumes = week_earlier | {FIRST_DAY + timedelta(2 - 14): {"auctions": count, "rows": 9000}}
        assert find_anomalous_offsets("auctions", [1000, 1000, 300], volumes) == expected_offsets


def test_negligible_market_price_is_normal():
    assert find_anomalous_offsets("market_price", [0, 0, 0.0001, 0, 0.04]) == [4]
