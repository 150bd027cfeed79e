"""Lookups on published curves."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from bidwright import BidwrightError
from tests.support import oracle
from tests.support.projects import MONDAY, create_project, write_logs
from tests.support.replay_cases import OLD_AD_ROW, ingest_csv_days


def test_forward_matches_oracle_and_inverse_round_trips(tmp_path):
    project = create_project(tmp_path)
    (log_path,) = write_logs(tmp_path / "logs", day_count=1)
    project.ingest("auctions", log_path)
    project.run(MONDAY, ["curves"])
    curves, rows = project.curves(), pq.read_table(log_path).to_pylist()
    ad_id = max(project.replay(MONDAY).ads.to_pylist(), key=lambda row: row["cost"])["ad_id"]
    ad_rows = [row for row in rows if row["ad_id"] == ad_id]
    keyword_score = sum(row["pctr"] * row["keyword_bid"] for row in ad_rows)
    tk = keyword_score / sum(row["pctr"] * row["pcvr"] * row["item_price"] for row in ad_rows)

    ad_ids, alphas = [ad_id] * 3, np.array([0.6, 1.0, 1.3])
    cost, gmv = curves.forward(ad_ids, alphas)
    expected = [oracle.replay_rows(rows, [1.0, 0.7, 0.5], 0.02, {ad_id: alpha * tk})[ad_id] for alpha in alphas]
    assert cost == pytest.approx([totals["cost"] for totals in expected], rel=0.03)
    assert gmv == pytest.approx([totals["gmv"] for totals in expected], rel=0.03)
    assert curves.forward(ad_ids, curves.inverse(ad_ids, cost))[0] == pytest.approx(cost, rel=1e-8)
    with pytest.raises(BidwrightError, match="no curve for ad 'unknown'"):
        curves.forward(["unknown"], 1.0)
    with pytest.raises(ValueError, match="alpha must be a non-negative number, but got -2"):
        curves.forward(ad_ids, [1, -2, 1])


def test_lookups_reject_numeric_id(tmp_path):
    project = create_project(tmp_path)
    ingest_csv_days(project, tmp_path, {0: OLD_AD_ROW})
    project.run(MONDAY, ["curves"])
    with pytest.raises(BidwrightError, match="Ids are text"):
        project.curves().forward([7], 1.0)
    with pytest.raises(BidwrightError, match="Ids are text"):
        project.curves().inverse(np.array([7]), 1.0)
