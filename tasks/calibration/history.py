"""The days that a calibration is fitted on, and their clicks and sales in bounded memory."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.calibration.features import FEATURE_STEP, PARTS
from bidwright.analyses.calibration.regression import sample_rows
from bidwright.analyses.kernels import Floats, Ints
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.calibration.daily import DAY_OUTCOMES_STAGE, get_pcvr_level
from bidwright.tasks.core.days import list_days_ending
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.conversions import MatchedSales, get_conversions_inputs, match_conversions
from bidwright.tasks.replay.history import compare_history
from bidwright.tasks.replay.window import Window

MAX_RELEASE_RATIO = 3  # an earlier day's pcvr level within this factor of the usual one is from another model
SAMPLED_CLICKS_PER_DAY = 20_000  # plus up to one for each ad
CLICKS_PER_MATCH = 4_000_000  # about this many clicks are in memory while conversions are matched to them


class DaySales(NamedTuple):
    """One day's clicks and sales. Ad indices are those of `History.window`.

    Attributes:
        level: The day's mean `pcvr`.
        mature_click_count: The sum of the clicks' maturities.
        ad_index, features, predicted: A sample of the clicks. `predicted` sums to each ad's mature `pcvr`.
        sale_ads, sale_features, value_ratios: Every click with a sale, and its `sale / item_price`.
    """

    day: date
    level: float
    mature_click_count: float
    ad_index: Ints
    features: Floats
    predicted: Floats
    sale_ads: Ints
    sale_features: Floats
    value_ratios: Floats


@dataclass
class History:
    """The logs that a calibration reads: `window` has those of `plan_window`, and `click_logs` to fit on."""

    context: StageContext
    plan_window: Window
    window: Window
    click_logs: list[Manifest]
    matches: list[MatchedSales] = field(default_factory=list)  # filled by `iter_sales`, without their arrays

    @staticmethod
    def from_context(context: StageContext, plan_window: Window) -> "History | None":
        """Return the history for a plan on `plan_window`, or None if no day of it has `clicked`."""
        settings, store = context.settings.bids, context.store
        days = list_days_ending(context.day, settings.calibration_days) if settings.calibration_days else []
        days = [day for day in days if day not in settings.exclude_days and day not in plan_window.anomalies]
        logs = [log for day in days if (log := store.find_manifest("auctions", day)) and has_column(log, "clicked")]
        if not logs:
            return None
        log_by_day = {log.day: log for log in plan_window.logs}
        anomalous_days = {
            day
            for day, comparisons in compare_history(context, settings.calibration_days).items()
            for name, comparison in comparisons.items()
            if comparison.is_anomalous
            and not (name == "pcvr" and 1 / MAX_RELEASE_RATIO <= comparison.ratio <= MAX_RELEASE_RATIO)
        }
        logs = [log for log in logs if log.day in log_by_day or log.day not in anomalous_days]
        log_by_day |= {log.day: log for log in logs}
        window = Window(store, [log_by_day[day] for day in sorted(log_by_day)], [], [])
        return History(context, plan_window, window, logs) if logs else None

    def get_inputs(self) -> object:
        """Return everything that the calibration depends on, as JSON values."""
        days = [log.day for log in self.click_logs]
        fingerprints = [
            (log.day, DAY_OUTCOMES_STAGE.compute_fingerprint(self.context.with_day(log.day)))
            for log in self.window.logs
        ]
        return [days, fingerprints, get_conversions_inputs(self.context, days)]

    def read_ads(self, log: Manifest) -> tuple[Ints, pa.Table]:
        """Return the indices of the day's ads in `window`, and the table `ads` of its `day_outcomes`."""
        return self._ad_indices[log.day], self.context.store.read_table(self._load_outcomes(log), "ads")

    @cached_property
    def categories(self) -> pa.DictionaryArray:
        """Each ad's category on the latest day that has one. Ads with none share the category ""."""
        categories, all_ads = pa.nulls(len(self.window.ad_ids), pa.string()), np.arange(len(self.window.ad_ids))
        for log in self.window.logs:
            if has_column(log, "category"):
                ad_indices, ads = self.read_ads(log)
                categories = pc.coalesce(ads["category"].take(pc.index_in(all_ads, pa.array(ad_indices))), categories)
        return pa.chunked_array(categories.fill_null("")).combine_chunks().dictionary_encode()

    def iter_sales(self, logs: list[Manifest]) -> Iterator[DaySales]:
        """Yield the sales of each of `logs`: from `conversions` where they cover a click, or else from `sale`."""
        # Ingest drops a column that is empty all day, so after its first day an absent `sale` means no sales.
        first_sale_day = min((log.day for log in logs if has_column(log, "sale")), default=date.max)
        has_conversions = get_conversions_inputs(self.context, [log.day for log in logs]) is not None
        logs = [log for log in logs if has_conversions or log.day >= first_sale_day]
        click_counts = [sum(item.row_count for item in self._load_outcomes(log).tables["clicks"]) for log in logs]
        group_index = np.cumsum(click_counts) // CLICKS_PER_MATCH if has_conversions else np.arange(len(logs))
        for group in np.unique(group_index):
            group_logs = [logs[index] for index in np.flatnonzero(group_index == group)]
            tables = [self.context.store.read_table(self._load_outcomes(log), "clicks") for log in group_logs]
            matched, first_row = self._match_clicks(group_logs, tables) if has_conversions else None, 0
            for log, table in zip(group_logs, tables, strict=True):
                sale = table["sale"].fill_null(0).to_numpy() if has_column(log, "sale") else np.zeros(len(table))
                maturity = np.full(len(table), float(log.day >= first_sale_day))
                rows, first_row = slice(first_row, first_row + len(table)), first_row + len(table)
                if matched and matched.maturity[rows].any():
                    sale, maturity = matched.sale[rows], matched.maturity[rows]
                yield self._summarize_clicks(log, table, sale, maturity)

    def _match_clicks(self, logs: list[Manifest], tables: list[pa.Table]) -> MatchedSales | None:
        keys = (
            {
                "day": pa.repeat(log.day, len(table)),
                "auction_id": table["auction_id"].cast(pa.string()),
                "ad_id": self.window.ad_ids.take(self._ad_indices[log.day][table["ad_index"].to_numpy()]),
            }
            for log, table in zip(logs, tables, strict=True)
        )
        if matched := match_conversions(self.context, pa.concat_tables(map(pa.table, keys))):
            self.matches.append(replace(matched, sale=np.empty(0), maturity=np.empty(0)))
        return matched

    def _summarize_clicks(self, log: Manifest, clicks: pa.Table, sale: Floats, maturity: Floats) -> DaySales:
        ad_index, price = self._ad_indices[log.day][clicks["ad_index"].to_numpy()], clicks["item_price"].to_numpy()
        features = np.column_stack([clicks[name].to_numpy() for name in PARTS])
        predicted = clicks["pcvr"].to_numpy() * maturity
        rows = np.flatnonzero((predicted > 0) & (price > 0))
        sale_rows = rows[sale[rows] > 0]
        sample, sample_predicted = sample_rows(predicted[rows], ad_index[rows], SAMPLED_CLICKS_PER_DAY)
        rows = rows[sample]
        return DaySales(
            log.day,
            get_pcvr_level(self.context.store, log),
            float(maturity.sum()),
            ad_index[rows],
            features[rows] * FEATURE_STEP,
            sample_predicted,
            ad_index[sale_rows],
            features[sale_rows] * FEATURE_STEP,
            sale[sale_rows] / price[sale_rows],
        )

    @cached_property
    def _ad_indices(self) -> dict[date, Ints]:
        return {log.day: indices for log, indices in zip(self.window.logs, self.window.ad_indices, strict=True)}

    def _load_outcomes(self, log: Manifest) -> Manifest:
        return DAY_OUTCOMES_STAGE.load_manifest(self.context.with_day(log.day))


def has_column(log: Manifest, column: str) -> bool:
    """Return whether the day's log has a value in `column`."""
    return column in AuctionsMetadata.from_manifest(log).columns
