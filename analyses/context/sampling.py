"""Reduction of a partition of impressions to exact value counts and a weighted sample.

Internal columns start with `#` and derived context columns with `@`; no input column does.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.context.columns import get_context_columns, replace_dictionary, trim_dictionary
from bidwright.analyses.kernels import Floats, Ints

TRAINING, VALIDATION, TEST = range(3)
SPLIT_QUANTILES = (0.7, 0.85)
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
PARTS_OF_DAY = ("night", "morning", "noon", "evening")
PART_OF_DAY_BY_HOUR = pa.array([0] * 6 + [1] * 6 + [2] * 5 + [3] * 6 + [0], pa.int32())
TIME_VALUES = {
    "@weekday": pa.array(WEEKDAYS),
    "@hour": pa.array(map(str, range(24)), pa.string()),
    "@minute": pa.array(map(str, range(60)), pa.string()),
    "@part_of_day": pa.array(PARTS_OF_DAY),
}
IMPRESSIONS_PER_SUBROW, MAX_SUBROWS = 5, 10
MAX_COLUMN_VALUES = 100_000  # less frequent values share one code
TOTALS_COLUMN = "#all"  # a counted column with a single value, so that totals stay exact
SUM_COLUMNS = ("rows", "clicked_rows", "impressions", "clicks")


@dataclass(frozen=True)
class DatasetSplit:
    """A split into training, validation and test periods. Days before `first_day` are all for training.

    `boundaries` are day ordinals, epoch microseconds or uniform draws, according to `method`.
    """

    method: Literal["day", "time", "random"]
    boundaries: tuple[float, float]
    first_day: date = date.min

    @staticmethod
    def from_days(days: Sequence[date], impression_counts: Sequence[int]) -> "DatasetSplit":
        """Return the split of three or more whole days that is nearest to SPLIT_QUANTILES."""
        shares = np.cumsum(impression_counts)[:-1] / sum(impression_counts)
        test_index = 2 + int(np.abs(shares[1:] - SPLIT_QUANTILES[1]).argmin())
        validation_index = 1 + int(np.abs(shares[: test_index - 1] - SPLIT_QUANTILES[0]).argmin())
        return DatasetSplit("day", (days[validation_index].toordinal(), days[test_index].toordinal()))

    def assign_periods(self, table: pa.Table, day: date, draws: Floats) -> Ints:
        """Return the period of each row of `table`. `draws` has a uniform random number for each."""
        if day < self.first_day:
            return np.full(len(table), TRAINING)
        if self.method == "day":
            return np.full(len(table), np.searchsorted(self.boundaries, day.toordinal(), "right"))
        keys = get_microseconds(table) if self.method == "time" else draws
        return np.searchsorted(self.boundaries, keys, "right")


def get_microseconds(table: pa.Table) -> Ints:
    """Return the `timestamp` column in microseconds since the epoch."""
    return table["timestamp"].cast(pa.timestamp("us", "UTC"), safe=False).cast(pa.int64()).to_numpy()


def compute_sampling_rates(
    row_count: int, impression_count: int, click_count: int, sample_size: int
) -> tuple[float, float]:
    """Return the sampling rates of unclicked and clicked rows. Clicks are oversampled up to half the sample."""
    if impression_count != row_count:  # estimate the count after `split_aggregated_rows`
        row_count = min(MAX_SUBROWS * row_count, row_count + impression_count // IMPRESSIONS_PER_SUBROW)
    if row_count <= sample_size:
        return 1.0, 1.0
    clicked_count = max(min(click_count, row_count), 1)
    sampled_clicks = min(clicked_count, max(sample_size / 2, sample_size * clicked_count / row_count))
    clicked_rate = sampled_clicks / clicked_count
    return min((sample_size - sampled_clicks) / row_count, 1.0) or clicked_rate, clicked_rate


def derive_time_columns(table: pa.Table, days: pa.Array, timezone: str) -> dict[str, pa.DictionaryArray]:
    """Return the local weekday, hour, minute and part of day, as far as `table` determines them."""
    codes = {"@weekday": pc.day_of_week(days)}
    if "timestamp" in table.column_names:
        # UTC offsets are whole minutes, so each distinct minute is converted only once.
        timestamps = table["timestamp"].combine_chunks().cast(pa.timestamp("us", "UTC"), safe=False)
        minutes = pc.divide(timestamps.cast(pa.int64()), 60_000_000).dictionary_encode()
        local_times = pc.multiply(minutes.dictionary, 60).cast(pa.timestamp("s", timezone))
        codes["@hour"] = pc.hour(local_times).take(minutes.indices)
        codes["@minute"] = pc.minute(local_times).take(minutes.indices)
        codes["@part_of_day"] = PART_OF_DAY_BY_HOUR.take(codes["@hour"])
    elif "hour" in table.column_names:
        column = table["hour"].combine_chunks()
        unpadded_hours = pc.replace_substring_regex(column.dictionary, r"^0(\d)$", r"\1")
        hours = pc.index_in(unpadded_hours, TIME_VALUES["@hour"])
        codes["@part_of_day"] = PART_OF_DAY_BY_HOUR.take(hours).take(column.indices)
    return {
        name: pa.DictionaryArray.from_arrays(indices.cast(pa.int32()), TIME_VALUES[name])
        for name, indices in codes.items()
    }


def extract_context(table: pa.Table, days: pa.Array, timezone: str) -> dict[str, pa.DictionaryArray]:
    """Return the context columns of `table` and those derived from its time."""
    return get_context_columns(table) | derive_time_columns(table, days, timezone)


def extract_hosts(urls: pa.DictionaryArray) -> pa.DictionaryArray:
    """Return the lower-case host name of each URL, without `www.`."""
    pattern = r"^(?:\w+://)?(?:www\.)?([^/:?#]*).*"
    hosts = pc.replace_substring_regex(pc.utf8_lower(urls.dictionary), pattern, r"\1")
    return replace_dictionary(urls, hosts)


def split_aggregated_rows(table: pa.Table, rng: np.random.Generator) -> tuple[pa.Table, Floats]:
    """Split each row of many impressions into subrows, so that it contributes to every period and fold.

    Also returns a uniform draw for each subrow. The draws of one row's subrows are evenly spaced.
    """
    impressions, clicks = table["impressions"].to_numpy(), table["clicks"].to_numpy()
    draws = rng.random(len(table))
    if impressions.max() < 2 * IMPRESSIONS_PER_SUBROW:
        return table, draws
    subrow_counts = np.clip(impressions // IMPRESSIONS_PER_SUBROW, 1, MAX_SUBROWS)
    shares = (np.arange(MAX_SUBROWS) < subrow_counts[:, None]) / subrow_counts[:, None]
    subrow_clicks = rng.multinomial(clicks, shares)
    subrow_impressions = subrow_clicks + rng.multinomial(impressions - clicks, shares)
    rows, subrows = np.nonzero(subrow_impressions)
    table = table.drop_columns(["impressions", "clicks"]).take(rows)
    table = table.append_column("impressions", [subrow_impressions[rows, subrows]])
    table = table.append_column("clicks", [subrow_clicks[rows, subrows]])
    return table, (subrows + draws[rows]) / subrow_counts[rows]


def reduce_partition(
    table: pa.Table, day: date, timezone: str, split: DatasetSplit, rates: tuple[float, float], seed: int
) -> tuple[pa.Table, pa.Table]:
    """Return a sample, and the value counts of all rows: SUM_COLUMNS by `column`, `value`, `day` and `period`.

    `rates` are the sampling rates of unclicked and clicked rows. Weights are relative to a clicked row's.
    """
    rng, (unclicked_rate, clicked_rate) = np.random.default_rng(seed), rates
    table, draws = split_aggregated_rows(table, rng)
    periods = split.assign_periods(table, day, draws)
    impressions, clicks = table["impressions"].to_numpy(), table["clicks"].to_numpy()
    columns = extract_context(table, pa.repeat(day, len(table)), timezone)
    counter = _ValueCounter(periods, impressions, clicks)
    counted_columns = columns | {TOTALS_COLUMN: pa.nulls(len(table), pa.dictionary(pa.int32(), pa.string()))}
    counts = pa.concat_tables(counter.count_values(name, column) for name, column in counted_columns.items())
    row_rates = np.where(clicks > 0, clicked_rate, unclicked_rate)
    sampled_rows = np.flatnonzero(rng.random(len(table)) < row_rates)
    weights = clicked_rate / row_rates[sampled_rows]
    sample = {name: trim_dictionary(column.take(sampled_rows)) for name, column in columns.items()} | {
        "#impressions": impressions[sampled_rows] * weights,
        "#clicks": clicks[sampled_rows] * weights,
        "#day": np.full(len(sampled_rows), day.toordinal(), np.int32),
        "#period": periods[sampled_rows].astype(np.int8),
    }
    return pa.table(sample), counts.append_column("day", [np.full(len(counts), day.toordinal(), np.int32)])


class _ValueCounter:
    def __init__(self, periods: Ints, impressions: Ints, clicks: Ints) -> None:
        self.periods, self.clicked_rows = periods, np.flatnonzero(clicks)
        self.weights = None if impressions.max() == 1 else impressions  # unweighted counting is faster
        self.clicks = clicks[self.clicked_rows]

    def count_values(self, name: str, column: pa.DictionaryArray) -> pa.Table:
        """Return SUM_COLUMNS for the MAX_COLUMN_VALUES most frequent pairs of value and period."""
        values = pa.concat_arrays([column.dictionary, pa.nulls(1, pa.string())])
        cells = column.indices.fill_null(len(values) - 1).to_numpy() + self.periods * len(values)
        cell_count, clicked_cells = 3 * len(values), cells[self.clicked_rows]
        row_counts = np.bincount(cells, minlength=cell_count)
        impressions = row_counts if self.weights is None else np.bincount(cells, self.weights, cell_count)
        clicks = np.bincount(clicked_cells, self.clicks, cell_count)
        sums = (row_counts, np.bincount(clicked_cells, minlength=cell_count), impressions, clicks)
        top_cells = np.flatnonzero(row_counts)
        top_cells = top_cells[np.argsort(-row_counts[top_cells], kind="stable")[:MAX_COLUMN_VALUES]]
        columns = {
            "column": pa.repeat(name, len(top_cells)),
            "value": values.take(top_cells % len(values)),
            "period": (top_cells // len(values)).astype(np.int8),
        }
        for key, totals in zip(SUM_COLUMNS, sums, strict=True):
            columns[key] = totals[top_cells].astype(np.int64)
        return pa.table(columns)


def sum_counts(counts: pa.Table, *keys: str) -> pa.Table:
    """Return SUM_COLUMNS of `counts`, summed by `keys`."""
    totals = counts.group_by(keys, use_threads=False).aggregate([(name, "sum") for name in SUM_COLUMNS])
    return totals.rename_columns([name.removesuffix("_sum") for name in totals.column_names]).combine_chunks()


def rank_values(counts: pa.Table) -> pa.Table:
    """Return `counts` summed by value, most frequent first."""
    return sum_counts(counts, "value").sort_by([("rows", "descending"), ("value", "ascending")])
