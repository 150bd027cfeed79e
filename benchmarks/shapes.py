"""One day of logs in each of several shapes, as time per row relative to the usual shape."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness import ResultRow, format_duration, measure_seconds
from benchmarks.logs import FIRST_DAY, format_settings, with_columns, write_logs
from bidwright import Project
from bidwright.analyses.replay.parameters import AuctionSettings
from bidwright.analyses.simulator.market import AUCTION_SETTINGS

ROW_COUNT, AD_COUNT = 10_000_000, 10_000
SPLIT_FILE_COUNT = 1000


def _hash_auction_ids(table: pa.Table) -> pa.Table:
    hashes = pa.array(table["auction_id"].to_numpy().astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15))
    return with_columns(table, auction_id=pc.binary_join_element_wise("req", hashes.cast(pa.string()), "-"))


def _merge_campaigns(table: pa.Table) -> pa.Table:
    is_merged = pc.less(table["ad_id"], "ad-005000")
    return with_columns(table, campaign_id=pc.if_else(is_merged, "big", table["campaign_id"]))


def _convert_to_yen(table: pa.Table) -> pa.Table:
    prices = {name: pc.round(pc.multiply(table[name], 150)) for name in ("bid", "item_price")}
    return with_columns(table, **prices)


def _shuffle_file(path: Path) -> None:
    table = pq.read_table(path)
    pq.write_table(table.take(np.random.default_rng(1).permutation(len(table))), path)


def _split_file(path: Path) -> None:
    table = pq.read_table(path)
    path.unlink()
    for index in range(SPLIT_FILE_COUNT):
        start, end = len(table) * index // SPLIT_FILE_COUNT, len(table) * (index + 1) // SPLIT_FILE_COUNT
        pq.write_table(table[start:end], path.with_name(f"part-{index:04d}.parquet"))


@dataclass(frozen=True)
class LogShape:
    """A variant of the usual log. `transform` maps each batch, and `rewrite_file` changes the written file."""

    name: str
    transform: Callable[[pa.Table], pa.Table] = lambda table: table
    rewrite_file: Callable[[Path], None] = lambda path: None
    depth: int = 10
    settings: AuctionSettings = AUCTION_SETTINGS


TEN_SLOTS = tuple(0.85**rank for rank in range(10))
SHAPES = (
    LogShape("The usual shape"),
    LogShape("Shuffled rows", rewrite_file=_shuffle_file),
    LogShape("Text auction ids, in no order", _hash_auction_ids),
    LogShape("200 candidates an auction", depth=200),
    LogShape("Ten slots", settings=AuctionSettings(slots=TEN_SLOTS, reserve=AUCTION_SETTINGS.reserve)),
    LogShape("One campaign with half of the ads", _merge_campaigns),
    LogShape("No campaign ids", lambda table: table.drop_columns("campaign_id")),
    LogShape("A thousand small files", rewrite_file=_split_file),
    LogShape("Prices in yen", _convert_to_yen, settings=AuctionSettings(slots=AUCTION_SETTINGS.slots, reserve=3)),
)


def measure_seconds_per_row(directory: Path, shape: LogShape, row_count: int = ROW_COUNT) -> np.ndarray:
    """Time ingest, curves and bids through Python, on a log of about `row_count` rows."""
    (log,) = write_logs(directory / "logs", 1, row_count // shape.depth, AD_COUNT, shape.depth, shape.transform)
    actual_row_count = pq.read_metadata(log).num_rows
    shape.rewrite_file(log)
    (directory / "bidwright.toml").write_text(format_settings(shape.settings))
    project = Project(directory / "bidwright.toml")
    seconds = [measure_seconds(lambda: project.ingest("auctions", directory / "logs"))]
    seconds += [measure_seconds(partial(project.run, FIRST_DAY, [stage])) for stage in ("curves", "bids")]
    shutil.rmtree(directory)
    return np.array(seconds) / actual_row_count


def run_benchmark(temp_directory: Path) -> Iterator[ResultRow]:
    """Time every shape, relative to the first."""
    measure_seconds_per_row(temp_directory / "warm-up", SHAPES[0], ROW_COUNT // 10)
    usual_seconds = None
    for shape in SHAPES:
        seconds = measure_seconds_per_row(temp_directory / "shape", shape)
        usual_seconds = seconds if usual_seconds is None else usual_seconds
        yield ResultRow(
            f"{shape.name}: ingest, curves, bids",
            ", ".join(map(format_duration, seconds)),
            ratio=", ".join(f"{ratio:.1f}x" for ratio in seconds / usual_seconds),
            target="at most 3x",
        )
