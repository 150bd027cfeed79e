import os
import pickle
import random

import pyarrow as pa
import pytest

from bidwright import BidwrightError
from bidwright.storage.errors import DamagedObjectError
from bidwright.storage.store.manifests import DIGEST_BLOCK_BYTES, Metadata, Store
from tests.support.damage import DAMAGE_FUNCTIONS
from tests.support.projects import MONDAY


def commit_value(store, value):
    objects = store.put_table("thing", MONDAY, pa.table({"value": [value]}))
    return store.commit_manifest("thing", MONDAY, str(value), {"values": objects}, Metadata())


def read_value(store):
    return store.read_table(store.get_head("thing", MONDAY), "values")["value"][0].as_py()


def test_snapshot_keeps_its_version_and_stale_commit_fails(tmp_path):
    commit_value(Store(str(tmp_path)), 1)
    reader, first, second = (Store(str(tmp_path)) for _ in range(3))
    assert read_value(reader) == read_value(first) == read_value(second) == 1
    assert commit_value(first, 2).version == 2
    assert commit_value(second, 3) is None
    assert (read_value(reader), read_value(reader.refresh_snapshot()), read_value(second)) == (1, 2, 2)


@pytest.mark.parametrize(("content", "message"), [('{"format": 99}', "later Bidwright"), ("{", "damaged")])
def test_unreadable_manifest_is_named(tmp_path, content, message):
    manifest = commit_value(Store(str(tmp_path)), 1)
    (tmp_path / manifest.key).write_text(content)
    with pytest.raises(BidwrightError, match=message):
        Store(str(tmp_path)).get_head("thing", MONDAY)


@pytest.mark.parametrize(
    "damage",
    [*DAMAGE_FUNCTIONS.values(), lambda path: path.write_text(path.read_text().replace('"rows":1', '"rows":2'))],
)
def test_damaged_head_is_superseded_without_exposing_earlier_version(tmp_path, damage):
    commit_value(Store(str(tmp_path)), 1)
    damage(tmp_path / (key := commit_value(Store(str(tmp_path)), 2).key))
    with pytest.raises(DamagedObjectError) as raised:
        read_value(Store(str(tmp_path)))
    assert pickle.loads(pickle.dumps(raised.value)).key == key
    assert commit_value(Store(str(tmp_path)), 3).version == 3
    assert read_value(Store(str(tmp_path))) == 3


@pytest.mark.parametrize("is_read_by_range", [True, False])
def test_get_range_returns_only_verified_bytes(tmp_path, s3, is_read_by_range):
    data = random.Random(0).randbytes(3 * DIGEST_BLOCK_BYTES + 5)
    start = 2 * DIGEST_BLOCK_BYTES - 3
    for store in (Store(str(tmp_path)), Store(f"{s3.url}/store")):
        object_ref = store.put_object("thing", MONDAY, data, 1, is_read_by_range=is_read_by_range)
        for length in (1, 10, len(data) - start):
            assert store.get_range(object_ref, start, length).to_pybytes() == data[start : start + length]
        for damaged_data in (data[:start] + bytes(4) + data[start + 4 :], data[:start], data[:10], b"", None):
            store.bucket.delete_objects([object_ref.key])
            if damaged_data is not None:
                store.bucket.put_object(object_ref.key, damaged_data)
            assert not store.is_intact(object_ref)
            with pytest.raises(DamagedObjectError):
                store.get_range(object_ref, start, 10)


def test_commit_syncs_data_and_manifest_before_manifest_is_visible(tmp_path, monkeypatch):
    manifest_path, visibility_by_inode = tmp_path / f"manifests/thing/{MONDAY}/000001.json", {}

    def record_sync(descriptor):
        visibility_by_inode.setdefault(os.fstat(descriptor).st_ino, manifest_path.exists())

    monkeypatch.setattr(os, "fsync", record_sync)
    data_path = tmp_path / commit_value(Store(str(tmp_path)), 1).objects[0].key
    paths = [data_path, *data_path.parents[:4], manifest_path, manifest_path.parent]
    assert [visibility_by_inode[path.stat().st_ino] for path in paths] == [False] * 6 + [True]
