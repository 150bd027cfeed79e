"""The `day_curves` stage: one day's curve increments and per-ad sums, reused by every window with that day."""

import math
from collections.abc import Iterator
from datetime import date
from functools import partial
from itertools import pairwise, product

import numpy as np
import pyarrow as pa

from bidwright.analyses.bidding.censoring import ACTIVITY_COLUMNS, record_activity
from bidwright.analyses.kernels import Floats, Ints
from bidwright.analyses.replay.auction import CANDIDATE_SUMS, MEASURES, Ranking, add_candidate_sums
from bidwright.analyses.replay.increments import IncrementHashTable
from bidwright.analyses.replay.thresholds import accumulate_increments
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.tasks.core.stage import Stage, StageContext, StageMetadata, StageOutput
from bidwright.tasks.curves.activity import build_activity_table, get_auction_times
from bidwright.tasks.curves.increments import (
    DAY_CURVES,
    PartialAggregate,
    Shard,
    build_aggregate_tables,
    concat_ad_ranges,
    concat_aggregates,
    split_into_shards,
    write_increments,
)
from bidwright.tasks.replay.batches import ReplayBatch, list_batches
from bidwright.tasks.replay.window import Window

# Each batch writes its own copy of every cell that it touches, so it needs many rows per ad.
ROWS_PER_AD = 1000
MIN_BATCH_ROWS = 1_000_000
MAX_BATCH_ADS = 60_000  # more ads are split into ranges: rereading the log costs less than more copies
MAX_HASH_TABLE_BLOCKS = 1_500_000  # 1 GB; a batch that needs more writes several aggregates
BLOCKS_PER_OBJECT = 25_000
MAX_UNMERGED_AGGREGATES = 2

AD_COLUMNS = (*CANDIDATE_SUMS, *(f"{prefix}_{name}" for prefix in ("logged", "base") for name in MEASURES))


def aggregate_batch(
    batch: ReplayBatch, ad_range: range, max_bid_ratio: float, has_keyword_bids: bool, campaign_index: Ints
) -> tuple[list[PartialAggregate], Floats, Floats]:
    """Replay `batch`, and write the curve increments of the ads in `ad_range`.

    Returns:
        The written aggregates; the sums of all ads, shape (ad_count, len(AD_COLUMNS)); and each campaign's activity.
        The last two are zero unless `ad_range` starts at 0, so that a batch with several ad ranges is counted once.
    """
    candidate_sums = np.zeros((batch.ad_count, len(CANDIDATE_SUMS)))
    logged_totals, base_totals = np.zeros((2, batch.ad_count, len(MEASURES)))
    activity, running_totals = np.zeros((campaign_index.max() + 1, len(ACTIVITY_COLUMNS))), np.zeros(2)

    def iter_rankings() -> Iterator[Ranking]:
        for auctions, table in batch.iter_auctions(["timestamp"] if ad_range.start == 0 else []):
            ranking = batch.rank_candidates(auctions, auctions.bid)
            if ad_range.start == 0:
                add_candidate_sums(auctions, candidate_sums)
                times = get_auction_times(auctions, table, batch.day)
                record_activity(auctions, times, campaign_index, activity, running_totals)
                ranking.add_totals(logged_totals)
                if has_keyword_bids:
                    batch.rank_candidates(auctions, auctions.keyword_bid).add_totals(base_totals)
            yield ranking

    def write_hash_table(hash_table: IncrementHashTable) -> PartialAggregate:
        chunks = hash_table.iter_increments(BLOCKS_PER_OBJECT)
        return concat_aggregates([write_increments(batch.store, batch.day, chunk) for chunk in chunks])

    row_count = sum(partition.row_count for partition in batch.partitions)
    block_count = min(MAX_HASH_TABLE_BLOCKS, row_count * len(batch.auction_settings.slots))
    hash_tables = accumulate_increments(iter_rankings(), max_bid_ratio, ad_range, block_count)
    aggregates = list(map(write_hash_table, hash_tables))  # a loop variable would keep two tables in memory
    ad_sums = [candidate_sums, logged_totals, base_totals if has_keyword_bids else logged_totals]
    return aggregates, np.column_stack(ad_sums), activity


def merge_shard(day: date, shard: Shard) -> PartialAggregate:
    """Sum the shard's aggregates, and write the result as one."""
    return write_increments(shard.store, day, shard.sum_aggregates())


def get_day_curves_inputs(context: StageContext) -> object:
    """Return the fingerprint inputs: the day's log, and the settings that affect a replay."""
    (log,) = Window.from_days(context.store, [context.day]).logs
    return [log.fingerprint, context.settings.get_auction_settings(), context.settings.bids.max_bid_ratio]


def compute_day_curves(context: StageContext) -> StageOutput:
    """Replay the day's log, with one task for each pair of a batch and an ad range."""
    store, day = context.store, context.day
    window = Window.from_days(store, [day])
    log_metadata = AuctionsMetadata.from_manifest(window.logs[0])
    ad_count = log_metadata.ad_count
    boundaries = np.linspace(0, ad_count, math.ceil(ad_count / MAX_BATCH_ADS) + 1, dtype=int).tolist()
    by_range: dict[range, list[PartialAggregate]] = {range(*bounds): [] for bounds in pairwise(boundaries)}
    pairs = product(list_batches(context, window, ROWS_PER_AD, MIN_BATCH_ROWS), by_range)
    batches, ad_ranges = zip(*pairs, strict=True)
    campaigns = window.campaign_ids.dictionary_encode()
    aggregate_range = partial(
        aggregate_batch,
        max_bid_ratio=context.settings.bids.max_bid_ratio,
        has_keyword_bids=window.has_column("keyword_bid"),
        campaign_index=campaigns.indices.to_numpy(),
    )
    results = context.map_items(f"Replaying {day}", aggregate_range, batches, ad_ranges)
    ad_sums, batch_activities = np.zeros((ad_count, len(AD_COLUMNS))), []
    for ad_range, (batch_aggregates, batch_sums, batch_activity) in zip(ad_ranges, results, strict=True):
        by_range[ad_range] += batch_aggregates
        ad_sums += batch_sums
        if ad_range.start == 0:
            batch_activities.append(batch_activity)

    aggregates = concat_ad_ranges(list(by_range.values()))
    if len(aggregates) > MAX_UNMERGED_AGGREGATES:
        shards = split_into_shards(store, aggregates)
        merged_shards = list(context.map_items(f"Merging {day}", partial(merge_shard, day), shards))
        store.delete_objects(object_ref for aggregate in aggregates for object_ref in aggregate.objects)
        aggregates = [concat_aggregates(merged_shards)]
    ads = pa.table(dict(zip(AD_COLUMNS, ad_sums.T, strict=True)))
    metadata = StageMetadata(summary=f"Replayed {log_metadata.row_count:,} rows.")
    activity = build_activity_table(day, campaigns, batch_activities, ads)
    return StageOutput({"ads": ads, "activity": activity, **build_aggregate_tables(aggregates)}, metadata)


DAY_CURVES_STAGE = Stage(DAY_CURVES, 4, get_day_curves_inputs, compute_day_curves)
