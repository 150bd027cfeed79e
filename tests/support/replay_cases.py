"""Small auction logs, random and hand-written, for the tests of curves and replays."""

import random
import tempfile
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import strategies as st

from bidwright.analyses.replay import thresholds
from bidwright.storage.ingest import external_sort
from bidwright.storage.store import auction_format
from bidwright.tasks.curves import daily, increments
from tests.support.projects import MONDAY, create_project

STRICT_TOLERANCE = {"rel": 1e-9, "abs": 0}
COLLATION_AD_IDS = ["10", "9", "007", "7", "B", "a", "é", "z", "zz", "zzz", "zzzz", "zzzzz"]
ALL_AD_IDS = [*COLLATION_AD_IDS, *(f"extra{index}" for index in range(25))]  # more than two SIMD vectors

CSV_HEADER = "auction_id,ad_id,bid,pctr,market_price\n"
OLD_AD_ROW, NEW_AD_ROW = "1,old,1,0.5,0.25\n", "2,new,1,0.5,0.125\n"


class ReplayCase(NamedTuple):
    """One day's rows and settings. Prices are multiples of `price_scale`."""

    rows: list[dict]
    slots: list[float]
    reserve: float
    max_bid_ratio: float
    price_scale: float
    rng: random.Random


@st.composite
def generate_replay_cases(draw):
    """Draw a ReplayCase. Its round values produce ties, and thresholds that lie exactly on grid points."""
    rng = random.Random(draw(st.integers(0, 2**32)))
    scale = draw(st.sampled_from([1.0, 1.0, 1e-9, 2.0**40]))
    round_probability = draw(st.sampled_from([0.0, 0.7, 1.0]))

    def sample_value(*round_values):
        is_round = rng.random() < round_probability
        return rng.choice(round_values) if is_round else rng.uniform(0, max(round_values))

    optional_columns = draw(st.sets(st.sampled_from(["pcvr", "item_price", "keyword_bid", "market_price"])))
    ad_count = draw(st.integers(1, len(COLLATION_AD_IDS)) | st.sampled_from([17, len(ALL_AD_IDS)]))
    # Factors that are 2**16 apart collide in the buckets of the increment hash table.
    pcvr_factors = draw(st.sampled_from([[1.0], [1.0], [1.0, 2.0**-16, 2.0**-32]]))
    rows = []
    for auction_id in range(draw(st.integers(1, 12 if ad_count <= len(COLLATION_AD_IDS) else 3))):
        for ad_id in rng.sample(ALL_AD_IDS[:ad_count], rng.randint(1, ad_count)):
            optional_values = {
                "pcvr": rng.choice(pcvr_factors) * sample_value(0.0, 0.1, 0.25, 0.5, 1.0),
                "item_price": sample_value(0.0, 1.0, 4.0, 10.0, 30.0),
                "keyword_bid": scale * sample_value(0.0, 0.5, 1.0, 2.0),
                "market_price": scale * sample_value(0.0, 0.0, 0.125, 0.25),
            }
            row = {
                "auction_id": auction_id,
                "ad_id": ad_id,
                "campaign_id": f"c{ALL_AD_IDS.index(ad_id) % 3}",
                "bid": scale * sample_value(0.0, 0.3, 0.5, 1.0, 2.0),
                "pctr": sample_value(0.0, 0.1, 0.25, 0.5, 1.0),
            }
            rows.append(row | {name: optional_values[name] for name in sorted(optional_columns)})
    slots = draw(st.sampled_from([[1.0], [1.0, 0.5], [1.0, 0.7, 0.5], [0.5] * 4, [0.9**k for k in range(9)]]))
    reserve = scale * draw(st.sampled_from([0.0, 0.1, 0.5]))
    return ReplayCase(rows, slots, reserve, draw(st.sampled_from([0.5, 1.0, 2.0, 10.0])), scale, rng)


def _shrink_size_limits(patch, rng):
    patch.setattr(auction_format, "PARTITION_ROWS", rng.choice([1, 7, 1000]))
    patch.setattr(auction_format, "ROW_GROUP_ROWS", rng.choice([1, 5, 1000]))
    patch.setattr(external_sort, "BLOCK_ROWS", rng.choice([4, 1000]))
    patch.setattr(external_sort, "SAMPLE_INTERVAL", 2)
    patch.setattr(daily, "ROWS_PER_AD", 1)
    patch.setattr(daily, "MIN_BATCH_ROWS", rng.choice([1, 20, 1000]))
    patch.setattr(daily, "BLOCKS_PER_OBJECT", rng.choice([3, 1000]))
    patch.setattr(daily, "MAX_BATCH_ADS", rng.choice([1, 5, 1000]))
    patch.setattr(daily, "MAX_HASH_TABLE_BLOCKS", rng.choice([1, 20, 1000]))
    patch.setattr(thresholds, "INCREMENTS_PER_CHUNK", rng.choice([1, 12, 1000]))
    patch.setattr(increments, "CELLS_PER_SHARD", rng.choice([10, 1000]))


@contextmanager
def open_case_project(case):
    """Yield a temporary project and its directory, with every size limit patched to a small random value.

    The case's rows are shuffled, and ingested from two overlapping files, one at a time.
    """
    with tempfile.TemporaryDirectory() as directory_name, pytest.MonkeyPatch.context() as patch:
        directory = Path(directory_name)
        _shrink_size_limits(patch, case.rng)
        auction_toml = f"[auction]\nslots={case.slots}\nreserve={case.reserve}\n"
        project = create_project(directory, f"{auction_toml}[bids]\nmax_bid_ratio={case.max_bid_ratio}")
        rows = case.rng.sample(case.rows, len(case.rows))
        split_index = case.rng.randint(0, len(rows) - 1)
        for index, file_rows in enumerate([rows[: split_index + 1], rows[split_index // 2 :]]):
            pq.write_table(pa.Table.from_pylist(file_rows), directory / f"{index}.parquet")
            project.ingest("auctions", directory / f"{index}.parquet", day=MONDAY)
        yield project, directory


def ingest_csv_days(project, directory, rows_by_offset, header=CSV_HEADER):
    """Ingest CSV rows as the auctions of each day, given as an offset from MONDAY."""
    for offset, rows in rows_by_offset.items():
        (path := directory / f"{offset}.csv").write_text(header + rows)
        project.ingest("auctions", path, day=MONDAY + timedelta(offset))
