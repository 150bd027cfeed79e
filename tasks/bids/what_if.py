"""The what-if: one day's auctions replayed in time order, with other take rates and with daily budgets."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.kernels import Floats, Ints, Mask
from bidwright.analyses.replay import auction
from bidwright.analyses.replay.auction import COST, GMV, KEYWORD_BIDS, LOGGED_BIDS, MEASURES, NO_ROW, Budgets, Ranking
from bidwright.storage.errors import InvalidInputError
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.readers import read_batches
from bidwright.storage.readers.files import InputFile
from bidwright.storage.schemas.goals import WHAT_IF_BIDS
from bidwright.storage.store.manifests import ObjectRef
from bidwright.tasks.bids.goals import GoalArrays, get_effective_goals
from bidwright.tasks.core.executors import ProgressEvent
from bidwright.tasks.core.formatting import format_names
from bidwright.tasks.core.stage import StageContext, to_table
from bidwright.tasks.replay.partitions import get_logged_column, iter_auctions
from bidwright.tasks.replay.window import Window

TakeRates = Mapping[str, float | None]


@dataclass(frozen=True)
class WhatIf:
    """The result of a what-if. `ads` has each ad's totals, and `budgets` a row per campaign with a budget."""

    ads: pa.Table
    budgets: pa.Table
    notes: list[str]

    @property
    def summary(self) -> str:
        """The totals over all ads, as one sentence."""
        totals = {name: pc.sum(self.ads[name]).as_py() for name in MEASURES}
        return (
            f"Total: {totals['impressions']:,} impressions, {totals['clicks']:,.3f} expected clicks, "
            f"cost {totals['cost']:,.2f}, GMV {totals['gmv']:,.2f}."
        )


class RankedPartition(NamedTuple):
    """One partition, with a ranking and a `clicked` column for each of its row groups."""

    partition: ObjectRef
    rankings: list[Ranking]
    clicked_columns: list[Mask | None]
    unbudgeted_totals: Floats
    exhaustion_rows: dict[int, int]  # by campaign index: a row of the auction that exhausted its budget


@dataclass
class WhatIfTotals:
    """Per-ad totals with and without budgets, each of shape (ad_count, measure_count)."""

    totals: Floats
    unbudgeted_totals: Floats
    logged_clicks: Ints  # on the rows that each ad won
    exhaustion_auctions: dict[int, dict[str, object]]  # by campaign index: `auction_id` and `timestamp`

    def add_totals(self, other: "WhatIfTotals") -> None:
        """Add the totals of another partition to these."""
        self.totals += other.totals
        self.unbudgeted_totals += other.unbudgeted_totals
        self.logged_clicks += other.logged_clicks
        self.exhaustion_auctions |= other.exhaustion_auctions


def read_take_rates(files: Sequence[InputFile]) -> TakeRates:
    """Read what-if files into take rates by ad id. An empty cell is None, which means keyword bids."""
    take_rates: dict[str, float | None] = {}
    # An explicit mapping makes the column required, although all of its cells may be empty.
    mapping = {"take_rate": "take_rate"}
    for file in files:
        for batch in read_batches(file, WHAT_IF_BIDS, mapping=mapping, timezone="UTC"):
            for row_number, row in zip(batch.row_numbers, batch.table.to_pylist(), strict=True):
                if take_rates.setdefault(row["ad_id"], row.get("take_rate")) != row.get("take_rate"):
                    raise InvalidInputError(
                        f"{file.name}, row {row_number}, column 'take_rate': ad {row['ad_id']!r} already has "
                        "another take rate above. Keep one of the two rows."
                    )
    if not take_rates:
        raise InvalidInputError(f"{files[0].name} has no rows. Add a row for each ad whose bids change.")
    return take_rates


def run_what_if(context: StageContext, take_rates: TakeRates) -> WhatIf:
    """Replay the context's day at `take_rates`. None means keyword bids, and an absent ad bids as logged."""
    window = Window.from_days(context.store, [context.day])
    goals, notes = get_effective_goals(context, window.ad_ids, window.campaign_ids), window.build_notes()
    ad_ids = window.ad_ids.to_pylist()
    logged_ids = set(ad_ids)
    # `bidwright show` prefixes an apostrophe to an id that a spreadsheet would parse as a formula.
    take_rates = {key if key in logged_ids else key.removeprefix("'"): rate for key, rate in take_rates.items()}
    if unknown_ids := sorted(take_rates.keys() - logged_ids):
        notes.append(
            f"{len(unknown_ids)} ad(s) with a take rate are in no auction that day: {format_names(unknown_ids)}."
        )
    requested_rates = [take_rates.get(ad_id, LOGGED_BIDS) for ad_id in ad_ids]
    rates = np.array([KEYWORD_BIDS if rate is None else rate for rate in requested_rates], float)
    budgets = Budgets.from_daily_budgets(goals.campaign_index, goals.campaigns.daily_budget)
    result = _replay_with_budgets(context, window.logs[0].tables["partitions"], rates, budgets)

    ads = {"ad_id": window.ad_ids, "campaign_id": window.campaign_ids}
    ads |= dict(zip(MEASURES, result.totals.T, strict=True))
    ads["impressions"] = ads["impressions"].astype(np.int64)
    has_clicks = window.has_column("clicked")
    ads["logged_clicks"] = result.logged_clicks if has_clicks else pa.nulls(len(ad_ids), pa.int64())
    budget_table = _build_budget_table(goals, budgets, result)
    if exhausted_count := len(budget_table) - budget_table["ran_out_auction"].null_count:
        notes.append(
            f"{exhausted_count:,} of {len(budget_table):,} budgets were exhausted, which lost "
            f"{pc.sum(budget_table['lost_gmv']).as_py():,.2f} of GMV. `--budgets` lists them."
        )
    return WhatIf(to_table(ads), budget_table, notes + goals.notes)


def _replay_with_budgets(
    context: StageContext, partitions: list[ObjectRef], take_rates: Floats, budgets: Budgets
) -> WhatIfTotals:
    """Rank the partitions on threads, apply the budgets sequentially in time order, then sum on threads."""
    auction_settings, ad_count = context.settings.get_auction_settings(), len(take_rates)
    has_budgets = np.isfinite(budgets.remaining).any()

    def sum_rankings(rankings: list[Ranking]) -> Floats:
        totals = np.zeros((ad_count, len(MEASURES)))
        for ranking in rankings:
            ranking.add_totals(totals)
        return totals

    def rank_partition(partition: ObjectRef) -> RankedPartition:
        rankings, clicked_columns = [], []
        for auctions, table in iter_auctions(context.store, [partition], ["clicked"]):
            bids = auction.compute_bids(auctions, take_rates, context.settings.bids.max_bid_ratio)
            rankings.append(auction.rank_candidates(auctions, bids, auction_settings))
            clicked_columns.append(get_logged_column(table, "clicked", False))
        return RankedPartition(partition, rankings, clicked_columns, sum_rankings(rankings), {})

    def apply_budgets(ranked: RankedPartition) -> RankedPartition:
        first_row = 0
        for ranking in ranked.rankings:
            first_auction = int(budgets.auction_count[0])
            ranking.apply_budgets(budgets)
            campaign_indices = np.flatnonzero(budgets.exhausted_at >= first_auction)
            rows = first_row + ranking.auctions.starts[budgets.exhausted_at[campaign_indices] - first_auction]
            ranked.exhaustion_rows.update(zip(campaign_indices.tolist(), rows.tolist(), strict=True))
            first_row += len(ranking.score)
        return ranked

    def sum_partition(ranked: RankedPartition) -> WhatIfTotals:
        logged_clicks, exhaustion_auctions = np.zeros(ad_count, np.int64), {}
        for ranking, is_clicked in zip(ranked.rankings, ranked.clicked_columns, strict=True):
            if is_clicked is not None:
                winner_rows = ranking.top_rows[:, :-1].ravel()
                clicked_rows = winner_rows[is_clicked[winner_rows] & (winner_rows != NO_ROW)]
                np.add.at(logged_clicks, ranking.auctions.ad_index[clicked_rows], 1)
        if ranked.exhaustion_rows:
            table = context.store.read_parquet(ranked.partition, ["auction_id", "timestamp"])
            rows = table.take(list(ranked.exhaustion_rows.values())).to_pylist()
            exhaustion_auctions = dict(zip(ranked.exhaustion_rows, rows, strict=True))
        totals = sum_rankings(ranked.rankings) if has_budgets else ranked.unbudgeted_totals
        return WhatIfTotals(totals, ranked.unbudgeted_totals, logged_clicks, exhaustion_auctions)

    ranked_partitions: Iterator[RankedPartition] = map_in_threads(rank_partition, partitions)
    if has_budgets:
        ranked_partitions = map(apply_budgets, ranked_partitions)
    totals, unbudgeted_totals = np.zeros((2, ad_count, len(MEASURES)))
    day_totals = WhatIfTotals(totals, unbudgeted_totals, np.zeros(ad_count, np.int64), {})
    for completed_count, partition_totals in enumerate(map_in_threads(sum_partition, ranked_partitions), 1):
        day_totals.add_totals(partition_totals)
        context.on_progress(ProgressEvent(f"Replaying {context.day}", completed_count, len(partitions)))
    return day_totals


def _build_budget_table(goals: GoalArrays, budgets: Budgets, result: WhatIfTotals) -> pa.Table:
    """Return a row per campaign with a budget. Losses are relative to the same bids with no budgets at all."""
    campaign_indices = np.flatnonzero(np.isfinite(goals.campaigns.daily_budget))
    cost, gmv, unbudgeted_cost, unbudgeted_gmv = (
        np.bincount(goals.campaign_index, totals[:, measure])[campaign_indices]
        for totals in (result.totals, result.unbudgeted_totals)
        for measure in (COST, GMV)
    )
    exhausted_at = budgets.exhausted_at[campaign_indices]
    is_exhausted = exhausted_at != NO_ROW
    rows = [result.exhaustion_auctions.get(index, {}) for index in campaign_indices.tolist()]
    return to_table(
        {
            "campaign_id": goals.campaign_ids.take(campaign_indices),
            "daily_budget": goals.campaigns.daily_budget[campaign_indices],
            "cost": cost,
            "gmv": gmv,
            "ran_out_auction": pa.array([str(row["auction_id"]) if row else None for row in rows], pa.string()),
            "ran_out_at": pa.array([row.get("timestamp") for row in rows], pa.timestamp("us", "UTC")),
            "ran_out_share": np.where(is_exhausted, exhausted_at / budgets.auction_count[0], np.nan),
            "lost_cost": np.where(is_exhausted, unbudgeted_cost - cost, 0.0),
            "lost_gmv": np.where(is_exhausted, unbudgeted_gmv - gmv, 0.0),
        }
    )
