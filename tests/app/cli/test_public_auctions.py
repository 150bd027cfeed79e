"""Reproduces published results on public auction logs, through the command line."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from tests.support.projects import MONDAY, PUBLIC_DATA, create_project, needs_public_data, read_records, run_command

pytestmark = needs_public_data
LOG_DIRECTORY = PUBLIC_DATA / "auctions"


def get_replay_totals(directory, day, *arguments):
    rows = read_records(directory, "replay", "--day", day, *arguments)
    return {name: sum(row[name] or 0 for row in rows) for name in ("impressions", "cost", "clicks", "logged_clicks")}


def test_ipinyou_1458_replay_matches_reference_and_plan_doubles_clicks(tmp_path):
    create_project(tmp_path, "[auction]\nslots = [1.0]")
    run_command(tmp_path, "ingest", "auctions", LOG_DIRECTORY / "ipinyou_1458.csv.gz")
    (tmp_path / "neutral.csv").write_text("ad_id,take_rate\n1458,204.678\n")
    logged, neutral = (
        get_replay_totals(tmp_path, "2013-06-07"),
        get_replay_totals(tmp_path, "2013-06-07", "--bids", "neutral.csv"),
    )
    assert list(logged.values()) == pytest.approx([38_081, 1_110.32, 16.115, 15], abs=0.005)
    assert list(neutral.values()) == pytest.approx([27_371, 1_093.57, 36.903, 29], abs=0.005)

    assert "expected clicks" in run_command(tmp_path, "run", "--day", "2013-06-06").stderr
    (tmp_path / "plan.csv").write_text(run_command(tmp_path, "show", "bids", "--format", "csv").stdout)
    planned = get_replay_totals(tmp_path, "2013-06-07", "--bids", "plan.csv")
    assert planned["clicks"] >= 2 * logged["clicks"]
    assert planned["cost"] <= logged["cost"]


@pytest.mark.parametrize(
    ("bid_per_pctr", "clicks", "impressions", "cost"),
    [(10 / (1386 / 312437), 71, 32_208, 203_610), (19689072 / 1386, 48, 14_752, 307_751)],
    ids=["Lin", "Mcpc"],
)
def test_replay_reproduces_budget_table_of_cai_et_al_2017(tmp_path, bid_per_pctr, clicks, impressions, cost):
    clicked, price, pctr = np.loadtxt(LOG_DIRECTORY / "ipinyou_2997.txt.gz", unpack=True)
    auction_ids = np.arange(len(price))
    bid = (np.minimum(np.floor(pctr * bid_per_pctr), 300) + 0.5) / pctr
    log = {"auction_id": auction_ids, "ad_id": auction_ids // 1000, "bid": bid, "pctr": pctr}
    pq.write_table(pa.table(log | {"market_price": price, "clicked": clicked}), tmp_path / "log.parquet")
    campaigns = np.unique(log["ad_id"])
    csv.write_csv(pa.table({"campaign_id": campaigns, "daily_budget": 0 * campaigns + 1969.5}), tmp_path / "goals.csv")
    create_project(tmp_path, "[auction]\nslots = [1.0]")
    run_command(tmp_path, "ingest", "auctions", "log.parquet", "--day", MONDAY)
    run_command(tmp_path, "ingest", "goals", "goals.csv", "--day", MONDAY)
    replayed = get_replay_totals(tmp_path, MONDAY)
    assert (replayed["logged_clicks"], replayed["impressions"], replayed["cost"]) == (clicks, impressions, cost)


AUCTIONNET_SETTINGS = """
[auction]
slots = [1.0, 0.8, 0.6]
reserve = 0.0001

[columns.auctions]
auction_id = "pvIndex"
ad_id = "advertiserNumber"
pctr = "=1"
pcvr = "pValue"
item_price = "CPAConstraint"
slot = "adSlot"
paid = "cost"
"""


def test_replay_of_native_auctionnet_log_matches_logged_costs(tmp_path):
    create_project(tmp_path, AUCTIONNET_SETTINGS)
    run_command(tmp_path, "ingest", "auctions", LOG_DIRECTORY / "auctionnet_period.csv.gz", "--day", MONDAY)
    replayed = read_records(tmp_path, "replay", "--day", MONDAY)
    winning_rows = [
        row for row in csv.read_csv(LOG_DIRECTORY / "auctionnet_period.csv.gz").to_pylist() if row["adSlot"]
    ]
    for ad in replayed:
        ad_rows = [row for row in winning_rows if row["advertiserNumber"] == float(ad["ad_id"])]
        assert ad["impressions"] == len(ad_rows)
        assert ad["cost"] == pytest.approx(sum(row["cost"] * (1.2 - 0.2 * row["adSlot"]) for row in ad_rows))
    assert sum(ad["impressions"] for ad in replayed) == 2_922
    assert sum(ad["cost"] for ad in replayed) == pytest.approx(286.708663, abs=1e-6)
