import gzip
import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bidwright import BidwrightError
from bidwright.storage.ingest import external_sort
from bidwright.storage.ingest.auctions import buffer
from bidwright.storage.ingest.request import IngestRequest
from bidwright.storage.readers.files import find_files
from bidwright.storage.schemas.auctions import AUCTIONS
from bidwright.storage.store import auction_format
from tests.support.ingest import get_auctions_metadata, read_store_files
from tests.support.projects import AUCTION_TOML, MONDAY, create_project, write_logs

HEADER = "auction_id,ad_id,bid,pctr\n"


@pytest.fixture
def project(tmp_path):
    return create_project(tmp_path)


@pytest.fixture
def ingest(project, tmp_path):
    def ingest_texts(*texts, name="log", **options):
        paths = [tmp_path / f"{name}{index}.csv" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return project.ingest("auctions", *paths, **{"day": MONDAY} | options)

    return ingest_texts


@pytest.fixture
def _small_blocks(monkeypatch):
    monkeypatch.setattr(auction_format, "PARTITION_ROWS", 900)
    monkeypatch.setattr(external_sort, "BLOCK_ROWS", 700)
    monkeypatch.setattr(external_sort, "SAMPLE_INTERVAL", 8)
    monkeypatch.setattr(buffer, "MAX_ARROW_LOOKUP_VALUES", 10)


def read_partitions(project, day=MONDAY):
    return [
        table.to_pylist()
        for table in auction_format.iter_decoded_partitions(project.store, project.store.find_manifest("auctions", day))
    ]


def read_stored_rows(project, *columns, day=MONDAY):
    return [tuple(row[name] for name in columns) for rows in read_partitions(project, day) for row in rows]


def test_empty_column_is_absent_from_its_day(project, ingest):
    ingest("day,auction_id,ad_id,bid,pctr,keyword_bid,clicked\n2026-03-02,1,a,1,0.1,2,1\n2026-03-03,1,a,1,0.1,,\n")
    filled, blank = (get_auctions_metadata(project, MONDAY + timedelta(days)) for days in (0, 1))
    assert set(filled.columns) - set(blank.columns) == {"keyword_bid", "clicked"}


@pytest.mark.usefixtures("_small_blocks")
@pytest.mark.parametrize("with_time", [True, False])
@pytest.mark.parametrize("id_format", ["{}", "{}.0", "id-{}"])
def test_stored_bytes_do_not_depend_on_file_split_or_order(tmp_path, with_time, id_format):
    rows = pq.read_table(write_logs(tmp_path, day_count=1)[0]).to_pylist()[:6000]
    for row in rows:
        row["auction_id"] = id_format.format(row["auction_id"] * 7919 % 10007)
        if not with_time:
            del row["timestamp"]
    shuffled = random.Random(1).sample(rows, len(rows))
    rows_by_file = {"whole": rows, "a": shuffled[:2500], "b": shuffled[2000:5000], "c": shuffled[4000:]}
    for name, file_rows in rows_by_file.items():
        pq.write_table(pa.Table.from_pylist(file_rows), tmp_path / f"{name}.parquet")
    single_project, split_project = create_project(tmp_path / "once"), create_project(tmp_path / "scattered")
    single_project.ingest("auctions", tmp_path / "whole.parquet", day=MONDAY)
    split_project.ingest("auctions", tmp_path / "c.parquet", day=MONDAY)
    split_project.ingest("auctions", tmp_path / "a.parquet", tmp_path / "b.parquet", day=MONDAY)

    assert (
        single_project.store.get_head("auctions", MONDAY).fingerprint
        == split_project.store.get_head("auctions", MONDAY).fingerprint
    )
    as_number = str if id_format.startswith("id") else float
    rows.sort(key=lambda row: (row.get("timestamp", 0), as_number(row["auction_id"]), row["ad_id"]))
    columns = ("ad_id", "campaign_id", "keyword", "bid", "pcvr", "clicked")
    assert read_stored_rows(split_project, *columns) == [tuple(row[name] for name in columns) for row in rows]
    auctions = [{row["auction_id"] for row in partition} for partition in read_partitions(split_project)]
    assert len(auctions) > 5
    assert sum(map(len, auctions)) == len(set().union(*auctions))


@pytest.mark.parametrize("odd_id", ["12", "012", "x"])
@pytest.mark.parametrize("with_time", [True, False])
def test_many_unordered_files_merge_in_two_passes(tmp_path, monkeypatch, odd_id, with_time):
    """Each file is a run of its own, sorted as its own ids suggest, and the runs take two passes to merge."""
    for name, value in {"BLOCK_ROWS": 8, "SAMPLE_INTERVAL": 2, "MAX_SLICES_PER_BLOCK": 3}.items():
        monkeypatch.setattr(external_sort, name, value)
    monkeypatch.setattr(buffer, "MAX_ARROW_LOOKUP_VALUES", 3)
    rng = random.Random(2)
    ids = [*map(str, range(100)), odd_id] if odd_id != "12" else [*map(str, range(100))]
    rows = [
        {"auction_id": auction, "ad_id": f"ad{ad}", "bid": rng.randrange(999) / 100, "pctr": rng.random()}
        | ({"timestamp": f"2026-03-02T00:00:{minute:02}Z"} if with_time else {})
        for auction in ids
        for minute in [rng.randrange(20)]
        for ad in rng.sample(range(12), 2)
    ]
    rng.shuffle(rows)
    (tmp_path / "logs").mkdir()
    for start in range(0, len(rows), 10):  # each overlaps the next
        pq.write_table(pa.Table.from_pylist(rows[start : start + 13]), tmp_path / f"logs/{start}.parquet")
    project = create_project(tmp_path)
    project.ingest("auctions", tmp_path / "logs", day=MONDAY)

    value = str if odd_id == "x" else int
    rows.sort(key=lambda row: (row.get("timestamp"), value(row["auction_id"]), row["auction_id"], row["ad_id"]))
    actual = [
        (str(auction), *rest) for auction, *rest in read_stored_rows(project, "auction_id", "ad_id", "bid", "pctr")
    ]
    assert actual == [(row["auction_id"], row["ad_id"], row["bid"], row["pctr"]) for row in rows]


def test_late_row_does_not_retain_its_batch(project, tmp_path):
    rows = "".join(f"2026-03-02,{index},a,1,0.1\n" for index in range(5000))
    (path := tmp_path / "log.csv").write_text(f"day,{HEADER}{rows}2026-03-01,1,a,1,0.1\n")
    (file,) = find_files(str(path))
    days = dict(IngestRequest(AUCTIONS, [file]).iter_rows_by_day(file, project.settings))
    assert days[MONDAY]["row"].to_pylist() == list(range(2, 5002))
    assert days[MONDAY - timedelta(1)].get_total_buffer_size() < 1000


def test_error_names_first_invalid_file(ingest):
    with pytest.raises(BidwrightError, match=r"log1\.csv, row 2"):
        ingest(HEADER + "1,a,1,0.1\n", *[HEADER + "2,a,-1,0.1\n"] * 5)


def test_repeated_file_changes_nothing(project, ingest):
    ingest(log := HEADER + "1,a,1,0.1\n1,a,2,0.1\n")
    before = read_store_files(project)
    assert ingest(log)[0].state == "unchanged"
    assert read_store_files(project) == before
    assert ingest(log, name="renamed")[0].state == "unchanged"


def test_duplicate_within_file_keeps_higher_score(project, ingest):
    (outcome,) = ingest(HEADER + "1,a,5,0.1\n2,a,1,0.1\n1,a,2,0.3\n1,a,1,0.2\n")
    assert outcome.notes[0].startswith(f"2 row(s) of {MONDAY} repeat an auction and ad")
    assert not ingest(HEADER + "2,a,1,0.1\n", name="overlap")[0].notes
    assert read_stored_rows(project, "auction_id", "bid") == [(1, 2), (2, 1)]


def test_numeric_ids_stay_text_and_sort_as_numbers(project, ingest):
    ingest(HEADER + "10,007,1,0.1\n9,7,1,0.1\n", HEADER + "009,7,2,0.1\n-1,7,1,0.1\n9,007,1,0.1\n")
    assert read_stored_rows(project, "auction_id", "ad_id") == [
        ("-1", "7"),
        ("009", "7"),
        ("9", "007"),
        ("9", "7"),
        ("10", "007"),
    ]


def test_replace_touches_only_days_in_files(project, ingest):
    ingest("day," + HEADER + "2026-03-02,1,a,1,0.1\n2026-03-03,1,a,1,0.1\n")
    ingest(HEADER + "2,b,3,0.1\n", replace=True, force=True)
    assert read_stored_rows(project, "ad_id") == [("b",)]
    assert read_stored_rows(project, "ad_id", day=MONDAY + timedelta(1)) == [("a",)]


def test_days_follow_time_zone_and_column_mapping(tmp_path):
    mapping = '[columns.auctions]\npctr = "Predicted CTR"\ntimestamp = "at"\n'
    project = create_project(tmp_path, f'timezone = "Asia/Tokyo"\n{AUCTION_TOML}{mapping}')
    (tmp_path / "log.csv").write_text(
        "at,auction_id,ad_id,bid,Predicted CTR\n2026-03-02T14:59:00Z,1,a,1,0.1\n2026-03-02T15:00:00Z,2,a,1,0.2\n"
    )
    project.ingest("auctions", tmp_path / "log.csv")
    assert (read_stored_rows(project, "pctr"), read_stored_rows(project, "pctr", day=MONDAY + timedelta(1))) == (
        [(0.1,)],
        [(0.2,)],
    )


def test_empty_cells_get_defaults_across_files(project, ingest):
    header = "auction_id,ad_id,bid,pctr,keyword_bid,market_price"
    ingest(f"{header}\n1,a,2,0.1,,\n")
    ingest(f"{header},campaign_id,keyword\n2,a,1,0.1,3,4,c,k\n", f"{header}\n3,b,5,0.1,,\n", name="late")
    assert read_stored_rows(project, "keyword_bid", "market_price", "campaign_id", "keyword") == [
        (2, 0, "c", None),
        (3, 4, "c", "k"),
        (5, 0, None, None),
    ]


@pytest.mark.parametrize(
    ("invalid_text", "message"),
    [
        ("auction_id,ad_id,bid\n2,a,1\n", "bad1.csv.*pctr"),
        (HEADER + "2,a,1,1.5\n", "bad1.csv, row 2, column 'pctr'"),
        (HEADER + "2,a,-1,0.5\n", "bad1.csv, row 2, column 'bid'"),
        (HEADER + "2,a,inf,0.5\n", "bad1.csv, row 2, column 'bid'"),
        (HEADER + "2,a,1,0.5\n3,a", "bad1.csv, row 3"),
        (
            HEADER + "2,a,1,0.5\n1,a,7,0.1\n",
            r"bad1.csv, row 3, column 'bid': auction 1, ad 'a'.*log0.csv \(already stored\)",
        ),
        ("auction_id,ad_id,bid,pctr,pcvr\n2,a,1,0.5,0.1\n", "lacks column pcvr.*bad1.csv has it"),
        ("auction_id,ad_id,bid,pctr,campaign_id\n2,a,1,0.5,x\n3,a,1,0.5,y\n", "row 3, column 'campaign_id': ad 'a'"),
    ],
)
def test_invalid_input_is_named_and_store_is_unchanged(project, ingest, invalid_text, message):
    ingest(HEADER + "1,a,1,0.1\n")
    before = read_store_files(project)
    with pytest.raises(BidwrightError, match=message):
        ingest("day," + HEADER + "2026-03-01,1,a,1,0.1\n", invalid_text, name="bad")
    assert read_store_files(project) == before


@pytest.mark.parametrize("name", ["cut.parquet", "cut.csv.gz"])
def test_truncated_file_is_rejected(project, tmp_path, name):
    text = (HEADER + "".join(f"{index},a,1,0.1\n" for index in range(5000))).encode()
    content = write_logs(tmp_path, day_count=1)[0].read_bytes() if name.endswith("parquet") else gzip.compress(text)
    (tmp_path / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(BidwrightError, match="cut off"):
        project.ingest("auctions", tmp_path / name, day=MONDAY)
    assert not read_store_files(project)


def test_concurrent_ingests_of_one_day_keep_all_rows(project, ingest):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: ingest(HEADER + f"{index},a,1,0.1\n", name=f"n{index}-"), range(8)))
    assert read_stored_rows(project, "auction_id") == [(index,) for index in range(8)]


@pytest.mark.parametrize("name", ["pcvr", "item_price"])
def test_empty_value_column_is_rejected(project, ingest, name):
    with pytest.raises(BidwrightError, match=f"row 2, column '{name}'.*empty.*leave the whole column out"):
        ingest(f"auction_id,ad_id,bid,pctr,{name}\n1,a,1,0.1,\n1,b,2,0.1,\n")
    ingest("auction_id,ad_id,bid,pctr,keyword_bid,slot\n1,a,1,0.1,,\n")
    assert read_stored_rows(project, "ad_id") == [("a",)]


@pytest.mark.parametrize(
    ("names", "is_rejected"),
    [
        (["2026-03-01.csv", "2026-03-02.csv"], True),
        (["dt=20260303/a.csv", "dt=20260304/a.csv"], True),
        (["2026/03/01/a.csv", "2026/03/02/a.csv"], True),
        (["exported-2026-03-03-a.csv", "exported-2026-03-03-b.csv", "late.csv"], False),
        (["x2026-03-02/at-2026-03-03.csv", "x2026-03-02/at-2026-03-04.csv"], False),
        (["day=2026-03-01/a.csv", "day=2026-03-02/a.csv"], False),
    ],
)
def test_undated_files_named_for_several_days_are_rejected(project, tmp_path, names, is_rejected):
    paths = [tmp_path / "in" / name for name in names]
    for index, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{HEADER}{index},a,1,0.1\n")
    if is_rejected:
        with pytest.raises(BidwrightError, match="named for different days"):
            project.ingest("auctions", *paths, day=MONDAY)
        assert not project.store.list_days("auctions")
        for path in paths:
            path.write_text(f"day,{HEADER}{MONDAY},{paths.index(path)},a,1,0.1\n")
    project.ingest("auctions", *paths, day=MONDAY)
    days = project.store.list_nonempty_days("auctions")
    assert sum(get_auctions_metadata(project, day).row_count for day in days) == len(paths)


@pytest.mark.parametrize("column", ["keyword_bid", "market_price"])
@pytest.mark.parametrize("is_stored_first", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_column_in_only_some_files_of_day_is_rejected(ingest, column, is_stored_first, order):
    texts = [HEADER + "1,a,2,0.1\n", f"auction_id,ad_id,bid,pctr,{column}\n2,a,1,0.1,3\n"][::order]
    if is_stored_first:
        ingest(texts.pop(), name="first")
    with pytest.raises(BidwrightError, match=f"The column {column} is in .* but not in"):
        ingest(*texts)
    assert ingest(texts[0], replace=True)[0].state == "done"
