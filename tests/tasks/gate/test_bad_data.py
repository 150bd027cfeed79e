"""Corrupt logs end in a plan whose true spend is right, or in a message that names the cause."""

import shutil
from datetime import timedelta

import numpy as np
import pytest

from bidwright import BidwrightError, Project
from bidwright.analyses.replay.auction import COST, GMV
from bidwright.analyses.simulator.market import Market
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.window import Window
from tests.support.closed_loop import ingest_columns, read_take_rates
from tests.support.projects import AUCTION_TOML, MONDAY, create_project

MARKET = Market(campaign_count=8, ads_per_campaign=4, auction_count=1500)
DAYS = [MONDAY + timedelta(offset) for offset in range(9)]
BAD_DAY = DAYS[4]
OUTCOME_COLUMNS = ("slot", "paid", "clicked", "sale")


def generate_log(day, dropped_columns=()):
    log = MARKET.log(day)
    log["market_price"] = np.full(len(log["bid"]), 0.0002)  # below the reserve, so the simulated outcomes hold
    return {name: column for name, column in log.items() if name not in dropped_columns}


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    """Return a function that copies a project with four clean days, whose logs lack the given columns."""
    directories = {}

    def copy_project(directory, dropped_columns=()):
        if dropped_columns not in directories:
            project = create_project(directories.setdefault(dropped_columns, tmp_path_factory.mktemp("template")))
            for day in DAYS[:4]:
                ingest_columns(project, day, generate_log(day, dropped_columns))
            project.run(DAYS[3], ["gate"])
        shutil.copytree(directories[dropped_columns], directory, dirs_exist_ok=True)
        return Project(directory / "bidwright.toml")

    return copy_project


def get_hold_reasons(project, day):
    project.run(day, ["gate"])
    return {row["check"]: row["detail"] for row in project.table("checks", day).to_pylist() if row["status"] == "held"}


def assert_plan_is_right(project, day):
    """Check the plan against the simulator's true totals on the clean traffic of its window."""
    take_rates, days = read_take_rates(project, day, MARKET), [other for other in DAYS if other <= day]
    planned, base = (sum(MARKET.compute_true_totals(other, rates) for other in days) for rates in (take_rates, None))
    assert 0.88 < planned[:, COST].sum() / base[:, COST].sum() < 1.08
    assert planned[:, GMV].sum() > 1.01 * base[:, GMV].sum()


def add_outliers(values, maximum):
    values = values.astype(float)
    values[np.random.default_rng(1).choice(len(values), 5)] = maximum
    values[:2] = maximum  # two in one auction, where one sets the other's price
    return values


CORRUPTIONS = {
    "times 100": lambda values, maximum: np.minimum(values * 100, maximum),
    "times 10": lambda values, maximum: np.minimum(values * 10, maximum),
    "over 10": lambda values, maximum: values / 10,
    "over 100": lambda values, maximum: values / 100,
    "zeros": lambda values, maximum: values * 0,
    "outliers": add_outliers,
}
DEFAULT_CASES = {
    ("bid", "times 10", ("keyword_bid", *OUTCOME_COLUMNS)),
    ("bid", "outliers", ("keyword_bid", *OUTCOME_COLUMNS)),
    ("item_price", "outliers", ()),
    ("item_price", "over 100", ()),
    ("pcvr", "over 10", ()),
    ("keyword_bid", "times 100", OUTCOME_COLUMNS),
    ("market_price", "times 100", OUTCOME_COLUMNS),
}
SWEEP = [
    pytest.param(*case, marks=() if case in DEFAULT_CASES else pytest.mark.slow, id=f"{column} {name} {len(dropped)}")
    for dropped in ((), OUTCOME_COLUMNS, ("keyword_bid", *OUTCOME_COLUMNS))
    for column in ("bid", "keyword_bid", "pctr", "pcvr", "item_price", "market_price", "slot", "paid", "sale")
    for name in CORRUPTIONS
    if column not in dropped
    for case in [(column, name, dropped)]
]


@pytest.mark.parametrize(("column", "corruption", "dropped_columns"), SWEEP)
def test_corrupt_column_never_reaches_plan(tmp_path, templates, column, corruption, dropped_columns):
    project, log = templates(tmp_path, dropped_columns), generate_log(BAD_DAY, dropped_columns)
    log[column] = CORRUPTIONS[corruption](log[column], 1.0 if column in ("pctr", "pcvr") else 999_999.0)
    try:
        ingest_columns(project, BAD_DAY, log)
    except BidwrightError as error:
        reasons = {"ingest": str(error)}
    else:
        reasons = get_hold_reasons(project, BAD_DAY)
    if reasons:
        assert column in " ".join(reasons.values())
        assert corruption != "outliers"
    else:
        assert_plan_is_right(project, BAD_DAY)
    ingest_columns(project, DAYS[5], generate_log(DAYS[5], dropped_columns))
    assert not get_hold_reasons(project, DAYS[5])
    assert_plan_is_right(project, DAYS[5])


def test_outlier_changes_no_take_rate_and_is_named(tmp_path, templates):
    take_rates = []
    for name, price in (("clean", None), ("corrupt", 999_999)):
        project, log = templates(tmp_path / name), generate_log(BAD_DAY)
        log["item_price"] = log["item_price"].copy()
        log["item_price"][100] = price or log["item_price"][100]
        ingest_columns(project, BAD_DAY, log)
        notes = project.run(BAD_DAY, ["bids"]).outcomes[-1].notes
        take_rates.append(read_take_rates(project, BAD_DAY, MARKET))
    np.testing.assert_allclose(*take_rates, rtol=1e-6)
    assert f"1 row(s) of {BAD_DAY} have an extreme item_price" in " ".join(notes)
    assert log["ad_id"][100] in " ".join(notes)


def test_ad_with_wrong_price_all_day_keeps_keyword_bids(tmp_path, templates):
    project, log = templates(tmp_path), generate_log(BAD_DAY)
    log["item_price"] = np.where(log["ad_id"] == "ad-000003", 999_999, log["item_price"])
    ingest_columns(project, BAD_DAY, log)
    project.run(BAD_DAY, ["bids"])
    row = project.table("bids").to_pylist()[3]
    is_left_out = str(BAD_DAY) in " ".join(project.run(BAD_DAY, ["bids"]).outcomes[-1].notes)
    assert is_left_out or (row["take_rate"] is None and "changes too much" in row["reason"])


def test_anomalous_day_is_left_out_and_named(tmp_path, templates):
    project, log = templates(tmp_path), generate_log(BAD_DAY)
    repeated = {name: np.tile(column, 10) for name, column in log.items()}
    repeated["auction_id"] += np.repeat(np.arange(10) * 10**6, len(log["bid"]))
    ingest_columns(project, BAD_DAY, repeated)
    assert get_hold_reasons(project, BAD_DAY).keys() == {"volume"}
    ingest_columns(project, DAYS[5], generate_log(DAYS[5]))
    notes = project.run(DAYS[5], ["bids"]).outcomes[-1].notes
    assert any(note.startswith(f"{BAD_DAY} is left out as anomalous: auctions") for note in notes)
    automatic_bids = project.table("bids")
    excluding_project = create_project(tmp_path, f"{AUCTION_TOML}[bids]\nexclude_days = [{BAD_DAY}]\n")
    excluding_project.run(DAYS[5], ["bids"])
    assert automatic_bids == excluding_project.table("bids")


def test_persistent_change_becomes_normal_on_third_day(tmp_path, templates):
    project, failed_checks = templates(tmp_path), []
    for day in DAYS[4:8]:
        log = generate_log(day)
        ingest_columns(project, day, log | {"item_price": log["item_price"] * 100})
        failed_checks.append(list(get_hold_reasons(project, day)))
    assert failed_checks == [["item_price"], ["item_price"], [], []]
    take_rates = 100 * np.array(read_take_rates(project, DAYS[7], MARKET), float)
    planned, base = (
        sum(MARKET.compute_true_totals(day, rates)[:, COST].sum() for day in DAYS[4:8]) for rates in (take_rates, None)
    )
    assert 0.88 < planned / base < 1.08


def test_day_that_loses_keyword_bid_is_held(tmp_path, templates):
    project = templates(tmp_path)
    ingest_columns(project, BAD_DAY, generate_log(BAD_DAY, ["keyword_bid"]))
    assert get_hold_reasons(project, BAD_DAY).keys() == {"keyword_bid"}


def test_day_that_gains_keyword_bid_passes(tmp_path, templates):
    project = templates(tmp_path, ("keyword_bid", *OUTCOME_COLUMNS))
    ingest_columns(project, BAD_DAY, generate_log(BAD_DAY))
    assert not get_hold_reasons(project, BAD_DAY)


def test_market_price_as_cpm_is_held_from_first_day(tmp_path):
    project, log = create_project(tmp_path), generate_log(MONDAY, OUTCOME_COLUMNS)
    ingest_columns(project, MONDAY, log | {"market_price": 1000 * np.roll(log["bid"] * log["pctr"], 1)})
    reasons = get_hold_reasons(project, MONDAY)
    assert "CPM" in reasons["market_price"]


def test_plan_far_from_real_spend_is_held(tmp_path):
    project, log = create_project(tmp_path, f"{AUCTION_TOML}[gate]\nmax_disagreement = 1\n"), generate_log(MONDAY)
    ingest_columns(project, MONDAY, log | {"paid": log["paid"] / 100})
    assert get_hold_reasons(project, MONDAY).keys() == {"real_spend"}


@pytest.mark.parametrize("column", ["pcvr", "item_price"])
def test_missing_value_column_is_held_until_declared(tmp_path, column):
    ingest_columns(project := create_project(tmp_path), MONDAY, generate_log(MONDAY, [column]))
    assert f'{column} = "=1"' in get_hold_reasons(project, MONDAY)["value_columns"]
    project = create_project(tmp_path, f'{AUCTION_TOML}[columns.auctions]\n{column} = "=1"\n')
    assert not get_hold_reasons(project, MONDAY)
    ingest_columns(project, DAYS[1], generate_log(DAYS[1], [column]))  # this day stores the constant
    assert not get_hold_reasons(project, DAYS[1])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_healthy_market_is_not_held(tmp_path, seed):
    project, market, take_rates = create_project(tmp_path), Market(seed, campaign_count=12, auction_count=2000), None
    for day in (MONDAY + timedelta(offset) for offset in range(100)):
        ingest_columns(project, day, market.log(day, take_rates))
        assert not get_hold_reasons(project, day)
        take_rates = read_take_rates(project, day, market)


def test_day_without_keyword_bid_stays_out_when_it_is_oldest(tmp_path, templates):
    project, later_days = templates(tmp_path), [BAD_DAY + timedelta(offset) for offset in range(1, 7)]
    ingest_columns(project, BAD_DAY, generate_log(BAD_DAY, ["keyword_bid"]))
    for day in later_days:
        ingest_columns(project, day, generate_log(day))
    assert Window.from_context(StageContext(project.settings, project.store, later_days[-1])).anomalies.keys() == {
        BAD_DAY
    }
