"""Storage of curve increments, and their summation in shards.

A cell is the increase in one ad's totals at one grid point. Cells are stored in the kernels' own layout, rows
of little-endian float64, so that a range of ads is one ranged read with no decoding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import pairwise, zip_longest

import numpy as np
import pyarrow as pa

from bidwright.analyses.kernels import Ints
from bidwright.analyses.replay.increments import MEASURE_COUNT, CurveIncrements, scale_values, sum_increments
from bidwright.storage.store.manifests import Manifest, ObjectRef, Store

DAY_CURVES = "day_curves"
CELL_DTYPE = np.dtype(("<f8", MEASURE_COUNT))
CELLS_PER_SHARD = 1 << 20

ByteRange = tuple[ObjectRef, int, int]  # object, start offset, length


@dataclass(frozen=True)
class PartialAggregate:
    """The stored increments of some auctions. `objects` hold the cells in ad order, `cell_counts[ad]` per ad."""

    objects: list[ObjectRef]
    cell_counts: Ints

    def expand_ads(self, ad_indices: Ints, ad_count: int) -> "PartialAggregate":
        """Return this aggregate over `ad_count` ads, with ad `i` at `ad_indices[i]`, which must be increasing."""
        cell_counts = np.zeros(ad_count, np.int64)
        cell_counts[ad_indices] = self.cell_counts
        return PartialAggregate(self.objects, cell_counts)

    def locate_cells(self, first_cell: int, end_cell: int) -> list[ByteRange]:
        """Return the byte ranges that hold the cells `first_cell:end_cell`."""
        byte_ranges, offset, cell_size = [], 0, CELL_DTYPE.itemsize
        for object_ref in self.objects:
            start, end = max(first_cell - offset, 0), min(end_cell - offset, object_ref.row_count)
            if start < end:
                byte_ranges.append((object_ref, start * cell_size, (end - start) * cell_size))
            offset += object_ref.row_count
        return byte_ranges


def write_increments(store: Store, day: date, increments: CurveIncrements) -> PartialAggregate:
    """Write `increments` as one object, or as none if there are no cells."""
    cell_count = len(increments.cells)
    data = pa.py_buffer(increments.cells.astype(CELL_DTYPE.base, copy=False))
    objects = (
        [store.put_object(DAY_CURVES, day, data, cell_count, suffix="f64", is_read_by_range=True)] if cell_count else []
    )
    return PartialAggregate(objects, increments.cell_counts)


def concat_aggregates(aggregates: Sequence[PartialAggregate]) -> PartialAggregate:
    """Concatenate aggregates that cover consecutive ranges of ads."""
    objects = [object_ref for aggregate in aggregates for object_ref in aggregate.objects]
    return PartialAggregate(objects, np.concatenate([aggregate.cell_counts for aggregate in aggregates]))


def concat_ad_ranges(aggregates_by_range: Sequence[Sequence[PartialAggregate]]) -> list[PartialAggregate]:
    """Concatenate the n-th aggregate of every ad range, for each n, padding shorter lists with empty ones."""
    padding = [PartialAggregate([], np.zeros_like(first.cell_counts)) for first, *_ in aggregates_by_range]
    return [
        concat_aggregates([aggregate or empty for aggregate, empty in zip(row, padding, strict=True)])
        for row in zip_longest(*aggregates_by_range)
    ]


def build_aggregate_tables(aggregates: Sequence[PartialAggregate]) -> dict[str, pa.Table | list[ObjectRef]]:
    """Return the manifest tables: `layer_N` has the cells of aggregate N, and `counts` has a column for each."""
    by_name = {f"layer_{index}": aggregate for index, aggregate in enumerate(aggregates)}
    counts = pa.table({name: aggregate.cell_counts for name, aggregate in by_name.items()})
    return {"counts": counts, **{name: aggregate.objects for name, aggregate in by_name.items()}}


def read_aggregates(store: Store, manifest: Manifest) -> list[PartialAggregate]:
    """Return the aggregates of a `day_curves` manifest, without reading their cells."""
    counts = store.read_table(manifest, "counts")
    return [PartialAggregate(manifest.tables[name], counts[name].to_numpy()) for name in counts.column_names]


@dataclass(frozen=True)
class Shard:
    """The ads `first_ad:end_ad` of several aggregates, with few enough cells to sum in memory.

    `cell_counts` has shape (aggregate_count, end_ad - first_ad), and `byte_ranges` has a list per aggregate.
    """

    store: Store
    first_ad: int
    end_ad: int
    cell_counts: Ints
    byte_ranges: list[list[ByteRange]]

    def sum_aggregates(self, value_scales: Sequence[float] | None = None) -> CurveIncrements:
        """Read the shard's cells, and add the aggregates in order, each with its values scaled by `value_scales`."""
        ad_count = self.end_ad - self.first_ad
        increments = self._iter_increments()
        if value_scales:
            increments = map(scale_values, increments, np.repeat(value_scales, list(map(len, self.byte_ranges))))
        return sum_increments(increments, ad_count, int(self.cell_counts.sum()))

    def _iter_increments(self) -> Iterator[CurveIncrements]:
        for cell_counts, byte_ranges in zip(self.cell_counts, self.byte_ranges, strict=True):
            offsets = np.pad(cell_counts.cumsum(), (1, 0))
            for byte_range in byte_ranges:
                cells = np.frombuffer(self.store.get_range(*byte_range), CELL_DTYPE.base).reshape(-1, MEASURE_COUNT)
                yield CurveIncrements(np.diff(offsets.clip(0, len(cells))), cells)
                offsets -= len(cells)


def split_into_shards(store: Store, aggregates: Sequence[PartialAggregate]) -> list[Shard]:
    """Split aggregates over the same ads into consecutive shards of about CELLS_PER_SHARD cells."""
    cell_counts = np.stack([aggregate.cell_counts for aggregate in aggregates])
    offsets = np.pad(cell_counts.cumsum(axis=1), ((0, 0), (1, 0)))
    total_offsets = offsets.sum(axis=0)
    shard_count = max(int(np.ceil(total_offsets[-1] / CELLS_PER_SHARD)), 1)
    first_ads = np.searchsorted(total_offsets, total_offsets[-1] * np.arange(shard_count) / shard_count)
    shards = []
    for first_ad, end_ad in pairwise(np.unique([*first_ads, cell_counts.shape[1]]).tolist()):
        byte_ranges = [
            aggregate.locate_cells(int(ad_offsets[first_ad]), int(ad_offsets[end_ad]))
            for aggregate, ad_offsets in zip(aggregates, offsets, strict=True)
        ]
        shards.append(Shard(store, first_ad, end_ad, cell_counts[:, first_ad:end_ad].copy(), byte_ranges))
    return shards
