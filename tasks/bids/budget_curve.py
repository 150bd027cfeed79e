"""The budget curve: a campaign's maximum GMV at each budget, with its competitors' bids fixed."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.bidding.frontier import compute_frontier
from bidwright.analyses.bidding.problem import BiddingProblem
from bidwright.analyses.replay.curves import Curves
from bidwright.storage.errors import MissingDataError
from bidwright.tasks.bids.ads import build_ads, find_replaced_ads, read_ad_curves
from bidwright.tasks.bids.calibration import read_calibrated_ads
from bidwright.tasks.bids.exhaustion import ExhaustionCorrection
from bidwright.tasks.bids.goals import get_effective_goals
from bidwright.tasks.core.formatting import format_names
from bidwright.tasks.core.stage import StageContext, get_published_manifest, to_table
from bidwright.tasks.curves import CurvesMetadata


def compute_budget_curve(context: StageContext, campaign_id: str) -> pa.Table:
    """Return one row per budget, computed from the curves published for the context's day.

    The schema metadata has `gmv_unit`, and the campaign's `base_cost` and `base_gmv` on keyword bids.
    """
    manifest = get_published_manifest(context.store, "curves", context.day)
    metadata = CurvesMetadata.from_manifest(manifest)
    all_ads, adjustment = read_calibrated_ads(context.store, manifest)
    ad_indices = np.flatnonzero(pc.equal(all_ads["campaign_id"], campaign_id))
    if not len(ad_indices):
        valid_ids = format_names(pc.unique(all_ads["campaign_id"]).sort().to_pylist())
        raise MissingDataError(
            f"There is no campaign {campaign_id!r} in the window to {context.day}. Use one of {valid_ids}."
        )
    ad_table = all_ads.take(ad_indices)
    ad_ids, campaign_ids = ad_table["ad_id"].combine_chunks(), ad_table["campaign_id"].combine_chunks()
    goals = get_effective_goals(context, ad_ids, campaign_ids)
    ad_curves = read_ad_curves(context.store, manifest, all_ads["ad_id"].combine_chunks(), ad_indices, adjustment)
    cell_count = sum(len(curve.grid_point) for curve in ad_curves)
    chunk = slice(0, len(ad_table)), Curves.concat_ads(ad_curves, cell_count)
    ads, curves = build_ads(ad_table, [chunk], cell_count, goals)
    ads = ads.clear_base_totals(find_replaced_ads(ad_table, len(metadata.days), goals.campaign_index))
    if "activity" in manifest.tables:  # absent before version 0.4.0
        cost_factor = adjustment.cost_factor[ad_indices] if adjustment else 1.0
        exhaustion = ExhaustionCorrection.from_curves(context, manifest, ad_table, ads, goals, cost_factor)
        ads, curves, goals = exhaustion.correct_inputs(ads, curves, goals)
    campaigns = replace(goals.campaigns, goal=np.array(["gmv"], object))
    problem = BiddingProblem(ads, campaigns, context.settings.bids)
    baseline = {"base_cost": str(problem.base_cost[0]), "base_gmv": str(problem.base_gmv[0])}
    table = to_table(compute_frontier(problem, curves))
    return table.replace_schema_metadata(baseline | {"gmv_unit": metadata.gmv_unit})
