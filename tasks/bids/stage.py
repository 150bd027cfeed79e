"""The `bids` stage: the next day's take rates, at the equilibrium of all ads' bids."""

from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pyarrow as pa

from bidwright.analyses.bidding.equilibrium.solver import solve_equilibrium
from bidwright.analyses.bidding.problem import AdArrays, BiddingProblem
from bidwright.analyses.bidding.tables import Columns, build_ad_columns, build_campaign_columns
from bidwright.analyses.kernels import Floats, Mask
from bidwright.analyses.replay.auction import COST, GMV, MEASURES
from bidwright.analyses.replay.curves import ROUNDING_TOLERANCE, Curves
from bidwright.tasks.bids import BidsMetadata
from bidwright.tasks.bids.ads import find_replaced_ads, load_ads
from bidwright.tasks.bids.calibration import PlanCalibration
from bidwright.tasks.bids.exhaustion import ExhaustionCorrection
from bidwright.tasks.bids.goals import GoalArrays, get_effective_goals, list_goal_fingerprints
from bidwright.tasks.calibration import AD_TABLE, REPORT_TABLE
from bidwright.tasks.calibration.fit import CalibrationFit, fit_calibration
from bidwright.tasks.calibration.history import History
from bidwright.tasks.core.formatting import format_change, format_gmv_label
from bidwright.tasks.core.stage import Stage, StageContext, StageOutput, to_table
from bidwright.tasks.curves.stage import CURVES
from bidwright.tasks.replay.batches import WindowReplay, compute_daily_means, run_solvers
from bidwright.tasks.replay.window import Window


@dataclass(frozen=True)
class BiddingInputs:
    """The optimizer's inputs for a window. `curves` are clipped to each ad's alpha limits."""

    window: Window
    fit: CalibrationFit
    calibration: PlanCalibration | None
    goals: GoalArrays
    ads: AdArrays
    curves: Curves
    is_replaced: Mask  # see `find_replaced_ads`; these ads' totals count as zero
    exhaustion: ExhaustionCorrection


def load_bidding_inputs(context: StageContext) -> BiddingInputs:
    """Load the curves and goals of the window that ends on the context's day."""
    window = Window.from_context(context)
    goals = get_effective_goals(context, window.ad_ids, window.campaign_ids)
    manifest = CURVES.load_manifest(context)
    ad_table, history = context.store.read_table(manifest, "ads"), History.from_context(context, window)
    fit = fit_calibration(history) if history else CalibrationFit()
    calibration = PlanCalibration.from_replay(context, window, fit.calibration, ad_table) if fit.calibration else None
    ads, curves = load_ads(context.store, manifest, goals, calibration.ads if calibration else None)
    is_replaced = find_replaced_ads(ad_table, len(window.logs), goals.campaign_index)
    cost_factor = calibration.ads["cost_factor"].to_numpy() if calibration else 1.0
    exhaustion = ExhaustionCorrection.from_curves(context, manifest, ad_table, ads, goals, cost_factor)
    ads, curves, goals = exhaustion.correct_inputs(ads.clear_base_totals(is_replaced), curves, goals)
    return BiddingInputs(window, fit, calibration, goals, ads, curves, is_replaced, exhaustion)


def get_bids_inputs(context: StageContext) -> object:
    """Return the fingerprint inputs: the curves, the bid settings, the goals and what calibration reads."""
    bid_settings = context.settings.bids.model_dump(exclude={"exclude_days"})
    history = History.from_context(context, Window.from_context(context))
    calibration_inputs = history.get_inputs() if history else None
    return [CURVES.compute_fingerprint(context), bid_settings, list_goal_fingerprints(context), calibration_inputs]


def compute_bids(context: StageContext) -> StageOutput:
    """Solve for the equilibrium, and build the tables `bids`, `campaigns` and `campaign_days`."""
    inputs, valid_on = load_bidding_inputs(context), context.day + timedelta(1)
    window, goals, calibration = inputs.window, inputs.goals, inputs.calibration
    label = f"Solving the equilibrium for {context.day}"
    replay = WindowReplay(context, window, label, calibration.batches if calibration else ())
    problem = BiddingProblem(inputs.ads, goals.campaigns, context.settings.bids)

    def replay_bids(rates_by_solver: dict[int, Floats]) -> list[Floats]:
        daily_means = compute_daily_means(window, replay.compute_totals(rates_by_solver[0])[..., : len(MEASURES)])
        return [daily_means * (inputs.exhaustion.ad_scale * ~inputs.is_replaced)[:, None]]

    def get_min_gain(take_rates: Floats) -> float:
        return calibration.compute_min_gain(replay.compute_totals(take_rates)) if calibration else 0.0

    (equilibrium,) = run_solvers([solve_equilibrium(problem, inputs.curves, get_min_gain)], replay_bids)
    take_rates = equilibrium.final_state.take_rates
    campaigns = build_campaign_columns(problem, equilibrium)
    unknown_errors = dict.fromkeys(("cost_error", "gmv_error"), np.full(problem.campaign_count, np.nan))
    campaigns |= {"predicted_gmv": campaigns["gmv"], **unknown_errors}
    calibration_metadata, calibration_tables = None, {}
    if calibration:
        totals = replay.compute_totals(take_rates)
        campaigns |= calibration.build_campaign_columns(totals, equilibrium.final_state.totals, goals.campaign_index)
        calibration_metadata = calibration.build_metadata(totals)
        calibration_tables = {AD_TABLE: calibration.ads, REPORT_TABLE: inputs.fit.table}
    campaigns["thin_curves"] = problem.sum_by_campaign(problem.is_capped) > 0
    bids = to_table(
        {"ad_id": window.ad_ids, "campaign_id": window.campaign_ids}
        | build_ad_columns(problem, equilibrium)
        | {"valid_on": np.full(len(take_rates), np.datetime64(valid_on))}
    )
    base_cost, cost, base_gmv, gmv = (float(campaigns[name].sum()) for name in ("base_cost", "cost", "base_gmv", "gmv"))
    summary = (
        f"Bids for {valid_on}: {np.isfinite(take_rates).sum():,} of {len(bids):,} ads get a take rate. "
        f"Expected a day against keyword bids: {format_gmv_label(window.gmv_unit)} {gmv:,.2f} "
        f"({format_change(gmv, base_gmv)}), cost {cost:,.2f} ({format_change(cost, base_cost)})."
    )
    if not (calibration_metadata and calibration_metadata.sale_count):
        summary += " The gain is unverified against sales."
    return StageOutput(
        {
            **calibration_tables,
            "bids": bids,
            "campaigns": to_table({"campaign_id": goals.campaign_ids} | campaigns | inputs.exhaustion.columns),
            "campaign_days": _build_campaign_days(inputs, replay.compute_totals(take_rates)),
        },
        BidsMetadata(
            summary=summary,
            notes=[
                *window.build_notes(),
                *window.build_warnings(),
                *inputs.fit.notes,
                *goals.notes,
                *_build_warnings(campaigns),
            ],
            base_cost=base_cost,
            cost=cost,
            base_gmv=base_gmv,
            gmv=gmv,
            valid_on=valid_on,
            round_count=equilibrium.round_count,
            campaign_count_by_status=Counter(campaigns["status"]),
            gmv_unit=window.gmv_unit,
            calibration=calibration_metadata,
        ),
    )


def _build_campaign_days(inputs: BiddingInputs, totals: Floats) -> pa.Table:
    """Return each campaign's cost and GMV by day, from totals of shape (day_count, ad_count, measure_count)."""
    campaign_ids, campaign_index = inputs.goals.campaign_ids, inputs.goals.campaign_index
    days = np.array([log.day for log in inputs.window.logs], "datetime64[D]")
    campaign_count = len(campaign_ids)
    columns = {
        "campaign_id": campaign_ids.take(np.repeat(np.arange(campaign_count), len(days))),
        "day": np.tile(days, campaign_count),
    }
    for name, measure in (("cost", COST), ("gmv", GMV)):
        sums = [np.bincount(campaign_index, day_totals[:, measure], campaign_count) for day_totals in totals]
        columns[name] = (np.array(sums) * inputs.exhaustion.day_scale).T.ravel()
    return pa.table(columns)


def _build_warnings(campaigns: Columns) -> list[str]:
    cost, status = campaigns["cost"], campaigns["status"]
    violations = {
        "over their cost band": status == "over_band",
        "under their cost band": status == "under_band",
        "over their daily_budget": cost > campaigns["daily_budget"] * (1 + ROUNDING_TOLERANCE),
        "below their min_roi": campaigns["gmv"] < campaigns["min_roi"] * cost * (1 - ROUNDING_TOLERANCE),
    }
    return [
        f"{is_violated.sum():,} of {len(cost):,} campaigns are {description}: the campaigns table says why."
        for description, is_violated in violations.items()
        if is_violated.any()
    ]


BIDS = Stage("bids", 8, get_bids_inputs, compute_bids)
