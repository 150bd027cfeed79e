"""Synthetic auction logs of any size, from the simulator."""

from collections.abc import Callable
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bidwright.analyses.replay import auction
from bidwright.analyses.replay.parameters import AuctionSettings
from bidwright.analyses.simulator.market import AUCTION_SETTINGS, Market

FIRST_DAY = date(2026, 3, 2)
MIN_ADS_PER_CAMPAIGN = 8
ROWS_PER_BATCH = 1_000_000
VALUE_COLUMNS = ("bid", "pctr", "pcvr", "item_price")


def format_settings(settings: AuctionSettings) -> str:
    """Return the `[auction]` section of a settings file."""
    return f"[auction]\nslots = {list(settings.slots)}\nreserve = {settings.reserve}\n"


SETTINGS_TOML = format_settings(AUCTION_SETTINGS)


def write_logs(
    directory: Path,
    day_count: int,
    auction_count: int,
    ad_count: int,
    depth: int = 10,
    transform: Callable[[pa.Table], pa.Table] = lambda table: table,
) -> list[Path]:
    """Write one Parquet file per day, of about `auction_count * depth` rows. `transform` maps each batch."""
    batch_count = max(auction_count * depth // ROWS_PER_BATCH, 1)
    ads_per_campaign = max(MIN_ADS_PER_CAMPAIGN, depth // 4)  # a category needs 2 * depth ads
    market = Market(
        campaign_count=ad_count // ads_per_campaign,
        ads_per_campaign=ads_per_campaign,
        auction_count=auction_count // batch_count,
        depth=depth,
    )
    ad_ids, keywords = pa.array(market.ad_ids), pa.array(market.keywords)
    campaign_ids = pa.array(market.campaign_ids[market.campaign_index])

    def generate_batch(day: date, batch_index: int) -> pa.Table:
        # A whole day may not fit in memory, so each batch is the traffic of the same weekday in another week.
        traffic = market.generate_traffic(day + timedelta(weeks=100 * batch_index))
        auctions = traffic.auctions
        first_id = batch_index * 2 * auction_count // batch_count
        columns = {
            "day": np.full(len(auctions.ad_index), np.datetime64(day)),
            "auction_id": first_id + np.repeat(np.arange(len(auctions.starts) - 1), np.diff(auctions.starts)),
            "keyword": keywords.take(traffic.keyword),
            "ad_id": ad_ids.take(auctions.ad_index),
            "campaign_id": campaign_ids.take(auctions.ad_index),
        }
        return transform(pa.table(columns | {name: getattr(auctions, name) for name in VALUE_COLUMNS}))

    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{FIRST_DAY + timedelta(offset)}.parquet" for offset in range(day_count)]
    for path in paths:
        day = date.fromisoformat(path.stem)
        first_batch = generate_batch(day, 0)
        with pq.ParquetWriter(path, first_batch.schema) as writer:
            for batch_index in range(batch_count):
                writer.write_table(generate_batch(day, batch_index) if batch_index else first_batch)
    return paths


def with_columns(table: pa.Table, **columns: object) -> pa.Table:
    """Return `table` with `columns` replaced or appended."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def with_outcomes(log: pa.Table) -> pa.Table:
    """Add the logged `slot`, `paid` and `clicked`, so that no check of the gate is skipped."""
    row_count, values = len(log), {name: log[name].to_numpy() for name in VALUE_COLUMNS}
    auctions = auction.Auctions.from_arrays(
        starts=np.flatnonzero(np.diff(log["auction_id"].to_numpy(), prepend=-1, append=-1)),
        ad_index=np.zeros(row_count, np.int32),
        keyword_bid=values["bid"],
        market_price=np.zeros(row_count),
        **values,
    )
    winners, ranks, prices = auction.rank_candidates(auctions, auctions.bid, AUCTION_SETTINGS).get_winners()
    slot, paid, clicked = np.zeros(row_count, np.int64), np.zeros(row_count), np.zeros(row_count, bool)
    slot[winners], paid[winners] = ranks + 1, prices / auctions.pctr[winners]
    click_rates = np.array(AUCTION_SETTINGS.slots)[ranks] * auctions.pctr[winners]
    clicked[winners] = np.random.default_rng(0).random(len(winners)) < click_rates
    return with_columns(log, slot=slot, paid=paid, clicked=clicked)
