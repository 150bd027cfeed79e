"""The calibration of a plan: its baseline and curves, and what the plan stores about it."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.bidding.problem import divide_or_default
from bidwright.analyses.bidding.tables import Columns
from bidwright.analyses.calibration.valuation import PREDICTED_GMV, CurveAdjustment
from bidwright.analyses.kernels import Floats, Ints
from bidwright.analyses.replay.auction import COST, GMV, KEYWORD_BIDS, MEASURES
from bidwright.storage.store.manifests import Manifest, Store
from bidwright.tasks.bids import BidsMetadata
from bidwright.tasks.bids.goals import lookup_rows
from bidwright.tasks.calibration import AD_TABLE, CalibrationMetadata
from bidwright.tasks.calibration.model import Calibration
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.batches import ReplayBatch, WindowReplay, compute_daily_means, list_batches
from bidwright.tasks.replay.window import Window

BASE_COLUMNS = [f"base_{name}" for name in MEASURES]
# A gain must exceed the calibration's error at the lower end of the headline's 80% range. The cap keeps the
# uncalibrated plan where sales are too few to judge it.
MIN_GAIN_ERRORS, MAX_MIN_GAIN = 1.28, 0.02


@dataclass(frozen=True)
class PlanCalibration:
    """A calibration of a window's ads, with the calibrated joint replay of their keyword bids.

    Attributes:
        base_totals: (day_count, ad_count, CALIBRATED_COLUMN_COUNT) from that replay.
        batches: The window's batches, with their valuation.
        ads: The table AD_TABLE: `calibration.ads`, BASE_COLUMNS, and the fields of CurveAdjustment.
    """

    calibration: Calibration
    window: Window
    base_totals: Floats
    batches: list[ReplayBatch]
    ads: pa.Table

    @staticmethod
    def from_replay(
        context: StageContext, window: Window, calibration: Calibration, ad_table: pa.Table
    ) -> "PlanCalibration":
        """Replay the keyword bids of `window`. `ad_table` is the table `ads` of its `curves` manifest."""
        batches = calibration.calibrate_batches(context, window, list_batches(context, window))
        replay = WindowReplay(context, window, f"Calibrating the baseline for {context.day}", batches)
        base_totals = replay.compute_totals(np.full(len(ad_table), KEYWORD_BIDS))
        means, factors = compute_daily_means(window, base_totals), calibration.compute_ad_factors(window)
        gmv_factor = divide_or_default(means[:, GMV], means[:, PREDICTED_GMV])
        adjustment = CurveAdjustment(
            cost_factor=factors[:, 0],
            gmv_factor=np.where(np.isnan(gmv_factor), factors.prod(axis=1), gmv_factor),
            base_pcvr=divide_or_default(ad_table["base_conversions"].to_numpy(), ad_table["base_clicks"].to_numpy()),
            exponent=np.full(len(ad_table), calibration.metadata.curve_exponent),
        )
        if window.anchor:  # a replay of the window is biased, so only its ratios apply to the anchored baseline
            click_factor, gmv_factor = adjustment.cost_factor, adjustment.gmv_factor
            ratios = [np.ones(len(ad_table)), click_factor, gmv_factor / factors[:, 2], click_factor, gmv_factor]
            means = np.column_stack(ratios) * np.column_stack([ad_table[name].to_numpy() for name in BASE_COLUMNS])
        columns = dict(zip(calibration.ads.column_names, calibration.ads.columns, strict=True))
        columns |= dict(zip(BASE_COLUMNS, means.T[: len(MEASURES)], strict=True)) | adjustment._asdict()
        return PlanCalibration(calibration, window, base_totals, batches, pa.table(columns))

    def estimate_gain_error(self, totals: Floats) -> float:
        """Return the relative standard error of a plan's gain, given its `totals`, shaped as `base_totals`."""
        means, base_means = (compute_daily_means(self.window, values) for values in (totals, self.base_totals))
        return self.calibration.estimate_gain_error(means, base_means)

    def compute_min_gain(self, totals: Floats) -> float:
        """Return the relative gain below which a plan with `totals` cannot be told from keyword bids."""
        return min(MIN_GAIN_ERRORS * self.estimate_gain_error(totals), MAX_MIN_GAIN)

    def build_metadata(self, totals: Floats) -> CalibrationMetadata:
        """Return what the manifest stores, given the plan's `totals`, with the shape of `base_totals`."""
        daily_totals = self.base_totals.sum(axis=1)
        factors = divide_or_default(daily_totals[:, GMV], daily_totals[:, PREDICTED_GMV], 1.0).tolist()
        fields = {
            "gain_error": self.estimate_gain_error(totals),
            "base_gmv_factors": dict(zip((log.day for log in self.window.logs), factors, strict=True)),
        }
        return self.calibration.metadata.model_copy(update=fields)

    def build_campaign_columns(self, totals: Floats, ad_totals: Floats, campaign_index: Ints) -> Columns:
        """Return `predicted_gmv` and the errors of the campaigns table, given the plan's published `ad_totals`."""
        sums, cost, gmv = totals.sum(axis=0), ad_totals[:, COST], ad_totals[:, GMV]
        predicted_gmv = np.bincount(campaign_index, gmv * divide_or_default(sums[:, PREDICTED_GMV], sums[:, GMV], 1.0))
        return {"predicted_gmv": predicted_gmv} | self.calibration.estimate_campaign_errors(cost, gmv, campaign_index)


def load_calibration(store: Store, plan: Manifest | None) -> Calibration | None:
    """Return the calibration that `plan`, a `bids` manifest, was made with, or None if it has none."""
    metadata = BidsMetadata.from_manifest(plan).calibration if plan else None
    return Calibration(metadata, store.read_table(plan, AD_TABLE)) if plan and metadata else None


def read_calibrated_ads(store: Store, curves: Manifest) -> tuple[pa.Table, CurveAdjustment | None]:
    """Return `calibrate_ad_table` of a `curves` manifest's ads, with the calibration of that day's stored plan."""
    calibration = load_calibration(store, store.find_manifest("bids", curves.day))
    return calibrate_ad_table(store.read_table(curves, "ads"), calibration.ads if calibration else None)


def calibrate_ad_table(ad_table: pa.Table, calibrated_ads: pa.Table | None) -> tuple[pa.Table, CurveAdjustment | None]:
    """Return rows of the `ads` table of `curves` with calibrated totals, and the adjustment of their curves.

    `calibrated_ads` is an AD_TABLE. An ad that it lacks stays uncalibrated.
    """
    if calibrated_ads is None:
        return ad_table, None
    rows = lookup_rows(calibrated_ads, "ad_id", ad_table["ad_id"].combine_chunks())
    defaults = zip(CurveAdjustment._fields, (1.0, 1.0, np.nan, 0.0), strict=True)
    adjustment = CurveAdjustment(*(rows[name].fill_null(value).to_numpy() for name, value in defaults))
    columns = {name: pc.coalesce(rows[name], ad_table[name]) for name in BASE_COLUMNS}
    columns["logged_cost"] = pc.multiply(ad_table["logged_cost"], adjustment.cost_factor)
    columns["logged_gmv"] = pc.multiply(ad_table["logged_gmv"], adjustment.gmv_factor)
    return pa.table({name: columns.get(name, ad_table[name]) for name in ad_table.column_names}), adjustment
