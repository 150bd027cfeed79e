"""The `gate` stage: the checks that decide whether the day's plan may go live, and the plan's forecast."""

from datetime import timedelta
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.gate import calibration, checks
from bidwright.analyses.gate.anomalies import VOLUME_STATISTICS
from bidwright.analyses.gate.checks import CheckResult
from bidwright.analyses.gate.profile import PROFILED_COLUMNS
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.bids import BidsMetadata
from bidwright.tasks.bids.calibration import read_calibrated_ads
from bidwright.tasks.bids.goals import get_effective_goals, lookup_rows
from bidwright.tasks.bids.stage import BIDS
from bidwright.tasks.core.days import list_days_ending
from bidwright.tasks.core.stage import Stage, StageContext, StageOutput, to_table
from bidwright.tasks.curves.stage import CURVES
from bidwright.tasks.gate import GateMetadata
from bidwright.tasks.gate.audit import AuditTotals, audit_day
from bidwright.tasks.gate.forecast import build_forecast_table, list_recent_auction_counts, sum_daily_ad_column
from bidwright.tasks.handover.stage import MAX_RETAINED_PLANS
from bidwright.tasks.replay.history import compare_history, list_history_days
from bidwright.tasks.replay.window import VALUE_COLUMNS, Window

MIN_CLICK_COUNT = 100  # with fewer, real spend is too noisy, and the replay of the logged bids is used instead


def get_gate_inputs(context: StageContext) -> object:
    """Return what the gate depends on: the plan, the limits, the recent logs and the earlier plans."""
    plan_fingerprint, history = BIDS.compute_fingerprint(context), _load_history(context)
    earlier_plans = [(plan.day, plan.fingerprint) for plan in _list_earlier_plans(context, history.logs[-1])]
    logs = [(log.day, log.fingerprint) for log in history.logs]
    traffic, undeclared_columns = list_recent_auction_counts(context), _list_undeclared_value_columns(context)
    return [plan_fingerprint, context.settings.gate, logs, earlier_plans, traffic, undeclared_columns]


def compute_gate(context: StageContext) -> StageOutput:
    """Run every check on the day's plan, and build the `checks`, `forecast` and `calibration` tables."""
    plan, history, settings = BIDS.load_manifest(context), _load_history(context), context.settings.gate
    audited_day = history.logs[-1].day
    audited_window = Window.from_days(context.store, [audited_day])
    audit = audit_day(context, audited_window)
    results = [
        *_check_against_history(context),
        checks.check_value_columns(_list_undeclared_value_columns(context)),
        checks.check_replay(audit.winner_count, audit.mismatch_count, settings),
        checks.check_rivals(audit.slot_counts[0], audit.slot_counts[1], settings),
        _check_baseline(context, audited_window, audit),
        _check_spend(context, plan),
        _check_real_spend(context, plan),
    ]
    if truncation := Window.from_context(context).truncation:
        finding, has_anchor = truncation.describe_anchor(), bool(truncation.anchor_logs)
        results.append(checks.check_truncation(finding, truncation.candidate_limit, has_anchor))
    tables = {"checks": _build_checks_table(results), "forecast": build_forecast_table(context, plan)}
    if audit.click_histogram[1].any():
        tables["calibration"] = to_table(calibration.build_calibration_columns(audit.click_histogram))
    if hold_reasons := [result.detail for result in results if result.status == "held"]:
        summary = f"The plan is held. {' '.join(hold_reasons)}"
    else:
        passed_count = sum(result.status == "passed" for result in results)
        summary = f"The plan passes all {passed_count} checks that apply."
    metadata = GateMetadata(
        summary=summary, hold_reasons=hold_reasons, plan_fingerprint=plan.fingerprint, audited_day=audited_day
    )
    return StageOutput(tables, metadata)


def _load_history(context: StageContext) -> Window:
    return Window.from_days(context.store, list_history_days(context), context.settings.bids.exclude_days)


def _list_earlier_plans(context: StageContext, log: Manifest) -> list[Manifest]:
    """Return the plans that could be the baseline of `log`. After a hold or a rollback, an older one is live."""
    previous_day = log.day - timedelta(1)
    gate = context.store.find_manifest("gate", previous_day)
    has_passed = gate and not GateMetadata.from_manifest(gate).hold_reasons
    has_keyword_bid = "keyword_bid" in AuctionsMetadata.from_manifest(log).columns
    days = list_days_ending(previous_day, 1 if has_passed and has_keyword_bid else MAX_RETAINED_PLANS)
    return [plan for day in days if (plan := context.store.find_manifest("bids", day))]


def _check_against_history(context: StageContext) -> list[CheckResult]:
    """Compare the day's volume and column levels with the usual ones."""
    day, history = context.day, compare_history(context)
    names = ("volume", *PROFILED_COLUMNS)
    if day in context.settings.bids.exclude_days:
        return [CheckResult(name, "skipped", f"{day} is in exclude_days.") for name in names]
    if day not in history:
        usual = history[max(history)]
        no_volume = {name: usual[name]._replace(value=0, ratio=0) for name in VOLUME_STATISTICS}
        skipped = (CheckResult(name, "skipped", f"{day} has no logs.") for name in PROFILED_COLUMNS)
        return [checks.check_volume(day, no_volume), *skipped]
    comparisons, window = history[day], Window.from_days(context.store, [day])
    if len(history) == 1:
        results = [CheckResult(name, "skipped", checks.NO_HISTORY_DETAIL) for name in names]
    else:
        results = [checks.check_volume(day, comparisons)] + [
            checks.check_level(column, day, comparisons[column])
            if window.has_column(column) or comparisons[column].is_anomalous
            else CheckResult(column, "skipped", f"{day} has no {column}.")
            for column in PROFILED_COLUMNS
        ]
    unit_failure = checks.check_market_price_unit(day, comparisons)
    return [unit_failure if unit_failure and result.name == unit_failure.name else result for result in results]


def _list_undeclared_value_columns(context: StageContext) -> list[str]:
    window, mapping = Window.from_context(context), context.settings.columns.get("auctions", {})
    return [column for column in VALUE_COLUMNS if not window.has_column(column) and mapping.get(column) != "=1"]


def _check_real_spend(context: StageContext, plan: Manifest) -> CheckResult:
    real_costs = []
    for log in Window.from_context(context).logs:
        metadata = AuctionsMetadata.from_manifest(log)
        has_real_cost = metadata.paid_click_count >= MIN_CLICK_COUNT
        real_costs.append(metadata.real_cost if has_real_cost else sum_daily_ad_column(context, log.day, "logged_cost"))
    totals = BidsMetadata.from_manifest(plan)
    return checks.check_real_spend(totals.cost, totals.base_cost, median(real_costs), context.settings.gate)


def _check_baseline(context: StageContext, window: Window, audit: AuditTotals) -> CheckResult:
    ad_index, keyword_bid, pcvr, item_price = np.concatenate(audit.samples, axis=1)
    shares = {}
    for plan in _list_earlier_plans(context, window.logs[0]):
        bids = context.store.read_table(plan, "bids", ["ad_id", "take_rate", "tk"])
        rows = lookup_rows(bids, "ad_id", window.ad_ids.take(ad_index.astype(int)))
        take_rate, tk = rows["take_rate"].to_numpy(), rows["tk"].to_numpy()
        shares[plan.day] = checks.compute_planned_bid_share(keyword_bid, pcvr, item_price, take_rate, tk)
    return checks.check_baseline(shares, window.has_column("keyword_bid"), context.settings.gate)


def _check_spend(context: StageContext, plan: Manifest) -> CheckResult:
    campaigns = context.store.read_table(plan, "campaigns")
    campaign_ids = campaigns["campaign_id"].combine_chunks()
    cost, base_cost, min_cost, max_cost = (
        campaigns[name].to_numpy() for name in ("cost", "base_cost", "band_low", "band_high")
    )
    ads, _ = read_calibrated_ads(context.store, CURVES.load_manifest(context))
    campaign_index = pc.index_in(ads["campaign_id"], campaign_ids).to_numpy()
    logged_cost = np.bincount(campaign_index, ads["logged_cost"].to_numpy())
    # Cost may be below the band while it rises toward it over several nights, or because of min_roi or thin curves.
    min_cost = np.minimum(min_cost, np.minimum(base_cost, logged_cost))
    has_min_roi = get_effective_goals(context, campaign_ids, campaign_ids).campaigns.min_roi > 0
    min_cost = np.where(has_min_roi | campaigns["thin_curves"].to_numpy(), np.minimum(min_cost, cost), min_cost)
    is_unplanned = pc.is_in(campaigns["status"], pa.array(["off", "keyword"])).to_numpy()
    min_total, max_total = (np.where(is_unplanned, cost, bound).sum() for bound in (min_cost, max_cost))
    return checks.check_spend(cost.sum(), min_total, max_total, context.settings.gate)


def _build_checks_table(results: list[CheckResult]) -> pa.Table:
    columns = {
        "check": [result.name for result in results],
        "status": [result.status for result in results],
        "value": pa.array([result.value for result in results], pa.float64()),
        "limit": pa.array([result.limit for result in results], pa.float64()),
        "detail": [result.detail for result in results],
    }
    return pa.table(columns)


GATE = Stage("gate", 7, get_gate_inputs, compute_gate)
