from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

from bidwright.analyses.replay import auction
from bidwright.analyses.replay.auction import Budgets
from bidwright.analyses.simulator.market import AUCTION_SETTINGS, Market
from bidwright.storage.errors import RunFailedError
from bidwright.tasks.core.days import get_today
from bidwright.tasks.gate import GateMetadata
from tests.support.closed_loop import ingest_columns, read_take_rates
from tests.support.projects import AUCTION_TOML, MONDAY, PUBLIC_DATA, create_project, needs_public_data

MARKET = Market(campaign_count=8, ads_per_campaign=4, auction_count=1000)
DAYS = [MONDAY + timedelta(offset) for offset in range(3)]
LAST_DAY = DAYS[-1]
CLICKS_ONLY_TOML = '[auction]\nslots = [1.0]\n[columns.auctions]\npcvr = "=1"\nitem_price = "=1"\n'
REQUIRED_COLUMNS = ("auction_id", "ad_id", "bid", "pctr")


def drop_columns(log, *names):
    return {name: column for name, column in log.items() if name not in names}


def filter_rows(log, mask):
    return {name: column[mask] for name, column in log.items()}


def create_simulated_project(directory, transform_last_log=lambda log: log, settings=AUCTION_TOML, days=DAYS):
    project = create_project(directory, settings)
    for day in days:
        log = MARKET.log(day)
        ingest_columns(project, day, transform_last_log(log) if day == days[-1] else log)
    return project


def run_checks(project, day=LAST_DAY):
    project.run(day, ["gate"])
    checks = project.table("checks", day).to_pylist()
    reasons = [check["detail"] for check in checks if check["status"] == "held"]
    assert GateMetadata.from_manifest(project.store.get_head("gate", day)).hold_reasons == reasons
    return {check["check"]: check["status"] for check in checks}


def get_failed_checks(project, day=LAST_DAY):
    return {name for name, status in run_checks(project, day).items() if status == "held"}


def make_column_scaler(name, factor):
    return lambda log: drop_columns(log, "slot", "paid") | {name: log[name] * factor}


@pytest.mark.parametrize(
    ("transform_log", "expected_failures"),
    [
        pytest.param(lambda log: log, set(), id="an ordinary day"),
        pytest.param(lambda log: filter_rows(log, log["auction_id"] < 400), {"volume"}, id="40% of the auctions"),
        pytest.param(lambda log: filter_rows(log, log["auction_id"] < 600), set(), id="60% of the auctions"),
        pytest.param(
            lambda log: filter_rows(drop_columns(log, "slot", "paid"), log["ad_id"] < "ad-000014"),
            {"volume"},
            id="few ads",
        ),
        pytest.param(make_column_scaler("pctr", 1.6), {"pctr"}, id="pctr up"),
        pytest.param(make_column_scaler("pctr", 0.5), {"pctr"}, id="pctr down"),
        pytest.param(make_column_scaler("pctr", 1.3), set(), id="pctr up a little"),
        pytest.param(make_column_scaler("pcvr", 1.6), set(), id="pcvr up, which the plan follows"),
        pytest.param(make_column_scaler("pcvr", 0.1), {"pcvr"}, id="pcvr in another unit"),
        pytest.param(make_column_scaler("pcvr", 0.0), {"pcvr"}, id="pcvr all zero"),
        pytest.param(lambda log: log | {"paid": log["bid"] * (log["slot"] > 0)}, {"replay"}, id="first price"),
        pytest.param(lambda log: log | {"paid": log["paid"].round(2)}, set(), id="prices in cents"),
        pytest.param(lambda log: drop_columns(log, "slot"), set(), id="paid alone"),
        pytest.param(
            lambda log: drop_columns(log, "slot") | {"paid": log["paid"] * 1.2}, {"replay"}, id="higher prices"
        ),
        pytest.param(lambda log: drop_columns(log, "paid"), set(), id="slot alone"),
        pytest.param(
            lambda log: log | {name: pa.array(log[name], mask=log["slot"] == 0) for name in ("slot", "paid")},
            set(),
            id="losers' cells empty",
        ),
    ],
)
def test_gate_detects_anomalies_in_last_day(tmp_path, transform_log, expected_failures):
    assert get_failed_checks(create_simulated_project(tmp_path, transform_log)) == expected_failures


@pytest.mark.parametrize(
    "auction_settings", ["slots = [1.0, 0.7]", "slots = [1.0, 0.7, 0.5, 0.3]", "slots = [1.0, 0.7, 0.5]\nreserve = 0.3"]
)
def test_replay_check_fails_with_wrong_auction_settings(tmp_path, auction_settings):
    assert "replay" in get_failed_checks(
        create_simulated_project(tmp_path, settings=f"[auction]\n{auction_settings}\n", days=[LAST_DAY])
    )


def test_replay_check_fails_if_platform_ranks_by_bid(tmp_path):
    def rank_by_bid(log):
        traffic = MARKET.generate_traffic(LAST_DAY).auctions
        winner_rows, rank, _ = auction.rank_candidates(
            traffic, traffic.bid / traffic.pctr, AUCTION_SETTINGS
        ).get_winners()
        slot = np.zeros(len(traffic.ad_index), int)
        slot[winner_rows] = rank + 1
        return drop_columns(log, "paid") | {"slot": slot}

    assert get_failed_checks(create_simulated_project(tmp_path, rank_by_bid, days=[LAST_DAY])) == {"replay"}


def test_gate_skips_checks_that_lack_columns_or_history(tmp_path):
    project = create_simulated_project(
        tmp_path, lambda log: {name: log[name] for name in REQUIRED_COLUMNS}, days=[LAST_DAY]
    )
    statuses = {name: status for name, status in run_checks(project).items() if status != "skipped"}
    assert statuses == {"value_columns": "held", "rivals": "passed", "spend": "passed", "real_spend": "passed"}


def test_volume_check_fails_without_logs(tmp_path):
    assert get_failed_checks(create_simulated_project(tmp_path, days=DAYS[:-1])) == {"volume"}


def test_gate_uses_history_beyond_one_day_window(tmp_path):
    settings = f"{AUCTION_TOML}[bids]\nwindow_days = 1\n"
    assert get_failed_checks(
        create_simulated_project(tmp_path, make_column_scaler("pctr", 1.6), settings=settings)
    ) == {"pctr"}


def test_gate_ignores_excluded_days(tmp_path):
    project = create_project(tmp_path, AUCTION_TOML)
    ingest_columns(project, DAYS[0], MARKET.log(DAYS[0]))
    promotion = Market(campaign_count=8, ads_per_campaign=4, auction_count=6000).log(DAYS[1])
    ingest_columns(project, DAYS[1], promotion | {"pcvr": promotion["pcvr"] * 2, "paid": promotion["paid"] * 2})
    ingest_columns(project, LAST_DAY, MARKET.log(LAST_DAY))
    assert get_failed_checks(project, DAYS[1]) == {"volume", "replay"}
    project = create_project(tmp_path, f"{AUCTION_TOML}[bids]\nexclude_days = [{DAYS[1]}]\n")
    assert get_failed_checks(project, DAYS[1]) == get_failed_checks(project) == set()


def test_gate_reads_limits_from_settings(tmp_path):
    project = create_simulated_project(tmp_path, make_column_scaler("pctr", 1.3))
    assert get_failed_checks(project) == set()
    assert get_failed_checks(create_project(tmp_path, f"{AUCTION_TOML}[gate]\nmax_jump = 0.2\n")) == {"pctr"}


@pytest.mark.parametrize("exhausted_ads_set_prices", [True, False])
def test_replay_check_allows_for_exhausted_budgets(tmp_path, monkeypatch, exhausted_ads_set_prices):
    monkeypatch.setattr("bidwright.storage.store.auction_format.PARTITION_ROWS", 1500)
    monkeypatch.setattr("bidwright.tasks.replay.batches.MIN_BATCH_ROWS", 3000)
    monkeypatch.setattr("bidwright.tasks.replay.batches.ROWS_PER_AD", 1)
    traffic, log = MARKET.generate_traffic(LAST_DAY).auctions, MARKET.log(LAST_DAY)
    cost = np.bincount(MARKET.campaign_index, MARKET.compute_true_totals(LAST_DAY)[:, auction.COST])
    budgets = Budgets.from_daily_budgets(MARKET.campaign_index, np.where(np.arange(8) % 2, cost / 2, np.inf))
    ranking = auction.rank_candidates(traffic, traffic.bid, AUCTION_SETTINGS)
    ranking.apply_budgets(budgets)
    if not exhausted_ads_set_prices:
        exhausted_at = budgets.exhausted_at[MARKET.campaign_index[traffic.ad_index]]
        is_dropped = (exhausted_at >= 0) & (log["auction_id"] >= exhausted_at)
        ranking = auction.rank_candidates(traffic, np.where(is_dropped, 0, traffic.bid), AUCTION_SETTINGS)
    winner_rows, rank, price = ranking.get_winners()
    slot, paid = np.zeros((2, len(traffic.ad_index)))
    slot[winner_rows], paid[winner_rows] = rank + 1, price / traffic.pctr[winner_rows]
    assert (slot != log["slot"]).sum() > 0.2 * len(winner_rows)
    log |= {"slot": slot.astype(int), "paid": paid}
    assert (
        get_failed_checks(create_simulated_project(tmp_path / "correct_prices", lambda _: log, days=[LAST_DAY]))
        == set()
    )
    project = create_simulated_project(
        tmp_path / "inflated_prices", lambda _: log | {"paid": paid * 1.2}, days=[LAST_DAY]
    )
    assert get_failed_checks(project) == {"replay"}


@pytest.mark.parametrize("max_slot", [1, 3])
def test_rivals_check_fails_if_only_winners_are_logged(tmp_path, max_slot):
    def select_winners(log):
        return drop_columns(filter_rows(log, (log["slot"] > 0) & (log["slot"] <= max_slot)), "slot", "paid")

    assert get_failed_checks(create_simulated_project(tmp_path, select_winners, days=[LAST_DAY])) == {"rivals"}


def test_rivals_check_passes_thin_market_with_logged_prices(tmp_path):
    project = create_project(tmp_path)
    log = Market(campaign_count=8, ads_per_campaign=4, auction_count=1000, depth=2).log(LAST_DAY)
    ingest_columns(project, LAST_DAY, log)
    assert get_failed_checks(project) == set()


def test_gate_passes_single_bidder_with_market_price_every_day(tmp_path):
    project, random = create_project(tmp_path, CLICKS_ONLY_TOML), np.random.default_rng(0)
    for day in DAYS:
        pctr, price = random.lognormal(-6, 0.7, 3000), random.integers(1, 120, 3000) / 1000
        is_winner = price <= 0.0505
        log = {"auction_id": np.arange(3000), "ad_id": ["only"] * 3000, "bid": 0.0505 / pctr, "pctr": pctr}
        ingest_columns(
            project, day, log | {"market_price": price, "slot": is_winner * 1, "paid": is_winner * price / pctr}
        )
        assert get_failed_checks(project, day) == set()


@needs_public_data
def test_gate_has_no_false_positive_on_ipinyou(tmp_path):
    project = create_project(tmp_path, CLICKS_ONLY_TOML)
    project.ingest("auctions", PUBLIC_DATA / "auctions" / "ipinyou_1458.csv.gz")
    days = project.store.list_nonempty_days("auctions")
    assert get_failed_checks(project, days[0]) == set()
    assert get_failed_checks(project, days[1]) == {"volume"}  # it has 36% of the first day's rows


@pytest.mark.parametrize(
    ("transform_log", "expected_failures"),
    [
        pytest.param(lambda log: log, set(), id="keyword_bid logged"),
        pytest.param(lambda log: drop_columns(log, "keyword_bid"), {"baseline", "keyword_bid"}, id="missing"),
        pytest.param(lambda log: log | {"keyword_bid": log["bid"]}, {"baseline"}, id="a copy of bid"),
        pytest.param(
            lambda log: drop_columns(log, "keyword_bid", "slot", "paid") | {"bid": log["bid"].round(2)},
            {"baseline", "keyword_bid"},
            id="missing, and bids in cents",
        ),
        pytest.param(
            lambda log: drop_columns(log, "keyword_bid") | {"pcvr": log["pcvr"].round(3)},
            {"baseline", "keyword_bid"},
            id="missing, and pcvr rounded",
        ),
        pytest.param(lambda log: log | {"pcvr": log["pcvr"].round(3)}, set(), id="logged, and pcvr rounded"),
    ],
)
def test_baseline_check_detects_live_plan_logged_as_baseline(tmp_path, transform_log, expected_failures):
    project = create_simulated_project(tmp_path, days=DAYS[:-1])
    project.run(DAYS[1], ["bids"])
    ingest_columns(
        project,
        LAST_DAY,
        transform_log(MARKET.log(LAST_DAY, read_take_rates(project, DAYS[1], MARKET), control_share=0.3)),
    )
    assert get_failed_checks(project) == expected_failures


@pytest.mark.parametrize(
    "transform_log", [lambda log: drop_columns(log, "keyword_bid"), lambda log: log | {"keyword_bid": log["bid"]}]
)
def test_baseline_check_detects_older_live_plan(tmp_path, transform_log):
    project = create_simulated_project(tmp_path, days=DAYS[:1])
    project.run(DAYS[0], ["bids"])
    for day in DAYS[1:]:
        ingest_columns(project, day, transform_log(MARKET.log(day, read_take_rates(project, DAYS[0], MARKET))))
        assert get_failed_checks(project, day) - {"keyword_bid"} == {"baseline"}


@pytest.mark.parametrize("follow_value", [False, True])
def test_baseline_check_passes_without_keyword_bid_if_no_plan_is_live(tmp_path, follow_value):
    project = create_project(tmp_path)
    market = Market(campaign_count=8, ads_per_campaign=4, auction_count=1000, bids_follow_value=follow_value)
    for day in DAYS:
        ingest_columns(project, day, drop_columns(market.log(day), "keyword_bid"))
        assert get_failed_checks(project, day) == set()


@pytest.mark.parametrize(
    ("bid_settings", "goal", "expected_failures"),
    [
        pytest.param("alpha_min = 2.0", "", {"spend"}, id="limits force it up"),
        pytest.param("alpha_max = 0.5", "", {"spend"}, id="limits force it down"),
        pytest.param("beta = 0.6", "", set(), id="a cut that was asked for"),
        pytest.param("beta = 3.0", "", set(), id="a rise that takes several nights"),
        pytest.param("", "min_roi=12", set(), id="min_roi"),
        pytest.param("", "daily_budget=2", set(), id="budgets"),
        pytest.param('goal = "off"', "", set(), id="off"),
    ],
)
def test_spend_check_fails_only_on_unrequested_drift(tmp_path, bid_settings, goal, expected_failures):
    project = create_simulated_project(tmp_path, settings=f"{AUCTION_TOML}[bids]\n{bid_settings}\n")
    if goal:
        column, value = goal.split("=")
        lines = [f"campaign_id,{column}", *(f"{name},{value}" for name in MARKET.campaign_ids)]
        (tmp_path / "goals.csv").write_text("\n".join(lines))
        project.ingest("goals", tmp_path / "goals.csv", day=MONDAY)
    assert get_failed_checks(project) == expected_failures


def test_calibration_counts_only_shown_rows(tmp_path):
    log = Market(campaign_count=8, ads_per_campaign=4, auction_count=5000).log(LAST_DAY)
    is_shown = log["slot"] > 0
    project = create_simulated_project(tmp_path, lambda _: log, days=[LAST_DAY])
    project.run(LAST_DAY, ["gate"])
    bands = project.table("calibration").to_pylist()
    assert len(bands) > 3
    for band in bands:
        in_band = is_shown & (band["pctr_from"] <= log["pctr"]) & (log["pctr"] < band["pctr_to"])
        assert (band["impressions"], band["clicks"]) == (in_band.sum(), log["clicked"][in_band].sum())
        expected = log["pctr"][in_band] @ np.array(AUCTION_SETTINGS.slots)[log["slot"][in_band] - 1]
        assert band["expected_clicks"] == pytest.approx(expected)
    assert sum(band["impressions"] for band in bands) == is_shown.sum()


@pytest.mark.parametrize("null_column", ["slot", "clicked"])
def test_calibration_reads_null_row_groups_as_not_shown_or_clicked(tmp_path, monkeypatch, null_column):
    """Nothing was shown, or nothing was clicked, in the second half of the day."""
    monkeypatch.setattr("bidwright.storage.store.auction_format.ROW_GROUP_ROWS", 500)
    log = drop_columns(MARKET.log(LAST_DAY), "paid")
    is_second_half = log["auction_id"] >= 500
    is_shown = (log["slot"] > 0) & ~(is_second_half & (null_column == "slot"))
    project = create_simulated_project(
        tmp_path, lambda _: log | {null_column: pa.array(log[null_column], mask=is_second_half)}, days=[LAST_DAY]
    )
    assert get_failed_checks(project) == set()
    assert project.table("calibration")["impressions"].to_numpy().sum() == is_shown.sum()


def test_held_plan_does_not_change_live_bids_until_released(tmp_path):
    today = get_today(create_project(tmp_path).settings)
    project = create_simulated_project(tmp_path, make_column_scaler("pctr", 1.6), days=[today - timedelta(1), today])
    project.run(today - timedelta(1), ["handover"])
    live_path = tmp_path / "bidwright-store" / "current" / "bids.csv"
    live_bids = live_path.read_text()
    with pytest.raises(RunFailedError, match=r"held.*Mean pctr.*bidwright release"):
        project.run(today, ["handover"])
    assert live_path.read_text() == live_bids
    project.release(today)
    assert str(today + timedelta(1)) in live_path.read_text()
