"""The joint replay, and its independence from batching and from the executor."""

from datetime import timedelta

from distributed import Client

from bidwright.storage.store import auction_format
from bidwright.tasks.curves import daily
from bidwright.tasks.replay import batches
from tests.support.plans import CheckedPlan, simulate_rows
from tests.support.projects import MONDAY, create_project, write_logs


def test_joint_replay_matches_oracle_across_batches_and_days_with_different_ads(tmp_path, monkeypatch):
    monkeypatch.setattr(auction_format, "PARTITION_ROWS", 1000)
    monkeypatch.setattr(batches, "MIN_BATCH_ROWS", 1)
    rows = [row for row in simulate_rows(2) if (row["day"], row["ad_id"]) != (MONDAY, "ad-000001")]
    plan = CheckedPlan(tmp_path, rows)
    assert len(plan.project.store.get_head("auctions", MONDAY).tables["partitions"]) > 2
    assert plan.take_rates["ad-000001"] is not None


def test_tables_do_not_depend_on_worker_count(tmp_path, monkeypatch):
    monkeypatch.setattr(auction_format, "PARTITION_ROWS", 3000)
    monkeypatch.setattr(daily, "MIN_BATCH_ROWS", 1)
    monkeypatch.setattr(daily, "ROWS_PER_AD", 150)
    log_paths, last_day, tables = write_logs(tmp_path / "logs", day_count=3), MONDAY + timedelta(2), []
    for worker_count in (0, 1, 3):
        project = create_project(tmp_path / str(worker_count))
        project.ingest("auctions", *log_paths)
        if worker_count:
            with Client(
                n_workers=worker_count,
                processes=False,
                protocol="tcp://",
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
            ) as client:
                project.run(last_day, ["bids"], client=client)
        else:
            project.run(last_day, ["bids"])
        tables.append([project.table(name).to_pydict() for name in ("curves", "bids")])
    assert tables[0] == tables[1] == tables[2]
