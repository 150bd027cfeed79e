"""The paper's strategies, planned on the training days and compared on the test days.

KB is keyword bids. CIA-AD, CIA-CAMP1 and CIA-CAMP2 are the goals `per_ad`, `gmv` and `style`. CoKB has one bid
per ad and keyword, and KB-CAMP one bid per campaign.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from bidwright.analyses.bidding.equilibrium.solver import solve_equilibrium
from bidwright.analyses.bidding.equilibrium.state import ReplaySolver
from bidwright.analyses.bidding.problem import BiddingProblem
from bidwright.analyses.evaluation.comparison import Comparison, compare_totals, compute_metrics
from bidwright.analyses.kernels import Floats, Ints, Mask
from bidwright.analyses.replay.auction import COST, KEYWORD_BIDS
from bidwright.analyses.study.baselines import KeywordValueModel, is_in_band, solve_equal_bids
from bidwright.analyses.study.evenness import compute_deviation_metrics
from bidwright.tasks.bids.ads import load_ads
from bidwright.tasks.bids.goals import NO_GOALS, build_goal_arrays
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.curves.stage import CURVES
from bidwright.tasks.replay.batches import compute_daily_means, run_solvers
from bidwright.tasks.replay.window import Window
from bidwright.tasks.study.replay import BidPolicy, StudyPeriod, Valuation

TEST_BLOCK_COUNT = 20
ADOPTION_SHARES = (np.arange(1, 11) / 10).tolist()
UNLIMITED_STEP = 1e9
MAX_NEW_AD_COST_SHARE = 0.05  # a larger share of the test days' cost gets a note
COMPARISONS = (  # level, strategy, baseline
    ("ad", "CIA-AD", "KB"),
    ("campaign", "CIA-CAMP1", "KB"),
    ("campaign", "CoKB", "KB"),
    ("campaign", "CIA-CAMP1", "CoKB"),
    ("style", "CIA-CAMP2", "KB-CAMP"),
    ("style", "CIA-CAMP2 (cost)", "KB-CAMP"),
)
STYLE_STRATEGIES = {name for level, *names in COMPARISONS if level == "style" for name in names}
COMPARISON_COLUMNS = ("value", "baseline_value", "change", "low", "high")

Row = dict[str, Any]


class StrategySolution(NamedTuple):
    """A strategy's rates, shape (ad_count,), and its convergence statistics for the `study_plans` table."""

    rates: Floats
    statistics: Row


class Strategy(NamedTuple):
    """A solver for a strategy's rates, and the value that those rates multiply."""

    solver: ReplaySolver[StrategySolution]
    valuation: Valuation = "impression"


class Study:
    """Trains on the window of `context`, and tests on `test_window`. `iter_rows` fills `plan_rows` and `notes`."""

    def __init__(self, context: StageContext, test_window: Window) -> None:
        self.context, self.training_window, self.test_window = (context, Window.from_context(context), test_window)
        self.bid_settings = context.settings.bids.model_copy(update={"beta": 1.0})
        self.training_period = StudyPeriod(context, self.training_window, self.training_window, 1)
        self.test_period = StudyPeriod(context, test_window, self.training_window, TEST_BLOCK_COUNT)
        self.cohort_index = _assign_cohorts(len(self.training_window.ad_ids))
        self.plan_rows: list[Row] = []
        self.notes: list[str] = []

    def iter_rows(self) -> Iterator[Row]:
        """Solve and test every strategy, and yield the rows of the `study` table."""
        policies = {"KB": BidPolicy(np.full(len(self.cohort_index), KEYWORD_BIDS)), **self._solve_strategies()}
        # New ads form an extra cohort, which never adopts.
        ad_index, new_ad_cohort = self.test_period.training_ad_index, len(ADOPTION_SHARES)
        cohort_index = np.where(ad_index >= 0, self.cohort_index[ad_index], new_ad_cohort)
        style_policies = {name: policies.pop(name) for name in list(policies) if name in STYLE_STRATEGIES}
        totals = self._replay_test_days(policies, cohort_index) | self._replay_test_days(style_policies)
        cost = totals["KB"][..., COST]
        if (new_ad_cost := cost[:, new_ad_cohort:].sum()) > MAX_NEW_AD_COST_SHARE * cost.sum():
            self.notes.append(
                f"Ads that are absent from the training days spend {new_ad_cost / cost.sum():.0%} of the test days' "
                "cost. They keep their keyword bids in every strategy, which reduces the differences."
            )
        campaign_index = pc.dictionary_encode(self.test_window.campaign_ids).indices.to_numpy()
        for level, strategy, baseline in COMPARISONS:
            if strategy in totals and baseline in totals:
                comparisons = self._compare_daily_means(totals[strategy], totals[baseline])
                if level == "style":
                    metric_function = partial(compute_deviation_metrics, campaign_index)
                    comparisons |= compare_totals(metric_function, totals[strategy], totals[baseline])
                yield from _build_rows(level, strategy, baseline, 1.0, comparisons)
        cohorts = np.unique(cohort_index)
        for last_cohort, share in enumerate(ADOPTION_SHARES):
            adoption_totals = totals.get(_format_adoption_name(share), totals["CIA-AD"])
            comparisons = self._compare_adoption(adoption_totals, totals["KB"], cohorts, last_cohort)
            yield from _build_rows("platform", "CIA-AD", "KB", share, comparisons)

    def _solve_strategies(self) -> dict[str, BidPolicy]:
        strategies, round_numbers = dict(self._iter_strategies()), count(1)
        # The CIA-AD solvers take the most rounds, so they start first.
        names = sorted(strategies, key=lambda name: not name.startswith("CIA-AD"))
        solvers, valuations = zip(*(strategies[name] for name in names), strict=True)

        def replay_rates(rates_by_solver: dict[int, Floats]) -> list[Floats]:
            policies = [BidPolicy(rates, valuations[index]) for index, rates in rates_by_solver.items()]
            label = f"Solving the strategies, round {next(round_numbers)}"
            policy_totals = self.training_period.replay_policies(label, policies)
            return [compute_daily_means(self.training_window, totals) for totals in policy_totals]

        solutions = dict(zip(names, run_solvers(solvers, replay_rates), strict=True))
        self.plan_rows += [{"strategy": name} | solutions[name].statistics for name in strategies]
        return {name: BidPolicy(solutions[name].rates, strategies[name].valuation) for name in names}

    def _iter_strategies(self) -> Iterator[tuple[str, Strategy]]:
        """Yield each strategy that the logs support, by name, and add a note for the others."""
        window = self.training_window
        default_goals = build_goal_arrays(NO_GOALS, self.bid_settings, window.ad_ids, window.campaign_ids)
        ads, curves = load_ads(self.context.store, CURVES.load_manifest(self.context), default_goals)

        def build_problem(goal: str, frozen: Mask = ads.frozen, **overrides: float) -> BiddingProblem:
            settings = self.bid_settings.model_copy(update={"goal": goal, **overrides})
            # Under per_ad each ad is its own campaign, so that adopters share no band with other ads.
            campaign_ids = window.ad_ids if goal == "per_ad" else window.campaign_ids
            goals = build_goal_arrays(NO_GOALS, settings, window.ad_ids, campaign_ids)
            regrouped_ads = replace(ads, campaign_index=goals.campaign_index, frozen=frozen)
            return BiddingProblem(regrouped_ads, goals.campaigns, settings)

        def solve_goal(goal: str, frozen: Mask = ads.frozen, **overrides: float) -> ReplaySolver[StrategySolution]:
            problem = build_problem(goal, frozen, **overrides)
            result = yield from solve_equilibrium(problem, curves)
            state = result.final_state
            return _build_solution(problem, state.take_rates, state.totals, result.round_count)

        yield "CIA-AD", Strategy(solve_goal("per_ad"))
        yield "CIA-CAMP1", Strategy(solve_goal("gmv"))
        logs = window.logs + self.test_window.logs
        if days_without_keywords := [str(log.day) for log in logs if "keyword" not in log.tables]:
            self.notes.append(
                f"CoKB is omitted: it sets a bid per keyword, and the auctions of {', '.join(days_without_keywords)} "
                "have no keyword column. Ingest them again with it, using --replace."
            )
        else:
            value_model = KeywordValueModel.from_sums(self.training_period.sum_keywords(), ads.auction_count)
            yield "CoKB", Strategy(solve_goal("gmv"), value_model)
        if np.bincount(ads.campaign_index).max() < 2:
            self.notes.append("The style comparison is omitted: no campaign has more than one ad.")
        else:
            yield "KB-CAMP", Strategy(_solve_campaign_bids(build_problem("gmv")), "flat")
            # KB-CAMP ignores max_step, so the strategies that it is compared with do too.
            yield "CIA-CAMP2", Strategy(solve_goal("style", max_step=UNLIMITED_STEP))
            yield "CIA-CAMP2 (cost)", Strategy(solve_goal("style_cost", max_step=UNLIMITED_STEP))
        for last_cohort, share in enumerate(ADOPTION_SHARES):
            if (is_non_adopter := self.cohort_index > last_cohort).any():
                yield _format_adoption_name(share), Strategy(solve_goal("per_ad", is_non_adopter))

    def _replay_test_days(self, policies: dict[str, BidPolicy], cohort_index: Ints | None = None) -> dict[str, Floats]:
        """Return each policy's totals, shape (block_count, cohort_count, measure_count)."""
        if not policies:
            return {}
        totals = self.test_period.replay_policies("Testing the plans", list(policies.values()), cohort_index)
        return dict(zip(policies, totals, strict=True))

    def _compare_adoption(
        self, totals: Floats, baseline: Floats, cohorts: Ints, last_cohort: int
    ) -> dict[str, Comparison]:
        """Compare the platform's metrics when the nonempty `cohorts` up to `last_cohort` adopt."""
        overall = self._compare_daily_means(totals, baseline)
        comparisons = {"revenue": overall["cost"], "gmv": overall["gmv"], "roi": overall["roi"]}
        for name, is_member in (("adopters_roi", cohorts <= last_cohort), ("others_roi", cohorts > last_cohort)):
            if len(group := cohorts[is_member]):
                comparisons[name] = self._compare_daily_means(totals[:, group], baseline[:, group])["roi"]
        return comparisons

    def _compare_daily_means(self, totals: Floats, baseline: Floats) -> dict[str, Comparison]:
        day_count = len(self.test_window.logs)
        return compare_totals(compute_metrics, totals.sum(axis=1) / day_count, baseline.sum(axis=1) / day_count)


def _assign_cohorts(ad_count: int) -> Ints:
    """Return for each ad the index of the first of ADOPTION_SHARES at which it adopts."""
    adoption_rank = np.random.default_rng(0).permutation(ad_count)
    return np.searchsorted([round(share * ad_count) for share in ADOPTION_SHARES], adoption_rank, "right")


def _format_adoption_name(share: float) -> str:
    return f"CIA-AD, {share:.0%} of ads"


def _solve_campaign_bids(problem: BiddingProblem) -> ReplaySolver[StrategySolution]:
    return _build_solution(problem, *(yield from solve_equal_bids(problem)))


def _build_solution(problem: BiddingProblem, rates: Floats, totals: Floats, round_count: int) -> StrategySolution:
    cost, max_cost = problem.sum_by_campaign(totals[:, COST]), problem.campaign_max_cost
    is_adjustable = problem.sum_by_campaign(problem.is_adjustable) > 0
    total_max_cost = max_cost[is_adjustable].sum() or np.nan
    in_band_share = max_cost[is_adjustable & is_in_band(problem, cost)].sum() / total_max_cost
    spend_share = cost[is_adjustable].sum() / total_max_cost
    return StrategySolution(rates, {"rounds": round_count, "in_band": in_band_share, "spend": spend_share})


def _build_rows(
    level: str, strategy: str, baseline: str, adoption: float, comparisons: dict[str, Comparison]
) -> Iterator[Row]:
    labels = {"level": level, "strategy": strategy, "baseline": baseline, "adoption": adoption}
    for measure, comparison in comparisons.items():
        yield labels | {"measure": measure} | dict(zip(COMPARISON_COLUMNS, comparison, strict=True))
