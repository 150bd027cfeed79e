"""The `evaluation` stage: an out-of-sample replay of the previous day's plan."""

from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.evaluation.comparison import (
    CONFIDENCE_LEVEL,
    build_comparison_columns,
    compute_metrics,
    widen_intervals,
)
from bidwright.analyses.evaluation.forecast import FORECAST_LEVEL
from bidwright.analyses.kernels import Floats
from bidwright.analyses.replay.auction import COST, GMV
from bidwright.analyses.replay.curves import ROUNDING_TOLERANCE
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.bids import BidsMetadata
from bidwright.tasks.bids.calibration import load_calibration
from bidwright.tasks.bids.goals import get_effective_goals, list_goal_fingerprints, lookup_rows
from bidwright.tasks.core.formatting import format_gmv_label
from bidwright.tasks.core.stage import NoInputError, Stage, StageContext, StageOutput, to_table
from bidwright.tasks.evaluation import EvaluationMetadata
from bidwright.tasks.evaluation.ab_test import build_ab_test
from bidwright.tasks.evaluation.actuals import build_actuals
from bidwright.tasks.evaluation.replay import STRATEGIES, replay_strategies
from bidwright.tasks.gate import GateMetadata
from bidwright.tasks.gate.forecast import build_forecast_table, list_recent_auction_counts
from bidwright.tasks.replay.conversions import get_conversions_inputs
from bidwright.tasks.replay.window import Window


def get_evaluation_inputs(context: StageContext) -> object:
    """Return what the evaluation depends on: the day's log, the previous plan, its forecast and the goals."""
    window, plan = _load_window_and_plan(context)
    goals, gate = list_goal_fingerprints(context), _find_gate_manifest(context, plan)
    forecast_inputs = (
        gate.tables["forecast"][0].digest if gate else list_recent_auction_counts(context.with_day(plan.day))
    )
    auction_settings = context.settings.get_auction_settings()
    conversions = get_conversions_inputs(context, [context.day])
    return [window.logs[0].fingerprint, plan.fingerprint, auction_settings, goals, forecast_inputs, conversions]


def compute_evaluation(context: StageContext) -> StageOutput:
    """Compare the previous plan with keyword bids and with its forecast, and summarize any A/B test."""
    window, plan = _load_window_and_plan(context)
    bids = context.store.read_table(plan, "bids", ["ad_id", "campaign_id", "take_rate", "max_bid_ratio"])
    ad_rows = lookup_rows(bids, "ad_id", window.ad_ids)
    campaign_ids = pc.coalesce(ad_rows["campaign_id"], window.campaign_ids).combine_chunks()
    goals = get_effective_goals(context, window.ad_ids, campaign_ids)
    take_rates = np.array(ad_rows["take_rate"].to_numpy())  # NaN, which is KEYWORD_BIDS, for a new ad
    if calibration := load_calibration(context.store, plan):
        calibration = calibration.select_ads(window.ad_ids)
    block_totals, (base_ad_totals, ad_totals) = replay_strategies(
        context, window, take_rates, bids["max_bid_ratio"][0].as_py(), goals, calibration
    )

    columns = {"strategy": np.array(STRATEGIES)} | build_comparison_columns(compute_metrics, block_totals)
    if calibration:
        log_errors = np.array([0, calibration.estimate_gain_error(ad_totals, base_ad_totals)])
        columns = widen_intervals(columns, ("gmv", "roi", "cvr"), log_errors)
    if gate := _find_gate_manifest(context, plan):
        forecasts = context.store.read_table(gate, "forecast")
    else:
        forecasts = build_forecast_table(context.with_day(plan.day), plan, includes_calibration_error=False)
    outcomes = _build_forecast_outcomes(forecasts, campaign_ids, ad_totals)
    ab_tables, notes = build_ab_test(context, window)
    tables = {"evaluation": to_table(columns), "forecast_outcomes": outcomes} | ab_tables
    tables |= build_actuals(context, window, forecasts, campaign_ids)
    if window.gmv_unit != (plan_gmv_unit := BidsMetadata.from_manifest(plan).gmv_unit):
        notes.append(
            f"The plan's GMV unit is {plan_gmv_unit} and this day's is {window.gmv_unit}, so the metrics are "
            "not comparable. Ingest the day again with the same columns, using --replace."
        )
    coverage = {name: pc.mean(outcomes[f"{name}_inside"]).as_py() for name in ("cost", "gmv")}
    summary = _format_summary(plan, window.gmv_unit, tables["evaluation"].to_pylist()[1], coverage["cost"])
    metadata = EvaluationMetadata(
        summary=summary, notes=notes, plan_day=plan.day, gmv_unit=window.gmv_unit, coverage=coverage
    )
    return StageOutput(tables, metadata)


def _load_window_and_plan(context: StageContext) -> tuple[Window, Manifest]:
    window, previous_day = Window.from_days(context.store, [context.day]), context.day - timedelta(1)
    # The stored plan is used even if it is stale: a recomputed plan is not the one that was approved.
    if not (plan := context.store.find_manifest("bids", previous_day)):
        raise NoInputError(f"There is no plan from {previous_day} to evaluate.")
    return window, plan


def _find_gate_manifest(context: StageContext, plan: Manifest) -> Manifest | None:
    """Return the gate result whose forecast the replay can test, if any.

    A calibrated plan's ranges include the calibration's error, which a replay with that calibration cannot show.
    """
    gate = None if BidsMetadata.from_manifest(plan).calibration else context.store.find_manifest("gate", plan.day)
    return gate if gate and GateMetadata.from_manifest(gate).plan_fingerprint == plan.fingerprint else None


def _build_forecast_outcomes(forecasts: pa.Table, ad_campaign_ids: pa.Array, ad_totals: Floats) -> pa.Table:
    campaign_count, campaign_ids = len(forecasts), forecasts["campaign_id"].combine_chunks()
    # A new campaign has no forecast: it gets an extra index, which is dropped.
    campaign_index = pc.index_in(ad_campaign_ids, campaign_ids).fill_null(campaign_count).to_numpy()
    columns = {"campaign_id": campaign_ids}
    for name, measure in (("cost", COST), ("gmv", GMV)):
        outcome = np.bincount(campaign_index, ad_totals[:, measure], campaign_count + 1)[:campaign_count]
        low, high = forecasts[f"{name}_low"].to_numpy(), forecasts[f"{name}_high"].to_numpy()
        is_inside = (low * (1 - ROUNDING_TOLERANCE) <= outcome) & (outcome <= high * (1 + ROUNDING_TOLERANCE))
        is_idle = (high == 0) & (outcome == 0)  # these would inflate the coverage
        columns |= {
            f"{name}_forecast": forecasts[name],
            f"{name}_low": low,
            f"{name}_high": high,
            name: outcome,
            f"{name}_inside": pa.array(is_inside, mask=np.isnan(low) | is_idle),
        }
    return to_table(columns)


def _format_summary(plan: Manifest, gmv_unit: str, row: dict[str, float | None], coverage: float | None) -> str:
    def format_metric_change(name: str) -> str:
        change, low, high = row[f"{name}_change"], row[f"{name}_low"], row[f"{name}_high"]
        interval = "" if low is None else f" ({CONFIDENCE_LEVEL:.0%} interval {low:+.1%} to {high:+.1%})"
        return "n/a" if change is None else f"{change:+.1%}{interval}"

    summary = (
        f"The plan from {plan.day}, replayed against keyword bids: "
        f"{format_gmv_label(gmv_unit)} {format_metric_change('gmv')}, cost {format_metric_change('cost')}."
    )
    if coverage is not None:
        summary += f" Cost was inside its {FORECAST_LEVEL:.0%} range for {coverage:.0%} of campaigns."
    return summary


EVALUATION = Stage("evaluation", 4, get_evaluation_inputs, compute_evaluation)
