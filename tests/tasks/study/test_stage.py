from collections import defaultdict
from datetime import timedelta
from itertools import product

import numpy as np
import pytest

from bidwright.storage.errors import BidwrightError
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.window import Window
from bidwright.tasks.report.blocks import Picture, Table
from bidwright.tasks.report.sections.study import build_study_section
from bidwright.tasks.study import StudyMetadata
from bidwright.tasks.study.replay import BidPolicy, StudyPeriod
from bidwright.tasks.study.stage import STUDY
from tests.support import oracle
from tests.support.plans import create_project_from_rows, simulate_rows
from tests.support.projects import MONDAY, read_records

TUESDAY = MONDAY + timedelta(1)


@pytest.fixture(scope="module")
def rows():
    return simulate_rows(day_count=2, auction_count=2500, campaign_count=8)


@pytest.fixture(scope="module")
def project(rows, tmp_path_factory):
    project = create_project_from_rows(tmp_path_factory.mktemp("study"), rows)
    project.study(TUESDAY)
    return project


def get_comparisons(project, strategy, baseline, adoption=1.0):
    return {
        row["measure"]: row
        for row in project.table("study").to_pylist()
        if (row["strategy"], row["baseline"], row["adoption"]) == (strategy, baseline, adoption)
    }


def get_metadata(project, day=TUESDAY):
    return StudyMetadata.from_manifest(project.store.get_head("study", day))


def build_section(project, day):
    return build_study_section(StageContext(project.settings, project.store, day), project.store.get_head("study", day))


def test_study_matches_oracle_replay_of_training_plan_on_test_day(project, rows):
    project.run(MONDAY, only=["bids"])
    rates = {ad["ad_id"]: ad["take_rate"] for ad in project.table("bids", MONDAY).to_pylist()}
    study, test_rows = (get_comparisons(project, "CIA-CAMP1", "KB"), [row for row in rows if row["day"] == TUESDAY])
    for column, bids in (("value", rates), ("baseline_value", {})):
        ads = oracle.replay_rows(test_rows, (1, 0.7, 0.5), 0.02, bids).values()
        _, clicks, sales, cost, gmv = (sum(ad[name] for ad in ads) for name in oracle.MEASURES)
        expected = {"cost": cost, "gmv": gmv, "roi": gmv / cost, "cvr": sales / clicks, "ppc": cost / clicks}
        assert {name: row[column] for name, row in study.items()} == pytest.approx(expected, rel=1e-9)


def test_time_blocks_span_row_groups_batches_and_days(tmp_path, monkeypatch):
    monkeypatch.setattr("bidwright.storage.store.auction_format.ROW_GROUP_ROWS", 70)
    monkeypatch.setattr("bidwright.storage.store.auction_format.PARTITION_ROWS", 200)
    monkeypatch.setattr("bidwright.tasks.replay.batches.MIN_BATCH_ROWS", 400)
    monkeypatch.setattr("bidwright.tasks.replay.batches.ROWS_PER_AD", 1)
    rows = simulate_rows(day_count=2, auction_count=200)
    project = create_project_from_rows(tmp_path, rows)
    context = StageContext(project.settings, project.store, TUESDAY)
    window = Window.from_context(context)
    ad_ids, take_rates = window.ad_ids.to_pylist(), (0.2, 0.05)
    cohort_index = np.arange(len(ad_ids)) % 3
    policies = [BidPolicy(np.full(len(ad_ids), rate)) for rate in take_rates]
    totals = StudyPeriod(context, window, window, 5).replay_policies("", policies, cohort_index)
    first_row, blocks = {}, defaultdict(list)
    for row_index, row in enumerate(rows):
        start = first_row.setdefault((row["day"], row["auction_id"]), row_index)
        blocks[sum(start >= edge * len(rows) // 5 for edge in range(1, 5))].append(row)
    expected = np.zeros((2, 5, 3, len(oracle.MEASURES)))
    for (policy_index, rate), block in product(enumerate(take_rates), range(5)):
        for name, ad in oracle.replay_rows(blocks[block], (1, 0.7, 0.5), 0.02, dict.fromkeys(ad_ids, rate)).items():
            expected[policy_index, block, cohort_index[ad_ids.index(name)]] += [
                ad[measure] for measure in oracle.MEASURES
            ]
    assert totals == pytest.approx(expected)


def test_study_does_not_depend_on_solver_concurrency(project, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("bidwright.tasks.replay.batches.MAX_CONCURRENT_SOLVERS", 1)
    sequential_project = create_project_from_rows(tmp_path, rows)
    assert sequential_project.study(TUESDAY).equals(project.table("study"))
    assert sequential_project.table("study_plans").equals(project.table("study_plans"))


def test_cia_beats_each_baseline_at_equal_budgets(project):
    for pair in (("CIA-AD", "KB"), ("CoKB", "KB"), ("CIA-CAMP1", "CoKB")):
        gmv = get_comparisons(project, *pair)["gmv"]
        assert 0 < gmv["low"] < gmv["change"] < gmv["high"]
    assert get_comparisons(project, "CIA-CAMP2", "KB-CAMP")["impression_deviation"]["high"] < -0.3
    assert get_comparisons(project, "CIA-CAMP2 (cost)", "KB-CAMP")["cost_deviation"]["high"] < -0.3
    assert all(0.95 <= plan["spend"] <= 1.01 for plan in project.table("study_plans").to_pylist())


def test_adopters_gain_more_roi_than_other_ads(project):
    half_adoption = get_comparisons(project, "CIA-AD", "KB", 0.5)
    assert half_adoption["adopters_roi"]["low"] > half_adoption["others_roi"]["high"]
    assert half_adoption["revenue"]["change"] == pytest.approx(0, abs=0.04)
    assert len(set(project.table("study")["adoption"].to_pylist())) == 10


def test_cokb_matches_cia_if_keyword_determines_pcvr(tmp_path, rows):
    first_pcvr = defaultdict(dict)
    by_keyword = [row | {"pcvr": first_pcvr[row["ad_id"]].setdefault(row["keyword"], row["pcvr"])} for row in rows]
    project = create_project_from_rows(tmp_path, by_keyword)
    project.study(TUESDAY)
    assert get_comparisons(project, "CoKB", "KB")["gmv"]["change"] > 0.04
    assert get_comparisons(project, "CIA-CAMP1", "CoKB")["gmv"]["change"] == pytest.approx(0, abs=0.005)


def test_study_accepts_new_ads_and_new_or_null_keywords(tmp_path):
    rows = simulate_rows(day_count=2, auction_count=300)
    for row in rows:
        if row["day"] == TUESDAY and row["ad_id"] == "ad-000003":
            row["ad_id"] = "a new ad"
        row["keyword"] = [None, f"only on {row['day']}", row["keyword"]][row["auction_id"] % 3]
    project = create_project_from_rows(tmp_path, rows)
    project.study(TUESDAY)
    assert get_comparisons(project, "CoKB", "KB")["gmv"]["change"] == pytest.approx(0, abs=0.15)


def test_study_notes_cost_share_of_new_ads(project, tmp_path):
    rows = simulate_rows(day_count=2, auction_count=300)
    renamed = [row | {"ad_id": f"new {row['ad_id']}"} if row["day"] == TUESDAY else row for row in rows]
    new_ads_project = create_project_from_rows(tmp_path, renamed)
    new_ads_project.study(TUESDAY)
    assert "absent from the training days spend 100% of" in " ".join(get_metadata(new_ads_project).notes)
    assert "absent from the training days" not in " ".join(get_metadata(project).notes)


def test_study_notes_omitted_comparisons(tmp_path):
    minimal_rows = [
        {name: row[name] for name in row.keys() - {"keyword", "campaign_id"}}
        for row in simulate_rows(day_count=2, auction_count=300)
    ]
    project = create_project_from_rows(tmp_path, minimal_rows)
    assert set(project.study(TUESDAY)["baseline"].to_pylist()) == {"KB"}
    notes = " ".join(get_metadata(project).notes)
    assert "CoKB is omitted" in notes
    assert "no keyword column" in notes
    assert "style comparison is omitted" in notes
    assert build_section(project, TUESDAY).blocks[1].startswith("CoKB is omitted")


def test_study_has_no_intervals_with_one_auction_per_day(tmp_path):
    project = create_project_from_rows(tmp_path, [row for row in simulate_rows(day_count=2) if row["auction_id"] == 0])
    assert set(project.study(TUESDAY)["low"].to_pylist()) == {None}
    assert "min_auctions" in " ".join(get_metadata(project).notes)
    assert build_section(project, TUESDAY).blocks


def test_study_trains_on_full_window_and_skips_excluded_days(tmp_path):
    project = create_project_from_rows(
        tmp_path, simulate_rows(day_count=7, auction_count=50), window_days=3, exclude_days=["2026-03-06"]
    )
    project.study("2026-03-07")
    metadata = get_metadata(project, MONDAY + timedelta(5))
    assert list(map(str, metadata.training_days)) == ["2026-03-02", "2026-03-03", "2026-03-04"]
    assert list(map(str, metadata.test_days)) == ["2026-03-05", "2026-03-07"]


def test_study_rejects_single_day(project):
    with pytest.raises(BidwrightError, match="Ingest at least one more day"):
        project.study(MONDAY)
    assert STUDY.find_cached_manifest(StageContext(project.settings, project.store, TUESDAY))


def test_study_section_shows_every_comparison(project):
    _, changes, evenness, chart = build_section(project, TUESDAY).blocks
    assert isinstance(changes, Table)
    assert (len(changes.rows), len(evenness.rows)) == (6, 4)
    assert isinstance(chart, Picture)


@pytest.mark.slow
def test_study_command_returns_same_table_on_cluster(project, rows, tmp_path):
    create_project_from_rows(tmp_path, rows)
    assert read_records(tmp_path, "study", "--day", TUESDAY) == project.table("study").to_pylist()
