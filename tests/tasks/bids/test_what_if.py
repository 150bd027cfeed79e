"""The what-if replay, run through ingest and the store."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings

from bidwright import BidwrightError
from bidwright.storage.store import auction_format
from tests.support import oracle
from tests.support.plans import create_project_from_rows
from tests.support.projects import MONDAY, create_project
from tests.support.replay_cases import (
    ALL_AD_IDS,
    OLD_AD_ROW,
    STRICT_TOLERANCE,
    generate_replay_cases,
    ingest_csv_days,
    open_case_project,
)


@settings(max_examples=120)
@given(generate_replay_cases())
def test_what_if_matches_oracle_with_and_without_budgets(case):
    scale, rng = case.price_scale, case.rng
    rate_choices = [None, 0.0, -0.0, scale * 0.125, scale, scale * rng.random()]
    take_rates = {ad_id: rng.choice(rate_choices) for ad_id in ALL_AD_IDS if rng.random() < 0.7}
    budgets = {f"c{index}": scale * rng.choice([0, 0.25, 1, rng.random()]) for index in range(2)}
    with open_case_project(case) as (project, directory):
        unbudgeted_ads = project.replay(MONDAY, take_rates).ads
        goals = pa.table({"campaign_id": list(budgets), "daily_budget": [*map(float, budgets.values())]})
        pq.write_table(goals, directory / "goals.parquet")
        project.ingest("goals", directory / "goals.parquet")
        budgeted_ads = project.replay(MONDAY, take_rates).ads

    for ads, applied_budgets in ((unbudgeted_ads, None), (budgeted_ads, budgets)):
        expected = oracle.replay_rows(
            case.rows, case.slots, case.reserve, take_rates, case.max_bid_ratio, applied_budgets
        )
        assert sorted(expected) == ads["ad_id"].to_pylist()
        for ad in ads.to_pylist():
            totals = {name: ad[name] for name in oracle.MEASURES}
            assert totals == pytest.approx(expected[ad["ad_id"]], **STRICT_TOLERANCE)


@pytest.mark.parametrize("budget", [0, 3, 11, 26])
def test_what_if_finds_exhaustion_auction_across_partitions_and_row_groups(tmp_path, monkeypatch, budget):
    """Ad a pays 1 per auction until its budget is exhausted, and b always wins a slot. One in 3 has clicks."""
    monkeypatch.setattr(auction_format, "PARTITION_ROWS", 20)
    monkeypatch.setattr(auction_format, "ROW_GROUP_ROWS", 6)
    rows = [
        {"day": MONDAY, "auction_id": index, "ad_id": ad_id, "bid": bid, "pctr": 1.0, "clicked": index % 3 == 0}
        for index in range(30)
        for ad_id, bid in (("a", 2.0), ("b", 1.0))
    ]
    goals = [{"campaign_id": "a", "daily_budget": float(budget)}]
    what_if = create_project_from_rows(tmp_path, rows, goals, slots=(1.0, 0.5), reserve=0.0).replay(MONDAY)
    assert what_if.budgets["ran_out_auction"].to_pylist() == [str(budget)]
    assert what_if.ads["logged_clicks"].to_pylist() == [len(range(0, budget, 3)), 10]


def test_what_if_reports_exhaustion_time_and_losses(tmp_path):
    project = create_project(tmp_path, "[auction]\nslots=[1.0]")
    (tmp_path / "log.csv").write_text(
        "timestamp,auction_id,ad_id,bid,pctr,market_price,item_price\n"
        "2026-03-02T18:00,1,a,9,1,2,7\n2026-03-02T06:00,2,a,9,1,3,5\n2026-03-02T20:00,3,a,9,1,1,4\n"
    )
    (tmp_path / "goals.csv").write_text("campaign_id,daily_budget\na,4\n")
    project.ingest("auctions", tmp_path / "log.csv")
    project.ingest("goals", tmp_path / "goals.csv")
    (budget,) = project.replay(MONDAY).budgets.to_pylist()
    assert (budget["cost"], budget["gmv"], budget["lost_cost"], budget["lost_gmv"]) == (4, 9, 2, 7)
    assert (budget["ran_out_auction"], budget["ran_out_at"].hour) == ("1", 18)


def test_what_if_rejects_numeric_id_and_string_take_rate(tmp_path):
    project = create_project(tmp_path)
    ingest_csv_days(project, tmp_path, {0: OLD_AD_ROW})
    with pytest.raises(BidwrightError, match="Ids are text"):
        project.replay(MONDAY, {7: 0.3})
    with pytest.raises(BidwrightError, match=r"is '0\.3'. Give a number"):
        project.replay(MONDAY, {"old": "0.3"})


def test_what_if_rejects_file_without_rows(tmp_path):
    (tmp_path / "bids.csv").write_text("ad_id,take_rate\n")
    with pytest.raises(BidwrightError, match="has no rows"):
        create_project(tmp_path).replay(MONDAY, tmp_path / "bids.csv")


def test_negative_zero_take_rate_wins_nothing_and_affects_no_other_auction(tmp_path):
    project = create_project(tmp_path, "[auction]\nslots=[1.0]")
    ingest_csv_days(project, tmp_path, {0: "1,a,1,0.5,0\n2,b,1,0.5,0\n"})
    assert project.replay(MONDAY, {"a": -0.0}).ads["impressions"].to_pylist() == [0, 1]
