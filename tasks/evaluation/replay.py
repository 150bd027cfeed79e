"""One scan of the evaluated day: a replay of keyword bids and of the plan."""

from dataclasses import replace
from functools import partial

import numpy as np

from bidwright.analyses.evaluation.comparison import BLOCKS_PER_DAY
from bidwright.analyses.kernels import Floats, Ints
from bidwright.analyses.replay import auction
from bidwright.analyses.replay.auction import Budgets
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.tasks.bids.goals import GoalArrays
from bidwright.tasks.calibration.model import Calibration
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.batches import ReplayBatch, list_batches
from bidwright.tasks.replay.window import Window

STRATEGIES = ("keyword", "plan")


def replay_strategies(
    context: StageContext,
    window: Window,
    take_rates: Floats,
    max_bid_ratio: float,
    goals: GoalArrays,
    calibration: Calibration | None,
) -> tuple[Floats, Floats]:
    """Replay STRATEGIES on a one-day `window`, within the daily budgets. The plan bids `take_rates`.

    `calibration`, which must have the ads of `window`, values the winners of both.

    Returns:
        Totals by strategy and block, shape (2, BLOCKS_PER_DAY, column_count); and by strategy and ad, shape
        (2, ad_count, column_count).
    """
    (log,), daily_budget, batches = window.logs, goals.campaigns.daily_budget, list_batches(context, window)
    if np.isfinite(daily_budget).any():  # budgets are spent in time order, so the replay is sequential
        batches = [replace(batches[0], partitions=log.tables["partitions"])]
    if calibration:
        batches = calibration.calibrate_batches(context, window, batches)
        # The auction charges uncalibrated cost, so each budget is converted at its ads' mean factor.
        click_factors = np.bincount(goals.campaign_index, calibration.ads["click_factor"].to_numpy())
        daily_budget = daily_budget * np.bincount(goals.campaign_index) / click_factors
    replay_batch = partial(
        _evaluate_batch,
        take_rates=take_rates.take(window.ad_indices[0]),
        max_bid_ratio=max_bid_ratio,
        campaign_index=goals.campaign_index,
        daily_budget=daily_budget,
        day_row_count=AuctionsMetadata.from_manifest(log).row_count,
    )
    results = context.map_items(f"Evaluating on {log.day}", replay_batch, batches)
    block_totals, ad_totals = (np.sum(totals, axis=0) for totals in zip(*results, strict=True))
    return block_totals, ad_totals


def _evaluate_batch(
    batch: ReplayBatch,
    take_rates: Floats,
    max_bid_ratio: float,
    campaign_index: Ints,
    daily_budget: Floats,
    day_row_count: int,
) -> tuple[Floats, Floats]:
    block_totals = np.zeros((len(STRATEGIES), BLOCKS_PER_DAY, batch.column_count))
    ad_totals = np.zeros((len(STRATEGIES), batch.ad_count, batch.column_count))
    budgets = [Budgets.from_daily_budgets(campaign_index, daily_budget) for _ in STRATEGIES]
    first_row = batch.first_row
    for auctions, table, features in batch.iter_with_features():
        auction_blocks = (first_row + auctions.starts[:-1]) * BLOCKS_PER_DAY // day_row_count
        block_index = np.repeat(auction_blocks.astype(np.int32), np.diff(auctions.starts))
        block_index.flags.writeable = False  # as `ad_index` is, so that both use one compiled kernel
        strategy_bids = auctions.keyword_bid, auction.compute_bids(auctions, take_rates, max_bid_ratio)
        for strategy, (bids, strategy_budgets) in enumerate(zip(strategy_bids, budgets, strict=True)):
            ranking = batch.rank_candidates(auctions, bids)
            if np.isfinite(daily_budget).any():
                ranking.apply_budgets(strategy_budgets)
            batch.add_totals(ranking, features, block_index, block_totals[strategy])
            batch.add_totals(ranking, features, auctions.ad_index, ad_totals[strategy])
        first_row += len(table)
    return block_totals, ad_totals
