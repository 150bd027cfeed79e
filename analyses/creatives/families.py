"""Near-duplicate detection. A family is an original image with its translated and resized copies.

Features alone do not separate a copy from a similar image, so the thumbnails' edges must also match.
An image is compared only with each family's original, so matches are not transitive.
"""

import numpy as np

from bidwright.analyses.creatives.images import THUMBNAIL_SIDE, EncodedImages, Pixels
from bidwright.analyses.creatives.search import SearchPoints, find_neighbors
from bidwright.analyses.kernels import Ints, compile_kernel

MAX_CANDIDATES = 8
# A copy meets both thresholds of either pair: one for changed text, and one for a changed size.
MIN_TRANSLATED_COSINE, MIN_TRANSLATED_EDGE_MATCH = 0.85, 0.35
MIN_RESIZED_COSINE, MIN_RESIZED_EDGE_MATCH = 0.6, 0.8
MAX_MEAN_DIFFERENCE = 14  # of 255; new text changes less, a new product in the same template more


def find_families(images: EncodedImages) -> Ints:
    """Return the index of each image's original, which may be itself. `images` are oldest first."""
    indices = np.arange(len(images.features))
    points = SearchPoints(images.features, indices, indices, np.full(len(indices), -1), indices)
    earlier = find_neighbors(points, points, MAX_CANDIDATES, probe_count=3)
    originals = indices.copy()
    for index in np.flatnonzero(earlier.score[:, 0] >= MIN_RESIZED_COSINE):
        candidate_rows = originals[earlier.index[index, : min(index, MAX_CANDIDATES)]]
        original = find_original(images, int(index), images, candidate_rows)
        originals[index] = index if original < 0 else original
    return originals


def find_original(images: EncodedImages, index: int, known: EncodedImages, candidate_rows: Ints) -> int:
    """Return the first of `candidate_rows` in `known` that image `index` of `images` is a copy of, or -1."""
    cosines = known.features[candidate_rows] @ images.features[index]
    for row, cosine in zip(candidate_rows.tolist(), cosines.tolist(), strict=True):
        if cosine >= MIN_RESIZED_COSINE:
            minimum = MIN_TRANSLATED_EDGE_MATCH if cosine >= MIN_TRANSLATED_COSINE else MIN_RESIZED_EDGE_MATCH
            if _compute_edge_match(images.thumbnails[index], known.thumbnails[row]) >= minimum:
                return row
    return -1


@compile_kernel
def _compute_edge_match(first: Pixels, second: Pixels) -> float:
    """Return the share of edge strength at which two thumbnails agree. Uniform regions have no weight."""
    a, b = first.astype(np.int32), second.astype(np.int32)
    if np.abs(a - b).sum() > MAX_MEAN_DIFFERENCE * len(a):
        return 0.0
    matched = total = 0
    for y in range(THUMBNAIL_SIDE - 1):
        for x in range(THUMBNAIL_SIDE - 1):
            edge = difference = 0
            for channel in range(3):
                index = (y * THUMBNAIL_SIDE + x) * 3 + channel
                for adjacent in (index + 3, index + 3 * THUMBNAIL_SIDE):
                    edge = max(edge, abs(a[adjacent] - a[index]), abs(b[adjacent] - b[index]))
                    difference = max(difference, abs(a[index] - b[index]), abs(a[adjacent] - b[adjacent]))
            total += edge
            if difference <= 2 + edge // 6:
                matched += edge
    return matched / total if total else 1.0


def merge_declared_families(originals: Ints, declared: Ints) -> Ints:
    """Return each ad's family code, given its original image and its code in the input (-1 if empty).

    An ad without a declared code takes that of the first ad with the same original, or else
    `declared.max() + 1 + original`.
    """
    declared_indices = np.flatnonzero(declared >= 0)[::-1]
    family_by_original = np.arange(originals.max() + 1) + declared.max() + 1
    family_by_original[originals[declared_indices]] = declared[declared_indices]
    return np.where(declared >= 0, declared, family_by_original[originals])
