"""Random ingest requests, with tiny block sizes, against an oracle written with dicts."""

import csv
import random
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal, InvalidOperation

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest import external_sort
from bidwright.storage.ingest.auctions import buffer
from bidwright.storage.ingest.commit import run_ingest
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.storage.ingest.request import IngestRequest
from bidwright.storage.readers import csv as csv_reader
from bidwright.storage.readers import parquet
from bidwright.storage.schemas.auctions import AUCTIONS
from bidwright.storage.store import auction_format
from bidwright.tasks.ingest.files import require_files
from tests.support.ingest import read_store_files
from tests.support.projects import MONDAY, create_project

DAYS = [MONDAY + timedelta(offset) for offset in range(3)]
SIZE_OPTIONS = [
    (auction_format, "PARTITION_ROWS", [5, 40, 1000]),
    (auction_format, "ROW_GROUP_ROWS", [3, 1000]),
    (external_sort, "BLOCK_ROWS", [6, 20, 1000]),
    (external_sort, "SAMPLE_INTERVAL", [1, 3, 256]),
    (external_sort, "MAX_SLICES_PER_BLOCK", [2, 100]),
    (external_sort, "_PROBE_ROWS", [2, 4, 256]),
    (buffer, "MAX_ARROW_LOOKUP_VALUES", [2, 1000]),
    (csv_reader, "CHUNK_BYTES", [700, 1 << 16]),
    (csv_reader, "BATCH_ROWS", [1, 1000]),
    (parquet, "BATCH_ROWS", [4, 1000]),
    (parquet, "_MAX_BATCH_ROWS", [8, 1000]),
]
ID_GENERATORS = {
    "small": lambda rng: str(rng.randrange(60)),
    "padded": lambda rng: f"{rng.randrange(60):03}",
    "negative": lambda rng: str(-rng.randrange(1, 1 << rng.choice([5, 40, 50]))),
    "long": lambda rng: str(2**63 - rng.randrange(-20, 20)),
    "odd numbers": lambda rng: rng.choice(["+7", "7.0", "7.", ".5", "-0", "12e3", "123e4567"]),
    "text": lambda rng: rng.choice(["a", "é", "日本", "😀", "a,b", 'q"', "0x1"]) + str(rng.randrange(9)),
}
ADS = ["7", "007", "10", "a", "B", "ü", "1234567890123456789", "NA", "x y"]
ALL_OR_NONE_COLUMNS = ("pcvr", "item_price")
NULLABLE_COLUMNS = (
    "campaign_id",
    "keyword",
    "keyword_bid",
    "market_price",
    "slot",
    "paid",
    "clicked",
    "sale",
    "bucket",
)


class RejectedError(Exception):
    pass


def draw_amount(rng):
    amount = rng.randrange(rng.choice([3, 250, 70_000])) / 100
    return amount if rng.random() < 0.9 else rng.choice([-0.0, 0.125, 2**32 / 100, 1e14, 5e-324, 0.1 + 0.2])


def draw_rows(rng):
    generators = [ID_GENERATORS[name] for name in rng.sample(sorted(ID_GENERATORS), rng.randint(1, 3))]
    fixed_columns = ["day"] if rng.random() < 0.5 else rng.choice([["timestamp"], ["timestamp", "day"]])
    fixed_columns += [
        "auction_id",
        "ad_id",
        "bid",
        "pctr",
        *(name for name in ALL_OR_NONE_COLUMNS if rng.random() < 0.5),
    ]
    rows = {}
    for _ in range(rng.choice([2, 20, 60])):
        day, auction = (
            rng.choice(DAYS[: rng.randint(1, 3)]),
            rng.choices(generators, [20, 1, 1][: len(generators)])[0](rng),
        )
        for ad in rng.sample(ADS, rng.randint(1, 5)):
            optional = {
                "campaign_id": f"c{ADS.index(ad) % 3}",
                "keyword": rng.choice(ADS),
                "bucket": rng.choice("AB"),
                "slot": float(rng.randrange(4)),
                "clicked": rng.random() < 0.3,
            }
            rows[day, auction, ad] = {
                "day": day,
                "timestamp": datetime.combine(day, time(second=rng.randrange(9)), UTC),
                "auction_id": auction,
                "ad_id": ad,
                "bid": draw_amount(rng),
                "pctr": rng.choice([0.0, 0.01, 1.0, rng.random()]),
                "pcvr": rng.randrange(101) / 100,
                "item_price": draw_amount(rng),
            } | {
                name: optional.get(name, draw_amount(rng)) if rng.random() < 0.8 else None for name in NULLABLE_COLUMNS
            }
    return list(rows.values()), fixed_columns


def draw_file_rows(rng, rows, columns):
    file_rows = [dict(row) for row in rng.sample(rows, rng.randint(1, max(len(rows) // rng.choice([1, 3, 20]), 1)))]
    if rng.random() < 0.02:
        file_rows[0] = file_rows[0] | rng.choice([{"bid": 9e14, "pctr": 1.0}, {"campaign_id": "other"}])
    for row in rng.choices(file_rows, k=rng.randrange(3)):
        has_score = row["bid"] * row["pctr"] > 0
        file_rows.append(row | {"bid": 0.0} if has_score else row)
    if rng.random() < 0.5:
        file_rows.sort(key=lambda row: (len(row["auction_id"]), row["auction_id"]))
    return [{name: row[name] for name in columns} for row in file_rows]


def write_file(rng, path, rows):
    if path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, rows[0], lineterminator=rng.choice(["\n", "\r\n", "\r"]))
            writer.writeheader()
            writer.writerows(rows)
        return
    table = pa.Table.from_pylist(rows)
    ids = [row["auction_id"] for row in rows]
    if all(text.isdecimal() and str(int(text)) == text for text in ids):
        table = table.drop_columns("auction_id").append_column("auction_id", pa.array(map(int, ids), pa.uint64()))
    pq.write_table(table, path, row_group_size=rng.choice([3, 11, 1000]))


def apply_request(stored_rows, files, mode):
    """Return the (file, day, row) entries that are stored afterwards. Within a file, the higher score wins."""
    new_rows = []
    for name, rows in files.items():
        best = {}
        for row in sorted(rows, key=lambda row: row["bid"] * row["pctr"]):
            day = row.get("day") or row["timestamp"].date()
            best[day, row["auction_id"], row["ad_id"]] = (name, day, row)
        new_rows += best.values()
    days = {day for _, day, _ in new_rows}
    dropped = {"add": (), "replace": days, "replace_by_source": files}[mode]
    return [item for item in stored_rows if item[0] not in dropped and item[1] not in dropped] + new_rows


def compute_expected_rows(rows):
    campaigns, unique = {}, {}
    for row in rows:
        if (campaign := row.get("campaign_id")) and campaigns.setdefault(row["ad_id"], campaign) != campaign:
            raise RejectedError
    for row in rows:
        full = fill_defaults(row | {"campaign_id": campaigns.get(row["ad_id"])})
        if unique.setdefault((row["auction_id"], row["ad_id"]), full) != full:
            raise RejectedError
    times = {}
    for (auction, _), row in unique.items():
        times.setdefault(auction, []).append(row.get("timestamp", 0))
    try:
        value = {auction: min(Decimal(auction), Decimal("1e309")) for auction in times}
    except InvalidOperation:
        value = dict.fromkeys(times, 0)
    return [unique[key] for key in sorted(unique, key=lambda key: (min(times[key[0]]), value[key[0]], key))]


def fill_defaults(row):
    known = {name: value for name, value in row.items() if value is not None and name != "day"}
    return {"keyword_bid": row["bid"], "market_price": 0.0} | known | {"auction_id": str(row["auction_id"])}


def check_day(store, day, expected):
    manifest = store.find_manifest("auctions", day)
    if not expected:
        assert manifest is None
        return
    partitions = [table.to_pylist() for table in auction_format.iter_decoded_partitions(store, manifest)]
    assert [fill_defaults(row) for partition in partitions for row in partition] == expected
    metadata = AuctionsMetadata.from_manifest(manifest)
    assert "-0.0" not in repr(partitions)
    assert {*metadata.columns} <= {name for row in expected for name in row}
    auctions = len({row["auction_id"] for row in expected})
    assert (metadata.row_count, metadata.auction_count) == (len(expected), auctions)
    assert metadata.ad_count == len({row["ad_id"] for row in expected})
    groups = [
        group
        for partition in manifest.tables["partitions"]
        for group in store.iter_row_groups(partition, ["ad_id", "auction_id"])
    ]
    for group in groups:
        ids = group["auction_id"].to_pylist()
        is_auction_start = [ad < 0 for ad in group["ad_id"].to_pylist()]
        assert is_auction_start == [one != other for one, other in zip(ids, [None, *ids], strict=False)]
    assert sum(len(group["auction_id"].unique()) for group in groups) == auctions


@pytest.mark.parametrize("seed", range(25))
def test_ingest_matches_oracle_on_random_requests(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    for module, name, sizes in SIZE_OPTIONS:
        monkeypatch.setattr(module, name, rng.choice(sizes))
    project, stored_rows = create_project(tmp_path), []
    rows, fixed_columns = draw_rows(rng)
    fixed_columns += [name for name in sorted(buffer.DEFAULTED_COLUMNS) if rng.random() < 0.5]
    optional_columns = [name for name in NULLABLE_COLUMNS if name not in buffer.DEFAULTED_COLUMNS]
    layouts = [fixed_columns + rng.sample(optional_columns, rng.randrange(8)) for _ in range(2)]
    layout_by_auction = {row["auction_id"]: rng.randrange(2) for row in rows}
    rows_by_layout = [
        [row for row in rows if layout_by_auction[row["auction_id"]] == layout_index] for layout_index in (0, 1)
    ]
    names = [str(tmp_path / f"{number}.{rng.choice(['csv', 'parquet'])}") for number in range(8)]
    for _ in range(4):
        files, mode = {}, rng.choice(["add", "add", "replace", "replace_by_source", "replace_by_source"])
        for name in rng.sample(names, rng.choice([1, 1, 2, 8])):
            layout_index = rng.choice([layout_index for layout_index in (0, 1) if rows_by_layout[layout_index]])
            files[name] = draw_file_rows(rng, rows_by_layout[layout_index], layouts[layout_index])
            write_file(rng, tmp_path / name, files[name])
        previous_days = frozenset(day for name, day, _ in stored_rows if name in files and mode == "replace_by_source")
        request = IngestRequest(
            AUCTIONS,
            require_files([*files]),
            None,
            mode == "replace",
            mode == "replace_by_source",
            previous_days,
            force=True,
        )
        updated_rows = apply_request(stored_rows, files, mode)
        try:
            expected = {
                day: compute_expected_rows([row for _, row_day, row in updated_rows if row_day == day]) for day in DAYS
            }
        except RejectedError:
            before = read_store_files(project)
            with pytest.raises(InvalidInputError, match=r"another value|one campaign a day"):
                run_ingest(request, project.settings)
            assert read_store_files(project) == before
            continue
        run_ingest(request, project.settings)
        # The store keeps an ad's campaign for the day, so all its rows now give it.
        campaigns = {(day, row["ad_id"]): row.get("campaign_id") for day in DAYS for row in expected[day]}
        stored_rows = [
            (name, day, row | {"campaign_id": campaigns[day, row["ad_id"]]}) for name, day, row in updated_rows
        ]
        for day in DAYS:
            check_day(project.store, day, expected[day])
        if mode != "replace_by_source":
            assert not any(day.is_changed for day in run_ingest(request, project.settings))
