import html
import re
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from bidwright.analyses.simulator.market import Market
from bidwright.storage.errors import RunFailedError
from bidwright.tasks.report import ReportMetadata
from bidwright.tasks.report.blocks import HeadlineMetric, Picture, Section, Table
from bidwright.tasks.report.page import render_page
from tests.support.browser import open_page
from tests.support.closed_loop import ingest_columns
from tests.support.projects import AUCTION_TOML, MONDAY, create_project

MARKET = Market(campaign_count=8, ads_per_campaign=4, auction_count=1000)
*_, PREVIOUS_DAY, LAST_DAY = DAYS = [MONDAY + timedelta(offset) for offset in range(3)]
STAGES = ["gate", "evaluation", "report"]
UNSAFE_TEXT = "<script>alert(1)</script>\"'$\\bad{$ {{7*7}} 广告"


def create_simulated_project(directory, transform_log=lambda log: log, days=DAYS):
    project = create_project(directory, f"{AUCTION_TOML}[bids]\nwindow_days = {len(days)}\n")
    for day in days:
        ingest_columns(project, day, transform_log(MARKET.log(day)))
    return project


def get_report_address(project):
    return ReportMetadata.from_manifest(project.store.get_head("report", LAST_DAY)).address


def read_page(project):
    return Path(get_report_address(project)).read_text(encoding="utf-8")


def extract_text(page):
    return " ".join(html.unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())


def read_warning_text(project):
    return extract_text(re.search(r'<section id="attention".*?</section>', read_page(project), re.S)[0])


def test_page_escapes_text_and_truncates_tables_and_warnings():
    rows = pa.table({UNSAFE_TEXT: [UNSAFE_TEXT] * 1000, "share": [0.25] * 999 + [None]})
    blocks = [UNSAFE_TEXT, Table(UNSAFE_TEXT, rows, {"share": "+.1%"}), Picture(UNSAFE_TEXT, b"png")]
    page = render_page(
        UNSAFE_TEXT, [Section(UNSAFE_TEXT, blocks, [HeadlineMetric(*[UNSAFE_TEXT] * 3)], [UNSAFE_TEXT] * 100)]
    )
    assert "<script" not in page
    assert page.count("+25.0%") == 50
    assert all(text in extract_text(page) for text in (UNSAFE_TEXT, "The first 50 of 1,000 rows", "and 92 more"))


def test_page_styles_every_class_that_it_uses():
    blocks = [Table("", pa.table({"name": ["a"] * 51, "count": [1] * 51}))]
    page = render_page("", [Section("", blocks, [HeadlineMetric("", "")], ["failed"], is_critical=True)])
    styled_classes = set(re.findall(r"\.([a-z]+)", page.partition("</style>")[0]))
    assert set(re.findall(r'class="(\w+)"', page)) <= styled_classes


def test_report_shows_plan_metrics_in_order(tmp_path):
    project = create_simulated_project(tmp_path)
    project.run(PREVIOUS_DAY, ["bids"])
    outcome = project.run(LAST_DAY, STAGES).outcomes[-1]
    assert get_report_address(project) in outcome.message
    bids, previous_bids = (project.table("bids", day) for day in (LAST_DAY, PREVIOUS_DAY))
    gain = bids["gmv"].to_numpy().sum() / bids["base_gmv"].to_numpy().sum() - 1
    raised_count = (bids["take_rate"].to_numpy() > 1.05 * previous_bids["take_rate"].to_numpy()).sum()
    text = extract_text(read_page(project))
    phrases = [f"{gain:+.1%}", "80% range", "eeds attention", "against the previous plan:", "not incremental"]
    phrases += ["Response curves", "The plan against keyword bids", "Forecast against outcome"]
    assert [text.index(phrase) for phrase in phrases] == sorted(text.index(phrase) for phrase in phrases)
    assert not raised_count or f"{raised_count} rise by over 5%" in text
    low, high = map(float, re.search(r"80% range (\S+)% to (\S+)%", text).groups())
    assert low < 100 * gain < high


def test_report_is_recomputed_only_when_inputs_change(tmp_path):
    project = create_simulated_project(tmp_path)
    with pytest.raises(RunFailedError, match="No stage"):
        project.run(LAST_DAY, ["report"])
    project.run(LAST_DAY, ["bids", "report"])
    assert "against keyword bids:" in extract_text(read_page(project))
    assert project.run(LAST_DAY, ["report"]).outcomes[-1].state == "unchanged"
    project.run(PREVIOUS_DAY, ["bids"])
    assert project.run(LAST_DAY, ["report"]).outcomes[-1].state == "done"
    assert "against the previous plan:" in extract_text(read_page(project))


def test_report_names_and_omits_stale_and_failed_stages(tmp_path, monkeypatch):
    project = create_simulated_project(tmp_path)
    project.run(LAST_DAY, STAGES)
    project = create_project(tmp_path, f"{AUCTION_TOML}[bids]\nwindow_days = 3\n[gate]\nmax_jump = 0.4\n")
    project.run(LAST_DAY, ["report"])
    assert "The gate stage is left out" in read_warning_text(project)
    assert "Safety checks" not in read_page(project)
    monkeypatch.setattr("bidwright.tasks.gate.stage.audit_day", lambda *_: 1 / 0)
    with pytest.raises(RunFailedError):
        project.run(LAST_DAY, STAGES)
    assert "The gate stage failed. ZeroDivisionError" in read_warning_text(project)


def test_report_lists_hold_before_calibration_warning(tmp_path):
    project = create_simulated_project(tmp_path, lambda log: log | {"clicked": log["slot"] == 1, "paid": log["bid"]})
    project.run(LAST_DAY, STAGES)
    assert re.match(
        r"Needs attention Safety checks: This plan is held.*Replay.*Real clicks", read_warning_text(project)
    )


@pytest.mark.parametrize(
    "transform_log",
    [
        pytest.param(lambda log: log | {"pcvr": 0 * log["pcvr"]}, id="no GMV"),
        pytest.param(lambda log: log | dict.fromkeys(("bid", "keyword_bid"), 0 * log["bid"]), id="no bids"),
        pytest.param(lambda log: {name: column[:1] for name, column in log.items()}, id="one row"),
    ],
)
def test_report_renders_degenerate_logs_without_nan(tmp_path, transform_log):
    project = create_simulated_project(tmp_path, transform_log)
    project.run(PREVIOUS_DAY, ["bids"])
    project.run(LAST_DAY, STAGES)
    assert "stay about as they were" in read_page(project)
    assert not re.search(r"\b(nan|inf|None)\b", extract_text(read_page(project)))


def test_report_states_gmv_unit_without_prices(tmp_path):
    required_columns = ("auction_id", "ad_id", "bid", "pctr")
    project = create_simulated_project(tmp_path, lambda log: {name: log[name] for name in required_columns}, [LAST_DAY])
    project.run(LAST_DAY, STAGES)
    text = extract_text(read_page(project))
    assert all(
        phrase in text for phrase in ("GMV is expected clicks", "Clicks on an average day", "a range needs two days")
    )


@pytest.mark.slow
def test_browser_shows_unsafe_ids_as_text_without_requests(tmp_path):
    project = create_simulated_project(tmp_path, lambda log: log | {"ad_id": np.char.add(UNSAFE_TEXT, log["ad_id"])})
    project.run(LAST_DAY, STAGES)
    with open_page() as page:
        page.set_content(read_page(project))
        assert UNSAFE_TEXT in page.inner_text("main")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [864]
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("[document.scripts.length, document.documentElement.scrollWidth]") == [0, 400]


@pytest.mark.slow
def test_report_size_is_bounded_with_100_000_ads(tmp_path):
    project = create_project(tmp_path, f"{AUCTION_TOML}[bids]\nmin_auctions = 5\n")
    random = np.random.default_rng(0)
    for day in (PREVIOUS_DAY, LAST_DAY):
        ad_index = np.concatenate([random.permutation(100_000) for _ in range(8)])
        log = {
            "auction_id": np.arange(len(ad_index)) // 8,
            "ad_id": ad_index,
            "campaign_id": ad_index // 10,
            "bid": 1 + ad_index % 7 / 7,
        }
        ingest_columns(
            project, day, log | {name: random.uniform(0.01, 0.1, len(ad_index)) for name in ("pctr", "pcvr")}
        )
        project.run(day, STAGES)
    assert "Of 100,000 ads" in read_page(project)
    assert len(read_page(project)) < 250_000
