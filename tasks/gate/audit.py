"""The scan of one day's log that collects statistics for the gate's row-level checks."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import starmap
from operator import add

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.gate import agreement, calibration
from bidwright.analyses.gate.agreement import LoggedOutcomes
from bidwright.analyses.kernels import Floats, Ints
from bidwright.analyses.replay.auction import Auctions, Ranking
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.batches import ReplayBatch, list_batches
from bidwright.tasks.replay.partitions import get_logged_column
from bidwright.tasks.replay.window import Window

SAMPLE_ROW_COUNT = 20_000


@dataclass
class AuditTotals:
    """Statistics of some rows of a log. `+` combines those of consecutive rows.

    Attributes:
        winner_count: The number of rows that win in the log or in the replay.
        campaign_win_counts: Logged wins, shape (campaign_count,).
        slot_counts: Replayed winners, and the uncontested ones, shape (2, slot_count).
        samples: The ad index, keyword bid, pcvr and item price of evenly spaced rows, each shape (4, row_count).
    """

    winner_count: int
    mismatch_count: int
    campaign_win_counts: Ints
    slot_counts: Ints
    click_histogram: Floats
    samples: list[Floats]

    def __add__(self, other: "AuditTotals") -> "AuditTotals":
        return AuditTotals(**{name: value + getattr(other, name) for name, value in vars(self).items()})


def audit_day(context: StageContext, window: Window) -> AuditTotals:
    """Replay the logged bids of a one-day `window`. If too many winners differ, retry allowing for budgets."""
    (log,), settings, batches = window.logs, context.settings.gate, list_batches(context, window)
    audit_batch = partial(
        _audit_batch,
        campaign_index=pc.dictionary_encode(window.campaign_ids).indices.to_numpy(),
        price_tolerance=settings.price_tolerance,
        sample_stride=max(AuctionsMetadata.from_manifest(log).row_count // SAMPLE_ROW_COUNT, 1),
    )
    batch_totals = list(context.map_items(f"Checking {log.day}", audit_batch, batches))
    totals = reduce(add, batch_totals)
    if totals.mismatch_count <= settings.max_disagreement * totals.winner_count:
        return totals
    # The log does not record exhausted budgets, but such a campaign stops winning for the rest of the day.
    remaining_wins = [totals.campaign_win_counts - agreement.estimate_residual_wins(totals.campaign_win_counts)]
    for earlier_totals in batch_totals[:-1]:
        remaining_wins.append(remaining_wins[-1] - earlier_totals.campaign_win_counts)
    label = f"Checking {log.day}, allowing for budgets"
    return reduce(add, context.map_items(label, audit_batch, batches, remaining_wins))


def _audit_batch(
    batch: ReplayBatch,
    initial_remaining_wins: Ints | None = None,
    *,
    campaign_index: Ints,
    price_tolerance: float,
    sample_stride: int,
) -> AuditTotals:
    """Audit one batch, allowing for budgets if `initial_remaining_wins`, shape (campaign_count,), is given."""
    remaining_wins = None if initial_remaining_wins is None else initial_remaining_wins.copy()

    def audit_row_group(auctions: Auctions, table: pa.Table) -> AuditTotals:
        ranking = batch.rank_candidates(auctions, auctions.bid)
        slot, paid = get_logged_column(table, "slot", 0), get_logged_column(table, "paid", np.nan)
        outcomes = LoggedOutcomes(slot, paid, price_tolerance)
        is_compared = is_mismatch = is_winner = np.zeros(len(table), bool)
        if slot is not None or paid is not None:
            is_winner = outcomes.is_winner
            if remaining_wins is None:
                is_compared, is_mismatch = outcomes.find_mismatches(ranking)
            else:
                row_campaigns = campaign_index[auctions.ad_index]
                is_exhausted = agreement.mark_exhausted_rows(row_campaigns, is_winner, remaining_wins)
                is_compared, is_mismatch = outcomes.find_mismatches_with_budgets(ranking, is_exhausted)
        sampled_columns = auctions.ad_index, auctions.keyword_bid, auctions.pcvr, auctions.item_price
        return AuditTotals(
            int(np.count_nonzero(is_compared)),
            int(np.count_nonzero(is_mismatch)),
            np.bincount(campaign_index[auctions.ad_index[is_winner]], minlength=campaign_index.max() + 1),
            outcomes.count_uncontested(ranking),
            _count_clicks(ranking, slot, table),
            [np.array([column[::sample_stride] for column in sampled_columns])],
        )

    return reduce(add, starmap(audit_row_group, batch.iter_auctions(["slot", "paid", "clicked"])))


def _count_clicks(ranking: Ranking, slot: Ints | None, table: pa.Table) -> Floats:
    """Return the click histogram of the rows that were shown, according to `slot` or else to `ranking`."""
    is_clicked, slot_shares = get_logged_column(table, "clicked", False), np.array(ranking.settings.slots)
    if is_clicked is None:
        return np.zeros((3, calibration.BIN_COUNT))
    if slot is None:
        rows, rank, _ = ranking.get_winners()
    else:
        rows = np.flatnonzero((slot > 0) & (slot <= len(slot_shares)))
        rank = slot[rows].astype(int) - 1
    return calibration.build_click_histogram(ranking.auctions.pctr[rows], slot_shares[rank], is_clicked[rows])
