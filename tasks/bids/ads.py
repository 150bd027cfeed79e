"""Conversion of a `curves` manifest into the optimizer's inputs."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from bidwright.analyses.bidding.problem import AdArrays
from bidwright.analyses.calibration.valuation import CurveAdjustment
from bidwright.analyses.kernels import Ints, Mask
from bidwright.analyses.replay.auction import MEASURES
from bidwright.analyses.replay.curves import Curves
from bidwright.storage.store.manifests import Manifest, ObjectRef, Store
from bidwright.tasks.bids.calibration import calibrate_ad_table
from bidwright.tasks.bids.goals import GoalArrays
from bidwright.tasks.curves.stage import count_cells, iter_curves

MIN_REGULAR_DAILY_AUCTIONS = 10  # an ad with this many auctions per day is not absent for a day by chance


def load_ads(
    store: Store, manifest: Manifest, goals: GoalArrays, calibrated_ads: pa.Table | None = None
) -> tuple[AdArrays, Curves]:
    """Return all ads of a `curves` manifest, and their curves clipped to their alpha limits.

    `calibrated_ads`, a plan's table `ad_calibration`, calibrates both.
    """
    ad_table, adjustment = calibrate_ad_table(store.read_table(manifest, "ads"), calibrated_ads)
    chunks = _iter_adjusted_curves(store, manifest.tables["curves"], ad_table["ad_id"].combine_chunks(), adjustment)
    return build_ads(ad_table, chunks, count_cells(manifest), goals)


def build_ads(
    ad_table: pa.Table, chunks: Iterable[tuple[slice, Curves]], cell_count: int, goals: GoalArrays
) -> tuple[AdArrays, Curves]:
    """Return the ads of `ad_table`, and their curves clipped to their alpha limits.

    Args:
        ad_table: Some or all rows of the `ads` table of a `curves` manifest.
        chunks: Consecutive slices of those rows, each with its curves.
        cell_count: The total number of cells in `chunks`.
        goals: The goals of the same ads.
    """
    tk, logged_cost = ad_table["tk"].to_numpy(), ad_table["logged_cost"].to_numpy()
    base_rate = np.where(tk > 0, tk, 1.0)
    min_rate, max_rate = base_rate * goals.alpha_min, base_rate * goals.alpha_max
    neutral_rate = np.empty(len(tk))

    def iter_clipped_curves() -> Iterator[Curves]:
        for rows, curves in chunks:
            # The neutral rate can be outside the limits, so it is found before the curves are clipped.
            ad_indices = np.arange(rows.stop - rows.start)
            neutral_rate[rows] = curves.find_rate(curves.cost, ad_indices, logged_cost[rows], base_rate[rows])
            yield curves.clip_to_rates(min_rate[rows], max_rate[rows])

    clipped_curves = Curves.concat_ads(iter_clipped_curves(), cell_count)
    ads = AdArrays(
        campaign_index=goals.campaign_index,
        auction_count=ad_table["auctions"].to_numpy(),
        win_count=ad_table["base_impressions"].to_numpy() * ad_table["days"].to_numpy(),
        is_active=ad_table["running"].to_numpy(),
        tk=tk,
        neutral_rate=np.where(tk > 0, neutral_rate, np.nan),
        base_totals=np.column_stack([ad_table[f"base_{name}"].to_numpy() for name in MEASURES]),
        alpha_min=goals.alpha_min,
        alpha_max=goals.alpha_max,
        frozen=goals.frozen,
        day_count=ad_table["days"].to_numpy(),
        is_inconsistent=ad_table["inconsistent"].to_numpy() if "inconsistent" in ad_table.column_names else np.False_,
    )
    return ads, clipped_curves


def find_replaced_ads(ad_table: pa.Table, logged_day_count: int, campaign_index: Ints) -> Mask:
    """Return a mask of the ads that stopped during the window, in campaigns that also started new ads.

    A new ad's daily mean counts in full, so counting these too would charge the budget twice for its traffic.
    """
    auction_count, day_count, is_active = (ad_table[name].to_numpy() for name in ("auctions", "days", "running"))
    is_regular = auction_count >= MIN_REGULAR_DAILY_AUCTIONS * day_count
    is_new = is_regular & is_active & (day_count < logged_day_count)
    return is_regular & ~is_active & np.isin(campaign_index, campaign_index[is_new])


def read_ad_curves(
    store: Store, manifest: Manifest, ad_ids: pa.Array, ad_indices: Ints, adjustment: CurveAdjustment | None = None
) -> list[Curves]:
    """Return the curve of each of `ad_indices`, which index `ad_ids` and `adjustment`, reading few objects."""
    objects = [
        object_ref
        for object_ref in manifest.tables["curves"]
        if (bounds := object_ref.ad_range) and ((bounds[0] <= ad_indices) & (ad_indices <= bounds[1])).any()
    ]
    curve_by_index = {}
    for ad_slice, curves in _iter_adjusted_curves(store, objects, ad_ids, adjustment):
        for index in ad_indices[(ad_slice.start <= ad_indices) & (ad_indices < ad_slice.stop)].tolist():
            curve_by_index[index] = curves.select_ad(index - ad_slice.start)
    return [curve_by_index[index] for index in ad_indices.tolist()]


def _iter_adjusted_curves(
    store: Store, objects: list[ObjectRef], ad_ids: pa.Array, adjustment: CurveAdjustment | None
) -> Iterator[tuple[slice, Curves]]:
    for object_ref, (ad_slice, curves) in zip(objects, iter_curves(store, objects, ad_ids), strict=True):
        if adjustment:
            cells = store.read_parquet(object_ref, ["clicks", "conversions"])
            yield ad_slice, adjustment.select_ads(ad_slice).adjust_curves(curves, *map(np.array, cells.columns))
        else:
            yield ad_slice, curves
