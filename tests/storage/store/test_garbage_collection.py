import os
import subprocess
import sys
from datetime import timedelta

import pytest

from bidwright.storage.store import garbage_collection, leases
from bidwright.storage.store.bucket import Bucket
from bidwright.storage.store.garbage_collection import PruneResult, prune_store
from bidwright.storage.store.leases import acquire_lease
from bidwright.storage.store.manifests import Metadata, Store
from tests.support.projects import MONDAY
from tests.support.scripts import wait_until


@pytest.fixture
def store(tmp_path):
    return Store(str(tmp_path))


def commit_object(store, data, reusable=()):
    store = store.refresh_snapshot()
    object_ref = store.put_object("bids", MONDAY, data, 1, reusable=reusable)
    assert store.commit_manifest("bids", MONDAY, "", {"bids": [object_ref]}, Metadata())
    return object_ref


def read_objects(store):
    return {store.bucket.get_object(item.key).to_pybytes() for item in store.bucket.list_objects("data")}


def backdate_files(directory, **duration):
    for path in directory.rglob("*"):
        os.utime(path, (modified_time := path.stat().st_mtime - timedelta(**duration).total_seconds(), modified_time))


def test_prune_deletes_unreferenced_objects(store, s3):
    for tested_store in (store, Store(f"{s3.url}/store")):
        commit_object(tested_store, b"old")
        commit_object(tested_store, b"new", [commit_object(tested_store, b"new")])
        tested_store.put_object("bids", MONDAY, b"orphan", 1)
        assert prune_store(tested_store) == PruneResult(2, 9, 0)
        assert read_objects(tested_store) == {b"new"}
        assert not tested_store.bucket.list_objects("leases")


def test_prune_keeps_inputs_and_output_of_running_work(store, tmp_path):
    commit_object(store, b"oldest")
    commit_object(store, b"being read")
    backdate_files(tmp_path, minutes=1)
    with acquire_lease(store.bucket):
        commit_object(store, b"new")
        store.put_object("bids", MONDAY, b"uncommitted", 1)
        assert prune_store(store) == PruneResult(1, 6, 2)
        assert read_objects(store) == {b"being read", b"new", b"uncommitted"}
    assert prune_store(store).object_count == 2


def test_prune_keeps_inputs_of_work_that_starts_meanwhile(store, monkeypatch):
    commit_object(store, b"being read")
    inspect_leases = garbage_collection.inspect_leases
    monkeypatch.setattr(
        garbage_collection,
        "inspect_leases",
        lambda *arguments: (inspect_leases(*arguments), commit_object(store, b"new"))[0],
    )
    prune_store(store)
    assert read_objects(store) == {b"being read", b"new"}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a lease ends only by expiring")
def test_prune_ignores_lease_of_dead_process(store, tmp_path):
    source = f"""if True:
        import os
        from bidwright.storage.store.leases import Bucket, acquire_lease
        with acquire_lease(Bucket({str(tmp_path)!r})):
            os._exit(0)"""
    subprocess.run([sys.executable, "-c", source], check=True)
    object_ref = store.put_object("bids", MONDAY, b"orphan", 1)
    (tmp_path / f"{object_ref.key}#1").write_text("half")
    assert prune_store(store) == PruneResult(2, 10, 0)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_remote_lease_expires_without_heartbeats(store, tmp_path):
    key = f"leases/{'0' * 32}-99999999-{'0' * 32}"
    store.bucket.put_object(key, b"")
    store.put_object("bids", MONDAY, b"uncommitted", 1)
    backdate_files(tmp_path, hours=7)
    store.bucket.put_object(f"{key}.beat", b"")
    assert prune_store(store) == PruneResult(0, 0, 1)
    backdate_files(tmp_path, hours=7)
    assert prune_store(store).object_count == 1
    assert not store.bucket.list_objects("leases")


def test_lease_sends_heartbeats_and_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "HEARTBEAT_INTERVAL", timedelta(milliseconds=10))
    with acquire_lease(bucket := Bucket(str(tmp_path))) as key:
        wait_until((tmp_path / f"{key}.beat").exists)
    assert not bucket.list_objects("leases")


def test_prune_keeps_unrelated_files(store, tmp_path):
    for key in ("data/sales.csv", f"data/auctions/{MONDAY}/part-0.parquet", "leases/office.pdf"):
        store.bucket.put_object(key, b"mine")
    (tmp_path / "data/draft#1").write_text("mine")
    backdate_files(tmp_path, days=1)
    assert prune_store(store) == PruneResult(0, 0, 0)
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 4
