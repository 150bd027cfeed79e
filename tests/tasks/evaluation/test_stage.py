from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

from bidwright.analyses.simulator.market import Market
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.evaluation import EvaluationMetadata
from bidwright.tasks.report.sections.evaluation import build_evaluation_section
from tests.support.closed_loop import ingest_columns, read_take_rates
from tests.support.projects import AUCTION_TOML, MONDAY, PUBLIC_DATA, create_project, needs_public_data, read_records

MARKET = Market(campaign_count=8, ads_per_campaign=4, auction_count=1000)
*_, PLAN_DAY, EVALUATION_DAY = DAYS = [MONDAY + timedelta(offset) for offset in range(4)]


def create_planned_project(directory, settings=AUCTION_TOML):
    project = create_project(directory, settings)
    for day in DAYS[:-1]:
        ingest_columns(project, day, MARKET.log(day))
    project.run(PLAN_DAY, ["gate"])
    return project


def run_evaluation(project, table="evaluation"):
    project.run(EVALUATION_DAY, ["evaluation"])
    return project.table(table, EVALUATION_DAY).to_pylist()


def replay_naively(log, take_rates, max_bid_ratio):
    """Replay one auction at a time, and return each campaign's clicks, conversions, cost and GMV."""
    auctions, totals = {}, {}
    for row in pa.table(log).to_pylist():
        rate, keyword_bid = take_rates.get(row["ad_id"]), row["keyword_bid"]
        bid = keyword_bid if rate is None else min(rate * row["pcvr"] * row["item_price"], max_bid_ratio * keyword_bid)
        if bid >= 0.02:
            auctions.setdefault(row["auction_id"], []).append((row["pctr"] * bid, row))
    for entries in auctions.values():
        entries.sort(key=lambda entry: -entry[0])
        for share, (_, row), (next_score, _) in zip((1, 0.7, 0.5), entries, [*entries[1:], (0, None)], strict=False):
            sales = row["pctr"] * row["pcvr"]
            amounts = np.array([row["pctr"], sales, max(next_score, 0.02 * row["pctr"]), sales * row["item_price"]])
            totals[row["campaign_id"]] = totals.get(row["campaign_id"], 0) + share * amounts
    return totals


def read_planned_rates(project):
    return {row["ad_id"]: row["take_rate"] for row in project.table("bids", PLAN_DAY).to_pylist()}


def test_evaluation_replays_stored_plan_with_its_max_bid_ratio(tmp_path, monkeypatch):
    monkeypatch.setattr("bidwright.storage.store.auction_format.PARTITION_ROWS", 1500)
    monkeypatch.setattr("bidwright.tasks.replay.batches.MIN_BATCH_ROWS", 3000)
    monkeypatch.setattr("bidwright.tasks.replay.batches.ROWS_PER_AD", 1)
    project = create_planned_project(tmp_path, f"{AUCTION_TOML}[bids]\nmax_bid_ratio = 1.5\ncalibration_days = 0\n")
    log = MARKET.log(EVALUATION_DAY, read_take_rates(project, PLAN_DAY, MARKET))
    log["ad_id"] = np.where(log["ad_id"] == "ad-000003", "ad-new", log["ad_id"])
    project = create_project(tmp_path, f"{AUCTION_TOML}[bids]\nbeta = 0.5\n")
    ingest_columns(project, EVALUATION_DAY, log)
    keyword, plan = run_evaluation(project)
    assert project.store.get_head("bids", PLAN_DAY).version == 1

    for row, rates in ((keyword, {}), (plan, read_planned_rates(project))):
        by_campaign = replay_naively(log, rates, 1.5)
        clicks, conversions, cost, gmv = sum(by_campaign.values())
        expected = {"cost": cost, "gmv": gmv, "roi": gmv / cost, "cvr": conversions / clicks, "ppc": cost / clicks}
        for name, value in expected.items():
            assert row[name] == pytest.approx(value)
            assert row[f"{name}_change"] == pytest.approx(value / keyword[name] - 1, abs=1e-9)
            assert row[f"{name}_low"] <= row[f"{name}_change"] <= row[f"{name}_high"]
    for row in project.table("forecast_outcomes").to_pylist():
        assert [row["cost"], row["gmv"]] == pytest.approx(by_campaign[row["campaign_id"]][2:])
        assert row["cost_inside"] == (row["cost_low"] <= row["cost"] <= row["cost_high"])


def test_forecast_outcomes_use_published_forecast(tmp_path):
    project = create_planned_project(tmp_path, f"{AUCTION_TOML}[bids]\ncalibration_days = 0\n")
    forecasts = read_records(tmp_path, "show", "forecast")
    ingest_columns(project, EVALUATION_DAY, MARKET.log(EVALUATION_DAY))
    campaigns = project.table("campaigns", PLAN_DAY).to_pylist()
    for forecast, row, campaign in zip(forecasts, run_evaluation(project, "forecast_outcomes"), campaigns, strict=True):
        assert forecast["valid_on"] == str(EVALUATION_DAY)
        for name in ("cost", "gmv"):
            assert forecast[name] == row[f"{name}_forecast"] == pytest.approx(campaign[name])
            assert forecast[f"{name}_low"] == row[f"{name}_low"] < forecast[name] < row[f"{name}_high"]


def test_evaluation_applies_budgets_to_both_strategies(tmp_path):
    project = create_planned_project(tmp_path, f"{AUCTION_TOML}[bids]\ncalibration_days = 0\n")
    ingest_columns(project, EVALUATION_DAY, MARKET.log(EVALUATION_DAY))
    unlimited_rows = run_evaluation(project)
    (tmp_path / "goals.csv").write_text("campaign_id,daily_budget\ncampaign-00000,1\ncampaign-00003,2\n")
    project.ingest("goals", tmp_path / "goals.csv", day=EVALUATION_DAY)
    for row, unlimited, rates in zip(
        run_evaluation(project), unlimited_rows, ({}, read_planned_rates(project)), strict=True
    ):
        assert row["cost"] == pytest.approx(project.replay(EVALUATION_DAY, rates).ads["cost"].to_numpy().sum())
        assert row["cost"] < 0.95 * unlimited["cost"]


def test_evaluation_is_skipped_without_plan_or_logs(tmp_path):
    project = create_planned_project(tmp_path)
    for day, reason in ((DAYS[0], "no plan from"), (EVALUATION_DAY, "no auctions")):
        outcome = project.run(day, ["evaluation"]).outcomes[-1]
        assert (outcome.step, outcome.state) == ("evaluation", "skipped")
        assert reason in outcome.message


def test_ab_test_compares_logged_outcomes_per_auction(tmp_path):
    project = create_planned_project(tmp_path)
    market = Market(campaign_count=8, ads_per_campaign=4, auction_count=12_000)
    log = market.log(EVALUATION_DAY, read_take_rates(project, PLAN_DAY, market), control_share=0.25)
    bucket = np.where(log["bucket"] == "control", "z", "a")  # the control is detected from its bids
    is_unassigned = log["auction_id"] % 10 == 0
    ingest_columns(project, EVALUATION_DAY, log | {"bucket": pa.array(bucket, mask=is_unassigned)})
    control, treatment = run_evaluation(project, "ab_test")
    for row, name in ((control, "z"), (treatment, "a")):
        in_bucket = (bucket == name) & ~is_unassigned
        assert row["bucket"] == name
        assert row["auctions"] == len(set(log["auction_id"][in_bucket]))
        assert (row["impressions"], row["clicks"]) == (
            (log["slot"][in_bucket] > 0).sum(),
            log["clicked"][in_bucket].sum(),
        )
        assert row["cost"] == pytest.approx(log["paid"][in_bucket & log["clicked"]].sum())
        assert row["gmv"] == pytest.approx(log["sale"][in_bucket].sum())
        assert row["cvr"] == pytest.approx((log["sale"][in_bucket] > 0).sum() / row["clicks"])
    per_auction = [row["cost"] / row["auctions"] for row in (control, treatment)]
    assert treatment["cost_change"] == pytest.approx(per_auction[1] / per_auction[0] - 1)
    assert treatment["cost_low"] < 0 < treatment["cost_high"] < 0.5


def test_ab_test_counts_no_impressions_in_row_groups_with_null_slot(tmp_path, monkeypatch):
    monkeypatch.setattr("bidwright.storage.store.auction_format.ROW_GROUP_ROWS", 500)
    project, log = create_planned_project(tmp_path), MARKET.log(EVALUATION_DAY, control_share=0.5)
    is_shown = (log["slot"] > 0) & (log["auction_id"] < 500)
    ingest_columns(project, EVALUATION_DAY, log | {"slot": pa.array(log["slot"], mask=~is_shown)})
    assert sum(row["impressions"] for row in run_evaluation(project, "ab_test")) == is_shown.sum()


def test_section_warns_about_bucket_without_sales(tmp_path):
    project = create_planned_project(tmp_path)
    log = Market(campaign_count=8, ads_per_campaign=4, auction_count=8000).log(EVALUATION_DAY, control_share=0.5)
    ingest_columns(project, EVALUATION_DAY, log | {"sale": log["sale"] * (log["bucket"] == "control")})
    _, treatment = run_evaluation(project, "ab_test")
    assert (treatment["gmv_change"], treatment["gmv_high"]) == (-1, None)
    section = build_evaluation_section(
        StageContext(project.settings, project.store, EVALUATION_DAY),
        project.store.get_head("evaluation", EVALUATION_DAY),
    )
    assert "In the A/B test, plan did worse than control." in section.warnings


@pytest.mark.parametrize("missing_column", ["sale", "paid", "slot", "clicked"])
def test_ab_test_handles_missing_column(tmp_path, missing_column):
    project = create_planned_project(tmp_path)
    log = MARKET.log(EVALUATION_DAY, control_share=0.5)
    impression_count = (log["slot"] > 0).sum()
    del log[missing_column]
    ingest_columns(project, EVALUATION_DAY, log)
    project.run(EVALUATION_DAY, ["evaluation", "report"])
    manifest = project.store.get_head("evaluation", EVALUATION_DAY)
    if missing_column == "clicked":
        assert "ab_test" not in manifest.tables
        assert "not clicked" in EvaluationMetadata.from_manifest(manifest).notes[0]
        return
    rows = project.table("ab_test").to_pylist()
    assert [rows[1][name] is None for name in ("gmv", "cost")] == [missing_column == "sale", missing_column == "paid"]
    assert sum(row["impressions"] for row in rows) == impression_count


@needs_public_data
def test_evaluation_on_ipinyou_matches_published_baseline_and_beats_it(tmp_path):
    project = create_project(tmp_path, "[auction]\nslots = [1.0]\n")
    project.ingest("auctions", PUBLIC_DATA / "auctions" / "ipinyou_1458.csv.gz")
    project.backfill("2013-06-06", "2013-06-07", ["evaluation"])
    keyword, plan = project.table("evaluation").to_pylist()
    assert (keyword["cost"], keyword["gmv"]) == pytest.approx((1110.32, 16.115), abs=0.005)
    assert plan["gmv_low"] > 0.5
    assert plan["cost"] < keyword["cost"]
