"""Benchmarks the campaign optimizers against HiGHS, on the same curve points."""

import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp

from benchmarks.harness import ResultRow, measure_seconds
from bidwright import Project
from bidwright.analyses.bidding.knapsack import solve_knapsack
from bidwright.analyses.bidding.optimizer import BidOptimizer
from bidwright.analyses.bidding.parameters import BidSettings
from bidwright.analyses.bidding.problem import BiddingProblem, compute_relative_deviation
from bidwright.analyses.bidding.response import COST_ROW, IMPRESSIONS_ROW, build_options, get_group_ads
from bidwright.analyses.bidding.style import equalize_ads
from bidwright.analyses.kernels import Floats, Ints
from bidwright.analyses.simulator.market import Market
from bidwright.storage.settings import Settings
from bidwright.tasks.bids.stage import BiddingInputs, load_bidding_inputs
from bidwright.tasks.core.stage import StageContext

DAY = date(2026, 3, 2)

Knapsack = tuple[Ints, Floats, Floats, float, float]  # offsets, cost, gmv, min_cost, max_cost


def solve_with_highs(offsets: Ints, cost: Floats, loss: Floats, min_cost: float, max_cost: float) -> Ints | None:
    """Choose one option per ad to minimize total `loss` with cost in the band. Return None if infeasible."""
    options_by_ad = sparse.csr_array((np.ones(len(cost)), np.arange(len(cost)), offsets))
    unit = max_cost or 1.0  # HiGHS's tolerances are absolute
    result = milp(
        loss / (np.abs(loss).mean() or 1.0),
        constraints=[
            LinearConstraint(options_by_ad, 1, 1),
            LinearConstraint(cost / unit, min_cost / unit, max_cost / unit),
        ],
        integrality=1,
        bounds=Bounds(0, 1),
    )
    return np.flatnonzero(result.x > 0.5) if result.success else None


def maximize_gmv_with_highs(offsets: Ints, cost: Floats, gmv: Floats, min_cost: float, max_cost: float) -> float:
    """Return the maximum GMV with cost in the band, or NaN if infeasible."""
    choice = solve_with_highs(offsets, cost, -gmv, min_cost, max_cost)
    return np.nan if choice is None else float(gmv[choice].sum())


def build_campaign_options(inputs: BiddingInputs, settings: BidSettings) -> Iterator[Knapsack]:
    """Yield each campaign's knapsack in the first round of the equilibrium solver."""
    problem = BiddingProblem(inputs.ads, inputs.goals.campaigns, settings)
    optimizer = BidOptimizer.from_baseline(problem, inputs.curves)
    for group in np.flatnonzero(problem.has_adjustable_ads):
        ads = get_group_ads(problem.group_members, group)
        offsets, _, cost, gmv = build_options(optimizer.response, optimizer.step_range, ads)
        fixed_cost = optimizer.response.cost_offset[group]
        yield (offsets, cost, gmv, optimizer.min_cost[group] - fixed_cost, optimizer.max_cost[group] - fixed_cost)


def run_benchmark(temp_directory: Path) -> Iterator[ResultRow]:
    """Yield a result for each goal, on small and on large campaigns."""
    for ad_count, campaign_count in ((8, 48), (200, 4)):
        inputs = _simulate_inputs(temp_directory / str(ad_count), ad_count, campaign_count)
        yield _measure_gmv_goal(inputs, f"campaign optimisation, {ad_count} ads")
        for goal in ("style", "style_cost"):
            yield _measure_style_goal(inputs, goal, f"`{goal}`, {ad_count} ads")


def _simulate_inputs(directory: Path, ads_per_campaign: int, campaign_count: int) -> BiddingInputs:
    depth = max(ads_per_campaign // 4, 10)  # enough candidates for every ad to enter some auctions
    market = Market(campaign_count=campaign_count, ads_per_campaign=ads_per_campaign, auction_count=30_000, depth=depth)
    directory.mkdir()
    pq.write_table(pa.table(market.log(DAY)), directory / "log.parquet")
    project = Project(Settings(store=str(directory / "store"), auction=market.auction_settings))
    project.ingest("auctions", directory / "log.parquet")
    return load_bidding_inputs(StageContext(project.settings, project.store, DAY))


def _measure_gmv_goal(inputs: BiddingInputs, label: str) -> ResultRow:
    """Measure the time per campaign, and the worst GMV relative to HiGHS's."""
    knapsacks = list(build_campaign_options(inputs, BidSettings()))
    gmvs, highs_gmvs, count = [], [], len(knapsacks)

    def solve_all() -> None:
        gmvs[:] = [knapsack[2][solve_knapsack(*knapsack)].sum() for knapsack in knapsacks]

    def solve_all_with_highs() -> None:
        highs_gmvs[:] = [maximize_gmv_with_highs(*knapsack) for knapsack in knapsacks]

    solve_all()  # compiles the kernels
    seconds, highs_seconds = measure_seconds(solve_all), measure_seconds(solve_all_with_highs)
    label += f" (GMV at worst {np.nanmin(np.divide(gmvs, highs_gmvs)) - 1:+.3%} from HiGHS's)"
    return ResultRow.from_comparison(label, seconds / count, "HiGHS", highs_seconds / count, "30x")


def _measure_style_goal(inputs: BiddingInputs, goal: str, label: str) -> ResultRow:
    """The knapsack formulation needs a target mean. HiGHS is given that of Bidwright's solution, untimed."""
    settings, campaigns = BidSettings(max_step=3), inputs.goals.campaigns
    problem = BiddingProblem(inputs.ads, replace(campaigns, goal=np.full_like(campaigns.goal, goal)), settings)
    optimizer, count = BidOptimizer.from_baseline(problem, inputs.curves), problem.group_count
    calibrated, row = optimizer.calibrated, IMPRESSIONS_ROW if goal == "style" else COST_ROW

    def solve_all() -> Floats:
        return equalize_ads(problem, calibrated, optimizer.min_cost, optimizer.max_cost, problem.has_adjustable_ads)[0]

    amounts = calibrated.predict_totals(solve_all())[row]
    highs_amounts, highs_seconds = amounts.copy(), 0.0
    for group, (offsets, cost, _, min_cost, max_cost) in enumerate(build_campaign_options(inputs, settings)):
        ads = get_group_ads(problem.group_members, group)
        rates = build_options(optimizer.response, optimizer.step_range, ads)[1]
        option_amounts = inputs.curves.interpolate_totals(np.repeat(ads, np.diff(offsets)), rates)[row]
        loss = (option_amounts - amounts[problem.group_index == group].mean()) ** 2
        start_time = time.perf_counter()
        choice = solve_with_highs(offsets, cost, loss, min_cost, max_cost)
        highs_seconds += time.perf_counter() - start_time
        highs_amounts[ads] = np.nan if choice is None else option_amounts[choice]
    deviations = np.array(
        [compute_relative_deviation(values, problem.group_index, count) for values in (amounts, highs_amounts)]
    )
    label += " (deviation {:.3f}, HiGHS {:.3f})".format(*deviations[:, np.isfinite(deviations[1])].mean(axis=1))
    return ResultRow.from_comparison(
        label, measure_seconds(solve_all) / count, "knapsack form on HiGHS", highs_seconds / count, "5x"
    )
