"""A closed-loop simulation, in which each day's published bids produce the next day's log.

`python -m tests.support.closed_loop [SCENARIO ...]` prints its metrics.
"""

import argparse
import tempfile
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bidwright.analyses.replay.auction import COST, GMV
from bidwright.analyses.simulator.effects import MarketEffects
from bidwright.analyses.simulator.market import Market
from bidwright.tasks.bids import BidsMetadata
from bidwright.tasks.gate import GateMetadata
from tests.support.projects import AUCTION_TOML, MONDAY, create_project

WARM_UP_DAYS = 7
SCENARIO_WARM_UP_DAYS, SCENARIO_DAY_COUNT = 28, 14
CHANGE_DAY = MONDAY + timedelta(SCENARIO_WARM_UP_DAYS + 2)
PCVR_ERRORS = {"pcvr_bias": 1.3, "pcvr_ad_bias_sigma": 0.3, "pcvr_noise_sigma": 0.4}
SCENARIOS = {
    "none": MarketEffects(),
    "noisy_pcvr": MarketEffects(**PCVR_ERRORS),
    "late_sales": MarketEffects(**PCVR_ERRORS, mean_lag_days=3),
    "budgets": MarketEffects(budget_share=0.5),
    "pcvr_shift": MarketEffects(pcvr_shift=(CHANGE_DAY, 1.5)),
    "promotion": MarketEffects(promotion=(CHANGE_DAY, 2.0)),
    "trend": MarketEffects(trend=(CHANGE_DAY - timedelta(14), 0.02)),
    "truncated_log": MarketEffects(logged_candidate_count=4),
    "combined": MarketEffects(**PCVR_ERRORS, mean_lag_days=3, budget_share=0.5, pcvr_shift=(CHANGE_DAY, 1.5)),
}


def ingest_columns(project, day, columns, kind="auctions"):
    """Ingest a mapping of columns as the input of `day`."""
    path = Path(project.settings.store).with_name(f"{day}.parquet")
    pq.write_table(pa.table(columns), path)
    project.ingest(kind, path, day=day)
    path.unlink()


def read_take_rates(project, day, market):
    """Return the take rates planned on `day`, in the order of `market.ad_ids`. NaN means keyword bids."""
    rate_by_ad = {row["ad_id"]: row["take_rate"] for row in project.table("bids", day).to_pylist()}
    return np.array([rate_by_ad.get(ad_id) for ad_id in market.ad_ids], float)


@dataclass
class ClosedLoopResult:
    """The totals are true values, shape (day_count, campaign_count, measure_count). Ratios are to keyword bids."""

    live_totals: np.ndarray
    keyword_totals: np.ndarray
    forecast_outcomes: pa.Table
    hold_reasons: list[str]
    expected_gains: list[float]
    planned_cost_ratios: list[float]
    claimed_gains: list[float]  # of the plan that was live on each day

    def compute_daily_ratios(self, measure):
        """Return each day's total of `measure`, divided by its total on keyword bids."""
        return self.live_totals[..., measure].sum(axis=1) / self.keyword_totals[..., measure].sum(axis=1)

    def compute_gain(self, measure):
        """Return the relative gain in `measure` over keyword bids, across all days."""
        return self.live_totals[..., measure].sum() / self.keyword_totals[..., measure].sum() - 1

    def compute_coverage(self, measure_name):
        """Return the fraction of forecast intervals that contained the outcome."""
        return np.mean(self.forecast_outcomes[f"{measure_name}_inside"].drop_null().to_numpy())


def run_closed_loop(directory, market, beta=1.0, day_count=30, warm_up_day_count=WARM_UP_DAYS):
    """Simulate some days on keyword bids, and then `day_count` days on the latest plan that passed the gate."""
    project = create_project(directory, f"{AUCTION_TOML}[bids]\nbeta = {beta}\n")
    if (has_budget := np.isfinite(market.daily_budgets)).any():
        goals = {"campaign_id": market.campaign_ids[has_budget], "daily_budget": market.daily_budgets[has_budget]}
        ingest_columns(project, MONDAY, goals, "goals")
    live_totals, keyword_totals, outcomes, hold_reasons, plans, take_rates = [], [], [], [], [], None
    sales, claimed_gains, claimed_gain = [], [], 0.0
    campaign_membership = np.equal.outer(np.arange(len(market.campaign_ids)), market.campaign_index)
    for offset in range(warm_up_day_count + day_count):
        day = MONDAY + timedelta(offset)
        log, conversions = market.generate_logs(day, take_rates)
        ingest_columns(project, day, log)
        if market.effects.mean_lag_days:
            sales.append(pa.table(conversions))
            due_sales = pa.concat_tables(sales).filter(pc.field("timestamp").cast(pa.date32()) == day)
            ingest_columns(project, day, due_sales, "conversions")
        if offset < warm_up_day_count - 1:
            continue
        project.run(day, ["gate", "evaluation"])
        if offset >= warm_up_day_count:
            claimed_gains.append(claimed_gain)
            live_totals.append(campaign_membership @ market.compute_true_totals(day, take_rates))
            keyword_totals.append(campaign_membership @ market.compute_true_totals(day))
            outcomes.append(project.table("forecast_outcomes", day))
        hold_reasons += (reasons := GateMetadata.from_manifest(project.store.get_head("gate", day)).hold_reasons)
        plans.append(plan := BidsMetadata.from_manifest(project.store.get_head("bids", day)))
        if not reasons:
            take_rates, claimed_gain = read_take_rates(project, day, market), plan.gmv / plan.base_gmv - 1
    return ClosedLoopResult(
        np.array(live_totals),
        np.array(keyword_totals),
        pa.concat_tables(outcomes),
        hold_reasons,
        expected_gains=[plan.gmv / plan.base_gmv - 1 for plan in plans],
        planned_cost_ratios=[plan.cost / plan.base_cost for plan in plans],
        claimed_gains=claimed_gains,
    )


def print_scenario(name, seed):
    """Print the true gain, the claimed gain and the daily spend under `SCENARIOS[name]`."""
    with tempfile.TemporaryDirectory() as temp_directory:
        market = Market(seed, effects=SCENARIOS[name])
        result = run_closed_loop(Path(temp_directory), market, 1.0, SCENARIO_DAY_COUNT, SCENARIO_WARM_UP_DAYS)
    spend = " ".join(f"{ratio:.2f}" for ratio in result.compute_daily_ratios(COST))
    print(
        f"{name}: true gain {result.compute_gain(GMV):+.1%}, claimed gain {np.mean(result.claimed_gains):+.1%}, "
        f"holds {len(result.hold_reasons)}, daily spend {spend}",
        flush=True,
    )


def print_markets_without_effects(seed):
    """Print the spend, true gain and forecast coverage of 30 days, in markets with no effects."""
    for is_optimal, beta in ((False, 1.0), (False, 0.8), (True, 1.0)):
        with tempfile.TemporaryDirectory() as temp_directory:
            result = run_closed_loop(Path(temp_directory), Market(seed, bids_follow_value=is_optimal), beta)
        spend = result.compute_daily_ratios(COST)
        print(
            f"beta {beta}, optimal {is_optimal}: spend {spend.mean():.3f} ({spend.min():.3f} to {spend.max():.3f}), "
            f"true GMV {result.compute_gain(GMV):+.2%}, coverage of cost {result.compute_coverage('cost'):.1%} "
            f"and GMV {result.compute_coverage('gmv'):.1%}, holds {len(result.hold_reasons)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"all, or any of {', '.join(SCENARIOS)}")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if not arguments.scenarios:
        print_markets_without_effects(arguments.seed)
    for scenario in SCENARIOS if arguments.scenarios == ["all"] else arguments.scenarios:
        print_scenario(scenario, arguments.seed)
