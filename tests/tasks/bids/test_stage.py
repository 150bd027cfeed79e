"""The `bids` stage. Each `CheckedPlan` also asserts the invariants of tests/support/plans.py."""

from datetime import timedelta

import numpy as np
import pyarrow.compute as pc
import pytest

from bidwright import Project
from bidwright.analyses.bidding import style
from bidwright.analyses.replay import auction
from bidwright.analyses.replay.auction import COST, GMV, MEASURES
from bidwright.analyses.simulator.market import Market
from bidwright.tasks.bids import BidsMetadata
from tests.support import oracle
from tests.support.plans import CheckedPlan, create_project_from_rows, generate_plan_inputs, simulate_rows
from tests.support.projects import AUCTION_TOML, MONDAY, PUBLIC_DATA, create_project, needs_public_data, write_logs

CAMPAIGN_ID, AD_ID = "campaign-00000", "ad-000000"


@pytest.fixture(scope="module")
def rows():
    return simulate_rows(day_count=2)


@pytest.fixture(scope="module")
def default_plan(rows, tmp_path_factory):
    return CheckedPlan(tmp_path_factory.mktemp("default"), rows)


def make_goal(**values):
    return {"campaign_id": CAMPAIGN_ID} | values


def make_row(auction_id, ad_id, bid, pcvr=0.1, **extra_columns):
    """Return an auction row whose campaign is the first letter of `ad_id`."""
    keys = {"day": MONDAY, "auction_id": auction_id, "ad_id": ad_id, "campaign_id": ad_id[0]}
    return keys | {"bid": bid, "pctr": 0.1, "pcvr": pcvr, "item_price": 10.0} | extra_columns


def run_bids_on_market(directory, market, day_count, bids_toml=""):
    """Return the `bids` table, and the `campaigns` table as arrays."""
    project = create_project(directory, f"{AUCTION_TOML}[bids]\n{bids_toml}")
    project.ingest("auctions", *write_logs(directory / "logs", day_count=day_count, market=market))
    project.run(MONDAY + timedelta(day_count - 1), only=["bids"])
    campaigns = project.table("campaigns")
    return project.table("bids"), {name: campaigns[name].to_numpy() for name in campaigns.column_names}


def test_campaigns_stay_in_band_and_gain_on_future_days(tmp_path):
    market = Market(campaign_count=24, auction_count=8000)
    bids, campaigns = run_bids_on_market(tmp_path, market, day_count=7)
    cost_ratios = campaigns["cost"] / campaigns["base_cost"]
    assert (cost_ratios >= 0.95).mean() >= 0.95
    assert cost_ratios.max() <= 1.01
    assert np.nanmax(campaigns["gap"]) < 0.03

    totals = np.zeros((2, 7, len(bids), len(MEASURES)))
    for day_index in range(7):
        auctions = market.generate_traffic(MONDAY + timedelta(7 + day_index)).auctions
        planned_bids = auction.compute_bids(auctions, bids["take_rate"].to_numpy(), 10)
        for index, row_bids in enumerate((auctions.bid, planned_bids)):
            ranking = auction.rank_candidates(auctions, row_bids, market.auction_settings)
            ranking.add_totals(totals[index, day_index])
    base_totals, planned_totals = totals.sum(axis=2)
    assert (planned_totals[:, GMV] > 1.04 * base_totals[:, GMV]).all()
    # Take rates spend more on weekdays with higher conversion rates, so cost is compared over a week.
    assert planned_totals[:, COST].sum() <= base_totals[:, COST].sum()


@pytest.mark.parametrize(("goal", "measure"), [("style", "impression"), ("style_cost", "cost")])
def test_style_goals_halve_deviation_within_band(tmp_path, goal, measure):
    bids_toml = f"goal = '{goal}'\nmax_step = 3"
    bids, campaigns = run_bids_on_market(tmp_path, Market(campaign_count=16, auction_count=6000), 2, bids_toml)
    assert set(campaigns["status"]) == {"planned"}
    amounts = bids["impressions" if goal == "style" else "cost"].to_numpy().reshape(16, -1)
    assert campaigns[f"{measure}_deviation"] == pytest.approx(amounts.std(axis=1) / amounts.mean(axis=1))
    assert campaigns[f"{measure}_deviation"].mean() < campaigns[f"base_{measure}_deviation"].mean() / 2


def test_equilibrium_of_many_single_ad_campaigns_takes_few_rounds(tmp_path):
    market = Market(campaign_count=3000, ads_per_campaign=1, auction_count=60_000)
    _, campaigns = run_bids_on_market(tmp_path, market, day_count=1)
    assert (campaigns["cost"] <= 1.01 * campaigns["base_cost"] * (1 + 1e-9)).all()
    manifest = Project(tmp_path / "bidwright.toml").store.get_head("bids", MONDAY)
    assert BidsMetadata.from_manifest(manifest).round_count <= 25


def test_optimal_market_keeps_keyword_bids(tmp_path):
    _, campaigns = run_bids_on_market(tmp_path, Market(campaign_count=8, auction_count=3000, bids_follow_value=True), 2)
    assert set(campaigns["status"]) == {"keyword"}
    assert (campaigns["gmv"] == campaigns["base_gmv"]).all()


@pytest.mark.parametrize("seed", [*range(25), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(25, 400))])
def test_plan_invariants_hold_for_random_constraints(tmp_path, seed):
    rows, goals, settings = generate_plan_inputs(seed)
    assert CheckedPlan(tmp_path, rows, goals, **settings).metadata.round_count <= 24


@pytest.mark.parametrize("goal", ["gmv", "per_ad", "style", "style_cost"])
@pytest.mark.parametrize("beta", [0.5, 1.15])
def test_spend_follows_beta(tmp_path, rows, goal, beta):
    plan = CheckedPlan(tmp_path, rows, [make_goal(goal=goal, beta=beta)], max_step=1.0)
    campaign = plan.campaigns[CAMPAIGN_ID]
    assert beta - 0.05 <= campaign["cost"] / campaign["base_cost"] <= beta * 1.01


def test_per_ad_keeps_each_ad_in_its_own_band(tmp_path, rows):
    plan = CheckedPlan(tmp_path, rows, goal="per_ad")
    ads = [ad for ad in plan.ads.values() if ad["base_impressions"] > 100]
    assert len(ads) > 5
    assert all(0.95 <= ad["cost"] / ad["base_cost"] <= 1.01 for ad in ads)


@pytest.mark.parametrize("goal", ["gmv", "per_ad", "style"])
def test_budget_overrides_max_step_and_counts_frozen_ad(tmp_path, rows, default_plan, goal):
    frozen_cost, *other_costs = (ad["base_cost"] for ad in default_plan.list_ads(CAMPAIGN_ID))
    budget = 1.1 * frozen_cost + 0.4 * sum(other_costs)
    goals = [make_goal(goal=goal, daily_budget=budget), make_goal(ad_id=AD_ID, frozen=True)]
    plan = CheckedPlan(tmp_path, rows, goals, max_step=0.1)
    assert 0.9 * budget <= plan.campaigns[CAMPAIGN_ID]["cost"] <= budget
    assert plan.ads[AD_ID]["reason"] == "frozen"
    assert any(ad["reason"].startswith("cut past max_step") for ad in plan.list_ads(CAMPAIGN_ID))


def test_frozen_overrides_alpha_limits_and_budget(tmp_path, rows):
    plan = CheckedPlan(tmp_path, rows, [make_goal(frozen=True, alpha_min=2.0, daily_budget=0.01)])
    assert [ad["take_rate"] for ad in plan.list_ads(CAMPAIGN_ID)] == [None] * 3
    assert plan.campaigns[CAMPAIGN_ID]["reason"].startswith("over its daily_budget")
    assert any("over their daily_budget" in note for note in plan.metadata.notes)


def test_alpha_limits_override_budget_without_blocking_other_campaigns(tmp_path, rows):
    plan = CheckedPlan(
        tmp_path, rows, [make_goal(alpha_min=0.9, daily_budget=0.0), make_goal(ad_id=AD_ID, alpha_min=1.5)]
    )
    assert [ad["alpha"] for ad in plan.list_ads(CAMPAIGN_ID)] == pytest.approx([1.5, 0.9, 0.9])
    assert [campaign["status"] for campaign in plan.campaigns.values()] == ["over_band"] + ["planned"] * 5


def test_max_step_overrides_band_minimum(tmp_path, rows):
    campaign = CheckedPlan(tmp_path, rows, [make_goal(beta=5.0)], max_step=0.1).campaigns[CAMPAIGN_ID]
    assert campaign["reason"] == "under its band: max_step or alpha_max allows no more"
    assert campaign["cost"] > 1.1 * campaign["base_cost"]


def test_zero_max_step_raises_no_take_rate(tmp_path, rows):
    ads = [ad for ad in CheckedPlan(tmp_path, rows, max_step=0.0).ads.values() if ad["take_rate"]]
    assert ads
    assert all(ad["take_rate"] <= ad["neutral_rate"] for ad in ads)


@pytest.mark.parametrize("goal", ["gmv", "per_ad", "style_cost"])
def test_min_roi_reduces_spend_no_more_than_necessary(tmp_path, rows, default_plan, goal):
    min_roi = 1.5 * default_plan.campaigns[CAMPAIGN_ID]["gmv"] / default_plan.campaigns[CAMPAIGN_ID]["cost"]
    campaign = CheckedPlan(tmp_path, rows, [make_goal(goal=goal, min_roi=min_roi)]).campaigns[CAMPAIGN_ID]
    assert min_roi <= campaign["gmv"] / campaign["cost"] <= 1.06 * min_roi
    assert (campaign["status"], campaign["reason"]) == ("under_band", "min_roi holds its spend down")


@pytest.mark.parametrize("ads_per_campaign", [1, 3])
def test_min_roi_is_tight_when_all_competitors_reduce_spend(tmp_path, ads_per_campaign):
    """The campaign then wins at take rates where its curves, computed against the logged bids, are zero."""
    rows = simulate_rows(day_count=2, ads_per_campaign=ads_per_campaign)
    default_campaign = CheckedPlan(tmp_path / "default", rows).campaigns[CAMPAIGN_ID]
    min_roi = 3.2 * default_campaign["gmv"] / default_campaign["cost"]
    plan = CheckedPlan(tmp_path / "reduced", rows, [make_goal(min_roi=min_roi, beta=1.0)], beta=0.4)
    campaign = plan.campaigns[CAMPAIGN_ID]
    assert min_roi <= campaign["gmv"] / campaign["cost"] <= 1.06 * min_roi
    assert campaign["reason"] == "min_roi holds its spend down"


def create_constrained_plan(directory, beta, min_roi, **market_options):
    """Give every campaign `beta` and `min_roi`, and freeze its first ad if it has several."""
    rows, ads_per_campaign = simulate_rows(**market_options), market_options["ads_per_campaign"]
    campaign_ids = [f"campaign-{index:05d}" for index in range(market_options["campaign_count"])]
    goals = [{"campaign_id": campaign_id, "min_roi": min_roi} for campaign_id in campaign_ids]
    if ads_per_campaign > 1:
        goals += [
            {"campaign_id": campaign_id, "ad_id": f"ad-{index * ads_per_campaign:06d}", "frozen": True}
            for index, campaign_id in enumerate(campaign_ids)
        ]
    return CheckedPlan(directory, rows, goals, beta=beta)


def replay_campaign(plan, campaign_id, get_take_rate):
    """Return a campaign's cost and GMV if its planned ads bid `get_take_rate(ad)`, and all others as published."""
    ads = plan.list_ads(campaign_id)
    rates = plan.take_rates | {ad["ad_id"]: get_take_rate(ad) for ad in ads if ad["take_rate"]}
    totals = oracle.replay_rows(plan.rows, (1, 0.7, 0.5), 0.02, rates)
    return [sum(totals[ad["ad_id"]][measure] for ad in ads) for measure in ("cost", "gmv")]


def test_missed_min_roi_is_infeasible_at_lower_take_rates(tmp_path):
    plan = create_constrained_plan(
        tmp_path, 0.5, 10.0, seed=95, campaign_count=6, ads_per_campaign=3, auction_count=150, depth=10
    )
    feasible_ids = {key for key, campaign in plan.campaigns.items() if campaign["gmv"] >= 10 * campaign["cost"]}
    assert feasible_ids
    for campaign_id in plan.campaigns.keys() - feasible_ids:
        for scale in np.geomspace(0.98, 0.3, 15):
            cost, gmv = replay_campaign(
                plan, campaign_id, lambda ad, scale=scale: max(scale * ad["alpha"], 0.25) * ad["tk"]
            )
            assert gmv < 10 * cost


def test_max_step_is_exceeded_only_for_higher_priority_constraint(tmp_path):
    plan = create_constrained_plan(
        tmp_path, 0.5, 15.0, seed=36, campaign_count=6, ads_per_campaign=1, auction_count=600
    )
    reduced_ads = [ad for ad in plan.ads.values() if ad["take_rate"] < ad["neutral_rate"] / 1.4 * (1 - 1e-9)]
    assert reduced_ads
    for campaign_id in (ad["campaign_id"] for ad in reduced_ads):
        cost, gmv = replay_campaign(plan, campaign_id, lambda ad: ad["neutral_rate"] / 1.4)
        assert cost > plan.campaigns[campaign_id]["band_high"] or gmv < 15 * cost


def test_campaign_above_min_roi_stays_near_its_band(tmp_path):
    plan = create_constrained_plan(
        tmp_path, 0.3, 8.0, seed=33, campaign_count=16, ads_per_campaign=2, auction_count=600
    )
    campaign = plan.campaigns["campaign-00005"]
    assert campaign["gmv"] >= 8 * campaign["cost"]
    assert campaign["cost"] >= 0.8 * campaign["band_low"]


def test_satisfied_min_roi_does_not_constrain_per_ad_campaign(tmp_path, rows, default_plan):
    campaign = default_plan.campaigns[CAMPAIGN_ID]
    min_roi = 0.98 * campaign["base_gmv"] / campaign["base_cost"]
    plan = CheckedPlan(tmp_path, rows, [make_goal(goal="per_ad", min_roi=min_roi)])
    assert plan.campaigns[CAMPAIGN_ID]["status"] == "planned"


def test_infeasible_min_roi_does_not_reduce_high_roi_ads(tmp_path):
    low_roi_rows = [make_row(index, "a-low-roi", 1.0, pcvr=0.01, market_price=0.05) for index in range(100)]
    high_roi_rows = [make_row(100 + index, "a-high-roi", 1.0, market_price=0.03 + index / 1e4) for index in range(100)]
    goals = [{"campaign_id": "a", "min_roi": 5.0}, {"campaign_id": "a", "ad_id": "a-low-roi", "frozen": True}]
    campaign = CheckedPlan(tmp_path, low_roi_rows + high_roi_rows, goals).campaigns["a"]
    assert campaign["reason"].startswith("below min_roi")
    assert campaign["gmv"] == campaign["base_gmv"]


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_take_rates_are_invariant_to_currency_scale(tmp_path, rows, default_plan, scale):
    scaled_rows = [row | {name: row[name] * scale for name in ("bid", "keyword_bid", "item_price")} for row in rows]
    plan = CheckedPlan(tmp_path, scaled_rows, reserve=0.02 * scale)
    assert plan.take_rates == pytest.approx(default_plan.take_rates, rel=1e-9)


@pytest.mark.parametrize("scale", [1e-6, 150.0])
def test_gmv_gain_is_invariant_to_item_price_scale(tmp_path, rows, default_plan, scale):
    scaled_rows = [row | {"item_price": row["item_price"] * scale} for row in rows]
    plan = CheckedPlan(tmp_path, scaled_rows)
    assert plan.metadata.gmv / scale == pytest.approx(default_plan.metadata.gmv, rel=3e-3)


@pytest.mark.parametrize("goal", ["gmv", "per_ad", "style", "style_cost"])
@pytest.mark.parametrize("reserve", [0.0, 0.1])
def test_uncontested_ads_keep_keyword_bids(tmp_path, goal, reserve):
    rows = [make_row(index, f"a{index % 2}", 1.0, pcvr=0.1 + index / 1e3) for index in range(200)]
    plan = CheckedPlan(tmp_path, rows, goal=goal, reserve=reserve)
    assert plan.take_rates == {"a0": None, "a1": None}
    assert plan.campaigns["a"]["reason"] == "keyword bids are in the band and at least as good"


def test_step_curve_matches_hand_computed_plan(tmp_path):
    """A bid of 1 wins 50 low-pcvr auctions at 0.8 per click. A take rate wins 30 high-pcvr ones at 1.3."""
    low_roi_rows = [make_row(index, "a", 1.0, pcvr=0.05, market_price=0.08) for index in range(50)]
    high_roi_rows = [make_row(50 + index, "a", 1.0, pcvr=0.2, market_price=0.13) for index in range(30)]
    ad = CheckedPlan(tmp_path, low_roi_rows + high_roi_rows, slots=(1.0,), max_step=3.0).ads["a"]
    assert [ad[name] for name in ("base_cost", "base_gmv", "cost", "gmv")] == pytest.approx([4, 2.5, 3.9, 6])


def test_unplanned_ads_report_reason(tmp_path):
    ads = (("a-wins", 2.0, 0.1), ("b-loses", 0.1, 0.1), ("c-zero-pcvr", 1.0, 0.0))
    rows = [make_row(index, *ad) for index in range(60) for ad in ads] + [make_row(0, "d-rare", 0.1)]
    plan = CheckedPlan(tmp_path, rows, slots=(1.0,))
    assert [ad["reason"][:16] for ad in plan.ads.values()] == [
        "it wins every lo",
        "keyword bids are",
        "no predicted GMV",
        "too little data:",
    ]


def test_baseline_uses_keyword_bids_when_logs_use_take_rates(tmp_path, default_plan):
    live_rows = simulate_rows(2, np.array([rate or np.nan for rate in default_plan.take_rates.values()], float) * 0.9)
    plan = CheckedPlan(tmp_path, live_rows)
    for campaign_id, campaign in plan.campaigns.items():
        assert campaign["base_cost"] == pytest.approx(default_plan.campaigns[campaign_id]["base_cost"])
        assert campaign["status"] == "planned"


def test_osqp_failure_is_reported_and_campaign_stays_in_band(tmp_path, rows, monkeypatch):
    monkeypatch.setitem(style.OSQP_SETTINGS, "max_iter", 1)
    campaign = CheckedPlan(tmp_path, rows, [make_goal(goal="style", beta=0.8)]).campaigns[CAMPAIGN_ID]
    assert (campaign["status"], campaign["reason"][:20]) == ("planned", "OSQP found no answer")


def test_campaign_days_match_oracle_replay_of_published_bids(rows, default_plan):
    store = default_plan.project.store
    table = store.read_table(store.get_head("bids", MONDAY + timedelta(1)), "campaign_days")
    for campaign_day in table.filter(pc.field("campaign_id") == CAMPAIGN_ID).to_pylist():
        day_rows = [row for row in rows if row["day"] == campaign_day["day"]]
        totals = oracle.replay_rows(day_rows, (1, 0.7, 0.5), 0.02, default_plan.take_rates)
        for measure in ("cost", "gmv"):
            assert campaign_day[measure] == pytest.approx(
                sum(totals[ad["ad_id"]][measure] for ad in default_plan.list_ads(CAMPAIGN_ID))
            )
    assert len(table) == 12


@needs_public_data
def test_ipinyou_plan_doubles_clicks_without_extra_cost(tmp_path):
    project = create_project(tmp_path, "[auction]\nslots = [1.0]\n")
    project.ingest("auctions", PUBLIC_DATA / "auctions" / "ipinyou_1458.csv.gz")
    project.run("2013-06-06", only=["bids"])
    (bid,) = project.table("bids").to_pylist()
    (next_day,) = project.replay("2013-06-07", {bid["ad_id"]: bid["take_rate"]}).ads.to_pylist()
    assert next_day["clicks"] >= 2 * 16.115
    assert next_day["cost"] <= 1110.32


def test_replaced_ad_is_not_charged_to_budget(tmp_path):
    rows = simulate_rows(2)
    default_campaign = CheckedPlan(tmp_path / "default", rows).campaigns[CAMPAIGN_ID]
    renamed_rows = [
        row | {"ad_id": row["ad_id"] + "-new"} if row["campaign_id"] == CAMPAIGN_ID and row["day"] > MONDAY else row
        for row in rows
    ]
    goals = [make_goal(daily_budget=1.3 * default_campaign["base_cost"])]
    project = create_project_from_rows(tmp_path / "renamed", renamed_rows, goals)
    project.run(rows[-1]["day"], ["gate"])
    ads = [ad for ad in project.table("bids").to_pylist() if ad["ad_id"].endswith("-new")]
    campaign, forecast = (project.table(table).to_pylist()[0] for table in ("campaigns", "forecast"))
    active_cost = sum(ad["cost"] for ad in ads)
    assert active_cost == pytest.approx(default_campaign["cost"], rel=0.2)
    assert campaign["cost"] == forecast["cost"] == pytest.approx(active_cost)
    assert float(project.budget_curve(CAMPAIGN_ID).schema.metadata[b"base_cost"]) == campaign["base_cost"]
