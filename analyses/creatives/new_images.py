"""Predictions for images that have not run. Each is a copy of a known design, similar to one, or novel."""

from dataclasses import dataclass

import numpy as np

from bidwright.analyses.creatives.clusters import Clusters
from bidwright.analyses.creatives.families import MAX_CANDIDATES, find_original
from bidwright.analyses.creatives.images import EncodedImages
from bidwright.analyses.creatives.model import CreativeModel
from bidwright.analyses.creatives.rates import GammaPosterior, shrink_counts
from bidwright.analyses.creatives.search import Neighbors, SearchPoints
from bidwright.analyses.kernels import Floats, Ints, Mask


@dataclass(frozen=True)
class NewImageMatches:
    """One row per image. `original` is the design that it copies; `original` and `category` are -1 if none."""

    neighbors: Neighbors
    similarity: Floats
    is_novel: Mask
    original: Ints
    category: Ints
    cluster: Ints


def match_new_images(
    model: CreativeModel,
    known_images: EncodedImages,
    new_images: EncodedImages,
    category: int | None,
    clusters_by_category: list[Clusters],
    novelty_threshold: float,
) -> NewImageMatches:
    """Match `new_images` to the model's designs. If `category` is None, use that of each image's best match."""
    designs, image_count = model.designs, len(new_images.features)
    categories = np.full(image_count, -1 if category is None else category)
    neighbors = model.find_similar_designs(_to_queries(new_images, np.full(image_count, -1), categories))
    similarity = model.compute_similarity(categories, neighbors)
    original = np.full(image_count, -1)
    for index, neighbor_indices in enumerate(neighbors.index[:, :MAX_CANDIDATES]):
        candidates = neighbor_indices[neighbor_indices >= 0]
        rows = designs.image_index[candidates]
        if (row := find_original(new_images, index, known_images, rows)) >= 0:
            original[index] = candidates[rows == row][0]
    is_novel = (original < 0) & (similarity < novelty_threshold)
    nearest_category = designs.category[np.where(original < 0, neighbors.index[:, 0], original)]
    if category is None:
        categories = np.where(is_novel & (len(clusters_by_category) > 1), -1, nearest_category)
    cluster = [
        clusters_by_category[category_index].assign_ids(new_images.features, np.array([index]))
        for index, category_index in enumerate(np.where(categories < 0, nearest_category, categories))
    ]
    return NewImageMatches(neighbors, similarity, is_novel, original, categories, np.concatenate(cluster))


def predict_new_rates(
    model: CreativeModel, new_images: EncodedImages, matches: NewImageMatches, family_dispersion: float
) -> GammaPosterior:
    """Predict from other families, then update with the original's counts if it is in the same category."""
    designs, estimator, original = model.designs, model.estimator, matches.original
    is_known = (original >= 0) & (designs.category[original] == matches.category)
    family = np.where(original < 0, -1, designs.family[original])
    neighbors = model.find_similar_designs(_to_queries(new_images, family, matches.category))
    excluded = np.where(is_known & (estimator.cluster[original] == matches.cluster), original, -1)
    prior = model.predict_prior(matches.category, matches.cluster, excluded, neighbors, matches.is_novel)
    counts = estimator.conversions[original] * is_known, estimator.clicks[original] * is_known * prior.mean
    posterior = prior.update_posterior(*shrink_counts(*counts, family_dispersion))
    return posterior.add_dispersion(family_dispersion)


def _to_queries(images: EncodedImages, family: Ints, category: Ints) -> SearchPoints:
    time = np.ones(len(family), np.int64)
    return SearchPoints(images.descriptors, np.arange(len(family)), family, category, time)
