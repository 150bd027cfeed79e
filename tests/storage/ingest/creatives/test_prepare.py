import os

import pytest

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.creatives import images
from bidwright.storage.ingest.creatives.files import read_image, resolve_image_address
from bidwright.storage.ingest.creatives.prepare import list_input_manifests
from tests.support.creatives import ONLY_CREATIVES, create_tiny_project, make_small_ads, write_rows
from tests.support.projects import MONDAY


def read_stored_rows(project):
    store = project.store
    tables = (store.read_table(manifest, "creatives") for manifest in list_input_manifests(store, MONDAY))
    return [row for table in tables for row in table.to_pylist()]


def test_ingest_deduplicates_rows_and_later_file_replaces_them(tmp_path):
    project, rows = create_tiny_project(tmp_path), make_small_ads(tmp_path, range(3))
    project.ingest("creatives", write_rows(tmp_path / "a.csv", rows + rows[:1]))
    [outcome] = project.ingest("creatives", write_rows(tmp_path / "b.csv", rows[::-1]))
    assert outcome.state == "unchanged"
    later_file = write_rows(tmp_path / "c.csv", [rows[0] | {"clicks": 9}, rows[1] | {"campaign_id": "x"}])
    project.ingest("creatives", later_file)
    assert [(row["creative_id"], row["clicks"]) for row in read_stored_rows(project)] == [
        ("000", 9),
        ("001", 201),
        ("001", 201),
        ("002", 202),
    ]
    project.ingest("creatives", later_file, replace=True, force=True)
    assert len(read_stored_rows(project)) == 2


def test_ingest_rejects_conflicting_rows_and_stores_nothing(tmp_path):
    project, rows = create_tiny_project(tmp_path), make_small_ads(tmp_path, range(2))
    with pytest.raises(InvalidInputError, match=r"a.csv, row 4, column cost: .*row 3 .*'001'"):
        project.ingest("creatives", write_rows(tmp_path / "a.csv", [*rows, rows[1] | {"cost": 1}]))
    assert not project.store.bucket.list_objects("data")


def test_changed_source_file_replaces_its_previous_rows(tmp_path):
    project = create_tiny_project(tmp_path, "[sources]\ncreatives = 'a.csv'")
    for rows in (
        make_small_ads(tmp_path, [1], day_offset=-1) + make_small_ads(tmp_path, [2, 3]),
        make_small_ads(tmp_path, [3]),
    ):
        write_rows(tmp_path / "a.csv", rows)
        project.ingest("creatives", tmp_path / "a.csv", force=True)
        project.run(MONDAY, ONLY_CREATIVES)
    assert project.table("creative_scores")["creative_id"].to_pylist() == ["003"]


def test_ingest_stores_equal_images_once_and_rereads_only_changed_files(tmp_path, monkeypatch):
    project, rows = create_tiny_project(tmp_path), make_small_ads(tmp_path, range(2))
    first, second, copy = (tmp_path / "images" / f"{name}.png" for name in ("0", "1", "copy"))
    copy.write_bytes(first.read_bytes())
    copy_row = rows[0] | {"creative_id": "c", "image": "images\\copy.png"}
    file = write_rows(tmp_path / "a.csv", [*rows, copy_row])
    project.ingest("creatives", file)
    objects = project.store.bucket.list_objects("data")
    pack_sizes = [info.size for info in objects if info.key.endswith(".images")]
    assert pack_sizes == [first.stat().st_size + second.stat().st_size]

    read_addresses = []
    monkeypatch.setattr(images, "read_image", lambda address: read_addresses.append(address) or read_image(address))
    copy.write_bytes(second.read_bytes())
    first.unlink()
    project.ingest("creatives", file)
    assert read_addresses == [str(copy)]
    digests = [row["content"] for row in read_stored_rows(project)]
    assert None is not digests[0] != digests[1] == digests[2]


def test_ingest_reports_unusable_images_and_does_not_store_them(tmp_path):
    project, [row] = create_tiny_project(tmp_path), make_small_ads(tmp_path, [0])
    (tmp_path / "huge.jpg").touch()
    os.truncate(tmp_path / "huge.jpg", 50_000_001)
    problems = {
        "bidwright.toml": "is not a JPEG",
        "missing.png": "is missing",
        "https://example.invalid/a.png": "never fetched",
        "huge.jpg": "is larger than 50 MB",
        "images": "is not a file",
    }
    rows = [row | {"creative_id": name, "image": name} for name in problems]
    [outcome] = project.ingest("creatives", write_rows(tmp_path / "a.csv", rows))
    assert "5 of 5 rows have no usable image" in outcome.notes[0]
    assert all(problems[row["image"]] in row["problem"] for row in read_stored_rows(project))
    assert not project.store.bucket.list_objects("data/creative-images")


@pytest.mark.parametrize(
    ("image", "file_name", "expected"),
    [
        ("../x/a.png", "/in/day/f.csv", "/in/x/a.png"),
        ("/else/a.png", "/in/f.csv", "/else/a.png"),
        ("file:///else/a%20b.png", "/in/f.csv", "/else/a b.png"),
        ("../x/a.png", "s3://logs/day/f.csv", "s3://logs/x/a.png"),
        ("../../a.png", "s3://logs/f.csv", "s3://logs/a.png"),
        ("gs://art/a.png", "/in/f.csv", "gs://art/a.png"),
    ],
)
def test_resolve_image_address_is_relative_to_input_file(image, file_name, expected):
    assert resolve_image_address(image, file_name) == expected
