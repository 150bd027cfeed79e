"""The comparison of each recent day with the usual one. An anomalous day is left out of every window."""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from statistics import median_low
from typing import NamedTuple

from bidwright.analyses.gate.parameters import GateSettings

VOLUME_STATISTICS = ("auctions", "rows")
PERSISTENCE_DAYS = 3  # a change that lasts this many logged days is the new normal
# `bid` follows the live plan, and the plan follows the value level, so in these only a change of unit is an anomaly.
TRACKED_COLUMNS, MAX_TRACKED_RATIO = ("bid", "pcvr", "item_price"), 5.0
MIN_UNIT_RATIO = 8.0
MARKET_PRICE_FLOOR = 0.1  # of the usual score; a lower market_price hardly affects any price

# A day's counts of auctions and rows, and the level of each profiled column.
DayStatistics = Mapping[str, float]


class Comparison(NamedTuple):
    """One statistic of one day. It is normal if `ratio` is between `min_ratio` and `max_ratio`."""

    value: float
    usual: float
    ratio: float
    min_ratio: float
    max_ratio: float

    @property
    def is_anomalous(self) -> bool:
        return not self.min_ratio <= self.ratio <= self.max_ratio

    @property
    def is_unit_change(self) -> bool:
        """Whether the ratio is beyond what chance gives even in a tiny market."""
        return self.is_anomalous and not 1 / MIN_UNIT_RATIO < self.ratio < MIN_UNIT_RATIO

    def describe_value(self) -> str:
        """Return the value beside the usual one, for a message."""
        value, usual = (f"{number:,.0f}" if number >= 100 else f"{number:.3g}" for number in (self.value, self.usual))
        return f"{value}, against the usual {usual}"


def compare_day(day: DayStatistics, usual: DayStatistics, settings: GateSettings) -> dict[str, Comparison]:
    """Return the comparison of each statistic of `day` with that of `usual`."""
    comparisons = {}
    for name, value in day.items():
        max_ratio = MAX_TRACKED_RATIO if name in TRACKED_COLUMNS else 1 + settings.max_jump
        limits = (settings.min_volume, settings.max_volume) if name in VOLUME_STATISTICS else (1 / max_ratio, max_ratio)
        floor = MARKET_PRICE_FLOOR * usual["pctr"] * usual["bid"] if name == "market_price" else 0.0
        numerator, denominator = value + floor, usual[name] + floor
        ratio = numerator / denominator if denominator else float("inf") if numerator else 1.0
        comparisons[name] = Comparison(value, usual[name], ratio, *limits)
    return comparisons


def find_usual_day(days: Sequence[DayStatistics], settings: GateSettings) -> DayStatistics:
    """Return the median of each statistic over `days`, or over the latest days if they agree on a change.

    Of an even number of days the newest is ignored, so that the median is never between a good and a bad day.
    """
    usual = _compute_medians(days if len(days) % 2 else days[:-1])
    latest_days = days[-PERSISTENCE_DAYS:]
    if len(latest_days) == PERSISTENCE_DAYS and _is_anomalous(days[-1], usual, settings):
        new_usual = _compute_medians(latest_days)
        if not any(_is_anomalous(day, new_usual, settings) for day in latest_days):
            return new_usual
    return usual


def compare_days(
    statistics_by_day: Mapping[date, DayStatistics],
    earlier_volumes: Mapping[date, DayStatistics],
    settings: GateSettings,
) -> dict[date, dict[str, Comparison]]:
    """Compare each day of `statistics_by_day`, which is in date order, with the usual one among them.

    Traffic may differ greatly between weekdays, so a volume is also normal if it is like those of both one and two
    weeks earlier. One alone may itself be a bad day. `earlier_volumes` has the VOLUME_STATISTICS of those days.
    """
    usual, comparisons = find_usual_day(list(statistics_by_day.values()), settings), {}
    for day, statistics in statistics_by_day.items():
        comparisons[day] = compare_day(statistics, usual, settings)
        weekly = [
            compare_day(statistics, {**usual, **volumes}, settings)
            for weeks in (1, 2)
            if (volumes := earlier_volumes.get(day - timedelta(weeks=weeks)))
        ]
        for name in VOLUME_STATISTICS if len(weekly) == 2 else ():
            if comparisons[day][name].is_anomalous and not any(week[name].is_anomalous for week in weekly):
                comparisons[day][name] = weekly[0][name]
    return comparisons


def _compute_medians(days: Sequence[DayStatistics]) -> DayStatistics:
    return {name: median_low(day[name] for day in days) for name in days[0]}


def _is_anomalous(day: DayStatistics, usual: DayStatistics, settings: GateSettings) -> bool:
    return any(comparison.is_anomalous for comparison in compare_day(day, usual, settings).values())
