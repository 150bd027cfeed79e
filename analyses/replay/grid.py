"""The grid of take rates: 32 points per doubling. A point's number is the top 17 bits of its float64.

The grid is independent of the data, so increments can be summed over partitions and days, at any price scale.
"""

import numpy as np

from bidwright.analyses.kernels import Floats, Ints, inline_kernel

POINTS_PER_DOUBLING = 32
POINT_SHIFT = 47  # the bits of a float64 below its sign, its exponent and the top five bits of its mantissa
FRACTION_MASK = (1 << POINT_SHIFT) - 1  # those bits give a take rate's position between two points
POINT_COUNT = 2047 * POINTS_PER_DOUBLING  # excludes infinity
MIN_POINT = (1023 - 256) * POINTS_PER_DOUBLING  # 2 ** -256, which represents any positive take rate


def to_take_rates(points: Ints) -> Floats:
    """Return the take rate at each grid point."""
    return (points.astype(np.int64) << POINT_SHIFT).view(np.float64)


def to_grid_points(take_rates: Floats) -> Ints:
    """Return the grid point at or below each take rate."""
    return (take_rates.view(np.int64) >> POINT_SHIFT).astype(np.int32)


@inline_kernel
def to_take_rate(point: int) -> float:
    """Return the take rate at one grid point, inside a kernel."""
    return np.int64(np.int64(point) << POINT_SHIFT).view(np.float64)


@inline_kernel
def to_bits(take_rate: float) -> int:
    """Return the bit pattern of a float64 as an int64."""
    return np.float64(take_rate).view(np.int64)  # type: ignore[return-value]
