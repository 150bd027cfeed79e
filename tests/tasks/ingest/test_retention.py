"""Ingests that replace part of what is stored keep the rest."""

from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq

from bidwright.storage.ingest.goal_history import read_goals
from bidwright.storage.ingest.metadata import ImpressionsMetadata
from bidwright.tasks.ingest.sources import ingest_sources
from tests.support.ingest import get_auctions_metadata
from tests.support.projects import MONDAY, create_project
from tests.support.stores import get_day


def test_rolling_export_keeps_its_share_of_expired_day(tmp_path):
    project = create_project(tmp_path, '[sources]\nauctions = "*.csv"\n')

    def write_export(name, offsets, auction_ids):
        rows = (f"{get_day(offset)},{auction},a,1,0.1" for offset in offsets for auction in auction_ids)
        (tmp_path / name).write_text("\n".join(["day,auction_id,ad_id,bid,pctr", *rows]))

    write_export("small.csv", [0, 1], range(4))
    write_export("large.csv", [0, 1], range(10, 16))
    ingest_sources(project.settings, [get_day(1)], lambda _: None)
    write_export("small.csv", [1, 2], range(4))
    ingest_sources(project.settings, [get_day(2)], lambda _: None)
    assert [get_auctions_metadata(project, get_day(offset)).row_count for offset in range(3)] == [10, 10, 4]


def test_reexport_beside_larger_file_adds_late_rows_and_excerpt_drops_none(tmp_path):
    project = create_project(tmp_path)

    def ingest_rows(name, numbers):
        log = {
            "timestamp": [f"{MONDAY}T{number // 3600:02}:{number // 60 % 60:02}:{number % 60:02}" for number in numbers]
        }
        log |= {
            "site": [f"site{number % 50}" for number in numbers],
            "clicked": [number % 9 == 0 for number in numbers],
        }
        pq.write_table(pa.table(log), tmp_path / name)
        project.ingest("impressions", tmp_path / name)
        return ImpressionsMetadata.from_manifest(project.store.find_manifest("impressions", MONDAY)).row_count

    ingest_rows("a.parquet", range(1000))
    assert ingest_rows("b.parquet", range(5000, 8000)) == 4000
    assert ingest_rows("a2.parquet", range(1050)) == 4050
    assert ingest_rows("excerpt.parquet", range(800)) == 4050


def test_forced_replace_discards_goal_with_wrong_day(tmp_path):
    project, path, later_day = create_project(tmp_path), tmp_path / "goals.csv", MONDAY + timedelta(5)
    path.write_text(f"day,campaign_id,daily_budget\n{MONDAY},a,20\n{later_day},a,\n")
    project.ingest("goals", path)
    assert read_goals(project.store, later_day)["daily_budget"][0].as_py() is None
    path.write_text("campaign_id,daily_budget\n")
    project.ingest("goals", path, day=later_day, replace=True, force=True)
    assert read_goals(project.store, later_day)["daily_budget"][0].as_py() == 20
