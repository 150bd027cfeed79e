import numpy as np

from bidwright.analyses.creatives import search
from bidwright.analyses.creatives.clusters import fit_clusters
from bidwright.analyses.creatives.families import find_families, merge_declared_families
from bidwright.analyses.creatives.images import EncodedImages
from bidwright.analyses.creatives.search import SearchPoints, find_neighbors
from tests.support.creatives import normalize_rows


def make_blobs(point_count, blob_count, noise=0.3):
    """Return unit vectors around `blob_count` random centers, and each vector's blob."""
    rng = np.random.default_rng(0)
    blob, centers = rng.integers(blob_count, size=point_count), rng.normal(size=(blob_count, 32))
    return normalize_rows(centers[blob] + noise * rng.normal(size=(point_count, 32))), blob


def test_find_neighbors_returns_best_earlier_points_of_other_families():
    features, _ = make_blobs(1500, 5)
    family, category, time = (np.random.default_rng(high).integers(high, size=1500) for high in (300, 3, 400))
    points = SearchPoints(features, np.arange(1500), family, category, time)
    neighbors = find_neighbors(points, points, 10)
    scores = features @ features.T + 0.1 * (category[:, None] == category)
    scores[(family[:, None] == family) | (time[:, None] <= time)] = -np.inf
    np.testing.assert_allclose(neighbors.score, -np.sort(-scores)[:, :10], atol=1e-5)
    is_valid = neighbors.index >= 0
    assert (is_valid == np.isfinite(neighbors.score)).all()
    np.testing.assert_allclose(
        np.take_along_axis(scores, neighbors.index, 1)[is_valid], neighbors.score[is_valid], atol=1e-5
    )


def test_find_neighbors_has_high_recall_with_inverted_file(monkeypatch):
    features, indices = make_blobs(4000, 30, noise=0.6)[0], np.arange(4000)
    points, queries = (
        SearchPoints(features, indices, indices, np.zeros_like(indices), np.full(4000, time)) for time in (0, 1)
    )
    exact = find_neighbors(queries, points, 10).index
    monkeypatch.setattr(search, "MAX_EXACT_PAIRS", 0)
    approximate = find_neighbors(queries, points, 10).index
    assert (approximate[:, :, None] == exact[:, None]).any(2).mean() > 0.95


def test_find_families_is_not_transitive():
    """Each image shares 90% of its pixels with the previous one, so the last shares none with the first."""
    rng = np.random.default_rng(0)
    thumbnails = np.tile(rng.integers(100, 140, 1728, dtype=np.uint8), (11, 1))
    for index in range(1, 11):
        thumbnails[index:, 172 * (index - 1) : 172 * index] = rng.integers(100, 140, 172)
    originals = find_families(EncodedImages(normalize_rows(np.ones((11, 8))), thumbnails))
    assert originals[1] == 0
    assert originals[10] != 0


def test_merge_declared_families_keeps_declared_codes_and_extends_them_to_copies():
    family = merge_declared_families(np.array([0, 0, 0, 3, 3, 5]), np.array([-1, 0, 1, -1, -1, 0]))
    assert family.tolist() == [0, 0, 1, 5, 5, 0]


def test_fit_clusters_recovers_blob_count():
    for blob_count in (2, 4, 7):
        (features, blob), rows = make_blobs(300, blob_count), np.arange(300)
        cluster = fit_clusters(features, rows, 10, 0).assign_ids(features, rows)
        assert len(set(cluster)) == len(set(zip(cluster, blob, strict=True))) == blob_count


def test_fit_clusters_keeps_previous_ids_and_gives_new_cluster_next_id():
    features, blob = make_blobs(400, 5)
    old_rows = np.flatnonzero(blob > 0)
    previous = fit_clusters(features, old_rows, 10, 1)
    refitted = fit_clusters(features, np.arange(400), 10, 50, previous)
    assert (refitted.assign_ids(features, old_rows) == previous.assign_ids(features, old_rows)).all()
    assert set(refitted.assign_ids(features, np.flatnonzero(blob == 0))) == {50}
