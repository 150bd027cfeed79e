"""Calibrated plans, scored by the oracle on the true click and conversion rates."""

import shutil
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bidwright import Project
from bidwright.analyses.simulator.market import AUCTION_SETTINGS, Market
from bidwright.storage.store import auction_format
from bidwright.tasks.bids import BidsMetadata
from bidwright.tasks.calibration import daily, history
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.gate.forecast import forecast_gain_interval
from bidwright.tasks.replay.window import Window
from bidwright.tasks.report.sections.bids import build_bids_section
from tests.support import oracle
from tests.support.closed_loop import ingest_columns
from tests.support.projects import AUCTION_TOML, MONDAY, create_project

MARKET = Market(campaign_count=6, ads_per_campaign=3, auction_count=2500, depth=6)
DAYS = [MONDAY + timedelta(offset) for offset in range(7)]
LAST_DAY, WINDOW_DAYS = DAYS[-1], 2
SETTINGS = f"{AUCTION_TOML}[bids]\nwindow_days = {WINDOW_DAYS}\n"
CAMPAIGN_BIASES = np.array([2, 2, 1, 1, 0.5, 0.5])


def simulate_log(day, noise=0.0, pcvr_bias=1.0, pctr_bias=1.0):
    """Return a log with about 300 sales, and with its true rates. A bias is a scalar, or one for each campaign."""
    log, rng = MARKET.log(day), np.random.default_rng(day.toordinal())
    campaign_index = np.searchsorted(MARKET.campaign_ids, log["campaign_id"])
    click_draws, sale_draws = rng.random((2, len(campaign_index)))
    true_ctr, true_cvr = np.minimum(6 * log["pctr"], 1), np.minimum(5 * log["pcvr"], 1)
    clicked = click_draws < np.array([0, *AUCTION_SETTINGS.slots])[log["slot"]] * true_ctr
    error = np.broadcast_to(pcvr_bias, 6)[campaign_index] * rng.lognormal(-(noise**2) / 2, noise, len(clicked))
    return log | {
        "category": campaign_index // 2,
        "true_ctr": true_ctr,
        "true_cvr": true_cvr,
        "pctr": true_ctr * pctr_bias,
        "pcvr": np.minimum(true_cvr * error, 1),
        "clicked": clicked,
        "sale": log["item_price"] * (clicked & (sale_draws < true_cvr)),
    }


def ingest_table(project, directory, kind, columns, **options):
    pq.write_table(pa.table(columns), directory / "input.parquet")
    project.ingest(kind, directory / "input.parquet", **options)


def create_logged_project(directory, logs, settings=SETTINGS):
    project = create_project(directory, settings)
    for day, log in zip(DAYS[-len(logs) :], logs, strict=True):
        ingest_columns(project, day, log)
    return project


def run_plan(project, day=LAST_DAY):
    project.run(day, ["bids"])
    return BidsMetadata.from_manifest(project.store.get_head("bids", day))


def compute_true_totals(project, logs, *, use_plan=True):
    """Return each campaign's true mean daily cost and GMV on `logs`, shape (2, campaign_count)."""
    bids = project.table("bids", LAST_DAY).to_pylist()
    take_rates, totals = {ad["ad_id"]: ad["take_rate"] if use_plan else None for ad in bids}, np.zeros((2, 6))
    for log in logs:
        rows = [
            row | {"bid": oracle.compute_bid(row, take_rates, 10), "pctr": row["true_ctr"], "pcvr": row["true_cvr"]}
            for row in pa.table(log).drop_columns("timestamp").to_pylist()
        ]
        ad_totals = oracle.replay_rows(rows, AUCTION_SETTINGS.slots, AUCTION_SETTINGS.reserve)
        for ad_id, campaign_index in zip(MARKET.ad_ids, MARKET.campaign_index, strict=True):
            totals[:, campaign_index] += ad_totals[ad_id]["cost"], ad_totals[ad_id]["gmv"]
    return totals / len(logs)


def compute_true_gain(project, logs):
    return compute_true_totals(project, logs)[1].sum() / compute_true_totals(project, logs, use_plan=False)[1].sum() - 1


def get_gain(plan):
    return plan.gmv / plan.base_gmv - 1


def get_estimates(project, quantity, scope):
    rows = project.table("conversion_calibration").to_pylist()
    return {row["name"]: row["estimate"] for row in rows if (row["quantity"], row["scope"]) == (quantity, scope)}


def build_section(project):
    context = StageContext(project.settings, project.store, LAST_DAY)
    return build_bids_section(context, context.store.get_head("bids", LAST_DAY))


@pytest.fixture(scope="module")
def noisy_logs():
    return [simulate_log(day, noise=0.3) for day in DAYS]


@pytest.fixture(scope="module")
def noisy_directory(tmp_path_factory, noisy_logs):
    directory = tmp_path_factory.mktemp("noisy")
    run_plan(create_logged_project(directory, noisy_logs))
    return directory


@pytest.fixture
def noisy_project(noisy_directory, tmp_path):
    shutil.copytree(noisy_directory, tmp_path, dirs_exist_ok=True)
    return Project(tmp_path / "bidwright.toml")


def test_claimed_gain_matches_true_gain_despite_noisy_pcvr(noisy_project, noisy_logs, tmp_path):
    plan, true_gain = run_plan(noisy_project), compute_true_gain(noisy_project, noisy_logs[-WINDOW_DAYS:])
    assert get_gain(plan) == pytest.approx(true_gain, abs=0.025)
    slopes = get_estimates(noisy_project, "slope", "market")
    assert slopes["residual"] == pytest.approx(0.5, abs=0.15)
    campaigns = noisy_project.table("campaigns")
    assert sum(campaigns["predicted_gmv"].to_pylist()) > 1.02 * plan.gmv
    assert build_section(noisy_project).metrics[0].label == "Expected gain"
    assert "unverified" not in plan.summary

    uncalibrated_plan = run_plan(create_project(tmp_path, f"{SETTINGS}calibration_days = 0\n"))
    assert get_gain(uncalibrated_plan) > true_gain + 0.04
    assert "unverified" in uncalibrated_plan.summary


def test_predicted_gmv_equals_oracle_on_logged_predictions(noisy_project, noisy_logs):
    scales = Window.from_context(StageContext(noisy_project.settings, noisy_project.store, LAST_DAY)).value_scales
    logs = [log | {"pcvr": log["pcvr"] * scales.get(day, 1)} for day, log in zip(DAYS, noisy_logs, strict=True)]
    _, gmv = compute_true_totals(noisy_project, [log | {"true_cvr": log["pcvr"]} for log in logs[-WINDOW_DAYS:]])
    assert noisy_project.table("campaigns")["predicted_gmv"].to_numpy() == pytest.approx(gmv, rel=1e-9)


def test_evaluation_and_budget_curve_use_calibrated_gmv(noisy_project):
    next_day = LAST_DAY + timedelta(1)
    log, plan = simulate_log(next_day, noise=0.3), run_plan(noisy_project)
    campaign = noisy_project.table("campaigns").to_pylist()[0]
    curve = noisy_project.budget_curve(campaign["campaign_id"])
    assert float(curve.schema.metadata[b"base_gmv"]) == pytest.approx(campaign["base_gmv"])
    ingest_columns(noisy_project, next_day, log)
    noisy_project.run(next_day, ["evaluation"])
    baseline, row = noisy_project.table("evaluation").to_pylist()
    assert row["gmv_low"] < compute_true_gain(noisy_project, [log]) < row["gmv_high"]
    assert row["gmv_high"] - row["gmv_low"] > 2 * 1.96 * plan.calibration.gain_error > 0.01
    assert baseline["gmv_low"] == baseline["gmv_high"] == 0


def test_plan_keeps_keyword_bids_if_noise_cancels_gain(tmp_path):
    project = create_logged_project(tmp_path, [simulate_log(day, noise=0.6) for day in DAYS])
    run_plan(project)
    assert set(project.table("bids")["status"].to_pylist()) == {"keyword"}


def test_calibrated_log_keeps_uncalibrated_gain(tmp_path):
    plan = run_plan(create_logged_project(tmp_path, [simulate_log(day) for day in DAYS]))
    uncalibrated_plan = run_plan(create_project(tmp_path, f"{SETTINGS}calibration_days = 0\n"))
    assert get_gain(plan) == pytest.approx(get_gain(uncalibrated_plan), abs=0.005)


def test_min_roi_and_daily_budget_hold_on_true_rates(tmp_path):
    logs = [simulate_log(day, pcvr_bias=CAMPAIGN_BIASES, pctr_bias=0.6) for day in DAYS]
    project = create_logged_project(tmp_path, logs)
    goals = {"min_roi": [45.0, 45.0, None, None, None, None], "daily_budget": [None, None, 14.0, 14.0, None, None]}
    ingest_table(project, tmp_path, "goals", {"campaign_id": MARKET.campaign_ids} | goals, day=MONDAY)
    run_plan(project)
    cost, gmv = compute_true_totals(project, logs[-WINDOW_DAYS:])
    assert (gmv / cost)[:2] == pytest.approx(45, rel=0.15)
    assert cost[2:4] == pytest.approx(14, rel=0.12)
    assert list(get_estimates(project, "conversions", "category").values()) == pytest.approx([0.5, 1, 2], rel=0.12)
    assert get_estimates(project, "clicks", "market")[None] == pytest.approx(1 / 0.6, rel=0.05)


def test_model_release_does_not_bias_gmv(tmp_path):
    logs = [simulate_log(day, pcvr_bias=0.5 if day < DAYS[4] else 1) for day in DAYS]
    project = create_logged_project(tmp_path, logs)
    plan = run_plan(project)
    assert plan.calibration.sale_count == sum(np.count_nonzero(log["sale"]) for log in logs)
    assert plan.gmv == pytest.approx(compute_true_totals(project, logs[-WINDOW_DAYS:])[1].sum(), rel=0.08)


@pytest.mark.parametrize(
    "corrupt_log",
    [
        pytest.param(lambda log: {"sale": log["sale"] * 100}, id="sale_in_cents"),
        pytest.param(lambda log: {"sale": log["sale"] * 0}, id="sale_zeroed"),
        pytest.param(lambda log: {"sale": log["sale"] * np.where(log["auction_id"] < 30, 1e6, 1)}, id="extreme_sales"),
        pytest.param(lambda log: {"clicked": log["slot"] < 0}, id="clicked_zeroed"),
        pytest.param(lambda log: {"clicked": log["slot"] > 0}, id="every_impression_clicked"),
    ],
)
def test_corrupt_day_does_not_steer_plan(noisy_project, noisy_logs, tmp_path, corrupt_log):
    clean_plan = run_plan(noisy_project)
    ingest_table(noisy_project, tmp_path, "auctions", noisy_logs[-1] | corrupt_log(noisy_logs[-1]), replace=True)
    plan = run_plan(noisy_project)
    assert (plan.cost, plan.gmv) == pytest.approx((clean_plan.cost, clean_plan.gmv), rel=0.03)


def test_new_fit_replays_no_curves_and_omits_excluded_days(noisy_project, noisy_logs, tmp_path):
    def list_daily_manifests():
        bucket = noisy_project.store.bucket
        return [
            item.key for name in ("day_curves", "day_outcomes") for item in bucket.list_objects(f"manifests/{name}")
        ]

    manifests = list_daily_manifests()
    plan = run_plan(create_project(tmp_path, f"{SETTINGS}exclude_days = [{DAYS[0]}]\n"))
    assert plan.calibration.sale_count == sum(np.count_nonzero(log["sale"]) for log in noisy_logs[1:])
    assert list_daily_manifests() == manifests


def test_plan_ignores_later_days(noisy_project, noisy_logs, tmp_path):
    nightly_project = create_project(tmp_path / "nightly", SETTINGS)
    for day, log in zip(DAYS[:3], noisy_logs, strict=False):
        ingest_columns(nightly_project, day, log)
    assert run_plan(nightly_project, DAYS[2]) == run_plan(noisy_project, DAYS[2])


def test_many_partitions_and_sampled_clicks_give_similar_plan(noisy_project, noisy_logs, tmp_path, monkeypatch):
    expected_plan = run_plan(noisy_project)
    monkeypatch.setattr(auction_format, "PARTITION_ROWS", 4000)
    monkeypatch.setattr(auction_format, "ROW_GROUP_ROWS", 1500)
    monkeypatch.setattr(daily, "BATCH_ROWS", 8000)
    monkeypatch.setattr(history, "SAMPLED_CLICKS_PER_DAY", 700)
    plan = run_plan(create_logged_project(tmp_path / "split", noisy_logs))
    assert get_gain(plan) == pytest.approx(get_gain(expected_plan), abs=0.015)


def test_late_conversions_give_mature_gmv(noisy_project, noisy_logs, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "CLICKS_PER_MATCH", 4000)
    logs = [{name: values for name, values in log.items() if name != "sale"} for log in noisy_logs]
    project, rng, tables = create_logged_project(tmp_path / "late", logs), np.random.default_rng(0), []
    assert not run_plan(project).is_verified
    for day, log in zip(DAYS, noisy_logs, strict=True):
        sale_days = np.datetime64(day) + rng.integers(3, size=len(log["sale"]))
        sales = {name: log[name] for name in ("auction_id", "ad_id", "sale")}
        sales |= {"day": sale_days, "click_day": np.full(len(sale_days), np.datetime64(day))}
        tables.append(pa.table(sales).filter((log["sale"] > 0) & (sale_days <= np.datetime64(LAST_DAY))))
    ingest_table(project, tmp_path, "conversions", pa.concat_tables(tables))
    assert run_plan(project).gmv == pytest.approx(run_plan(noisy_project).gmv, rel=0.05)
    assert get_estimates(project, "same_day_share", "lag")[None] == pytest.approx(1 / 3, abs=0.06)


def test_few_sales_widen_gain_interval(noisy_project, noisy_logs, tmp_path):
    def compute_interval_width(project):
        context = StageContext(project.settings, project.store, LAST_DAY)
        return np.ptp(forecast_gain_interval(context, context.store.get_head("bids", LAST_DAY)))

    rng = np.random.default_rng(0)
    logs = [
        log | {"pcvr": log["pcvr"] / 100, "sale": log["sale"] * (rng.random(len(log["sale"])) < 0.01)}
        for log in noisy_logs[-WINDOW_DAYS:]
    ]
    project = create_logged_project(tmp_path / "few", logs)
    assert 0 < run_plan(project).calibration.sale_count < 15
    assert compute_interval_width(project) > max(3 * compute_interval_width(noisy_project), 0.2)


@pytest.mark.parametrize("absent_columns", [("sale",), ("sale", "clicked"), ("sale", "slot")])
def test_headline_is_unverified_without_sales(noisy_logs, tmp_path, absent_columns):
    project = create_logged_project(tmp_path, [pa.table(noisy_logs[-1]).drop_columns(absent_columns)])
    assert "unverified" in run_plan(project).summary
    assert build_section(project).metrics[0].label == "Expected gain, unverified"


def test_single_logged_sale_leaves_gain_unverified(tmp_path):
    logs = [simulate_log(day) for day in DAYS[-3:]]
    first_sale = logs[0]["sale"] * ((logs[0]["sale"] > 0).cumsum() == 1)
    logs = [log | {"sale": first_sale if log is logs[0] else log["sale"] * 0} for log in logs]
    plan = run_plan(create_logged_project(tmp_path, logs))
    assert "unverified" in plan.summary
    assert any("Check the tracking of sales" in note for note in plan.notes)
