"""Nearest-neighbor search over unit vectors: exact for small inputs, with an inverted file for large ones."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bidwright.analyses.kernels import Ints, compile_kernel

Features = NDArray[np.float32]

MAX_EXACT_PAIRS = 400_000_000
SAME_CATEGORY_BONUS = 0.1  # added to the cosine of a point in the query's category
_BLOCK_ROWS = 1024


@dataclass(frozen=True)
class SearchPoints:
    """Queries or candidates: point `i` is `features[rows[i]]`. The other arrays have shape (point_count,)."""

    features: Features
    rows: Ints
    family: Ints
    category: Ints
    time: Ints

    def stack_tags(self) -> NDArray[np.int64]:
        """Return each point's family, category and time, shape (point_count, 3)."""
        return np.column_stack([self.family, self.category, self.time]).astype(np.int64)


@dataclass(frozen=True)
class Neighbors:
    """Search results of shape (query_count, k), best first, padded with `index` -1 and `score` -inf."""

    index: NDArray[np.int32]
    score: Features

    def __getitem__(self, query_indices: Ints) -> "Neighbors":
        return Neighbors(self.index[query_indices], self.score[query_indices])


def find_neighbors(queries: SearchPoints, points: SearchPoints, k: int, probe_count: int = 8) -> Neighbors:
    """Return each query's `k` best points among those with a different family and an earlier time.

    The score is the cosine, plus SAME_CATEGORY_BONUS if both have the same non-negative category. Above
    MAX_EXACT_PAIRS, a query is compared only with the points in its `probe_count` nearest cells.
    """
    shape = (len(queries.rows), k)
    best = Neighbors(np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32))
    query_tags, point_tags = queries.stack_tags(), points.stack_tags()
    for cell_queries, cell_points in _build_cells(queries, points, probe_count):
        for point_block in _split_blocks(cell_points):
            features, tags = points.features[points.rows[point_block]], point_tags[point_block]
            for query_block in _split_blocks(cell_queries[query_tags[cell_queries, 2] > tags[:, 2].min()]):
                cosines = queries.features[queries.rows[query_block]] @ features.T
                _update_top_k(cosines, query_block, query_tags, point_block, tags, best.index, best.score)
    return best


def find_nearest_centers(features: Features, rows: Ints, centers: Features, k: int = 1) -> Ints:
    """Return the `k` centers nearest (Euclidean) to each of `features[rows]`, unordered, shape (len(rows), k)."""
    center_indices, half_norms = np.empty((len(rows), k), np.int64), (centers**2).sum(1) / 2
    for block in _split_blocks(np.arange(len(rows))):
        distances = half_norms - features[rows[block]] @ centers.T
        center_indices[block] = np.argpartition(distances, k - 1, axis=1)[:, :k]
    return center_indices


def list_group_members(group: Ints, group_count: int) -> list[Ints]:
    """Return, for each value below `group_count`, the ascending indices at which `group` has that value."""
    ends = np.cumsum(np.bincount(group, minlength=group_count))
    return list(np.split(np.argsort(group, kind="stable"), ends)[:-1])


def _build_cells(queries: SearchPoints, points: SearchPoints, probe_count: int) -> list[tuple[Ints, Ints]]:
    """Return the query indices and point indices of each cell of the inverted file; one cell if exact."""
    cell_count = int(np.sqrt(len(points.rows)))
    if len(queries.rows) * len(points.rows) <= MAX_EXACT_PAIRS or cell_count <= probe_count:
        return [(np.arange(len(queries.rows)), np.arange(len(points.rows)))]
    sample = np.random.default_rng(0).permutation(points.rows)[: 40 * cell_count]
    centers = points.features[sample[:cell_count]]

    def group_by_cell(features: Features, rows: Ints, k: int = 1) -> list[Ints]:
        cells = find_nearest_centers(features, rows, centers, k).ravel()
        return [members // k for members in list_group_members(cells, cell_count)]

    for _ in range(5):  # K-Means iterations
        for cell_index, members in enumerate(group_by_cell(points.features, sample)):
            if len(members):
                centers[cell_index] = points.features[sample[members]].mean(0)
    queries_by_cell = group_by_cell(queries.features, queries.rows, probe_count)
    return list(zip(queries_by_cell, group_by_cell(points.features, points.rows), strict=True))


def _split_blocks(indices: Ints) -> list[Ints]:
    return [indices[start : start + _BLOCK_ROWS] for start in range(0, len(indices), _BLOCK_ROWS)]


@compile_kernel
def _update_top_k(
    cosines: Features,
    query_indices: Ints,
    query_tags: Ints,
    point_indices: Ints,
    point_tags: Ints,
    top_indices: Ints,
    top_scores: Features,
) -> None:
    """Insert a block of `cosines` into the sorted results. `point_tags` covers only the block."""
    last_rank = top_scores.shape[1] - 1
    for row in range(len(query_indices)):
        query = query_indices[row]
        family, category, time = query_tags[query, 0], query_tags[query, 1], query_tags[query, 2]
        for column in range(len(point_indices)):
            score = cosines[row, column]
            if category >= 0 and point_tags[column, 1] == category:
                score += np.float32(SAME_CATEGORY_BONUS)
            is_in_top_k = score > top_scores[query, last_rank]
            if is_in_top_k and point_tags[column, 2] < time and point_tags[column, 0] != family:
                rank = last_rank
                while rank and top_scores[query, rank - 1] < score:
                    top_scores[query, rank] = top_scores[query, rank - 1]
                    top_indices[query, rank] = top_indices[query, rank - 1]
                    rank -= 1
                top_scores[query, rank], top_indices[query, rank] = score, point_indices[column]
