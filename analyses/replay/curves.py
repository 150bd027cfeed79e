"""Response curves and their lookups: from take rate to totals, and from a total back to take rate."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from bidwright.analyses.kernels import Floats, Ints, compile_kernel, inline_kernel
from bidwright.analyses.replay.grid import FRACTION_MASK, POINT_SHIFT, to_bits, to_grid_points, to_take_rate
from bidwright.analyses.replay.intrinsics import prefetch_row, select_branchless

ROUNDING_TOLERANCE = 1e-10  # relative: two sums of the same costs in different orders differ by less
PREFETCH_DISTANCE = 6  # in lookups: about one memory latency


class Curves(NamedTuple):
    """Each ad's totals as a function of its take rate: exact at grid points, and linear between adjacent ones.

    An ad has one cell for each grid point at which its totals increase.

    Attributes:
        offsets: (ad_count + 1,) ad `i` has the cells `offsets[i]:offsets[i + 1]`.
        point_shift: (ad_count,) subtracted from the grid point of each of the ad's cells.
        grid_point: (cell_count,) the cell's grid point, ascending within an ad.
        cost, gmv, impressions: (cell_count,) the ad's totals at that point.
    """

    offsets: Ints
    point_shift: Ints
    grid_point: Ints
    cost: Floats
    gmv: Floats
    impressions: Floats

    @staticmethod
    def from_cells(
        ad_count: int, ad_index: Ints, point: Ints, cost: Floats, gmv: Floats, impressions: Floats
    ) -> "Curves":
        """Build curves from arrays of shape (cell_count,), sorted by `ad_index` and then by `point`."""
        offsets = np.searchsorted(ad_index, np.arange(ad_count + 1, dtype=ad_index.dtype))
        measures = (np.array(measure, float) for measure in (cost, gmv, impressions))
        return Curves(offsets, np.zeros(ad_count, np.int32), point.astype(np.int32), *measures)

    @staticmethod
    def concat_ads(shards: Iterable["Curves"], max_cell_count: int) -> "Curves":
        """Concatenate the ads of `shards`. Unused capacity is never written, so it takes no memory."""
        columns = [np.empty(max_cell_count, dtype) for dtype in (np.int32, float, float, float)]
        offsets: list[Ints] = [np.zeros(1, np.int64)]
        shifts, cell_count = [], 0
        for shard in shards:
            for column, values in zip(columns, shard[2:], strict=True):
                column[cell_count : cell_count + len(values)] = values
            offsets.append(shard.offsets[1:] + cell_count)
            shifts.append(shard.point_shift)
            cell_count += len(shard.grid_point)
        return Curves(np.concatenate(offsets), np.concatenate(shifts), *(column[:cell_count] for column in columns))

    def select_ad(self, ad_index: int) -> "Curves":
        """Return a copy of one ad's curve, which keeps no other ad's cells in memory."""
        start, end = self.offsets[ad_index : ad_index + 2]
        columns: list[Any] = [column[start:end].copy() for column in self[2:]]
        return Curves(np.array([0, end - start]), self.point_shift[[ad_index]], *columns)

    def clip_to_rates(self, min_rate: Floats, max_rate: Floats) -> "Curves":
        """Keep only the cells needed for lookups between each ad's `min_rate` and `max_rate`."""
        starts = np.maximum(_find_cells_after(self, to_grid_points(min_rate)) - 1, self.offsets[:-1])
        ends = np.minimum(_find_cells_after(self, to_grid_points(max_rate)) + 1, self.offsets[1:])
        offsets = np.concatenate([[0], np.cumsum(ends - starts)])
        cells = np.repeat(starts - offsets[:-1], ends - starts) + np.arange(offsets[-1])
        return Curves(offsets, self.point_shift, *(column[cells] for column in self[2:]))

    def interpolate_totals(self, ad_index: Ints, take_rate: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the cost, GMV and impressions for each pair of `ad_index` and `take_rate`."""
        cost, gmv, impressions = _lookup_totals(self, np.array(ad_index, np.int64), np.array(take_rate, float))
        return cost, gmv, impressions

    def find_min_rate(self, measure: Floats, ad_index: Ints, target: Floats) -> Floats:
        """Return the lowest take rates at which `measure` (such as `self.cost`) reaches `target`, or peaks."""
        target = target * (1 - ROUNDING_TOLERANCE)
        return _invert_curves(self, measure, np.array(ad_index, np.int64), target, False)

    def find_max_rate(self, measure: Floats, ad_index: Ints, target: Floats) -> Floats:
        """Return the highest take rates at which `measure` is at most `target`; infinity if it always is."""
        target = target * (1 + ROUNDING_TOLERANCE)
        return _invert_curves(self, measure, np.array(ad_index, np.int64), target, True)

    def find_rate(self, measure: Floats, ad_index: Ints, target: Floats, preferred_rate: Floats) -> Floats:
        """Return the take rates at which `measure` equals `target`. On a flat segment, use `preferred_rate`."""
        min_rate = self.find_min_rate(measure, ad_index, target)
        return np.clip(preferred_rate, min_rate, self.find_max_rate(measure, ad_index, target))


@inline_kernel
def get_cell_point(curves: Curves, ad: int, cell: int) -> int:
    """Return the grid point of `cell`, with the ad's shift applied."""
    point: int = curves.grid_point[np.uint64(cell)] - curves.point_shift[ad]
    return point


@inline_kernel
def find_cell_after(curves: Curves, ad: int, point: int) -> int:
    """Return the ad's first cell above grid point `point`, by branchless binary search."""
    start, size = curves.offsets[ad], curves.offsets[ad + 1] - curves.offsets[ad]
    while size > 0:
        half = size >> 1
        is_after = get_cell_point(curves, ad, start + half) > point
        start, size = (
            select_branchless(is_after, start, start + half + 1),
            select_branchless(is_after, half, size - half - 1),
        )
    return start


@inline_kernel
def locate_rate(curves: Curves, ad: int, take_rate: float) -> tuple[int, float]:
    """Return the ad's first cell above `take_rate`, and the fraction of that cell's increment that applies."""
    bits = to_bits(take_rate)
    point = bits >> POINT_SHIFT
    cell = find_cell_after(curves, ad, point)
    is_adjacent = cell < curves.offsets[ad + 1] and get_cell_point(curves, ad, cell) == point + 1
    return cell, (bits & FRACTION_MASK) / (1 << POINT_SHIFT) if is_adjacent else 0.0


@inline_kernel
def interpolate_measure(curves: Curves, measure: Floats, ad: int, cell: int, fraction: float) -> float:
    """Return the value of `measure` at a `cell` and `fraction` from `locate_rate`."""
    previous: float = measure[cell - 1] if cell > curves.offsets[ad] else 0.0
    return previous + fraction * (measure[cell] - previous) if fraction > 0 else previous


@inline_kernel
def _prefetch_pivots(curves: Curves, column: Floats | Ints, ads: Ints, index: int) -> None:
    """Prefetch the first three levels of pivots for the binary search of a later lookup."""
    ad = ads[min(index + PREFETCH_DISTANCE, len(ads) - 1)]
    start, size = curves.offsets[ad], curves.offsets[ad + 1] - curves.offsets[ad]
    for eighth in range(1, 8):
        prefetch_row(column, start + (size * eighth >> 3))


@compile_kernel
def _find_cells_after(curves: Curves, points: Ints) -> Ints:
    cells = np.empty(len(points), np.int64)
    for ad in range(len(points)):
        cells[ad] = find_cell_after(curves, ad, points[ad])
    return cells


@compile_kernel
def _lookup_totals(curves: Curves, ads: Ints, take_rates: Floats) -> Floats:
    totals, cells, fractions = np.empty((3, len(ads))), np.empty(len(ads), np.int64), np.empty(len(ads))
    for index, ad in enumerate(ads):
        _prefetch_pivots(curves, curves.grid_point, ads, index)
        cells[index], fractions[index] = locate_rate(curves, ad, take_rates[index])
    for index, ad in enumerate(ads):
        for measure in (curves.cost, curves.gmv, curves.impressions):
            prefetch_row(measure, cells[min(index + 2 * PREFETCH_DISTANCE, len(ads) - 1)] - 1)
        cell, fraction = cells[index], fractions[index]
        totals[0, index] = interpolate_measure(curves, curves.cost, ad, cell, fraction)
        totals[1, index] = interpolate_measure(curves, curves.gmv, ad, cell, fraction)
        totals[2, index] = interpolate_measure(curves, curves.impressions, ad, cell, fraction)
    return totals


@compile_kernel
def _invert_curves(curves: Curves, measure: Floats, ads: Ints, targets: Floats, find_max: bool) -> Floats:
    rates = np.empty(len(ads))
    for index, ad in enumerate(ads):
        _prefetch_pivots(curves, measure, ads, index)
        start, end, target = curves.offsets[ad], curves.offsets[ad + 1], targets[index]
        if not find_max:
            target = min(target, measure[end - 1]) if end > start else 0.0
        cell, search_end = start, end
        while cell < search_end:
            middle = (cell + search_end) >> 1
            if measure[middle] > target or (measure[middle] == target and not find_max):
                search_end = middle
            else:
                cell = middle + 1
        if target < 0 or (target == 0 and not find_max):
            rates[index] = 0.0
        elif cell == end:
            rates[index] = np.inf
        else:
            previous = measure[cell - 1] if cell > start else 0.0
            point = get_cell_point(curves, ad, cell)
            lower, upper = to_take_rate(point - 1), to_take_rate(point)
            rates[index] = lower + (upper - lower) * (target - previous) / (measure[cell] - previous)
    return rates
