import pytest

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.readers.files import find_files
from bidwright.storage.store.bucket import Bucket

KEYS = ["d/a.csv", "d/b.tsv", "d/_SUCCESS", "d/.a.csv.crc", "d/_temporary/c.csv", "d/e/c.csv", "dd/a.csv", "x y.csv"]
EXPECTED_KEYS_BY_PATTERN = {
    "d": ["d/a.csv", "d/b.tsv", "d/e/c.csv"],
    "d/": ["d/a.csv", "d/b.tsv", "d/e/c.csv"],
    "d/*.csv": ["d/a.csv"],
    "d/**/*.csv": ["d/a.csv", "d/e/c.csv"],
    "d?/a.csv": ["dd/a.csv"],
    "d/_SUCCESS": ["d/_SUCCESS"],
    "x y.csv": ["x y.csv"],
    "nowhere/*.csv": [],
}


def test_find_files_matches_same_keys_on_disk_and_s3(tmp_path, s3):
    for root in (str(tmp_path), f"{s3.url}/in"):
        bucket = Bucket(root)
        for key in KEYS:
            bucket.put_object(key, key.encode())
        for pattern, keys in EXPECTED_KEYS_BY_PATTERN.items():
            files = find_files(f"{root}/{pattern}")
            assert [(file.name, file.open().read().decode()) for file in files] == [
                (f"{root}/{key}", key) for key in keys
            ]
        (original_file,) = find_files(f"{root}/d/a.csv")
        bucket.put_object("d/a.csv", b"changed")
        assert find_files(f"{root}/d/a.csv")[0].version != original_file.version


def test_find_files_treats_brackets_as_literals(tmp_path):
    (tmp_path / "export [1]").mkdir()
    (path := tmp_path / "export [1]/a.csv").touch()
    assert [file.name for file in find_files(f"{path.parent}/*.csv")] == [str(path)]


@pytest.mark.parametrize("address", ["ftp://127.0.0.1/a.csv", "s3://me:hunter2@bucket/a.csv"])
def test_find_files_rejects_invalid_url_without_leaking_password(address, s3):
    with pytest.raises(InvalidInputError) as exc_info:
        find_files(address)
    assert "hunter2" not in str(exc_info.value)


def test_find_files_skips_s3_directory_markers(s3):
    for key in ("d/", "d/e/", "d/f_$folder$", "d/e/empty.csv"):
        s3.client.put_object(Bucket=s3.url.removeprefix("s3://"), Key=key, Body=b"")
    assert [file.name for file in find_files(f"{s3.url}/d")] == [f"{s3.url}/d/e/empty.csv"]
    with pytest.raises(InvalidInputError, match="Check the address"):
        find_files(f"{s3.url}/d//e/*.csv")


def put_s3_objects(s3, bodies_by_key):
    for key, body in bodies_by_key.items():
        s3.client.put_object(Bucket=s3.url.removeprefix("s3://"), Key=key, Body=body)


def test_find_files_skips_directory_markers_with_file_suffix(s3):
    markers = dict.fromkeys(["d/1.parquet/", "d/2.parquet/", "d/3.parquet_$folder$"], b"")
    put_s3_objects(s3, markers | {"d/1.parquet/part-0.parquet": b"x"})
    for pattern in ("d", "d/*.parquet", "d/1.parquet"):
        assert [file.name for file in find_files(f"{s3.url}/{pattern}")] == [f"{s3.url}/d/1.parquet/part-0.parquet"]
    assert find_files(f"{s3.url}/d/2.parquet") == []


def test_find_files_does_not_list_parent_of_address_without_wildcard(s3):
    put_s3_objects(s3, dict.fromkeys(["d/a.csv", "d/e/b.csv", "d/other.csv"], b"x"))
    listed_keys = []

    def list_objects(bucket, prefix):
        objects = bucket.list_objects(prefix)
        listed_keys.extend(info.key for info in objects)
        return objects

    files = [file for key in ("d/a.csv", "d/e", "d/absent.csv") for file in find_files(f"{s3.url}/{key}", list_objects)]
    assert [file.name for file in files] == [f"{s3.url}/d/a.csv", f"{s3.url}/d/e/b.csv"]
    assert listed_keys == ["d/e/b.csv"]
    assert files[0].version == find_files(f"{s3.url}/d/a*")[0].version


def test_find_files_rejects_key_with_empty_segment_only_if_it_may_match(s3):
    put_s3_objects(s3, dict.fromkeys(["d/a.csv", "d/tmp//x", "d/e/b.csv", "d/e/_temporary//x"], b"x"))
    for pattern, key in {"d/a.csv": "a.csv", "d/*.csv": "a.csv", "d/e": "e/b.csv", "*/e/**/*.csv": "e/b.csv"}.items():
        assert [file.name for file in find_files(f"{s3.url}/{pattern}")] == [f"{s3.url}/d/{key}"]
    with pytest.raises(InvalidInputError, match=r"d/tmp//.*Rename that key"):
        find_files(f"{s3.url}/d")


@pytest.mark.parametrize(
    ("table_format", "metadata_key", "data_directory"),
    [
        ("Delta", "_delta_log/00000000000000000000.json", "day=2026-03-02"),
        ("Hudi", ".hoodie/hoodie.properties", "2026/03/02"),
        ("Iceberg", "metadata/v1.metadata.json", "data/day=2026-03-02"),
    ],
)
def test_find_files_rejects_table_formats(tmp_path, s3, table_format, metadata_key, data_directory):
    for root in (str(tmp_path), s3.url):
        for key in (f"t/{metadata_key}", f"t/{data_directory}/a.parquet", "t2/a.parquet", "metadata/notes.json"):
            Bucket(root).put_object(key, b"x")
        for pattern in ("", "t", "t/**/*.parquet", f"t/{data_directory}", f"t/{data_directory}/a.parquet"):
            with pytest.raises(InvalidInputError, match=f"/t/ is a table in the {table_format} format.*plain Parquet"):
                find_files(f"{root}/{pattern}")
        assert [file.name for file in find_files(f"{root}/*/a.parquet")] == [f"{root}/t2/a.parquet"]
