"""Detection of a re-export: the same impressions again, with a few rows added, changed or removed.

Separate impressions may be equal rows, so overlap alone proves nothing. But between separate files the count of
each distinct row varies by sampling noise, and in a re-export it varies far less. The comparison uses a bottom-k
sketch: the smallest row hashes of a set of rows, with their counts.
"""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Sketch = NDArray[np.int64]  # shape (2, k): ascending hashes, and the row count of each

SKETCH_SIZE = 512
HASH_SHIFT = 32  # whole hashes are not stored, since they cover the withheld columns too
MAX_RELATIVE_DISPERSION = 0.25
MIN_DISTINCT_SHARE = 0.9
MIN_CONTAINED_SHARE = 0.9
MIN_SHARED_ROWS = 3


def build_sketch(row_hashes: NDArray[np.int64]) -> Sketch:
    """Return the sketch of the rows that have `row_hashes`."""
    hashes, counts = np.unique(row_hashes >> HASH_SHIFT, return_counts=True)
    return np.stack([hashes[:SKETCH_SIZE], counts[:SKETCH_SIZE]])


def merge_sketches(sketches: Iterable[Sketch]) -> Sketch:
    """Return the sketch of all the rows of `sketches`."""
    hashes, counts = np.concatenate(list(sketches), axis=1)
    distinct, inverse = np.unique(hashes, return_inverse=True)
    return np.stack([distinct, np.bincount(inverse, counts).astype(np.int64)])[:, :SKETCH_SIZE]


def is_reexport(first: Sketch, second: Sketch, *, has_timestamps: bool, significance: float) -> bool:
    """Return whether two sketches are of mostly the same impressions.

    Args:
        has_timestamps: Whether both have them. Distinct rows then identify impressions, so containment suffices.
        significance: The highest acceptable probability that separate files are as similar by chance.
    """
    hashes = np.union1d(first[0], second[0])
    for sketch in (first, second):
        if sketch.shape[1] == SKETCH_SIZE:  # it says nothing about larger hashes
            hashes = hashes[hashes <= sketch[0, -1]]
    counts = np.zeros((2, len(hashes)))
    for row, (sketch_hashes, sketch_counts) in zip(counts, (first, second), strict=True):
        row[np.isin(hashes, sketch_hashes)] = sketch_counts[np.isin(sketch_hashes, hashes)]
    shared_count, totals = counts.min(axis=0).sum(), counts.sum(axis=1)
    if shared_count < MIN_SHARED_ROWS or len(hashes) < 2:
        return False
    are_distinct = (np.count_nonzero(counts, axis=1) >= MIN_DISTINCT_SHARE * totals).all()
    if has_timestamps and are_distinct and shared_count >= math.floor(MIN_CONTAINED_SHARE * totals.min()):
        return True
    # For separate files of one distribution this is chi-squared over its degrees of freedom, so about 1.
    degrees = len(hashes) - 1
    dispersion = ((counts[0] - counts[1]) ** 2 / counts.sum(axis=0)).sum() / degrees
    if dispersion >= MAX_RELATIVE_DISPERSION:
        return False
    return bool((dispersion * math.exp(1 - dispersion)) ** (degrees / 2) < significance)  # the Chernoff bound
