"""Persistence of the clusters between runs: they are reused until a refit is due, and keep their ids."""

from datetime import date

import numpy as np
import pyarrow as pa

from bidwright.analyses.creatives.clusters import Clusters, fit_clusters
from bidwright.analyses.creatives.history import Designs
from bidwright.analyses.creatives.search import list_group_members
from bidwright.analyses.kernels import Ints
from bidwright.storage.store.manifests import Manifest, Store
from bidwright.tasks.core.stage import StageContext

FittedClusters = dict[str | None, tuple[Clusters, date]]  # category name -> clusters and day of the fit


def read_clusters(store: Store, manifest: Manifest) -> FittedClusters:
    """Return the clusters that a run stored."""
    return {
        row["category"]: (
            Clusters(np.array(row["centres"], np.float32), np.array(row["ids"]), row["designs"]),
            row["fitted_on"],
        )
        for row in store.read_table(manifest, "centres").to_pylist()
    }


def update_clusters(
    context: StageContext, previous: FittedClusters, next_id: int, designs: Designs, names: list[str | None]
) -> tuple[FittedClusters, Ints, int]:
    """Refit the categories that are new or due. `names` maps a category's code to its name.

    Returns each category's clusters, each design's cluster id, and the next unused id.
    """
    settings, cluster = context.settings.creatives, np.empty(len(designs.category), np.int64)
    max_clusters = settings.max_clusters
    fitted: FittedClusters = {}
    for name, members in zip(names, list_group_members(designs.category, len(names)), strict=True):
        rows = designs.image_index[members]
        clusters, fit_day = previous.get(name, (None, context.day))
        is_due = (context.day - fit_day).days >= settings.refit_days
        if not clusters or is_due or clusters.needs_refit(len(rows)) or len(clusters.ids) > max_clusters:
            clusters = fit_clusters(designs.features, rows, max_clusters, next_id, clusters)
            fit_day, next_id = context.day, max(next_id, int(clusters.ids.max()) + 1)
        fitted[name], cluster[members] = (clusters, fit_day), clusters.assign_ids(designs.features, rows)
    return fitted, cluster, next_id


def build_centers_table(fitted: FittedClusters) -> pa.Table:
    """Return the internal table that `read_clusters` reads."""
    return pa.Table.from_pylist(
        [
            {
                "category": name,
                "centres": clusters.centers.tolist(),
                "ids": clusters.ids.tolist(),
                "designs": clusters.design_count,
                "fitted_on": fit_day,
            }
            for name, (clusters, fit_day) in fitted.items()
        ]
    )
