"""The `day_curves` and `curves` stages, run through ingest and the store, and compared with the oracle."""

from collections import defaultdict
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings

from bidwright import BidwrightError
from bidwright.analyses.replay import grid
from tests.support import oracle
from tests.support.damage import flip_middle_byte, get_object_path
from tests.support.projects import MONDAY, create_project, write_logs
from tests.support.replay_cases import (
    NEW_AD_ROW,
    OLD_AD_ROW,
    STRICT_TOLERANCE,
    generate_replay_cases,
    ingest_csv_days,
    open_case_project,
)


def get_max_costs(project):
    return {row["ad_id"]: row["cost"] for row in project.table("curves").to_pylist()}


@settings(max_examples=120)
@given(generate_replay_cases())
def test_curve_points_match_oracle(case):
    with open_case_project(case) as (project, _):
        project.run(MONDAY, ["curves"])
        points_by_ad = defaultdict(list)
        for point in project.table("curves").to_pylist():
            points_by_ad[point["ad_id"]].append(point)

    for ad_id in {row["ad_id"] for row in case.rows}:
        auction_ids = {row["auction_id"] for row in case.rows if row["ad_id"] == ad_id}
        rows = [row for row in case.rows if row["auction_id"] in auction_ids]
        checks, latest_totals = [], dict.fromkeys(oracle.MEASURES, 0.0)
        for point in points_by_ad[ad_id]:
            grid_point = grid.to_grid_points(np.array([point["take_rate"]]))
            if grid_point > grid.MIN_POINT:  # the totals must be constant up to the preceding grid point
                checks.append((float(grid.to_take_rates(grid_point - 1)[0]), latest_totals))
            latest_totals = {name: point[name] for name in oracle.MEASURES}
            checks.append((point["take_rate"], latest_totals))
        for rate, totals in [*checks, (1e250, latest_totals)]:
            expected = oracle.replay_rows(rows, case.slots, case.reserve, {ad_id: rate}, case.max_bid_ratio)
            assert totals == pytest.approx(expected[ad_id], **STRICT_TOLERANCE), (ad_id, rate)


def test_curves_report_missing_day_and_average_new_ad_over_its_own_days(tmp_path):
    project = create_project(tmp_path, "[auction]\nslots=[1.0]\n[bids]\nwindow_days=4")
    ingest_csv_days(project, tmp_path, {0: OLD_AD_ROW, 1: OLD_AD_ROW, 3: OLD_AD_ROW + NEW_AD_ROW, 4: NEW_AD_ROW})
    (outcome,) = project.run(MONDAY + timedelta(3), ["curves"]).outcomes
    assert get_max_costs(project) == {"old": 0.25, "new": 0.125}
    assert "No auctions for 2026-03-04" in outcome.notes[0]
    assert "GMV is expected clicks" in outcome.notes[1]


def test_curves_omit_excluded_day(tmp_path):
    project = create_project(tmp_path, "[auction]\nslots=[1.0]\n[bids]\nwindow_days=2\nexclude_days=[2026-03-02]")
    ingest_csv_days(project, tmp_path, {0: "1,old,9,0.5,4\n", 1: OLD_AD_ROW})
    (outcome,) = project.run(MONDAY + timedelta(1), ["curves"]).outcomes
    assert get_max_costs(project) == {"old": 0.25}
    assert "exclude_days: 2026-03-02" in outcome.notes[0]


def test_backfill_replays_each_day_once(tmp_path):
    project = create_project(tmp_path)
    project.ingest("auctions", *write_logs(tmp_path / "logs", day_count=3))
    project.backfill(MONDAY, MONDAY + timedelta(2), ["curves"])
    assert sum(item.key.endswith(".json") for item in project.store.bucket.list_objects("manifests/day_curves")) == 3


def test_curves_reject_value_column_missing_on_some_days(tmp_path):
    project = create_project(tmp_path)
    ingest_csv_days(project, tmp_path, {0: OLD_AD_ROW})
    ingest_csv_days(project, tmp_path, {1: "1,old,1,0.5,0.2\n"}, header="auction_id,ad_id,bid,pctr,pcvr\n")
    with pytest.raises(BidwrightError, match="2026-03-02 have no pcvr column"):
        project.run(MONDAY + timedelta(1), ["curves"])


@pytest.mark.parametrize(
    ("manifest_name", "table", "stage"), [("day_curves", "layer_0", "curves"), ("curves", "curves", "bids")]
)
def test_run_recomputes_corrupt_object_of_unchanged_size(tmp_path, manifest_name, table, stage):
    project = create_project(tmp_path)
    project.ingest("auctions", *write_logs(tmp_path / "logs", day_count=2))
    project.run(MONDAY, ["curves"])
    path = get_object_path(project, manifest_name, MONDAY, table)
    expected = path.read_bytes()
    flip_middle_byte(path)
    project.run(MONDAY + timedelta(stage == "curves"), [stage])
    assert get_object_path(project, manifest_name, MONDAY, table).read_bytes() == expected
