import gzip
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from bidwright.storage.errors import InvalidInputError, MissingDataError
from bidwright.storage.ingest import external_sort
from bidwright.storage.ingest.commit import run_ingest
from bidwright.storage.ingest.impressions import partitions, prepare
from bidwright.storage.ingest.metadata import ImpressionsMetadata, InputMetadata
from bidwright.storage.ingest.request import IngestRequest
from bidwright.storage.readers.files import find_files
from bidwright.storage.schemas.impressions import IMPRESSIONS
from tests.support.impressions import simulate_impressions, write_parquet
from tests.support.projects import MONDAY, create_project


def read_metadata(project, day=MONDAY):
    return ImpressionsMetadata.from_manifest(project.store.find_manifest("impressions", day))


def read_stored_rows(project, day=MONDAY):
    manifest = project.store.find_manifest("impressions", day)
    tables = [project.store.read_parquet(object_ref) for object_ref in prepare.list_partitions(manifest)]
    return pa.concat_tables(tables, promote_options="default")


def ingest_csv(project, directory, text, name="log.csv", **options):
    (directory / name).write_text(text)
    return project.ingest("impressions", directory / name, day=MONDAY, **options)[0]


def test_ingest_keeps_equal_rows_and_deduplicates_files(tmp_path):
    project = create_project(tmp_path, "")
    ingest_csv(project, tmp_path, "site,clicked\na,0\na,0\nb,1\n")
    (tmp_path / "again.csv.gz").write_bytes(gzip.compress(b"clicked;site\nyes;b\nno;a\nno;a\n"))
    parquet = write_parquet(tmp_path, {"site": ["a", "b", "a"], "clicked": [False, True, False]})
    outcomes = project.ingest("impressions", tmp_path / "again.csv.gz", parquet, day=MONDAY)
    assert (outcomes[0].state, len(read_stored_rows(project))) == ("unchanged", 3)
    ingest_csv(project, tmp_path, "site,clicked\na,0\na,1\nb,0\n", "swapped.csv")
    assert len(read_stored_rows(project)) == 6
    ingest_csv(project, tmp_path, "site,clicked\nc,0\n", replace=True, force=True)
    assert read_stored_rows(project)["site"].to_pylist() == ["c"]


def test_ingest_keeps_files_that_differ_only_in_withheld_column(tmp_path):
    project = create_project(tmp_path, "")
    for user in "12":
        ingest_csv(project, tmp_path, f"user_id,site,clicked\n{user},a,0\n")
    assert len(read_stored_rows(project)) == 2


def test_changed_source_replaces_rows_not_shared_with_copy(tmp_path):
    project = create_project(tmp_path, '[context]\nmodels = []\n[sources]\nimpressions = "*.csv"\n')
    tuesday = MONDAY + timedelta(1)
    (tmp_path / "a.csv").write_text(f"day,site,clicked\n{MONDAY},a,0\n{tuesday},b,0\n")
    (tmp_path / "copy.csv").write_text(f"day,site,clicked\n{MONDAY},a,0\n")
    project.run(tuesday, ["context"])
    (tmp_path / "a.csv").write_text(f"day,site,clicked\n{MONDAY},changed,0\n")
    project.ingest("impressions", tmp_path / "a.csv", force=True)
    assert sorted(read_stored_rows(project)["site"].to_pylist()) == ["a", "changed"]
    assert project.store.list_nonempty_days("impressions") == [MONDAY]


def test_ingest_withholds_identifying_columns_unless_configured(tmp_path):
    text = "Device ID,from,who,page,clicked\nd1,10.1.2.3,ann@example.com,https://a.example/x?uid=77,1\n"
    project = create_project(tmp_path, "")
    outcome = ingest_csv(project, tmp_path, text)
    assert read_stored_rows(project).to_pylist() == [{"impressions": 1, "clicks": 1, "page": "https://a.example/x"}]
    assert len(outcome.notes) == 3
    project = create_project(tmp_path, '[context]\ncategorical = ["Device ID"]\n')
    ingest_csv(project, tmp_path, text)
    assert read_stored_rows(project)["device_id"].to_pylist() == ["d1"]


def test_ingest_withholds_addresses_before_number_normalization(tmp_path):
    project = create_project(tmp_path, "")
    ingest_csv(project, tmp_path, "from;site;clicked\n192.168.100.200;a;1\n192.168.100.201;a;0\n")
    ingest_csv(project, tmp_path, "latitude;site;clicked\n52.520;a;1\n")
    assert read_stored_rows(project).column_names == ["impressions", "clicks", "site"]


def test_ingest_drops_total_row_and_caps_clicks(tmp_path):
    project = create_project(tmp_path, '[columns.impressions]\nimpressions = "Impr."\n')
    text = "Term,Impr.,Clicks\nred,10,2\nblue,1,2\ngreen,5,0\nunseen,0,0\nTotal: Account,16,4\n"
    assert "1 row(s) have more clicks" in ingest_csv(project, tmp_path, text).notes[0]
    rows = {tuple(row.values()) for row in read_stored_rows(project).to_pylist()}
    assert rows == {(10, 2, "red"), (1, 1, "blue"), (5, 0, "green")}


COUNTS_CSV = "term,site,impressions,clicks\nred,a,50,5\nblue,b,30,1\n"


@pytest.mark.parametrize(
    ("rows", "impression_count", "skipped_count"),
    [
        ("total,a,9,1\n", 89, 0),
        ("Total: Summer,a,9,1\nColgate Total,a,1,0\n", 90, 0),
        ("total,a,9,1\nTotal,,89,7\n", 89, 1),
        ("Total: Summer,a,9,1\nTotal: Terms,,89,7\n", 89, 1),
        ("Total: Terms,,80,6\nTotal: Video,,30,1\nTotal: Other,,400,9\n", 80, 3),
        ("total,a,9,1\nTotal: Account,,500,40\nTotal: Video,,30,1\n", 89, 2),
        ("red,Total,50,5\nblue,Total,30,1\nGrand Total,,80,6\n", 80, 3),
        ("red Total,,50,5\nblue Total,,30,1\n", 80, 2),
        ("total,a,120,1\nTotal: Terms,,200,7\n", 200, 1),
        ("x,Campaign Total,90,1\nTotal: Search,,80,6\nTotal: Campaigns,,170,7\n", 170, 2),
        ("x,Campaign Total,90,1\n", 170, 0),
        ("Total - Search,,80,6\nTotal - Other,,20,1\nTotal,,100,7\n", 80, 3),
        (",,80,6\n", 80, 1),
        (",a,200,6\n", 280, 0),
    ],
)
def test_total_detection_uses_sums(tmp_path, rows, impression_count, skipped_count):
    project = create_project(tmp_path, "")
    notes = ingest_csv(project, tmp_path, COUNTS_CSV + rows).notes
    assert sum(read_stored_rows(project)["impressions"].to_pylist()) == impression_count
    assert list(notes) == ([f"{skipped_count} total row(s) were skipped."] if skipped_count else [])


DAILY_CSV = "when,term,impressions,clicks\n2026-03-02,red,50,5\n2026-03-03,blue,30,1\n"


@pytest.mark.parametrize("column", ["day", "timestamp"])
@pytest.mark.parametrize("day", [None, MONDAY])
@pytest.mark.parametrize(
    "totals", ["Total,,80,6\n", "Total: Video, --,30,1\nTotal: Account, --,95,9\n", "2026-03-03 Total,,30,1\n"]
)
def test_total_label_is_accepted_in_date_column(tmp_path, column, day, totals):
    project = create_project(tmp_path, f'timezone = "Pacific/Auckland"\n[columns.impressions]\n{column} = "when"\n')
    (path := tmp_path / "log.csv").write_text(DAILY_CSV + totals)
    first, last = project.ingest("impressions", path, day=day)
    assert [read_stored_rows(project, outcome.day)["impressions"].to_pylist() for outcome in (first, last)] == [
        [50],
        [30],
    ]
    assert last.notes == (f"{len(totals.splitlines())} total row(s) were skipped.",)
    path.write_text(DAILY_CSV)
    assert {outcome.state for outcome in project.ingest("impressions", path)} == {"unchanged"}


@pytest.mark.parametrize("total", ["Total,,80,6", ",Total,80,6", " --,Total: Account,95,9", ",,80,6"])
def test_total_row_needs_no_date(tmp_path, total):
    project = create_project(tmp_path, "")
    (path := tmp_path / "log.csv").write_text(DAILY_CSV.replace("when", "day") + total)
    request = IngestRequest(IMPRESSIONS, find_files(str(path)))
    days = {result.day: result.metadata.impression_count for result in run_ingest(request, project.settings)}
    assert days == {MONDAY: 50, MONDAY + timedelta(1): 30}
    assert request.days_by_file == {str(path): {*days}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (COUNTS_CSV, "its rows have no date"),
        (DAILY_CSV.replace("when", "day") + ",green,9,1\n", "row 4, column 'day'.*no date"),
        (DAILY_CSV.replace("when", "day") + ",total,9,1\n", "row 4, column 'day'.*no date"),
        (DAILY_CSV.replace("when", "day") + "soon,,80,6\n", "row 4, column 'day'.*not a date"),
    ],
)
def test_data_row_without_date_is_rejected(tmp_path, text, message):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(InvalidInputError, match=message):
        create_project(tmp_path, "").ingest("impressions", tmp_path / "log.csv")


@pytest.mark.parametrize(
    ("raw_values", "normalized_values"),
    [
        (["0,25", "1,50", "3", "n/a"], ["0.25", "1.50", "3", "n/a"]),
        (["25%", "7,5 %", "\uff15\uff05"], ["0.25", "0.075", "0.05"]),
        (["1.234,5", "2.000", "€ 7"], ["1234.5", "2000", "7"]),
        (["1,234.5", "2,000", "0.10"], ["1234.5", "2000", "0.10"]),
        (["4.10", "4.1", "007"], None),
        (["1,2", "3,4", "5,6,7"], None),
        (["red", "blue", "1,5"], None),
        (["$1", "€1"], None),
    ],
)
def test_normalizer_rewrites_numbers_and_keeps_text(tmp_path, raw_values, normalized_values):
    project = create_project(tmp_path, "")
    ingest_csv(project, tmp_path, "x;list_id;clicked\n" + "".join(f"{value};1,2;0\n" for value in raw_values))
    assert sorted(read_stored_rows(project)["x"].to_pylist()) == sorted(normalized_values or raw_values)
    assert set(read_stored_rows(project)["list_id"].to_pylist()) == {"1,2"}


@pytest.mark.parametrize(
    ("text", "reach"),
    [
        ("reach;floor;clicked\n1.234;0,5;1\n", "1234"),
        ('reach,clicked\n"1,234",1\n', "1234"),
        ("reach,clicked\n1.234,1\n", "1.234"),
    ],
)
def test_normalizer_infers_ambiguous_separator_from_file(tmp_path, text, reach):
    ingest_csv(project := create_project(tmp_path, ""), tmp_path, text)
    assert read_stored_rows(project)["reach"].to_pylist() == [reach]


def test_deduplication_ignores_number_format(tmp_path):
    comma_csv, categorical_settings = "size;clicked\n0,25;1\n", '[context]\ncategorical = ["size"]\n'
    for settings, text, expected in (
        (categorical_settings, comma_csv, "0,25"),
        ("", comma_csv, "0.25"),
        ("", "size,clicked\n0.25,1\n", "0.25"),
        (categorical_settings, comma_csv, "0,25"),
    ):
        ingest_csv(project := create_project(tmp_path, settings), tmp_path, text)
        assert read_stored_rows(project)["size"].to_pylist() == [expected]


@pytest.mark.parametrize(
    ("log", "content_hash", "expected_count"),
    [
        (COUNTS_CSV + "total,a,9,1\n", "70224f817674e628", 89),
        (COUNTS_CSV + "red Total,,50,5\nblue Total,,30,1\n", "0aa54bf420066bef", 80),
        (COUNTS_CSV + ",,80,6\n", "b476e46c2c52c1e6", 80),
        ("x;clicked\n0,25;1\n1,5;0\n", "bd974a7fb6e1cea3", 2),
        (
            {"user_id": [1.2345678901234567e18, None, 3e18], "site": [*"abc"], "clicked": [0, 1, 0]},
            "bb5af3867d406275",
            3,
        ),
    ],
)
def test_deduplication_matches_legacy_content_hash(tmp_path, log, content_hash, expected_count):
    """`content_hash` is the name that version 0.1.0 gave to the file's segment."""
    project = create_project(tmp_path, "")
    store, segment = (project.store, {"files": ["old.csv"], "content": content_hash, "rows": 1, "impressions": 1})
    segment |= {"clicks": 0, "capped": 0, "untimed": 0, "columns": [], "withheld": []}
    tables = {content_hash: [], "lots": store.put_table("impressions", MONDAY, pa.Table.from_pylist([segment]))}
    store.commit_manifest("impressions", MONDAY, "", tables, InputMetadata(row_count=1))
    if isinstance(log, str):
        ingest_csv(project, tmp_path, log)
    else:
        project.ingest("impressions", write_parquet(tmp_path, log), day=MONDAY)
    assert read_metadata(project).impression_count == expected_count


def test_deduplication_keeps_files_with_only_data_row_named_total(tmp_path):
    project, other_day = create_project(tmp_path, ""), MONDAY + timedelta(1)
    for impression_count in (3, 4):
        rows = f"day,term,impressions,clicks\n{MONDAY},total,{impression_count},1\n{other_day},red,90,2\n"
        ingest_csv(project, tmp_path, rows)
    assert sorted(read_stored_rows(project)["impressions"].to_pylist()) == [3, 4]


def test_column_withheld_in_any_batch_is_not_stored(tmp_path):
    row_count = 270_000  # the last batch has a single client_id
    client = np.where(np.arange(row_count) < 1000, np.arange(row_count), 0)
    log = pa.table({"client_id": client, "site": client % 2, "clicked": client % 7 == 1})
    pq.write_table(log, tmp_path / "log.parquet", row_group_size=265_000)
    (project := create_project(tmp_path, "")).ingest("impressions", tmp_path / "log.parquet", day=MONDAY)
    assert read_stored_rows(project).column_names == ["impressions", "clicks", "site"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("site,tap\na,1\n", r"log.csv, row 2: it needs a clicked column.*\[columns.impressions\]"),
        ("site,clicks\na,1\n", "both impressions and clicks"),
        ("site,clicked\na,1\nb,\n", "row 3, column 'clicked'"),
        ("site,clicked\na,2\n", "row 2, column 'clicked'"),
        ("site,impressions,clicks\na,1,90\nb,2,70\n", "swapped"),
        (COUNTS_CSV + "Total,,95,6\n", "row 4, column 'term': 'Total' looks like a total.*80 impressions"),
        ("Reach;clicked\n950;0\n1.234;1\n", "row 3, column 'Reach': '1.234' is ambiguous"),
        ("Ad ID,clicked\n1.2E+17,1\n", "row 2, column 'Ad ID'.*rounded"),
    ],
)
def test_invalid_file_is_rejected_and_leaves_no_objects(tmp_path, text, message):
    project = create_project(tmp_path, "")
    with pytest.raises(InvalidInputError, match=message):
        ingest_csv(project, tmp_path, text)
    assert not project.store.bucket.list_objects("data")


def test_partitioning_keeps_all_rows_of_interleaved_days(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "ROWS_PER_PARTITION", 3000)
    log, project = simulate_impressions(day_count=3), create_project(tmp_path, "")
    csv.write_csv(log.sort_by("clicked"), tmp_path / "log.csv")
    assert len(project.ingest("impressions", tmp_path / "log.csv")) == 3
    first_day = log[:5000]
    stored_rows = read_stored_rows(project).sort_by("timestamp")
    assert sorted(stored_rows["site_id"].to_pylist()) == sorted(first_day["site_id"].to_pylist())
    assert sum(stored_rows["clicks"].to_pylist()) == sum(first_day["clicked"].to_pylist())


def test_partitions_are_independent_of_row_order_and_spilling(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "ROWS_PER_PARTITION", 1500)
    monkeypatch.setattr(external_sort, "BLOCK_ROWS", 1024)
    log = simulate_impressions(day_count=2).select(["timestamp", "site_id", "clicked"])
    log = log.append_column("day", log["timestamp"].cast(pa.date32())).drop_columns("timestamp")
    log = log.append_column("rare", [["x"] + [None] * (len(log) - 1)])

    def compute_digests(name, rows):
        project = create_project(tmp_path / name, "")
        project.ingest("impressions", write_parquet(tmp_path / name, rows))
        manifest = project.store.find_manifest("impressions", MONDAY)
        return [object_ref.digest for object_ref in prepare.list_partitions(manifest)]

    expected_digests = compute_digests("memory", log)
    monkeypatch.setattr(partitions, "MAX_BUFFERED_ROWS", 1000)
    iter_rows_by_day = IngestRequest.iter_rows_by_day

    def iter_small_batches(*arguments, **options):
        batches = iter_rows_by_day(*arguments, **options)
        return ((day, rows[start : start + 700]) for day, rows in batches for start in range(0, len(rows), 700))

    monkeypatch.setattr(IngestRequest, "iter_rows_by_day", iter_small_batches)
    assert compute_digests("disk", log.take(np.random.default_rng(0).permutation(len(log)))) == expected_digests
    assert len(expected_digests) == 4


@pytest.mark.parametrize("hour", ["20100112", "2020100112"])
def test_ingest_reads_avazu_layout_with_mapped_timestamp(tmp_path, hour):
    (tmp_path / "log.csv").write_text(f"click,hour,site_id,device_ip\n1,{hour},a,ddd2926e\n")
    with pytest.raises(InvalidInputError, match='timestamp = "hour"'):
        create_project(tmp_path, "").ingest("impressions", tmp_path / "log.csv")
    project = create_project(tmp_path, '[columns.impressions]\ntimestamp = "hour"\n')
    project.ingest("impressions", tmp_path / "log.csv")
    assert read_stored_rows(project, date(2020, 10, 1)).to_pylist() == [
        {"impressions": 1, "clicks": 1, "timestamp": datetime(2020, 10, 1, 12, tzinfo=UTC), "site_id": "a"}
    ]


def test_rows_grouped_by_clicked_are_rejected(tmp_path):
    def count_impressions(header, settings=""):
        (tmp_path / "log.csv").write_text(f"site,clicked,{header}\na,0,990\na,1,10\n")
        project = create_project(tmp_path, settings)
        project.ingest("impressions", tmp_path / "log.csv", day=MONDAY, replace=True)
        return read_metadata(project).impression_count

    with pytest.raises(InvalidInputError, match="row 2: it counts 990 impressions"):
        count_impressions("impressions")
    with pytest.raises(InvalidInputError, match="'Count' looks like 'impressions'"):
        count_impressions("Count")
    assert count_impressions("impressions", '[columns.impressions]\nclicked = "clicked"') == 2


def test_missing_stored_segment_column_raises_error(tmp_path):
    project = create_project(tmp_path, "")
    ingest_csv(project, tmp_path, COUNTS_CSV)
    store = project.store
    manifest = store.find_manifest("impressions", MONDAY)
    segments = store.put_table("impressions", MONDAY, store.read_table(manifest, "lots").drop_columns("clicks"))
    metadata = ImpressionsMetadata.from_manifest(manifest)
    store.commit_manifest("impressions", MONDAY, "", manifest.tables | {"lots": segments}, metadata)
    with pytest.raises(MissingDataError, match="lack the columns clicks"):
        ingest_csv(project, tmp_path, COUNTS_CSV + "green,a,9,1\n")
