"""The window: the days of auction logs that a plan averages over."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.gate.anomalies import Comparison
from bidwright.analyses.gate.profile import OutlierLimits
from bidwright.analyses.kernels import Floats, Ints
from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.auctions.profile import load_levels, load_outliers
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.storage.store.manifests import Manifest, Store
from bidwright.tasks.core.days import list_days_ending
from bidwright.tasks.core.formatting import format_names
from bidwright.tasks.core.stage import NoInputError, StageContext
from bidwright.tasks.replay.history import compare_history
from bidwright.tasks.replay.truncation import Truncation, find_truncation, has_keyword_bids_only
from bidwright.tasks.replay.value_levels import compute_anchor_scales, compute_value_scales

VALUE_COLUMNS = ("pcvr", "item_price")
MIN_SCREENED_AUCTIONS = 50  # a day; in a smaller market, chance alone makes days look anomalous


@dataclass(frozen=True)
class Window:
    """The auction logs of a range of days. `logs` has a manifest for each day with auctions, oldest first."""

    store: Store
    logs: list[Manifest]
    missing_days: list[date]
    excluded_days: list[date]
    anomalies: dict[date, str] = field(default_factory=dict)  # why each anomalous day is left out
    value_scales: dict[date, float] = field(default_factory=dict)  # multiplies a day's pcvr; by default 1
    truncation: Truncation | None = None

    @staticmethod
    def from_context(context: StageContext, day_count: int | None = None) -> "Window":
        """Return the window of `day_count` days, by default `window_days`, that ends on the context's day.

        It leaves out `exclude_days` and anomalous days. If all days are anomalous it keeps the newest, for which
        the gate holds the plan. Its `value_scales` bring each day to the value level forecast for the next day.
        Of a truncated log it also leaves out the days on keyword bids, whose rows lack the plan's winners.
        """
        settings = context.settings.bids
        days = list_days_ending(context.day, day_count or settings.window_days)
        window, history = (
            Window.from_days(context.store, days, settings.exclude_days),
            compare_history(context, day_count),
        )
        anomalies = {log.day: reason for log in window.logs if (reason := _describe_anomalies(history[log.day]))}
        if len(anomalies) == len(window.logs):
            del anomalies[window.logs[-1].day]
        logs = [log for log in window.logs if log.day not in anomalies]
        unusable_days = {*settings.exclude_days, *anomalies}
        if truncation := find_truncation(context, logs, unusable_days):
            logs = [log for log in logs if not has_keyword_bids_only(context.store, log)]
        scales = compute_value_scales(context.store, context.day, logs, unusable_days, truncation is not None)
        value_scales = {log.day: scale for log, scale in zip(logs, scales.tolist(), strict=True) if scale != 1}
        return replace(window, logs=logs, anomalies=anomalies, value_scales=value_scales, truncation=truncation)

    @staticmethod
    def from_days(store: Store, days: list[date], exclude: Collection[date] = ()) -> "Window":
        """Return the window of those `days` that are not in `exclude`. Raises NoInputError if none has a log."""
        log_by_day = {day: store.find_manifest("auctions", day) for day in days if day not in exclude}
        logs = [log for log in log_by_day.values() if log]
        missing_days = [day for day, log in log_by_day.items() if not log]
        excluded_days = [day for day in days if day in exclude]
        if not logs:
            period = f"{days[0]} to {days[-1]}" if len(days) > 1 else days[0]
            qualifier = ", outside exclude_days" if excluded_days else ""
            hint = "Add them with `bidwright ingest`"
            if stored_days := store.list_days("auctions"):
                hint = f"The store has {stored_days[0]} to {stored_days[-1]}"
            raise NoInputError(f"There are no auctions for {period}{qualifier}. {hint}.")
        return Window(store, logs, missing_days, excluded_days)

    @cached_property
    def anchor(self) -> "Window | None":
        """The days on which a truncated log's baseline is measured, at this window's value level; None if none."""
        if not self.truncation or not (logs := self.truncation.anchor_logs):
            return None
        scales = compute_anchor_scales(self.store, logs, self.logs[-1]) * self.value_scales.get(self.logs[-1].day, 1.0)
        if not self.value_scales:  # this window is at its mean level, and not at that of its last day
            scales *= compute_anchor_scales(self.store, self.logs, self.logs[-1]).mean() ** -1
        value_scales = {log.day: scale for log, scale in zip(logs, scales.tolist(), strict=True)}
        return Window(self.store, logs, [], [], value_scales=value_scales)

    def has_column(self, column: str) -> bool:
        """Return whether any day's log has the input column."""
        return any(column in columns for columns in self._columns_by_day.values())

    def validate_columns(self) -> None:
        """Raise InvalidInputError if only some days have one of VALUE_COLUMNS, as their GMV units would differ."""
        for column in VALUE_COLUMNS:
            days_without = [str(day) for day, columns in self._value_columns_by_day.items() if column not in columns]
            if 0 < len(days_without) < len(self.logs):
                raise InvalidInputError(
                    f"The auctions of {', '.join(days_without)} have no {column} column, and other days of the "
                    f"window do. Ingest those days again with it, using --replace."
                )

    @property
    def gmv_unit(self) -> str:
        """The unit of GMV, which depends on the columns that the logs have."""
        if self._has_value_column("item_price"):
            return "money"
        return "expected conversions" if self._has_value_column("pcvr") else "expected clicks"

    def build_notes(self) -> list[str]:
        """Return notes on missing days, excluded days and missing value columns."""
        # The report compares these with the notes stored in a plan, so their text must stay the same.
        notes = []
        if self.missing_days:
            notes.append(
                f"No auctions for {', '.join(map(str, self.missing_days))}: "
                f"averaged over the other {len(self.logs)} day(s)."
            )
        if self.excluded_days:
            notes.append(f"Left out by exclude_days: {', '.join(map(str, self.excluded_days))}.")
        if self.truncation:
            notes.append(f"{self.truncation.describe_anchor()}.")
        if scales := self.value_scales.values():
            notes.append(
                f"The level of pcvr times item_price is changing, so each day is replayed at the next day's forecast "
                f"level: {min(scales):.2f} to {max(scales):.2f} times its own."
            )
        if missing_columns := [column for column in VALUE_COLUMNS if not self._has_value_column(column)]:
            meaning = "counts every click as a sale" if self._has_value_column("item_price") else f"is {self.gmv_unit}"
            notes.append(f"The logs have no {' or '.join(missing_columns)}, so GMV {meaning}.")
        return notes

    def build_warnings(self) -> list[str]:
        """Return a message for each anomalous day, and for each day with outlier rows."""
        warnings = [f"{day} is left out as anomalous: {reason}." for day, reason in self.anomalies.items()]
        for log, ads, outliers in zip(self.logs, self._ad_tables, self.outliers, strict=True):
            for column, limits in outliers.items():
                ad_ids = format_names(ads["ad_id"].take(limits.ad_index).to_pylist())
                warnings.append(
                    f"{limits.row_count.sum():,} row(s) of {log.day} have an extreme {column}, and are replayed with "
                    f"their ad's mean instead. The ads are {ad_ids}."
                )
        return warnings

    @cached_property
    def outliers(self) -> list[dict[str, OutlierLimits]]:
        """For each log, the outlier limits of each column that has outliers."""
        return [load_outliers(self.store, log) for log in self.logs]

    def _has_value_column(self, column: str) -> bool:
        return any(column in columns for columns in self._value_columns_by_day.values())

    @cached_property
    def _value_columns_by_day(self) -> dict[date, list[str]]:
        # A column of ones, as from the mapping "=1", is the same as an absent one.
        levels_by_day = {log.day: load_levels(self.store, log) for log in self.logs}
        return {
            day: [column for column in VALUE_COLUMNS if levels.get(column, 1) != 1]
            for day, levels in levels_by_day.items()
        }

    @cached_property
    def _columns_by_day(self) -> dict[date, list[str]]:
        return {log.day: AuctionsMetadata.from_manifest(log).columns for log in self.logs}

    @cached_property
    def _ad_tables(self) -> list[pa.Table]:
        return [self.store.read_table(log, "ad_id") for log in self.logs]

    @cached_property
    def ad_ids(self) -> pa.Array:
        """The sorted ids of the ads of all days. Every per-ad array of the window is in this order."""
        return pc.unique(pa.concat_tables(self._ad_tables)["ad_id"]).sort()

    @cached_property
    def ad_indices(self) -> list[Ints]:
        """For each log, the index in `ad_ids` of each of its ads."""
        return [pc.index_in(ads["ad_id"], self.ad_ids).to_numpy() for ads in self._ad_tables]

    @cached_property
    def campaign_ids(self) -> pa.Array:
        """Each ad's campaign id on the latest day that has one, or else the ad's own id."""
        latest_first = pa.concat_tables(ads.drop_null() for ads in reversed(self._ad_tables)).combine_chunks()
        campaign_ids = latest_first["campaign_id"].take(pc.index_in(self.ad_ids, latest_first["ad_id"]))
        return pc.coalesce(campaign_ids, self.ad_ids).combine_chunks()

    @cached_property
    def ad_day_counts(self) -> Floats:
        """The number of logged days since each ad first appeared, which is the divisor of its daily means."""
        day_counts = np.zeros(len(self.ad_ids))
        for day_count, ad_indices in enumerate(reversed(self.ad_indices), 1):
            day_counts[ad_indices] = day_count
        return day_counts


def _describe_anomalies(comparisons: dict[str, Comparison]) -> str:
    is_large = comparisons["auctions"].usual >= MIN_SCREENED_AUCTIONS
    return "; ".join(
        f"{name} {comparison.describe_value()}"
        for name, comparison in comparisons.items()
        if (comparison.is_anomalous if is_large else comparison.is_unit_change)
    )
