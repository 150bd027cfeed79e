"""The stored profile of a day of auctions: column levels in its metadata, and the tables `outliers` and `ad_values`."""

import functools
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bidwright.analyses.gate.profile import (
    PROFILED_COLUMNS,
    DayProfiler,
    OutlierLimits,
    PartitionSummary,
    summarize_partition,
)
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.storage.store.auction_format import decode_ad_column
from bidwright.storage.store.manifests import Manifest, ObjectRef, Store

OUTLIERS_TABLE, AD_VALUES_TABLE = "outliers", "ad_values"
SAMPLED_PARTITION_COUNT = 3


def summarize_table(table: pa.Table, ad_index: np.ndarray, ad_count: int) -> PartitionSummary:
    """Return the summary of one partition, given the ad of each row."""
    columns = {name: table[name].to_numpy() for name in PROFILED_COLUMNS if name in table.column_names}
    return summarize_partition(ad_index, columns, ad_count)


def build_outliers_table(outliers: dict[str, OutlierLimits]) -> pa.Table:
    """Return the stored form of `outliers`, which must not be empty."""
    return pa.concat_tables(
        pa.table(
            {
                "column": [name] * len(limits.ad_index),
                "ad_index": limits.ad_index,
                "limit": limits.limit,
                "replacement": limits.replacement,
                "rows": limits.row_count,
            }
        )
        for name, limits in outliers.items()
    )


def load_levels(store: Store, log: Manifest) -> dict[str, float]:
    """Return the robust mean of each of PROFILED_COLUMNS that the day has."""
    return AuctionsMetadata.from_manifest(log).levels or _profile_old_log(store, log).levels


def load_outliers(store: Store, log: Manifest) -> dict[str, OutlierLimits]:
    """Return the day's outlier limits, for each column that has outliers."""
    if not AuctionsMetadata.from_manifest(log).levels:
        return _profile_old_log(store, log).outliers
    if OUTLIERS_TABLE not in log.tables:
        return {}
    table = store.read_table(log, OUTLIERS_TABLE)
    column = table["column"].to_numpy()
    arrays = [table[name].to_numpy() for name in ("ad_index", "limit", "replacement", "rows")]
    return {name: OutlierLimits(*(array[column == name] for array in arrays)) for name in dict.fromkeys(column)}


def load_ad_values(store: Store, log: Manifest) -> pa.Table:
    """Return each ad's `ad_id`, its mean `value` of a click, and the number of `rows` behind that."""
    has_table = AD_VALUES_TABLE in log.tables
    table = store.read_table(log, AD_VALUES_TABLE) if has_table else _profile_old_log(store, log).ad_values
    return table.append_column("ad_id", store.read_table(log, "ad_id")["ad_id"])


def build_ad_values_table(profiler: DayProfiler) -> pa.Table:
    """Return the stored table of each ad's mean value, in the order of the day's ads."""
    values, row_counts = profiler.compute_ad_values()
    return pa.table({"value": values, "rows": row_counts})


class _SampledProfile(NamedTuple):
    levels: dict[str, float]
    outliers: dict[str, OutlierLimits]
    ad_values: pa.Table


def _profile_old_log(store: Store, log: Manifest) -> _SampledProfile:
    """Profile a log that a version before 0.4.0 stored, from a few partitions so that `status` stays fast."""
    partitions = log.tables["partitions"]
    indices = np.unique(np.linspace(0, len(partitions) - 1, SAMPLED_PARTITION_COUNT).astype(int))
    sample = tuple(partitions[index] for index in indices)
    return _profile_partitions(store.bucket.location, sample, AuctionsMetadata.from_manifest(log).ad_count)


@functools.lru_cache(maxsize=64)
def _profile_partitions(location: str, partitions: tuple[ObjectRef, ...], ad_count: int) -> _SampledProfile:
    profiler = DayProfiler(ad_count)
    for partition in partitions:
        table = Store(location).read_parquet(partition, ["ad_id", *PROFILED_COLUMNS])
        ad_index, _ = decode_ad_column(table["ad_id"].to_numpy())
        profiler.add_partition(summarize_table(table, ad_index, ad_count))
    return _SampledProfile(profiler.compute_levels(), profiler.find_outliers(), build_ad_values_table(profiler))
