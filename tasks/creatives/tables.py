"""The output tables of the creatives stage."""

from typing import Any

import numpy as np
import pyarrow as pa

from bidwright.analyses.creatives.backtest import compare_within_campaigns
from bidwright.analyses.creatives.model import MethodSelection
from bidwright.analyses.creatives.parameters import CreativeSettings
from bidwright.analyses.creatives.rates import GammaPosterior, RateEstimator
from bidwright.analyses.creatives.search import Neighbors
from bidwright.analyses.kernels import Floats, Ints, Mask
from bidwright.tasks.creatives.clusters import FittedClusters
from bidwright.tasks.creatives.dataset import CreativeDataset, to_codes

SIMILAR_DESIGN_COUNT = 3
ACTIONS = ("ended", "keep", "replace")
ENDED, KEEP, REPLACE = range(len(ACTIONS))
METHODS_SCHEMA = pa.schema(
    {"method": pa.string(), "split": pa.string(), "designs": pa.int64()}
    | {"rank_correlation": pa.float64(), "error": pa.float64(), "chosen": pa.bool_()}
)
CLUSTERS_SCHEMA = pa.schema(
    {"category": pa.string(), "cluster": pa.int64(), "designs": pa.int64(), "ads": pa.int64()}
    | {"clicks": pa.float64(), "conversions": pa.float64(), "cr": pa.float64(), "fitted_on": pa.date32()}
)
BACKTEST_SCHEMA = pa.schema(
    {"strategy": pa.string(), "split": pa.string(), "campaigns": pa.int64(), "ads": pa.int64()}
    | {
        name: pa.float64()
        for measure in ("conversions", "profit")
        for name in (measure, f"extra_{measure}", f"{measure}_change", f"{measure}_low", f"{measure}_high")
    }
)


def select_or_null(values: pa.Array, indices: Ints) -> pa.Array:
    """Return `values[indices]`, with null where the index is negative."""
    return values.take(pa.array(indices, mask=indices < 0))


def build_rate_columns(rates: GammaPosterior) -> dict[str, Floats]:
    """Return the columns `predicted_cr`, `low` and `high`."""
    low, high = rates.compute_interval()
    return {"predicted_cr": rates.mean, "low": low, "high": high}


def build_similarity_columns(
    designs: pa.Table, neighbors: Neighbors, similarity: Floats, is_novel: Mask
) -> dict[str, Any]:
    """Return the columns `novel`, `similarity` and `similar_N`. `neighbors` indexes the rows of `designs`."""
    similar_ids = {
        f"similar_{rank}": select_or_null(designs["creative_id"], indices)
        for rank, indices in enumerate(neighbors.index[:, :SIMILAR_DESIGN_COUNT].T, 1)
    }
    return {"novel": is_novel, "similarity": pa.array(similarity, from_pandas=True), **similar_ids}


def build_designs_table(dataset: CreativeDataset, estimator: RateEstimator) -> pa.Table:
    """Return the internal `designs` table: each design's first ad, cluster and totals."""
    first_ad = np.unique(dataset.history.ads.design_index, return_index=True)[1]
    return pa.table(
        {name: dataset.ads[name].take(first_ad) for name in ("creative_id", "content", "family", "category")}
        | {"cluster": estimator.cluster, "clicks": estimator.clicks, "conversions": estimator.conversions}
    )


def build_score_tables(
    dataset: CreativeDataset,
    settings: CreativeSettings,
    rates: GammaPosterior,
    design_columns: pa.Table,
    is_gain_proven: bool,
) -> tuple[pa.Table, pa.Table]:
    """Return `creative_scores` and `creative_replacements`, which is empty unless `is_gain_proven`.

    `rates` has one entry per ad, and `design_columns` one row per design.
    """
    ads, totals, last_day = dataset.ads, dataset.history.ads, dataset.ads["last_day"].to_numpy()
    active = np.flatnonzero(dataset.is_current & (last_day > dataset.last_day - settings.active_days))
    comparison = compare_within_campaigns(totals.campaign_index[active], rates[active], settings.replace_share)
    replaced, kept_rate = active[comparison.should_replace], comparison.kept_rate[comparison.should_replace]
    action = np.full(len(ads), ENDED)
    action[active] = KEEP
    action[replaced] = REPLACE if is_gain_proven else KEEP
    p_worse = np.full(len(ads), np.nan)
    p_worse[active] = comparison.p_worse

    ad_designs = design_columns.take(totals.design_index)
    scores = pa.table(
        {name: ads[name] for name in ("creative_id", "campaign_id", "category", "family")}
        | {"cluster": ad_designs["cluster"]}
        | build_rate_columns(rates)
        | {"action": pa.array(ACTIONS).take(action), "p_worse": pa.array(p_worse, from_pandas=True)}
        | {name: ads[name] for name in ("clicks", "conversions")}
        | {name: ad_designs[name] for name in ad_designs.column_names}
        | {"image": ads["image"]}
    )
    # One ad per creative: by action (replace, keep, most recently ended), then by clicks.
    order = np.lexsort((-totals.clicks, -last_day * (action == ENDED), -action, ~dataset.is_current))
    selected = order[np.unique(to_codes(ads["creative_id"])[order], return_index=True)[1]]

    names = ("creative_id", "campaign_id", "predicted_cr", "low", "high", "p_worse", "clicks", "conversions")
    best_ads = active[comparison.best_ad_index[comparison.should_replace]]
    replacements = pa.table(
        {name: scores[name].take(replaced) for name in names}
        | {"rest_cr": kept_rate, "replace_with": ads["creative_id"].take(best_ads)}
    )
    conversion_gap = (rates.mean[replaced] - kept_rate) * (totals.clicks[replaced] + 1)
    return (
        scores.take(selected[dataset.is_current[selected]]).sort_by("creative_id"),
        replacements.take(np.argsort(conversion_gap, kind="stable")[: len(replaced) if is_gain_proven else 0]),
    )


def build_clusters_table(fitted: FittedClusters, estimator: RateEstimator, cluster_by_ad: Ints) -> pa.Table:
    """Return `creative_clusters`: one row per non-empty cluster."""
    id_count = max(int(clusters.ids.max()) for clusters, _ in fitted.values()) + 1
    design_counts, clicks, conversions = (
        np.bincount(estimator.cluster, weights, id_count) for weights in (None, estimator.clicks, estimator.conversions)
    )
    ad_counts = np.bincount(cluster_by_ad, minlength=id_count)
    columns = (design_counts, ad_counts, clicks, conversions, list(map(_compute_ratio, conversions, clicks)))
    rows = [
        (category, cluster_id, *(column[cluster_id] for column in columns), fit_day)
        for category, (clusters, fit_day) in fitted.items()
        for cluster_id in clusters.ids
        if design_counts[cluster_id]
    ]
    return _build_table(CLUSTERS_SCHEMA, rows).sort_by([("category", "ascending"), ("cr", "descending")])


def build_methods_table(selection: MethodSelection) -> pa.Table:
    """Return `creative_methods`: one row per validated method."""
    split, selected_method = selection.split, selection.method
    rows = [
        (method, split, result.design_count, result.rank_correlation, result.error, method == selected_method)
        for method, result in selection.accuracy.items()
    ]
    return _build_table(METHODS_SCHEMA, rows)


def build_backtest_table(selection: MethodSelection) -> pa.Table:
    """Return `creative_backtest`: one row per blocking strategy."""
    rows = []
    if backtest := selection.backtest:
        for strategy in backtest.conversions_change:
            row: list[object] = [strategy, selection.split, backtest.campaign_count, backtest.ad_count]
            for total, change in (
                (backtest.conversions, backtest.conversions_change[strategy]),
                (backtest.profit, backtest.profit_change[strategy]),
            ):
                row += [total, change[0], *(_compute_ratio(value, total) for value in change)]
            rows.append(row)
    return _build_table(BACKTEST_SCHEMA, rows)


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator > 0 else None


def _build_table(schema: pa.Schema, rows: list[Any]) -> pa.Table:
    """Return `rows` as a table in which NaN is null."""
    columns = [
        pa.array([row[index] for row in rows], field.type, from_pandas=True) for index, field in enumerate(schema)
    ]
    return pa.table(columns, schema=schema)
