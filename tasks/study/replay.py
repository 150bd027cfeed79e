"""Joint replay of several of the study's bid policies in one scan, with totals by block of time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from bidwright.analyses.kernels import Floats, Ints
from bidwright.analyses.replay import auction
from bidwright.analyses.replay.auction import KEYWORD_BIDS, MEASURES, Auctions
from bidwright.analyses.study.baselines import KeywordValueModel, sum_by_ad_and_keyword
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.batches import ReplayBatch, list_batches
from bidwright.tasks.replay.partitions import get_constant_column
from bidwright.tasks.replay.window import Window

# What an ad's rate multiplies to give its bid: the row's predicted click value, 1, or the keyword's mean value.
Valuation = Literal["impression", "flat"] | KeywordValueModel


class BidPolicy(NamedTuple):
    """One rate for each ad of the training window, and the value that the rates multiply."""

    rates: Floats
    valuation: Valuation = "impression"


class StudyPeriod:
    """Replays the days of `window` under policies that were fitted on `training_window`.

    Attributes:
        block_starts: The first row of each block of time, shape (block_count,).
        training_ad_index: The index in `training_window` of each ad of `window`, or -1 for a new ad.
    """

    def __init__(self, context: StageContext, window: Window, training_window: Window, block_count: int) -> None:
        self.context, self.window, self.batches = context, window, list_batches(context, window)
        row_count = sum(partition.row_count for batch in self.batches for partition in batch.partitions)
        self.block_starts = np.arange(block_count) * row_count // block_count
        self.training_ad_index = _find_indices(window.ad_ids, training_window.ad_ids, default=-1)
        keywords = pc.unique(pa.chunked_array(map(self._read_keywords, training_window.logs), pa.string())).sort()
        unknown_index = len(keywords)  # for a new keyword, and (as each map's last entry) for an empty cell
        self._pair_shape = len(training_window.ad_ids), len(keywords) + 1
        day_keyword_maps = [
            np.append(_find_indices(self._read_keywords(log), keywords, unknown_index), unknown_index)
            for log in window.logs
        ]
        # For each batch, maps from its day's ad and keyword indices to those of the training window.
        self._ad_maps = self._select_batch_ads(self.training_ad_index.clip(0))
        self._keyword_maps = [day_keyword_maps[batch.day_index] for batch in self.batches]

    def replay_policies(self, label: str, policies: Sequence[BidPolicy], cohort_index: Ints | None = None) -> Floats:
        """Replay all `policies` in one scan, since reading costs more than replaying. New ads use keyword bids.

        Args:
            label: The name of the progress events.
            cohort_index: The cohort of each ad of the window. By default each ad is its own cohort.

        Returns:
            Totals of shape (policy_count, block_count, cohort_count, measure_count).
        """
        ad_index = self.training_ad_index
        cohort_index = (np.arange(len(ad_index)) if cohort_index is None else cohort_index).astype(np.int32)
        cohort_count = int(cohort_index.max()) + 1
        rates = np.array([np.where(ad_index >= 0, policy.rates[ad_index], KEYWORD_BIDS) for policy in policies])
        replay_batch = partial(
            _replay_policies,
            valuations=[policy.valuation for policy in policies],
            max_bid_ratio=self.context.settings.bids.max_bid_ratio,
            block_starts=self.block_starts,
            cohort_count=cohort_count,
        )
        arguments = self._ad_maps, self._keyword_maps, *map(self._select_batch_ads, (rates, cohort_index))
        totals = np.zeros((len(policies), len(self.block_starts), cohort_count, len(MEASURES)))
        for totals_by_block in self.context.map_items(label, replay_batch, self.batches, *arguments):
            for block_index, block_totals in totals_by_block.items():
                totals[:, block_index] += block_totals
        return totals

    def sum_keywords(self) -> sparse.csr_array:
        """Return `sum_by_ad_and_keyword` over the whole period, indexed as in the training window."""
        sum_batch = partial(_sum_keywords, shape=self._pair_shape)
        sums = self.context.map_items("Valuing keywords", sum_batch, self.batches, self._ad_maps, self._keyword_maps)
        return sum(sums, sparse.csr_array(self._pair_shape, dtype=complex))

    def _select_batch_ads(self, values: NDArray[Any]) -> list[NDArray[Any]]:
        """Return for each batch the `values` of its day's ads. The last axis is the window's ads."""
        day_values = [values.take(indices, axis=-1) for indices in self.window.ad_indices]
        return [day_values[batch.day_index] for batch in self.batches]

    def _read_keywords(self, log: Manifest) -> pa.Array:
        if "keyword" not in log.tables:
            return pa.array([], pa.string())
        return self.context.store.read_table(log, "keyword")["keyword"].combine_chunks()


def _find_indices(values: pa.Array, value_set: pa.Array, default: int) -> Ints:
    return pc.fill_null(pc.index_in(values, value_set), default).to_numpy()


def _iter_auctions_with_keywords(
    batch: ReplayBatch, keyword_map: Ints, *, read_keywords: bool
) -> Iterator[tuple[Auctions, Ints]]:
    """Yield each row group with its rows' keyword indices, which are `keyword_map[-1]` if empty or not read."""
    for auctions, table in batch.iter_auctions(["keyword"] if read_keywords else []):
        if "keyword" in table.column_names:
            yield auctions, keyword_map[pc.fill_null(table["keyword"], -1).to_numpy()]
        else:
            yield auctions, np.broadcast_to(keyword_map[-1], len(table))


def _sum_keywords(batch: ReplayBatch, ad_map: Ints, keyword_map: Ints, shape: tuple[int, int]) -> sparse.csr_array:
    sums = sparse.csr_array(shape, dtype=complex)
    for auctions, keyword_index in _iter_auctions_with_keywords(batch, keyword_map, read_keywords=True):
        sums += sum_by_ad_and_keyword(auctions, ad_map[auctions.ad_index], keyword_index, shape)
    return sums


def _replay_policies(
    batch: ReplayBatch,
    ad_map: Ints,
    keyword_map: Ints,
    rates: Floats,
    cohort_index: Ints,
    valuations: list[Valuation],
    max_bid_ratio: float,
    block_starts: Ints,
    cohort_count: int,
) -> dict[int, Floats]:
    """Return totals of shape (policy_count, cohort_count, measure_count) for each block that `batch` overlaps."""
    totals: dict[int, Floats] = defaultdict(partial(np.zeros, (len(valuations), cohort_count, len(MEASURES))))
    first_row = batch.first_row
    read_keywords = any(isinstance(valuation, KeywordValueModel) for valuation in valuations)
    for auctions, keyword_index in _iter_auctions_with_keywords(batch, keyword_map, read_keywords=read_keywords):
        auctions_by_cohort = auctions.with_columns(ad_index=cohort_index.take(auctions.ad_index))
        first_auctions = np.searchsorted(auctions.starts[:-1], block_starts - first_row).tolist()
        blocks = [
            (totals[block_index], slice(start, end))
            for block_index, (start, end) in enumerate(pairwise([*first_auctions, len(auctions.starts) - 1]))
            if start < end
        ]
        for policy_index, valuation in enumerate(valuations):
            valued_auctions = _apply_valuation(auctions, valuation, ad_map, keyword_index)
            bids = auction.compute_bids(valued_auctions, rates[policy_index], max_bid_ratio)
            ranking = batch.rank_candidates(auctions_by_cohort, bids)
            for block_totals, auction_slice in blocks:
                replace(ranking, top_rows=ranking.top_rows[auction_slice]).add_totals(block_totals[policy_index])
        first_row += len(auctions.ad_index)
    return dict(totals)


def _apply_valuation(auctions: Auctions, valuation: Valuation, ad_map: Ints, keyword_index: Ints) -> Auctions:
    """Return `auctions` with `pcvr * item_price` equal to the click value under `valuation`."""
    if valuation == "impression":
        return auctions
    click_value = ones = get_constant_column(1.0, len(auctions.ad_index))
    if isinstance(valuation, KeywordValueModel):
        click_value = valuation.predict_values(ad_map.take(auctions.ad_index), keyword_index)
    return auctions.with_columns(pcvr=ones, item_price=click_value)
