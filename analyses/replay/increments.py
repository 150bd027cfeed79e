"""Sparse curve increments: how much each of an ad's measures increases at each grid point.

A cell is one pair of ad and grid point. Its key is `ad << POINT_BITS | point`.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bidwright.analyses.kernels import Floats, Ints, compile_kernel, inline_kernel
from bidwright.analyses.replay.auction import CONVERSIONS, GMV, IMPRESSIONS, MEASURES
from bidwright.analyses.replay.grid import MIN_POINT, POINT_COUNT, POINTS_PER_DOUBLING
from bidwright.analyses.replay.intrinsics import add_to_row, prefetch_row, set_row

MEASURE_COUNT = len(MEASURES)
POINT_BITS = 16  # from high to low: tag, bucket, and offset within the block
POINT_MASK = (1 << POINT_BITS) - 1
BLOCK_BITS = 4
CELLS_PER_BLOCK = 1 << BLOCK_BITS
BUCKET_BITS = 5  # an ad's blocks collide only when their take rates are 16 doublings apart
BUCKET_COUNT = 1 << BUCKET_BITS
TAG_BITS = POINT_BITS - BLOCK_BITS - BUCKET_BITS  # the tag distinguishes the blocks of one bucket
TAG_MASK = (1 << TAG_BITS) - 1
PREFETCH_DISTANCE = 8  # in blocks


class CurveIncrements(NamedTuple):
    """The nonzero cells of a range of ads, sorted by ad and grid point.

    Attributes:
        cell_counts: (ad_count,) the number of cells of each ad.
        cells: (cell_count, measure_count) each measure's increment. The impressions column holds the integer
            `impressions << POINT_BITS | point`, so that a cell is one row of floats.
    """

    cell_counts: Ints
    cells: Floats


class IncrementHashTable(NamedTuple):
    """Sums of increments, in a chained hash table of blocks of adjacent cells, allocated on first use.

    Each ad has its own buckets. One extra ad receives the increments to discard. Block 0 is the null block.

    Attributes:
        bucket_head: (BUCKET_COUNT + 1, ad_count + 1) `block << TAG_BITS | tag` of the bucket's newest block.
        next_block: (max_block_count + 1,) the next block in the bucket's chain.
        block_key: (max_block_count + 1,) `key >> BLOCK_BITS` of the block's cells.
        allocated_count: (1,) the number of blocks in use.
        cells: ((max_block_count + 1) * CELLS_PER_BLOCK, measure_count) the sums.
    """

    bucket_head: Ints
    next_block: Ints
    block_key: Ints
    allocated_count: Ints
    cells: Floats

    @staticmethod
    def create_empty(ad_count: int, max_block_count: int) -> "IncrementHashTable":
        """Return an empty table. A block takes physical memory only once it is allocated."""
        return IncrementHashTable(
            np.zeros((BUCKET_COUNT + 1, ad_count + 1), np.int32),
            np.empty(max_block_count + 1, np.int32),
            np.empty(max_block_count + 1, np.int64),
            np.zeros(1, np.int64),
            np.empty(((max_block_count + 1) * CELLS_PER_BLOCK, MEASURE_COUNT)),
        )

    def iter_increments(self, blocks_per_batch: int) -> Iterator[CurveIncrements]:
        """Yield the increments of consecutive ranges of ads. Each item overwrites the previous one's cells."""
        ad_count = self.bucket_head.shape[1] - 1
        blocks = 1 + np.argsort(self.block_key[1 : self.allocated_count[0] + 1])
        offsets = np.searchsorted(self.block_key[blocks], np.arange(ad_count + 1) << (POINT_BITS - BLOCK_BITS))
        edges = np.unique([0, *np.searchsorted(offsets, np.arange(0, offsets[-1], blocks_per_batch)), ad_count])
        cells = np.empty((np.diff(offsets[edges]).max() * CELLS_PER_BLOCK, MEASURE_COUNT))
        for first_ad, end_ad in pairwise(edges):
            counts = _gather_cells(self, blocks[offsets[first_ad] : offsets[end_ad]], first_ad, end_ad, cells)
            yield CurveIncrements(counts, cells[: counts.sum()])


def sum_increments(partial_sums: Iterable[CurveIncrements], ad_count: int, cell_count: int) -> CurveIncrements:
    """Add `partial_sums` in order. They cover the same ads, and have `cell_count` cells in total."""
    table = IncrementHashTable.create_empty(ad_count, cell_count)
    for partial_sum in partial_sums:
        _add_increments(table, partial_sum.cell_counts, partial_sum.cells)
    (increments,) = table.iter_increments(cell_count + 1)
    return increments


def compute_cumulative_totals(increments: CurveIncrements, day_counts: Floats) -> tuple[Ints, Floats]:
    """Return each cell's grid point, and its ad's totals at that point, shape (measure_count, cell_count).

    The totals are daily means: they are divided by `day_counts`, shape (ad_count,).
    """
    cell_count = len(increments.cells)
    points, totals = np.empty(cell_count, np.int32), np.empty((MEASURE_COUNT, cell_count))
    _accumulate_cells(increments.cell_counts, increments.cells, day_counts, points, totals)
    return points, totals


@compile_kernel
def resolve_keys(table: IncrementHashTable, keys: Ints) -> bool:
    """Replace each key, in place, with its row of `table.cells`. Return False if the table is full."""
    heads, flat_heads = np.empty(len(keys), np.int32), table.bucket_head.ravel()
    row_length = table.bucket_head.shape[1]
    for index in range(len(keys)):  # the first three loops are separate so that each is vectorized
        heads[index] = _get_bucket(keys[index]) * row_length + (keys[index] >> POINT_BITS)
    for index in range(len(keys)):
        heads[index] = flat_heads[np.uint32(heads[index])]
    for index in range(len(keys)):  # a key that is not in its bucket's head block is marked by inverting it
        key, head = keys[index], heads[index]
        keys[index] = _get_cell_row(head >> TAG_BITS, key) if head & TAG_MASK == _get_tag(key) else ~key
    for index in range(len(keys)):
        if keys[index] < 0:
            block = _find_or_allocate_block(table, ~keys[index])
            if not block:
                return False
            keys[index] = _get_cell_row(block, ~keys[index])
    return True


@inline_kernel
def _get_cell_row(block: int, key: int) -> int:
    return block << BLOCK_BITS | key & (CELLS_PER_BLOCK - 1)


@inline_kernel
def _get_bucket(key: int) -> int:
    """MIN_POINT has its own bucket, because every auction with an unfilled slot can add to it."""
    point_block = (key & POINT_MASK) >> BLOCK_BITS
    return BUCKET_COUNT if point_block == MIN_POINT >> BLOCK_BITS else point_block & (BUCKET_COUNT - 1)


@inline_kernel
def _get_tag(key: int) -> int:
    return (key >> (BLOCK_BITS + BUCKET_BITS)) & TAG_MASK


@inline_kernel
def _find_or_allocate_block(table: IncrementHashTable, key: int) -> int:
    """Return the block of `key`, or 0 if it has none and the table is full."""
    bucket_head, next_block, block_key, allocated_count, cells = table
    bucket, ad = _get_bucket(key), key >> POINT_BITS
    block: int = bucket_head[bucket, ad] >> TAG_BITS
    head_block = block
    while block and block_key[block] != key >> BLOCK_BITS:
        block = next_block[block]
    if not block and allocated_count[0] + 1 < len(block_key):
        allocated_count[0] = block = allocated_count[0] + 1
        block_key[block], next_block[block] = key >> BLOCK_BITS, head_block
        bucket_head[bucket, ad] = block << TAG_BITS | _get_tag(key)
        for row in range(block * CELLS_PER_BLOCK, (block + 1) * CELLS_PER_BLOCK):
            set_row(cells, row, (0.0, 0.0, 0.0, 0.0, 0.0))
    return block


@inline_kernel
def _unpack_impressions_and_point(packed: float) -> tuple[float, int]:
    return float(int(packed) >> POINT_BITS), int(packed) & POINT_MASK


@compile_kernel
def _add_increments(table: IncrementHashTable, cell_counts: Ints, cells: Floats) -> None:
    row, block_key, block, sums = np.uint64(0), -1, 0, table.cells
    for ad in range(len(cell_counts)):
        for _ in range(cell_counts[ad]):
            impressions, point = _unpack_impressions_and_point(cells[row, IMPRESSIONS])
            key = ad << POINT_BITS | point
            if key >> BLOCK_BITS != block_key:
                block_key, block = key >> BLOCK_BITS, _find_or_allocate_block(table, key)
            values = (impressions, cells[row, 1], cells[row, 2], cells[row, 3], cells[row, 4])
            add_to_row(sums, _get_cell_row(block, key), values)
            row += np.uint64(1)


@compile_kernel
def _gather_cells(table: IncrementHashTable, blocks: Ints, first_ad: int, end_ad: int, out: Floats) -> Ints:
    """Copy the nonzero cells of `blocks` to `out`, and return each ad's cell count."""
    cell_counts, out_row, cells = np.zeros(end_ad - first_ad, np.int64), 0, table.cells
    for index, block in enumerate(blocks):
        key, first_out_row = table.block_key[block] << BLOCK_BITS, out_row
        prefetch_block = blocks[min(index + PREFETCH_DISTANCE, len(blocks) - 1)]
        for offset in range(CELLS_PER_BLOCK):
            prefetch_row(cells, prefetch_block * CELLS_PER_BLOCK + offset)
            row = np.uint64(block * CELLS_PER_BLOCK + offset)
            packed = cells[row, IMPRESSIONS] * (1 << POINT_BITS) + ((key + offset) & POINT_MASK)
            set_row(out, out_row, (packed, cells[row, 1], cells[row, 2], cells[row, 3], cells[row, 4]))
            out_row += cells[row, 0] + cells[row, 1] + cells[row, 2] + cells[row, 3] + cells[row, 4] != 0
        cell_counts[(key >> POINT_BITS) - first_ad] += out_row - first_out_row
    return cell_counts


@compile_kernel
def _accumulate_cells(cell_counts: Ints, cells: Floats, day_counts: Floats, points: Ints, totals: Floats) -> None:
    row, running_total = np.uint64(0), np.empty(MEASURE_COUNT)
    for ad in range(len(cell_counts)):
        running_total[:] = 0.0
        for _ in range(cell_counts[ad]):
            impressions, points[row] = _unpack_impressions_and_point(cells[row, IMPRESSIONS])
            for measure in range(MEASURE_COUNT):
                running_total[measure] += impressions if measure == IMPRESSIONS else cells[row, measure]
                totals[measure, row] = running_total[measure] / day_counts[ad]
            row += np.uint64(1)


def scale_values(increments: CurveIncrements, scale: float) -> CurveIncrements:
    """Return the increments as if every row's pcvr were multiplied by `scale`, to the nearest grid point."""
    if scale == 1:
        return increments
    cells = increments.cells.copy()
    points = cells[:, IMPRESSIONS].astype(np.int64) & POINT_MASK
    shifted_points = (points - round(POINTS_PER_DOUBLING * np.log2(scale))).clip(MIN_POINT + 1, POINT_COUNT - 1)
    cells[:, IMPRESSIONS] += (shifted_points - points) * (points > MIN_POINT)
    cells[:, CONVERSIONS] *= scale
    cells[:, GMV] *= scale
    return CurveIncrements(increments.cell_counts, cells)
