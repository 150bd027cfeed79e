"""Plans from censored and truncated logs, compared with those from the complete log of the same traffic."""

from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from bidwright.analyses.replay.auction import COST, GMV
from bidwright.analyses.simulator.market import Market
from tests.support.closed_loop import ingest_columns, read_take_rates
from tests.support.projects import MONDAY, create_project

MARKET = Market(campaign_count=8, ads_per_campaign=4, auction_count=4000)
DAYS = [MONDAY + timedelta(offset) for offset in range(5)]
CAPPED_CAMPAIGN, IS_CAPPED_AD = MARKET.campaign_ids[0], MARKET.campaign_index == 0


def select_rows(log, is_logged):
    """The outcomes are dropped, since they are those of auctions with every candidate."""
    return {name: values[is_logged] for name, values in log.items() if name not in ("slot", "paid", "clicked", "sale")}


def truncate_log(log, limit=4):
    order = np.lexsort((-log["bid"] * log["pctr"], log["auction_id"]))
    rank = np.arange(len(order)) - np.searchsorted(log["auction_id"], log["auction_id"])
    return select_rows(log, order[rank < limit])


def compute_true_total(measure, take_rates=None, is_included=slice(None)):
    return np.mean([MARKET.compute_true_totals(day, take_rates)[is_included, measure].sum() for day in DAYS])


def get_check(project, name):
    return next((row for row in project.table("checks").to_pylist() if row["check"] == name), None)


@pytest.mark.parametrize("is_declared", [True, False])
def test_plan_spreads_exhausted_budget_over_whole_day(tmp_path, is_declared):
    project, budget = create_project(tmp_path), 0.5 * compute_true_total(COST, None, IS_CAPPED_AD)
    if is_declared:
        pyarrow.csv.write_csv(
            pa.table({"campaign_id": [CAPPED_CAMPAIGN], "daily_budget": [budget]}), tmp_path / "g.csv"
        )
        project.ingest("goals", tmp_path / "g.csv", day=MONDAY)
    for day in DAYS:
        log = MARKET.log(day)
        is_capped = log["campaign_id"] == CAPPED_CAMPAIGN
        cost = is_capped * log["paid"] * log["pctr"] * np.array([0, *MARKET.auction_settings.slots])[log["slot"]]
        exit_time = log["timestamp"][np.argmax(cost.cumsum() >= budget)]
        ingest_columns(project, day, select_rows(log, ~is_capped | (log["timestamp"] <= exit_time)))
    project.run(DAYS[-1], ["gate", "report"])

    capped, *others = project.table("campaigns").to_pylist()
    assert capped["exhausted_days"] == len(DAYS)
    assert capped["exhausted_at"].replace(tzinfo=None) == exit_time.item()
    assert capped["inferred_budget"] == (None if is_declared else pytest.approx(budget, rel=0.02))
    assert not any(row["exhausted_days"] or row["exhausted_at"] for row in others)
    take_rates = read_take_rates(project, DAYS[-1], MARKET)
    assert compute_true_total(COST, take_rates, IS_CAPPED_AD) == pytest.approx(0.975 * budget, rel=0.08)
    assert project.budget_curve(CAPPED_CAMPAIGN).schema.metadata[b"base_cost"] == str(capped["base_cost"]).encode()
    assert any(f"{exit_time.item():%Y-%m-%d %H:%M}" in path.read_text() for path in tmp_path.rglob("*.html"))


@pytest.fixture(scope="module")
def complete_plan(tmp_path_factory):
    """The take rates and `campaigns` from the complete log on keyword bids."""
    project = create_project(tmp_path_factory.mktemp("complete"))
    for day in DAYS:
        ingest_columns(project, day, MARKET.log(day))
    project.run(DAYS[-1], ["bids"])
    return read_take_rates(project, DAYS[-1], MARKET), project.table("campaigns")


@pytest.mark.parametrize("anchor", ["earlier days", "control bucket"])
def test_truncated_log_keeps_baseline_of_complete_log(tmp_path, complete_plan, anchor):
    project, (take_rates, expected) = create_project(tmp_path), complete_plan
    for day in DAYS:
        if anchor == "earlier days":
            ingest_columns(project, day - timedelta(21), truncate_log(MARKET.log(day - timedelta(21))))
        log = MARKET.log(day, take_rates, control_share=0.2 * (anchor == "control bucket"))
        ingest_columns(project, day, truncate_log(log))
    project.run(DAYS[-1], ["gate"])

    assert get_check(project, "truncation")["status"] == "passed"
    campaigns = project.table("campaigns")
    assert campaigns["base_cost"].to_numpy() == pytest.approx(expected["base_cost"].to_numpy(), rel=0.1)
    for name, tolerance in (("base_cost", 0.02), ("base_gmv", 0.05)):
        assert sum(campaigns[name].to_pylist()) == pytest.approx(sum(expected[name].to_pylist()), rel=tolerance)
    new_rates = read_take_rates(project, DAYS[-1], MARKET)
    assert 0.94 < compute_true_total(COST, new_rates) / compute_true_total(COST) < 1.04
    assert compute_true_total(GMV, new_rates) > compute_true_total(GMV)


def test_gate_holds_truncated_log_without_anchor(tmp_path, complete_plan):
    project = create_project(tmp_path)
    ingest_columns(project, MONDAY, truncate_log(MARKET.log(MONDAY, complete_plan[0])))
    project.run(MONDAY, ["gate"])
    check = get_check(project, "truncation")
    assert check["status"] == "held"
    assert "top 4 candidates" in check["detail"]
    assert "control bucket" in check["detail"]


def test_gate_passes_complete_log_with_constant_candidate_count(tmp_path, complete_plan):
    project, log = create_project(tmp_path), MARKET.log(MONDAY, complete_plan[0])
    arbitrary_rank = np.arange(len(log["bid"])) - np.searchsorted(log["auction_id"], log["auction_id"])
    ingest_columns(project, MONDAY, select_rows(log, arbitrary_rank < 4))
    project.run(MONDAY, ["gate"])
    assert get_check(project, "truncation") is None


def test_log_of_only_winners_keeps_keyword_bids_and_says_why(tmp_path):
    project, log = create_project(tmp_path, "[auction]\nslots = [1.0]\n"), MARKET.log(MONDAY)
    ingest_columns(project, MONDAY, select_rows(log | {"market_price": log["paid"] * log["pctr"]}, log["slot"] == 1))
    project.run(MONDAY, ["bids"])
    bids = [row for row in project.table("bids").to_pylist() if row["base_impressions"] >= 50]
    assert {row["status"] for row in bids} == {"keyword"}
    assert all("log the auctions that it loses" in row["reason"] for row in bids)


@pytest.mark.parametrize(
    ("column", "factor", "changed_offsets", "planned_offsets"),
    [
        pytest.param("pcvr", 2, range(10, 13), (7, 8), id="pcvr release after a return to keyword bids"),
        pytest.param("pcvr", 2, (7,), range(7, 13), id="promotion on the first planned day"),
        pytest.param("pctr", 3, (3,), range(7, 13), id="anomalous anchor day before the window"),
    ],
)
def test_truncated_log_plan_is_right_despite_unusual_days(
    tmp_path, complete_plan, column, factor, changed_offsets, planned_offsets
):
    project, (take_rates, _) = create_project(tmp_path), complete_plan
    for offset in range(13):
        log = truncate_log(
            MARKET.log(day := MONDAY + timedelta(offset), take_rates if offset in planned_offsets else None)
        )
        ingest_columns(project, day, log | {column: np.minimum(log[column] * factor ** (offset in changed_offsets), 1)})
    project.run(day, ["bids"])

    value_factor, campaigns = factor if 12 in changed_offsets else 1, project.table("campaigns")
    new_rates = read_take_rates(project, day, MARKET) * value_factor
    assert np.isfinite(new_rates).any()
    assert compute_true_total(COST, new_rates) == pytest.approx(compute_true_total(COST), rel=0.15)
    assert sum(campaigns["base_cost"].to_pylist()) == pytest.approx(compute_true_total(COST), rel=0.1)
    assert sum(campaigns["base_gmv"].to_pylist()) == pytest.approx(value_factor * compute_true_total(GMV), rel=0.2)
