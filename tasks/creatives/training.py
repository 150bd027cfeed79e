"""The computation of the creatives stage: embed new images, validate, score, and select ads to replace."""

import numpy as np
import pyarrow as pa

from bidwright.analyses.creatives.backtest import CONFIDENCE_LEVEL
from bidwright.analyses.creatives.model import CreativeModel, MethodSelection, compute_novelty_threshold, select_method
from bidwright.analyses.creatives.rates import DEFAULT_DISPERSION, RateEstimator, estimate_ad_rates
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.stage import StageContext, StageOutput
from bidwright.tasks.creatives import CreativesMetadata, tables
from bidwright.tasks.creatives.clusters import build_centers_table, read_clusters, update_clusters
from bidwright.tasks.creatives.dataset import load_dataset
from bidwright.tasks.creatives.embedding import open_embedding_store


def compute_creative_scores(context: StageContext, previous: Manifest | None) -> StageOutput:
    """Fit the model and build all tables. `previous` is the latest earlier run, whose clusters are reused."""
    settings = context.settings.creatives
    embedding_store, encoder_description = open_embedding_store(context.store, settings)
    dataset = load_dataset(context, embedding_store)
    designs, ads = dataset.history.designs, dataset.history.ads

    fitted, next_id = {}, 1
    if previous:
        metadata = CreativesMetadata.from_manifest(previous)
        next_id = metadata.next_cluster_id
        if metadata.embedding_store_name == embedding_store.name:  # centers are specific to an encoder
            fitted = read_clusters(context.store, previous)
    fitted, cluster, next_id = update_clusters(context, fitted, next_id, designs, dataset.category_names)

    selection = select_method(dataset.history, settings)
    method, accuracy = selection.method, selection.accuracy
    estimator = RateEstimator(designs.category, cluster, *dataset.history.sum_by_design())
    dispersion = accuracy[method].dispersion if accuracy else max(estimator.dispersion, DEFAULT_DISPERSION)
    model = CreativeModel(designs, estimator, method, dispersion)
    neighbors = model.find_similar_designs(designs.to_points(np.ones(len(cluster), np.int64)))
    similarity = model.compute_similarity(designs.category, neighbors)
    novelty_threshold = compute_novelty_threshold(similarity)
    is_novel = ~(similarity >= novelty_threshold)  # also true for NaN
    prior = model.predict_prior(designs.category, cluster, np.arange(len(cluster)), neighbors, is_novel)
    rates, family_dispersion = estimate_ad_rates(
        prior[ads.design_index], ads.design_index, ads.campaign_index, ads.clicks, ads.conversions
    )

    designs_table = tables.build_designs_table(dataset, estimator)
    similarity_columns = tables.build_similarity_columns(designs_table, neighbors, similarity, is_novel)
    design_columns = pa.table({"cluster": cluster, "image_cr": prior.mean} | similarity_columns)
    is_gain_proven = bool(selection.backtest and selection.backtest.has_significant_gain(method))
    scores, replacements = tables.build_score_tables(dataset, settings, rates, design_columns, is_gain_proven)
    family_count = len(np.unique(designs.family))
    return StageOutput(
        {
            "creative_scores": scores,
            "creative_replacements": replacements,
            "creative_clusters": tables.build_clusters_table(fitted, estimator, cluster[ads.design_index]),
            "creative_methods": tables.build_methods_table(selection),
            "creative_backtest": tables.build_backtest_table(selection),
            "creative_skipped": dataset.skipped,
            "designs": designs_table,
            "centres": build_centers_table(fitted),
        },
        CreativesMetadata(
            summary=f"Scored {len(scores):,} creatives in {family_count:,} families by {method}, with "
            f"{encoder_description}. {_describe_backtest(selection, settings.replace_share, len(replacements))}",
            encoder=encoder_description,
            embedding_store_name=embedding_store.name,
            next_cluster_id=next_id,
            family_count=family_count,
            method=method,
            is_gain_proven=is_gain_proven,
            dispersion=dispersion,
            family_dispersion=family_dispersion,
            novelty_threshold=novelty_threshold,
            notes=_build_notes(selection, len(dataset.skipped)),
        ),
    )


def _describe_backtest(selection: MethodSelection, share: float, replacement_count: int) -> str:
    if not (backtest := selection.backtest):
        return "There is too little history for a backtest, so nothing is recommended."
    if not backtest.has_significant_gain(selection.method):
        return "The backtest finds no gain in blocking ads by their image, so nothing is recommended."
    change, low, high = (gain / backtest.conversions for gain in backtest.conversions_change[selection.method])
    return (
        f"Blocking the worst {share:.0%} would have changed conversions by {change:+.1%} "
        f"({CONFIDENCE_LEVEL:.0%} interval {low:+.1%} to {high:+.1%}). Ads to replace: {replacement_count:,}."
    )


def _build_notes(selection: MethodSelection, skipped_count: int) -> list[str]:
    notes = []
    if skipped_count:
        notes.append(f"Creatives skipped for an unusable image: {skipped_count:,}. See creative_skipped.")
    if selection.accuracy and selection.split != "time":
        notes.append(
            "Too few designs can be tested in time order, so validation and the backtest use holdout families."
        )
    if selection.method == "category":
        notes.append("Images predicted no better than the category, so scores use only category and counts.")
    return notes
