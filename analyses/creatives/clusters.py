"""K-Means within a category, with k from the elbow and the silhouette, and ids that are stable across refits."""

from dataclasses import dataclass

import numpy as np

from bidwright.analyses.creatives.search import Features, find_nearest_centers
from bidwright.analyses.kernels import Ints

MAX_FIT_DESIGNS = 1500  # enough to estimate ten centers
MAX_SILHOUETTE_DESIGNS = 600
COMPONENT_COUNT = 32  # these principal components preserve the clusters, at a sixteenth of the cost
MIN_DESIGNS_PER_CLUSTER = 4
REFIT_GROWTH_FACTOR = 2


@dataclass(frozen=True)
class Clusters:
    """One category's cluster centers and their ids, fitted when it had `design_count` designs."""

    centers: Features
    ids: Ints
    design_count: int

    def assign_ids(self, features: Features, rows: Ints) -> Ints:
        """Return the id of the cluster nearest to each of `features[rows]`."""
        return self.ids[find_nearest_centers(features, rows, self.centers).ravel()]

    def needs_refit(self, design_count: int) -> bool:
        """Return whether `design_count` is at least REFIT_GROWTH_FACTOR times the count at the fit."""
        return design_count >= REFIT_GROWTH_FACTOR * self.design_count


def fit_clusters(
    features: Features, rows: Ints, max_clusters: int, next_id: int, previous: Clusters | None = None
) -> Clusters:
    """Cluster `features[rows]`. Ids are matched to `previous` by overlap; new ids start at `next_id`."""
    sample_rows = np.sort(np.random.default_rng(0).permutation(rows)[:MAX_FIT_DESIGNS])
    centers = _fit_centers(features[sample_rows], max_clusters)
    ids = np.full(len(centers), -1)
    if previous:
        from scipy.optimize import linear_sum_assignment

        overlap = np.zeros((len(centers), len(previous.ids)))
        new_labels = find_nearest_centers(features, rows, centers)
        np.add.at(overlap, (new_labels, find_nearest_centers(features, rows, previous.centers)), 1)
        for new_index, old_index in zip(*linear_sum_assignment(overlap, maximize=True), strict=True):
            ids[new_index] = previous.ids[old_index] if overlap[new_index, old_index] else -1
    ids[ids < 0] = next_id + np.arange((ids < 0).sum())
    return Clusters(centers, ids, len(rows))


def _fit_centers(sample: Features, max_clusters: int) -> Features:
    """Return the centers for the k with the best silhouette, among those within 2 of the elbow."""
    distinct_count = len({row.tobytes() for row in sample})
    max_k = min(max_clusters, distinct_count // MIN_DESIGNS_PER_CLUSTER)
    if max_k < 2:
        return sample.mean(0, keepdims=True)
    from sklearn.cluster import KMeans
    from sklearn.decomposition import PCA
    from sklearn.metrics import pairwise_distances, silhouette_score
    from threadpoolctl import threadpool_limits

    pca = PCA(min(COMPONENT_COUNT, *sample.shape), svd_solver="randomized", random_state=0)
    points = pca.fit_transform(sample)
    with threadpool_limits(1, "openmp"):  # with several threads the summation order is nondeterministic
        fits = [KMeans(k, n_init=2, random_state=0).fit(points) for k in range(1, max_k + 1)]
    inertia = np.array([fit.inertia_ for fit in fits])
    elbow = int(np.argmax(np.linspace(inertia[0], inertia[-1], max_k) - inertia))
    stride = 1 + len(points) // MAX_SILHOUETTE_DESIGNS
    distances = pairwise_distances(points[::stride])

    def compute_silhouette(labels: Ints) -> float:
        labels = labels[::stride]
        return silhouette_score(distances, labels, metric="precomputed") if np.ptp(labels) else -1.0

    labels = max((fit.labels_ for fit in fits[max(elbow - 2, 1) : elbow + 3]), key=compute_silhouette)
    return np.stack([sample[labels == label].mean(0) for label in np.unique(labels)])
