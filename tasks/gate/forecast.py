"""A plan's forecast, from the stored plan and the traffic up to its day."""

from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.evaluation import forecast
from bidwright.analyses.kernels import Floats
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.bids import BidsMetadata
from bidwright.tasks.calibration import CalibrationMetadata
from bidwright.tasks.core.days import list_days_ending
from bidwright.tasks.core.stage import StageContext, to_table
from bidwright.tasks.curves.daily import DAY_CURVES_STAGE
from bidwright.tasks.replay.window import Window


def list_recent_auction_counts(context: StageContext, min_day_count: int = 0) -> list[int | None]:
    """Return daily auction counts for at least two weeks to the context's day; None if missing or excluded."""
    days = list_days_ending(context.day, max(min_day_count, 2 * forecast.DAYS_PER_WEEK))
    excluded_days = context.settings.bids.exclude_days
    logs = (None if day in excluded_days else context.store.find_manifest("auctions", day) for day in days)
    return [AuctionsMetadata.from_manifest(log).auction_count if log else None for log in logs]


def sum_daily_ad_column(context: StageContext, day: date, column: str) -> float:
    """Return the sum over all ads of `column` in the `day_curves` result of `day`."""
    manifest = DAY_CURVES_STAGE.load_manifest(context.with_day(day))
    return context.store.read_table(manifest, "ads", [column])[column].to_numpy().sum()


def build_forecast_table(context: StageContext, plan: Manifest, *, includes_calibration_error: bool = True) -> pa.Table:
    """Return the `forecast` table of `plan`, a `bids` manifest of the context's day."""
    campaigns, history = (context.store.read_table(plan, name) for name in ("campaigns", "campaign_days"))
    days = pc.unique(history["day"]).sort()
    campaign_index = pc.index_in(history["campaign_id"], campaigns["campaign_id"].combine_chunks()).to_numpy()
    daily_totals = np.zeros((2, len(campaigns), len(days)))
    daily_totals[:, campaign_index, pc.index_in(history["day"], days).to_numpy()] = _stack_cost_and_gmv(history)
    days_before_tomorrow = np.array([(context.day - day).days + 1 for day in days.to_pylist()])
    auction_counts = np.array(list_recent_auction_counts(context, int(days_before_tomorrow[0])), float)
    cost, gmv = forecast.forecast_campaigns(
        _stack_cost_and_gmv(campaigns),
        daily_totals,
        campaigns["daily_budget"].fill_null(np.inf).to_numpy(),
        forecast.forecast_traffic(auction_counts, -days_before_tomorrow),
        _read_calibration_errors(campaigns) if includes_calibration_error else 0.0,
    )
    valid_on = np.datetime64(BidsMetadata.from_manifest(plan).valid_on)
    columns = {"campaign_id": campaigns["campaign_id"], "valid_on": np.full(len(campaigns), valid_on)}
    for name, interval in (("cost", cost), ("gmv", gmv)):
        columns |= {name: interval.expected, f"{name}_low": interval.low, f"{name}_high": interval.high}
    return to_table(columns)


def _stack_cost_and_gmv(table: pa.Table) -> Floats:
    return np.array([table["cost"].to_numpy(), table["gmv"].to_numpy()])


def _read_calibration_errors(campaigns: pa.Table) -> Floats | float:
    if "gmv_error" not in campaigns.column_names:  # a plan of a version before 0.4.0
        return 0.0
    return np.array([campaigns[name].fill_null(0).to_numpy() for name in ("cost_error", "gmv_error")])


def forecast_gain_interval(context: StageContext, plan: Manifest) -> tuple[float, float]:
    """Return the interval of an up-to-date plan's GMV gain, or NaN if fewer than two days have any GMV."""
    metadata = BidsMetadata.from_manifest(plan)
    if not metadata.base_gmv:
        return np.nan, np.nan
    history = context.store.read_table(plan, "campaign_days")
    daily_totals = history.group_by("day", use_threads=False).aggregate([("gmv", "sum")])
    scales, days = Window.from_context(context).value_scales, daily_totals["day"].to_pylist()
    base_gmv = [sum_daily_ad_column(context, day, "base_gmv") * scales.get(day, 1.0) for day in days]
    mean_gain = metadata.gmv / metadata.base_gmv - 1
    calibration = metadata.calibration or CalibrationMetadata()
    calibrated_base_gmv = np.array([calibration.base_gmv_factors.get(day, 1.0) for day in days]) * base_gmv
    return forecast.forecast_gain(
        mean_gain, daily_totals["gmv_sum"].to_numpy(), calibrated_base_gmv, calibration.gain_error
    )
