"""Columns in Hive-style paths, as Arrow's and DuckDB's partitioned writers produce them."""

from datetime import date

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.readers import read_batches
from bidwright.storage.readers.files import find_files
from bidwright.storage.schemas import AUCTIONS, GOALS, IMPRESSIONS, RESULTS
from bidwright.storage.store.bucket import Bucket
from tests.support.readers import DAY, build_csv, build_parquet, get_error_message, read_all_batches, read_columns

CAMPAIGNS = ["c1", "007", "a/b=c: 50%", "été+x", None]
LOG = pa.table(
    {"auction_id": range(5), "ad_id": [*"abcde"], "bid": [1.0] * 5, "pctr": [0.5] * 5, "campaign_id": CAMPAIGNS}
)


def read_rows(pattern, schema=AUCTIONS):
    files = find_files(str(pattern))
    batches = (batch for file in files for batch in read_batches(file, schema, mapping={}, timezone="UTC", day=DAY))
    return [row for batch in batches for row in batch.table.to_pylist()]


@pytest.mark.parametrize("writer", ["arrow", "parquet", "csv"])
def test_read_batches_restores_partition_columns(tmp_path, s3, writer):
    if writer == "arrow":
        pq.write_to_dataset(LOG, tmp_path / "log", partition_cols=["campaign_id", "ad_id"])
    else:
        duckdb.sql(f"COPY LOG TO '{tmp_path}/log' (FORMAT {writer}, PARTITION_BY (campaign_id, ad_id))")
    for path in filter(lambda path: path.is_file(), tmp_path.glob("log/**/*")):
        s3.client.upload_file(str(path), s3.url.removeprefix("s3://"), path.relative_to(tmp_path).as_posix())
    for root in (tmp_path, s3.url):
        rows = sorted(read_rows(f"{root}/log"), key=lambda row: row["auction_id"])
        assert [(row["ad_id"], row.get("campaign_id")) for row in rows] == [*zip("abcde", CAMPAIGNS, strict=True)]


@pytest.mark.parametrize("pattern", ["env=prod", "env=prod/site=*/*/*.csv"])
def test_impressions_get_context_only_from_directories_below_given_path(tmp_path, s3, pattern):
    for root in (str(tmp_path), s3.url):
        for site in "ab":
            Bucket(root).put_object(f"env=prod/site={site}/day=2026-03-01/x=1.csv", b"clicked,device\n1,phone\n")
        assert read_rows(f"{root}/{pattern}", IMPRESSIONS) == [
            {"clicked": True, "device": "phone", "site": site, "day": date(2026, 3, 1)} for site in "ab"
        ]


@pytest.mark.parametrize("build_file", [build_csv, build_parquet])
def test_column_in_both_file_and_path_must_agree(build_file):
    name = "campaign_id=c1/pcvr=0.50/in"
    assert read_columns(build_file(campaign_id=["c1"], pcvr=[0.5]), name=name)["campaign_id"] == ["c1"]
    message = get_error_message(build_file(campaign_id=["c1", "c2"]), name=name)
    assert "'c2' contradicts the directory campaign_id=c1" in message


def test_path_column_is_mapped_validated_and_listed_in_header():
    options = {"name": "c=old/c=Total/dt=2026-03-05/in.csv", "mapping": {"campaign_id": "c", "day": "dt"}}
    (batch,) = read_all_batches("daily_budget\n5\n6\n", GOALS, **options)
    assert batch.table.to_pylist()[0] == {"campaign_id": "Total", "daily_budget": 5, "day": date(2026, 3, 5)}
    assert sorted(batch.source.header.positions) == ["campaign_id", "daily_budget", "day"]
    assert read_columns(build_csv(";", bid=["1,5"]), name="pcvr=0.125/in.csv")["pcvr"] == [0.125]
    assert "is negative" in get_error_message(build_csv(bid=[1]), name="pcvr=-1/in.csv")
    null_name = "campaign_id=__HIVE_DEFAULT_PARTITION__/in.csv"
    assert "every row needs campaign_id" in get_error_message("daily_budget\n5\n", GOALS, null_name)


def test_unmapped_date_directory_does_not_override_rows():
    data = build_csv(timestamp=["2026-03-04T10:00:00Z"])
    assert read_columns(data, name="day=2026-03-05/timestamp=2026-03-06/in.csv")["day"] == [date(2026, 3, 4)]
    assert "day" not in read_columns("spend,results\n1,2\n", RESULTS, "day=2026-03-05/in.csv")


def test_directory_with_name_similar_to_absent_column_is_rejected(tmp_path):
    Bucket(str(tmp_path)).put_object("campaign=c1/in.csv", build_csv(bid=[1]).encode())
    with pytest.raises(InvalidInputError, match="'campaign' looks like 'campaign_id'"):
        read_rows(tmp_path)
