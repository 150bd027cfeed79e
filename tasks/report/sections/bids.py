"""The report section on the next day's bids, for the person who approves them."""

import math
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.bidding.problem import divide_or_default
from bidwright.analyses.evaluation.forecast import FORECAST_LEVEL
from bidwright.analyses.kernels import Floats, Ints, Mask
from bidwright.storage.store.manifests import Manifest, Store
from bidwright.tasks.bids import BidsMetadata
from bidwright.tasks.bids.ads import read_ad_curves
from bidwright.tasks.bids.calibration import read_calibrated_ads
from bidwright.tasks.bids.goals import lookup_rows
from bidwright.tasks.core.formatting import format_change, format_gmv_name
from bidwright.tasks.core.stage import StageContext, to_table
from bidwright.tasks.curves.stage import CURVES
from bidwright.tasks.gate.forecast import build_forecast_table, forecast_gain_interval
from bidwright.tasks.replay.window import Window
from bidwright.tasks.report.blocks import (
    Block,
    HeadlineMetric,
    Picture,
    Section,
    Table,
    format_amount,
    get_amount_format,
)
from bidwright.tasks.report.charts import BLUE, GRAY, ORANGE, create_figure, render_picture
from bidwright.tasks.report.sections.calibration import build_calibration_blocks
from bidwright.tasks.report.sections.exhaustion import build_exhaustion_blocks

MAX_DISPLAYED_ROWS = 8
MAX_DISPLAYED_CURVES = 6
CHART_COLUMN_COUNT = 3
MAX_CHART_TITLE_LENGTH = 30
COST_AXIS_FACTOR = 1.6  # the cost axis ends at this multiple of the larger of logged and planned cost
CHANGE_THRESHOLD = 0.05  # a smaller relative change of a take rate is reported as no change
ATTRIBUTION_CAVEAT = (
    "GMV here is predicted and attributed, not incremental: it is the sales that are expected "
    "to follow the ads' clicks when past auctions are replayed, and some of them would have happened anyway."
)


@dataclass(frozen=True)
class BidChanges:
    """Each ad's change since the previous plan. A rate of NaN means keyword bids, which are compared as `tk`."""

    reference_name: str
    take_rate: Floats
    previous_rate: Floats
    previous_cost: Floats
    relative_change: Floats

    @staticmethod
    def from_plan(store: Store, plan: Manifest, bids: pa.Table) -> "BidChanges":
        """Compare `bids` with the previous day's plan, or with keyword bids if there is none."""
        take_rate, tk, previous_cost = (bids[name].to_numpy() for name in ("take_rate", "tk", "base_cost"))
        previous_rate, reference_name = np.full(len(bids), np.nan), "keyword bids"
        if previous_plan := store.find_manifest("bids", plan.day - timedelta(1)):
            previous_bids = store.read_table(previous_plan, "bids", ["ad_id", "take_rate", "cost"])
            previous_bids = lookup_rows(previous_bids, "ad_id", bids["ad_id"])
            previous_rate, reference_name = previous_bids["take_rate"].to_numpy(), "the previous plan"
            previous_cost = previous_bids["cost"].fill_null(0).to_numpy()
        new_level, old_level = (np.where(np.isnan(rates), tk, rates) for rates in (take_rate, previous_rate))
        relative_change = divide_or_default(new_level, old_level, 1.0) - 1
        return BidChanges(reference_name, take_rate, previous_rate, previous_cost, relative_change)

    @property
    def is_switched(self) -> Mask:
        """Whether each ad switches between keyword bids and a take rate."""
        return np.isnan(self.take_rate) != np.isnan(self.previous_rate)

    @property
    def is_changed(self) -> Mask:
        """Whether each ad switches, or changes its take rate by more than CHANGE_THRESHOLD."""
        return self.is_switched | (np.abs(self.relative_change) > CHANGE_THRESHOLD)

    def format_summary(self) -> str:
        """Return a sentence with the number of ads for each kind of change."""
        is_planned, is_switched, change = ~np.isnan(self.take_rate), self.is_switched, self.relative_change
        masks = {
            "move from keyword bids to a take rate": is_switched & is_planned,
            "go back to keyword bids": is_switched & ~is_planned,
            f"rise by over {CHANGE_THRESHOLD:.0%}": ~is_switched & (change > CHANGE_THRESHOLD),
            f"fall by over {CHANGE_THRESHOLD:.0%}": ~is_switched & (change < -CHANGE_THRESHOLD),
            "stay about as they were": ~self.is_changed,
        }
        clauses = "; ".join(f"{mask.sum():,} {text}" for text, mask in masks.items() if mask.any())
        return f"Of {len(self.take_rate):,} ads, against {self.reference_name}: {clauses}."


def build_bids_section(context: StageContext, manifest: Manifest) -> Section:
    """Build the section for a `bids` manifest: the largest changes, their curves and the campaigns' forecast."""
    store, window = context.store, Window.from_context(context)
    metadata = BidsMetadata.from_manifest(manifest)
    gmv_name, window_notes = format_gmv_name(metadata.gmv_unit), window.build_notes()
    bids, campaigns = store.read_table(manifest, "bids"), store.read_table(manifest, "campaigns")
    changes = BidChanges.from_plan(store, manifest, bids)
    # Rank each change by its size, weighted by the spend that it affects.
    spend = np.maximum(bids["cost"].to_numpy(), changes.previous_cost)
    ad_indices = np.lexsort((-spend, -spend * np.abs(np.log1p(changes.relative_change))))[:MAX_DISPLAYED_ROWS]
    has_changes = (changes.is_switched | (changes.relative_change != 0)).any()
    ads_title = "The largest changes" if has_changes else "The largest ads"
    blocks: list[Block] = [
        f"{changes.format_summary()} A take rate is what an ad bids for each unit of GMV that a click is "
        "predicted to bring, so it bids more for likely buyers and less for the rest.",
        " ".join([ATTRIBUTION_CAVEAT, *window_notes]),
        _build_ads_table(ads_title, bids, changes, ad_indices),
        _draw_curves(store, CURVES.load_manifest(context), bids, ad_indices[:MAX_DISPLAYED_CURVES], gmv_name),
        _build_campaigns_table(campaigns, build_forecast_table(context, manifest), gmv_name),
        *build_exhaustion_blocks(campaigns, context.settings.timezone, MAX_DISPLAYED_ROWS),
    ]
    out_of_band = campaigns.filter(pc.is_in(campaigns["status"], pa.array(["over_band", "under_band"])))
    if len(out_of_band):
        blocks.append(_build_out_of_band_table(out_of_band))
    blocks += build_calibration_blocks(store, manifest)
    warnings = [note for note in metadata.notes if note not in window_notes]
    if window.missing_days:
        warnings.insert(0, f"The plan was made without logs for {', '.join(map(str, window.missing_days))}.")
    metrics = _build_metrics(metadata, changes, *forecast_gain_interval(context, manifest))
    return Section(f"Bids for {metadata.valid_on}", blocks, metrics, warnings)


def _build_metrics(plan: BidsMetadata, changes: BidChanges, gain_low: float, gain_high: float) -> list[HeadlineMetric]:
    interval = f"{FORECAST_LEVEL:.0%} range {gain_low:+.1%} to {gain_high:+.1%}"
    if np.isnan(gain_low):
        interval = "a range needs two days of logs"
    label = "Expected gain" if plan.is_verified else "Expected gain, unverified"
    return [
        HeadlineMetric(label, format_change(plan.gmv, plan.base_gmv), f"over keyword bids; {interval}"),
        HeadlineMetric(
            f"{format_gmv_name(plan.gmv_unit)} on an average day",
            format_amount(plan.gmv),
            f"{format_amount(plan.base_gmv)} on keyword bids",
        ),
        HeadlineMetric(
            "Spend on an average day",
            format_amount(plan.cost),
            f"{format_change(plan.cost, plan.base_cost)} against keyword bids",
        ),
        HeadlineMetric(
            "Ads whose bids change",
            f"{changes.is_changed.sum():,}",
            f"of {len(changes.take_rate):,}, against {changes.reference_name}",
        ),
    ]


def _build_ads_table(title: str, bids: pa.Table, changes: BidChanges, ad_indices: Ints) -> Table:
    ads = bids.take(ad_indices)
    old_labels, new_labels = (
        ["keyword bids" if np.isnan(rate) else f"{rate:#.3g}" for rate in rates[ad_indices]]
        for rates in (changes.previous_rate, changes.take_rate)
    )
    columns = {
        "Ad": ads["ad_id"],
        "Campaign": ads["campaign_id"],
        "Take rate": pa.array([f"{old} → {new}" for old, new in zip(old_labels, new_labels, strict=True)]),
        "Bid level": changes.relative_change[ad_indices],
        "Spend before": changes.previous_cost[ad_indices],
        "Spend planned": ads["cost"],
        "Why": ads["reason"],
    }
    spec = get_amount_format(pc.max(ads["cost"]).as_py())
    return Table(title, to_table(columns), {"Bid level": "+.0%", "Spend before": spec, "Spend planned": spec})


def _build_campaigns_table(campaigns: pa.Table, forecast: pa.Table, gmv_name: str) -> Table:
    row_indices = np.argsort(-forecast["cost"].to_numpy(), kind="stable")[:MAX_DISPLAYED_ROWS]
    campaigns, forecast = campaigns.take(row_indices), forecast.take(row_indices)
    columns, formats = {"Campaign": forecast["campaign_id"], "Goal": campaigns["goal"]}, {"Gain": "+.1%"}
    for measure, heading in (("cost", "Spend"), ("gmv", gmv_name)):
        formats[heading] = spec = get_amount_format(pc.max(forecast[measure]).as_py())
        bounds = zip(*(forecast[f"{measure}_{end}"].to_pylist() for end in ("low", "high")), strict=True)
        columns[heading] = forecast[measure]
        columns[f"{heading}, {FORECAST_LEVEL:.0%} range"] = pa.array(
            ["" if low is None else f"{low:{spec}} to {high:{spec}}" for low, high in bounds]
        )
    columns["Gain"] = divide_or_default(campaigns["gmv"].to_numpy(), campaigns["base_gmv"].to_numpy()) - 1
    title = f"Forecast for the largest campaigns on {forecast['valid_on'][0].as_py():%A}"
    return Table(title, to_table(columns), formats)


def _build_out_of_band_table(campaigns: pa.Table) -> Table:
    cost, min_cost, max_cost = (campaigns[name].to_numpy() for name in ("cost", "band_low", "band_high"))
    band_distance = np.maximum(cost - max_cost, min_cost - cost)
    row_indices = np.argsort(-band_distance, kind="stable")[:MAX_DISPLAYED_ROWS]
    amount_headings = {"cost": "Spend planned", "band_low": "Target from", "band_high": "Target to"}
    headings = {"campaign_id": "Campaign", **amount_headings, "reason": "Why"}
    return Table(
        f"Campaigns furthest outside their spend band ({len(row_indices)} of {len(campaigns):,})",
        campaigns.take(row_indices).select(list(headings)).rename_columns(headings),
        dict.fromkeys(amount_headings.values(), get_amount_format(max_cost[row_indices].max())),
    )


def _draw_curves(store: Store, manifest: Manifest, bids: pa.Table, ad_indices: Ints, gmv_name: str) -> Picture:
    """Plot GMV against cost for each of `ad_indices`, which index both `bids` and the `curves` manifest's ads."""
    ads, adjustment = read_calibrated_ads(store, manifest)
    curves = read_ad_curves(store, manifest, ads["ad_id"].combine_chunks(), ad_indices, adjustment)
    row_count = math.ceil(len(curves) / CHART_COLUMN_COUNT)
    figure = create_figure(0.7 + 2 * row_count)
    subplots = zip(curves, ads.take(ad_indices).to_pylist(), bids.take(ad_indices).to_pylist(), strict=True)
    for subplot_number, (curve, ad, bid) in enumerate(subplots, 1):
        axes = figure.add_subplot(row_count, min(CHART_COLUMN_COUNT, len(curves)), subplot_number)
        cost, gmv = np.append(0.0, curve.cost), np.append(0.0, curve.gmv)
        max_cost = COST_AXIS_FACTOR * max(ad["logged_cost"], bid["cost"]) or cost[-1] or 1.0
        max_gmv = max(np.interp(max_cost, cost, gmv), ad["logged_gmv"], bid["gmv"]) or 1.0
        axes.plot(cost, gmv, color=GRAY, linewidth=1.5, label="At other bid levels")
        axes.plot(ad["logged_cost"], ad["logged_gmv"], "s", color=ORANGE, label="As logged", clip_on=False)
        axes.plot(bid["cost"], bid["gmv"], "o", color=BLUE, markersize=7, label="Planned", clip_on=False)
        axes.set(xlim=(0, max_cost), ylim=(0, 1.08 * max_gmv))
        ellipsis = "…" if len(bid["ad_id"]) > MAX_CHART_TITLE_LENGTH else ""
        title = f"{subplot_number}. {bid['ad_id'][:MAX_CHART_TITLE_LENGTH]}{ellipsis}"
        axes.set_title(title, loc="left", fontsize=9)
        axes.locator_params(nbins=4)
        axes.tick_params(labelsize=8)
    figure.supxlabel("Spend a day", fontsize=9)
    figure.supylabel(f"{gmv_name} a day", fontsize=9)
    figure.legend(handles=axes.get_lines(), loc="outside upper right", ncols=3, frameon=False, fontsize=9)
    return render_picture(
        figure,
        "Response curves of the first ads in the table above: what more or less spend would bring if that ad "
        "alone changed its bids. The planned point can lie off the line, because its rivals' bids change too.",
    )
