"""The correction of the optimizer's inputs for campaigns that exhausted their budgets and left the log."""

from dataclasses import dataclass, replace
from datetime import date

import numpy as np
import pyarrow as pa

from bidwright.analyses.bidding.censoring import LAST_TIME, Exhaustion, detect_exhaustion
from bidwright.analyses.bidding.problem import AdArrays, BiddingProblem, divide_or_default
from bidwright.analyses.kernels import Floats
from bidwright.analyses.replay.auction import COST
from bidwright.analyses.replay.curves import Curves
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.bids.goals import GoalArrays
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.curves import CurvesMetadata
from bidwright.tasks.curves.activity import pivot_activity


@dataclass(frozen=True)
class ExhaustionCorrection:
    """The factors that extend totals over the traffic that exhausted campaigns missed.

    Attributes:
        ad_scale: (ad_count,) multiplies an ad's curve and its daily means in a joint replay.
        day_scale: (day_count, campaign_count) multiplies a campaign's totals of one day.
        budget: (campaign_count,) the budget of each corrected campaign, and infinity for the others.
        columns: The columns that describe the exhausted budgets in the `campaigns` table.
    """

    ad_scale: Floats
    day_scale: Floats
    budget: Floats
    columns: dict[str, object]

    @staticmethod
    def from_curves(
        context: StageContext,
        manifest: Manifest,
        ad_table: pa.Table,
        ads: AdArrays,
        goals: GoalArrays,
        cost_factor: Floats | float,
    ) -> "ExhaustionCorrection":
        """Detect exhausted budgets in a `curves` manifest, for the `ads` of `ad_table`, which are whole campaigns.

        `cost_factor`, shape (ad_count,), is the calibration of each ad's cost, which `ads` already includes.
        """
        days, declared_budget = CurvesMetadata.from_manifest(manifest).days, goals.campaigns.daily_budget
        activity, cost, clicks = pivot_activity(
            context.store.read_table(manifest, "activity"), days, goals.campaign_ids
        )
        problem, base_cost = BiddingProblem(ads, goals.campaigns, context.settings.bids), ads.base_totals[:, COST]
        predicted_cost = problem.sum_by_campaign(base_cost / cost_factor)
        cost *= divide_or_default(problem.sum_by_campaign(base_cost), predicted_cost, 1.0)
        exhaustion = detect_exhaustion(activity, cost, clicks, declared_budget)
        # A campaign whose bids cannot change will leave the auctions as early as before.
        is_adjustable = problem.sum_by_campaign(problem.is_adjustable) > 0
        coverage = np.where(is_adjustable, exhaustion.coverage, 1.0)
        day_counts = ad_table["days"].to_numpy()
        covered_day_counts = coverage[::-1].cumsum(axis=0)[day_counts.astype(int) - 1, ads.campaign_index]
        return ExhaustionCorrection(
            day_counts / covered_day_counts,
            1 / coverage,
            np.where(is_adjustable, exhaustion.budget, np.inf),
            _build_columns(exhaustion, days, activity[..., LAST_TIME], declared_budget),
        )

    def correct_inputs(self, ads: AdArrays, curves: Curves, goals: GoalArrays) -> tuple[AdArrays, Curves, GoalArrays]:
        """Scale `curves` in place to whole days, and limit each corrected campaign and its baseline to its budget."""
        if np.isinf(self.budget).all():
            return ads, curves, goals
        cell_scale = np.repeat(self.ad_scale, np.diff(curves.offsets))
        for measure in (curves.cost, curves.gmv, curves.impressions):
            measure *= cell_scale
        base_cost = np.bincount(ads.campaign_index, ads.base_totals[:, COST] * self.ad_scale, len(self.budget))
        budget_scale = np.minimum(divide_or_default(self.budget, base_cost.astype(float), 1.0), 1)
        base_totals = ads.base_totals * (self.ad_scale * budget_scale[ads.campaign_index])[:, None]
        campaigns = replace(goals.campaigns, daily_budget=np.minimum(goals.campaigns.daily_budget, self.budget))
        return replace(ads, base_totals=base_totals), curves, replace(goals, campaigns=campaigns)


def _build_columns(
    exhaustion: Exhaustion, days: list[date], times: Floats, declared_budget: Floats
) -> dict[str, object]:
    is_exhausted, day_count = exhaustion.is_exhausted, exhaustion.is_exhausted.sum(axis=0)
    epoch_seconds = np.array(days, "datetime64[s]").astype(float)[:, None] + times
    latest_time = np.fmax.reduce(np.where(is_exhausted, epoch_seconds, np.nan))
    microseconds = pa.array(np.round(latest_time * 1e6), from_pandas=True).cast(pa.int64())
    return {
        "exhausted_days": day_count,
        "exhausted_at": microseconds.cast(pa.timestamp("us", "UTC")),
        "missed_share": divide_or_default((1 - exhaustion.coverage).sum(axis=0), day_count),
        "inferred_budget": np.where(np.isinf(declared_budget) & (day_count > 0), exhaustion.budget, np.nan),
    }
