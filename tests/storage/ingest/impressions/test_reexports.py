from datetime import datetime, time, timedelta

import numpy as np
import pyarrow as pa
import pytest

from bidwright.storage.ingest.impressions.reexports import build_sketch, is_reexport
from bidwright.storage.ingest.metadata import ImpressionsMetadata
from tests.support.impressions import write_parquet
from tests.support.projects import MONDAY, create_project

LAYOUTS = [("site", "clicked"), ("site", "user_id", "clicked"), ("timestamp", "site", "clicked")]


def draw_log(seed, row_count, columns):
    rng, start = np.random.default_rng(seed), datetime.combine(MONDAY, time())
    log = {
        "timestamp": [start + timedelta(seconds=int(second)) for second in rng.integers(86400, size=row_count)],
        "site": rng.choice([*"abcde"], row_count),
        "user_id": rng.integers(10**6, size=row_count),
        "clicked": rng.random(row_count) < 0.2,
    }
    return pa.table(log).select(columns)


def ingest_logs(directory, **logs):
    project = create_project(directory, "")
    paths = [write_parquet(directory, log, f"{name}.parquet") for name, log in logs.items()]
    project.ingest("impressions", *paths, day=MONDAY)
    return ImpressionsMetadata.from_manifest(project.store.find_manifest("impressions", MONDAY)).row_count


@pytest.mark.parametrize("columns", LAYOUTS)
def test_reexport_counts_once_and_separate_file_adds(tmp_path, columns):
    log = draw_log(0, 1210, columns)
    assert ingest_logs(tmp_path, first=log[:1200]) == 1200
    assert ingest_logs(tmp_path, longer=log[:1201]) == 1201
    assert ingest_logs(tmp_path, changed=log[3:1204]) == 1201
    assert ingest_logs(tmp_path, part0=log[:500], part1=log[500:1203]) == 1203
    assert ingest_logs(tmp_path, separate=draw_log(1, 1203, columns)) == 2406


def test_timed_export_of_longer_period_contains_earlier_one(tmp_path):
    log = draw_log(0, 2000, LAYOUTS[2]).sort_by("timestamp")
    assert ingest_logs(tmp_path, noon=log[:1000], whole=log) == 2000
    assert ingest_logs(tmp_path, excerpt=log[:100]) == 2000


def test_reexport_matches_segment_stored_without_sketch(tmp_path):
    log = draw_log(0, 501, ("timestamp", "site", "user_id", "clicked"))
    ingest_logs(tmp_path, first=log[:500])
    store = create_project(tmp_path, "").store
    head = store.get_head("impressions", MONDAY)
    segments = store.put_table("impressions", MONDAY, store.read_table(head, "lots").drop_columns("sketch"))
    metadata = ImpressionsMetadata.from_manifest(head)
    store.commit_manifest("impressions", MONDAY, head.fingerprint, head.tables | {"lots": segments}, metadata)
    assert ingest_logs(tmp_path, longer=log) == 501


@pytest.mark.parametrize("distinct_count", [2, 6, 50, 5000])
@pytest.mark.parametrize("row_count", [20, 2000])
def test_is_reexport_rejects_independent_samples(distinct_count, row_count):
    rng = np.random.default_rng(0)
    hashes = rng.integers(-(2**63), 2**63, distinct_count)
    for _ in range(100):
        first, second = (build_sketch(rng.choice(hashes, row_count)) for _ in range(2))
        is_equal = np.array_equal(first, second)
        assert is_equal or not is_reexport(first, second, has_timestamps=True, significance=2.5e-4)
