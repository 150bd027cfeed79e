"""The batches of every replay, and the joint replay, in which all ads change their bids together."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from bidwright.analyses.bidding.equilibrium.state import ReplaySolver, Result
from bidwright.analyses.calibration.features import PARTS, Features
from bidwright.analyses.calibration.valuation import CALIBRATED_COLUMN_COUNT, Valuation
from bidwright.analyses.gate.profile import OutlierLimits, replace_outliers
from bidwright.analyses.kernels import Floats, Ints
from bidwright.analyses.replay import auction
from bidwright.analyses.replay.auction import MEASURES
from bidwright.analyses.replay.parameters import AuctionSettings
from bidwright.storage.ingest.metadata import AuctionsMetadata
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.store.manifests import ObjectRef, Store
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay import partitions
from bidwright.tasks.replay.window import Window

# A batch returns one row of totals per ad, which should be small compared with the rows that it reads.
ROWS_PER_AD = 100
MIN_BATCH_ROWS = 4_000_000
MAX_CONCURRENT_SOLVERS = 8  # each uses nearly 1 kB per ad


@dataclass(frozen=True)
class ReplayBatch:
    """Consecutive partitions of one day's log: the unit of work of every replay.

    Attributes:
        day_index: The index of `day` in the window's logs.
        first_row: The number of rows of the window that precede the batch.
        ad_count: The number of ads in the day's log.
        outliers: The limits above which a column's values are replaced, so that they cannot steer a plan.
        value_scale: The factor on `pcvr` that brings the day to the forecast value level.
        valuation, features: The calibration that values the winners, and each partition's features for it.
    """

    store: Store
    day: date
    day_index: int
    partitions: list[ObjectRef]
    first_row: int
    ad_count: int
    auction_settings: AuctionSettings
    outliers: dict[str, OutlierLimits]
    value_scale: float
    valuation: Valuation | None = None
    features: list[ObjectRef] = field(default_factory=list)

    @property
    def column_count(self) -> int:
        """The number of columns that `add_totals` writes, of which MEASURES are the first."""
        return CALIBRATED_COLUMN_COUNT if self.valuation else len(MEASURES)

    def iter_auctions(self, extra_columns: Sequence[str] = ()) -> Iterator[tuple[auction.Auctions, pa.Table]]:
        """Yield each row group as whole auctions, with a table of those `extra_columns` that were logged."""
        for auctions, table in partitions.iter_auctions(self.store, self.partitions, extra_columns):
            columns = {
                name: replace_outliers(auctions.ad_index, table[name].to_numpy(), limits)
                for name, limits in self.outliers.items()
            }
            if "bid" in columns and "keyword_bid" not in table.column_names:
                columns["keyword_bid"] = columns["bid"]
            if self.value_scale != 1:
                columns["pcvr"] = columns.get("pcvr", auctions.pcvr) * self.value_scale
            yield auctions.with_columns(**columns), table

    def iter_with_features(
        self, extra_columns: Sequence[str] = ()
    ) -> Iterator[tuple[auction.Auctions, pa.Table, Features]]:
        """Like `iter_auctions`, with the rows' features for `add_totals`. They are empty without a `valuation`."""
        objects, features = iter(self.features), np.empty((0, len(PARTS)), np.int8)
        for auctions, table in self.iter_auctions(extra_columns):
            if self.valuation and not len(features):
                features = np.frombuffer(self.store.get_object(next(objects)), np.int8).reshape(-1, len(PARTS))
                features.flags.writeable = False  # numba compiles once for each mutability
            yield auctions, table, features[: len(table)]
            features = features[len(table) :]

    def add_totals(self, ranking: auction.Ranking, features: Features, group_index: Ints, totals: Floats) -> None:
        """Add each winner's results, calibrated if the batch has a `valuation`, to `totals[group_index[row]]`."""
        if self.valuation:
            self.valuation.add_totals(ranking, features, group_index, totals)
        else:
            replace(ranking, auctions=ranking.auctions.with_columns(ad_index=group_index)).add_totals(totals)

    def rank_candidates(self, auctions: auction.Auctions, bids: Floats) -> auction.Ranking:
        """Run `auctions` under the batch's auction settings, with one bid for each row."""
        return auction.rank_candidates(auctions, bids, self.auction_settings)


def list_batches(
    context: StageContext, window: Window, rows_per_ad: int | None = None, min_rows: int | None = None
) -> list[ReplayBatch]:
    """Split the logs of `window` into batches, in time order.

    A batch has about `rows_per_ad` rows for each ad of its day, and at least about `min_rows`. The defaults,
    ROWS_PER_AD and MIN_BATCH_ROWS, suit a replay that returns totals. The split depends only on the data.
    """
    batches, first_row, auction_settings = [], 0, context.settings.get_auction_settings()
    for day_index, log in enumerate(window.logs):
        ad_count = AuctionsMetadata.from_manifest(log).ad_count
        row_count = max((rows_per_ad or ROWS_PER_AD) * ad_count, min_rows or MIN_BATCH_ROWS)
        for objects in partitions.group_partitions(log.tables["partitions"], row_count):
            batches.append(
                ReplayBatch(
                    context.store,
                    log.day,
                    day_index,
                    objects,
                    first_row,
                    ad_count,
                    auction_settings,
                    window.outliers[day_index],
                    window.value_scales.get(log.day, 1.0),
                )
            )
            first_row += sum(partition.row_count for partition in objects)
    return batches


def replay_batch(batch: ReplayBatch, take_rates: Floats, max_bid_ratio: float) -> Floats:
    """Return totals of shape (ad_count, column_count), given one take rate for each ad of the batch's day."""
    totals = np.zeros((batch.ad_count, batch.column_count))
    for auctions, _, features in batch.iter_with_features():
        bids = auction.compute_bids(auctions, take_rates, max_bid_ratio)
        batch.add_totals(batch.rank_candidates(auctions, bids), features, auctions.ad_index, totals)
    return totals


def compute_daily_means(window: Window, totals: Floats) -> Floats:
    """Average `totals`, of shape (day_count, ad_count, measure_count), over each ad's days in `window`."""
    return totals.sum(axis=0) / window.ad_day_counts[:, None]


class WindowReplay:
    """The joint replay of a window. It caches its latest result, and numbers its rounds in progress events.

    `batches` replaces those of `list_batches`, to give them a valuation.
    """

    def __init__(self, context: StageContext, window: Window, label: str, batches: Sequence[ReplayBatch] = ()) -> None:
        self._context, self._window, self._label = context, window, label
        self._batches = batches or list_batches(context, window)
        self._round_count, self._cached_rates, self._cached_totals = 0, np.empty(0), np.empty(0)

    def compute_totals(self, take_rates: Floats) -> Floats:
        """Return totals of shape (day_count, ad_count, column_count), given one take rate for each ad."""
        if not np.array_equal(take_rates, self._cached_rates, equal_nan=True):
            self._round_count += 1
            self._cached_rates, self._cached_totals = take_rates, self._replay_batches(take_rates)
        return self._cached_totals

    def _replay_batches(self, take_rates: Floats) -> Floats:
        ad_indices = self._window.ad_indices
        rates_by_day = [take_rates[indices] for indices in ad_indices]
        results = self._context.map_items(
            f"{self._label}, round {self._round_count}",
            partial(replay_batch, max_bid_ratio=self._context.settings.bids.max_bid_ratio),
            self._batches,
            [rates_by_day[batch.day_index] for batch in self._batches],
        )
        totals = np.zeros((len(ad_indices), len(take_rates), self._batches[0].column_count))
        for batch, batch_totals in zip(self._batches, results, strict=True):
            totals[batch.day_index, ad_indices[batch.day_index]] += batch_totals
        return totals


def run_solvers(
    solvers: Sequence[ReplaySolver[Result]], replay_bids: Callable[[dict[int, Floats]], Iterable[Floats]]
) -> list[Result]:
    """Advance each solver until it returns, sharing one log scan per iteration.

    Args:
        solvers: Generators that yield take rates, shape (ad_count,), and receive totals, shape
            (ad_count, measure_count). At most MAX_CONCURRENT_SOLVERS are active.
        replay_bids: Maps {solver index: take rates} to totals, in the same order.

    Returns:
        Each solver's return value, in the order of `solvers`.
    """
    results: dict[int, Result] = {}
    totals: dict[int, Any] = {}  # what to send to each active solver; None starts it
    pending_indices = iter(range(len(solvers)))

    def advance_solver(index: int) -> Floats | None:
        try:
            return solvers[index].send(totals[index])
        except StopIteration as stop:
            results[index] = stop.value
            return None

    while totals := totals | dict.fromkeys(islice(pending_indices, MAX_CONCURRENT_SOLVERS - len(totals))):
        # On a Dask worker the default is one thread, which would leave the cluster idle for longer.
        proposals = map_in_threads(advance_solver, totals, thread_count=os.cpu_count())
        take_rates = {index: rates for index, rates in zip(totals, proposals, strict=True) if rates is not None}
        totals = dict(zip(take_rates, replay_bids(take_rates), strict=True)) if take_rates else {}
    return [results[index] for index in range(len(solvers))]
