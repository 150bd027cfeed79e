"""The training window of impressions: its split, its reduction to a sample and counts, and its columns."""

from dataclasses import dataclass
from datetime import date, datetime
from functools import partial
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.context import columns, sampling
from bidwright.analyses.context.columns import AFTER_CLICK, IDENTIFYING, UNINFORMATIVE, Role
from bidwright.analyses.context.features import filter_counts
from bidwright.analyses.context.parameters import ContextSettings
from bidwright.analyses.context.sampling import SPLIT_QUANTILES, TOTALS_COLUMN, DatasetSplit
from bidwright.analyses.kernels import Ints
from bidwright.storage.errors import InvalidSettingsError
from bidwright.storage.ingest.impressions.prepare import list_partitions
from bidwright.storage.ingest.metadata import ImpressionsMetadata
from bidwright.storage.store.manifests import Manifest, ObjectRef, Store
from bidwright.tasks.core.days import list_days_ending
from bidwright.tasks.core.stage import NoInputError, StageContext

MIN_CLICKS_ONLY_ROWS = 20  # a smaller day may have a click on every row by chance
TIMESTAMP_SAMPLE_SIZE = 100_000
PARTITION_BATCH_SIZE = 32
PLACEMENT_PATTERNS = ("placement(_id|_name)?$", "^(site|publisher|app)(_id|_name)?$", "domain|site|publisher|app|page")
COLUMNS_SCHEMA = pa.schema([("column", "utf8"), ("type", "utf8"), ("used", "bool"), ("reason", "utf8")])

DayPartition = tuple[date, ObjectRef]


@dataclass(frozen=True)
class ImpressionWindow:
    """The days to train on, oldest first. `has_rates` is false if most of them contain only clicks."""

    manifests: list[Manifest]
    has_rates: bool
    notes: list[str]

    @staticmethod
    def from_context(context: StageContext) -> "ImpressionWindow":
        """Return the window that ends on the context's day. Raises NoInputError if it is empty."""
        store, days = context.store, list_days_ending(context.day, context.settings.context.window_days)
        manifests = [manifest for day in days if (manifest := store.find_manifest("impressions", day))]
        if not manifests:
            fix = "Add them with `bidwright ingest`"
            if stored_days := store.list_days("impressions"):
                fix = f"The store has {stored_days[0]} to {stored_days[-1]}"
            raise NoInputError(f"There are no impressions for {days[0]} to {days[-1]}. {fix}.")
        metadata = {manifest.day: ImpressionsMetadata.from_manifest(manifest) for manifest in manifests}
        clicks_only = [day for day in metadata if metadata[day].click_count >= metadata[day].impression_count]
        if len(clicks_only) > len(manifests) / 2:
            return ImpressionWindow(manifests, False, [])
        excluded = [day for day in clicks_only if metadata[day].row_count >= MIN_CLICKS_ONLY_ROWS]
        # The wording is an input to the stage's fingerprint.
        notes = [f"Left out {day}: it has clicks alone, which would inflate every rate." for day in excluded]
        manifests = [manifest for manifest in manifests if manifest.day not in excluded]
        return ImpressionWindow(manifests, True, notes)

    @property
    def daily_metadata(self) -> list[ImpressionsMetadata]:
        return list(map(ImpressionsMetadata.from_manifest, self.manifests))

    @property
    def row_count(self) -> int:
        return sum(metadata.row_count for metadata in self.daily_metadata)

    @property
    def impression_count(self) -> int:
        return sum(metadata.impression_count for metadata in self.daily_metadata)

    @property
    def click_count(self) -> int:
        return sum(metadata.click_count for metadata in self.daily_metadata)

    @property
    def partitions(self) -> list[DayPartition]:
        return [(manifest.day, ref) for manifest in self.manifests for ref in list_partitions(manifest)]

    def choose_split(self, context: StageContext) -> tuple[DatasetSplit, str]:
        """Return a split by day if possible, or else by time, or else at random, and a note describing it."""
        days, template = ([manifest.day for manifest in self.manifests], "validation starts {}, test starts {}.")
        if len(days) >= 3:
            split = DatasetSplit.from_days(days, [day.impression_count for day in self.daily_metadata])
            note = template.format(*(date.fromordinal(int(start)) for start in split.boundaries))
            return split, f"Split by day: {note}"
        if all(metadata.has_timestamps for metadata in self.daily_metadata):
            read = partial(_sample_timestamps, context.store, self.row_count // TIMESTAMP_SAMPLE_SIZE + 1)
            timestamps = np.concatenate(list(context.map_items("Finding the split", read, self.partitions)))
            validation_start, test_start = np.quantile(timestamps, SPLIT_QUANTILES, method="lower")
            if timestamps.min() < validation_start < test_start:
                split = DatasetSplit("time", (validation_start, test_start))
                zone = ZoneInfo(context.settings.timezone)
                starts = (datetime.fromtimestamp(start / 1e6, zone) for start in split.boundaries)
                note = template.format(*(f"{start:%F %R}" for start in starts))
                return split, f"Fewer than three days, so split by time: {note}"
        if len(days) == 2:
            note = f"trained on {days[0]}; {days[1]} is split at random into validation and test rows."
            return DatasetSplit("random", (0.0, 0.5), days[1]), f"Two days without timestamps: {note}"
        note = "One day without timestamps, so split at random. The metrics may overstate accuracy on later days."
        return DatasetSplit("random", SPLIT_QUANTILES), note

    def compute_sampling_rates(self, settings: ContextSettings) -> tuple[float, float]:
        """Return the sampling rates of unclicked and clicked rows."""
        totals = (self.row_count, self.impression_count, self.click_count)
        return sampling.compute_sampling_rates(*totals, settings.sample_rows)

    def reduce_partitions(self, context: StageContext, split: DatasetSplit) -> tuple[pa.Table, pa.Table]:
        """Return a shuffled sample and exact value counts. Neither grows with the number of partitions."""
        rates = self.compute_sampling_rates(context.settings.context)
        reduce = partial(_reduce_partition, context.store, context.settings.timezone, split, rates)
        samples, counts, partitions = [], [], self.partitions
        for start in range(0, len(partitions), PARTITION_BATCH_SIZE):
            batch = partitions[start : start + PARTITION_BATCH_SIZE]
            for sample, partition_counts in context.map_items("Reducing impressions", reduce, batch):
                samples.append(sample)
                counts.append(partition_counts)
            counts = [_merge_counts(counts)]
        sample = pa.concat_tables(samples, promote_options="default").combine_chunks()
        return sample.take(np.random.default_rng(0).permutation(len(sample))), counts[0]


def _sample_timestamps(store: Store, stride: int, partition: DayPartition) -> Ints:
    return sampling.get_microseconds(store.read_parquet(partition[1], ["timestamp"]))[::stride]


def _reduce_partition(
    store: Store, timezone: str, split: DatasetSplit, rates: tuple[float, float], partition: DayPartition
) -> tuple[pa.Table, pa.Table]:
    day, object_ref = partition
    seed = int(object_ref.digest, 16) + day.toordinal()
    return sampling.reduce_partition(store.read_parquet(object_ref), day, timezone, split, rates, seed)


def _merge_counts(counts: list[pa.Table]) -> pa.Table:
    """Sum tables of value counts, keeping only the largest counts of a high-cardinality column."""
    merged = sampling.sum_counts(pa.concat_tables(counts), "column", "value", "period", "day")
    tables = (merged.filter(pc.equal(merged["column"], name)) for name in merged["column"].unique())
    max_rows = 10 * sampling.MAX_COLUMN_VALUES
    return pa.concat_tables(
        table if len(table) <= max_rows else table.sort_by([("rows", "descending")])[:max_rows] for table in tables
    )


@dataclass(frozen=True)
class ColumnSelection:
    """The role of each context column that the models use, and the reason for each one that is `excluded`."""

    roles: dict[str, Role]
    excluded: dict[str, str]

    @staticmethod
    def from_counts(counts: pa.Table, window: ImpressionWindow, settings: ContextSettings) -> "ColumnSelection":
        """Classify the window's columns from the value `counts` of its training period."""
        excluded = dict(item for day in window.daily_metadata for item in day.withheld_columns.items())
        stored_names = {name for day in window.daily_metadata for name in day.columns}
        _validate_names(settings, stored_names, excluded)
        roles: dict[str, Role] = {}
        for name in sorted(stored_names | {*counts["column"].unique().to_pylist()} - {TOTALS_COLUMN}):
            totals = sampling.rank_values(filter_counts(counts, name))
            values = totals["value"].combine_chunks().drop_null()
            configured_role = columns.find_configured_role(name, settings)
            role = configured_role or columns.infer_role(values)
            reason = columns.find_withholding_reason(name, values, settings)
            if not reason and not configured_role:
                reason = excluded.get(name) or (AFTER_CLICK if columns.is_outcome(name, totals) else None)
            is_constant = len(totals) < 2
            if not reason and (is_constant or (role == "categorical" and pc.max(totals["rows"]).as_py() < 2)):
                reason = UNINFORMATIVE
            if not reason:
                roles[name] = role
                excluded.pop(name, None)
            elif name in stored_names:
                excluded[name] = reason
        return ColumnSelection(roles, excluded)

    def find_placement_column(self, settings: ContextSettings, counts: pa.Table) -> str | None:
        """Return the configured column, or else one named like a placement, or else that with most values."""
        if settings.placement:
            return columns.find_column(settings.placement, self.roles)
        names = [name for name, role in self.roles.items() if role != "number" and not name.startswith("@")]
        names.sort(key=lambda name: (self.roles[name] != "categorical", -len(filter_counts(counts, name))))
        return columns.search_columns(names, *PLACEMENT_PATTERNS, "")

    def to_table(self) -> pa.Table:
        """Return the `context_columns` table."""
        rows = [{"column": name, "type": role, "used": True} for name, role in self.roles.items()]
        for name, reason in sorted(self.excluded.items()):
            rows.append({"column": name, "used": False, "reason": reason})
        return pa.Table.from_pylist(rows, COLUMNS_SCHEMA)

    def build_notes(self) -> list[str]:
        """Return notes that list the identifying columns and those that leak the label."""
        return [
            f"Excluded columns ({reason}): {', '.join(names)}."
            for reason in (IDENTIFYING, AFTER_CLICK)
            if (names := sorted(name for name in self.excluded if self.excluded[name] == reason))
        ]


def _validate_names(settings: ContextSettings, stored_names: set[str], withheld: dict[str, str]) -> None:
    for name in [*columns.get_configured_roles(settings), settings.placement, settings.app_column]:
        if name and not columns.find_column(name, stored_names):
            fix = f"The stored columns are: {', '.join(sorted(stored_names)) or 'none'}."
            if columns.find_column(name, withheld):
                fix = "It was not stored; list it under a type in [context], and ingest the files again."
            raise InvalidSettingsError(f"[context] names the column {name!r}, which the window lacks. {fix}")
