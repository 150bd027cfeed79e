"""The application of a calibration to replayed winners and to curves, and the error that it adds."""

from typing import NamedTuple

import numpy as np

from bidwright.analyses.bidding.problem import divide_or_default
from bidwright.analyses.calibration.features import FEATURE_STEP, PARTS, Features
from bidwright.analyses.kernels import Floats, Ints, compile_kernel
from bidwright.analyses.replay.auction import GMV, MEASURES, NO_ROW, Auctions, Ranking, compute_outcome
from bidwright.analyses.replay.curves import Curves
from bidwright.analyses.replay.intrinsics import add_to_row

# Calibrated totals have these columns after MEASURES: uncalibrated GMV, and GMV's derivative by each slope.
PREDICTED_GMV = len(MEASURES)
SLOPE_GRADIENT = slice(PREDICTED_GMV + 1, PREDICTED_GMV + 1 + len(PARTS))
CALIBRATED_COLUMN_COUNT = SLOPE_GRADIENT.stop


class Valuation(NamedTuple):
    """A calibration, arranged for the log of one day. It changes no bid, rank or price per click.

    Attributes:
        part_factors: (len(PARTS), 256) the factor on `pcvr` for each feature value, indexed as uint8.
        ad_factors: (ad_count, 3) each ad's factors on `pctr`, `pcvr` and `item_price`.
    """

    part_factors: Floats
    ad_factors: Floats

    @staticmethod
    def from_slopes(slopes: Floats, ad_factors: Floats) -> "Valuation":
        """Tabulate `slopes`, which are 0 for a part of log `pcvr` that needs no correction."""
        feature_values = np.arange(256, dtype=np.uint8).view(np.int8) * FEATURE_STEP
        return Valuation(np.exp(np.outer(slopes, feature_values)), np.ascontiguousarray(ad_factors))

    def add_totals(self, ranking: Ranking, features: Features, group_index: Ints, totals: Floats) -> None:
        """Add each winner's calibrated results to `totals[group_index[row]]`, of CALIBRATED_COLUMN_COUNT columns."""
        shares, reserve = np.array(ranking.settings.slots), ranking.settings.reserve
        _add_totals(
            self, ranking.auctions, ranking.score, ranking.top_rows, shares, reserve, features, group_index, totals
        )


class CurveAdjustment(NamedTuple):
    """An approximation of a calibration on curves, with arrays of shape (ad_count,).

    A cell's cost is multiplied by `cost_factor`, and its GMV by `gmv_factor * (p / base_pcvr) ** exponent`,
    where `p` is its mean `pcvr`. It is exact at the ad's baseline. `base_pcvr` is NaN if that has no wins.
    """

    cost_factor: Floats
    gmv_factor: Floats
    base_pcvr: Floats
    exponent: Floats

    def select_ads(self, ad_indices: Ints | slice) -> "CurveAdjustment":
        """Return the adjustment of some ads."""
        return CurveAdjustment(*(values[ad_indices] for values in self))

    def adjust_curves(self, curves: Curves, clicks: Floats, conversions: Floats) -> Curves:
        """Return calibrated `curves`, given each cell's uncalibrated cumulative `clicks` and `conversions`."""
        cost, gmv = _adjust_cells(CurveAdjustment(*map(np.array, self)), curves, clicks, conversions)
        return curves._replace(cost=cost, gmv=gmv)


def estimate_gain_error(totals: Floats, base_totals: Floats, slope_covariance: Floats, ad_variance: Floats) -> float:
    """Return the calibration's standard error of log(GMV / baseline GMV), by the delta method.

    Both totals have shape (ad_count, CALIBRATED_COLUMN_COUNT). A factor common to all ads cancels.
    """
    gmv, base_gmv = totals[:, GMV].sum(), base_totals[:, GMV].sum()
    if not (gmv > 0 and base_gmv > 0):
        return 0.0
    difference = totals / gmv - base_totals / base_gmv
    gradient = difference[:, SLOPE_GRADIENT].sum(axis=0)
    return float(np.sqrt(gradient @ slope_covariance @ gradient + difference[:, GMV] ** 2 @ ad_variance))


def estimate_group_errors(amounts: Floats, group_index: Ints, ad_variance: Floats, shared_variance: Floats) -> Floats:
    """Return the relative standard error of each group's sum of `amounts`, which has shape (ad_count,).

    Errors with `ad_variance` are independent. Those with `shared_variance` count as perfectly correlated.
    """
    variance = np.bincount(group_index, amounts**2 * ad_variance)
    variance += np.bincount(group_index, amounts * np.sqrt(shared_variance)) ** 2
    return divide_or_default(np.sqrt(variance), np.bincount(group_index, amounts).astype(float), 0.0)


@compile_kernel
def _add_totals(
    valuation: Valuation,
    auctions: Auctions,
    score: Floats,
    top_rows: Ints,
    shares: Floats,
    reserve: float,
    features: Features,
    group_index: Ints,
    totals: Floats,
) -> None:
    part_factors, ad_factors = valuation
    for auction in range(len(top_rows)):
        for slot in range(len(shares)):
            if top_rows[auction, slot] == NO_ROW:
                break
            row, next_row = top_rows[auction, slot] & 0x7FFFFFFF, top_rows[auction, slot + 1]
            _, clicks, conversions, cost, predicted_gmv = compute_outcome(
                auctions, score, row, next_row, shares[slot], reserve
            )
            ad = np.uint32(auctions.ad_index[row])
            click_factor = ad_factors[ad, 0]
            factor = click_factor * ad_factors[ad, 1]
            for part in range(len(PARTS)):
                factor *= part_factors[part, np.uint8(features[row, part])]
            gmv = predicted_gmv * factor * ad_factors[ad, 2]
            measures = (1.0, clicks * click_factor, conversions * factor, cost * click_factor, gmv, predicted_gmv)
            step = gmv * FEATURE_STEP
            gradient = (
                step * features[row, 0],
                step * features[row, 1],
                step * features[row, 2],
                step * features[row, 3],
            )
            add_to_row(totals, group_index[row], measures + gradient)


@compile_kernel
def _adjust_cells(
    adjustment: CurveAdjustment, curves: Curves, clicks: Floats, conversions: Floats
) -> tuple[Floats, Floats]:
    cost, gmv = np.empty((2, len(clicks)))
    for ad in range(len(curves.offsets) - 1):
        total = previous_gmv = previous_clicks = previous_conversions = 0.0
        for cell in range(curves.offsets[ad], curves.offsets[ad + 1]):
            pcvr = (conversions[cell] - previous_conversions) / (clicks[cell] - previous_clicks)
            ratio = pcvr / adjustment.base_pcvr[ad]
            factor = ratio ** adjustment.exponent[ad] if 0 < ratio < np.inf else 1.0
            total += (curves.gmv[cell] - previous_gmv) * factor * adjustment.gmv_factor[ad]
            cost[cell], gmv[cell] = curves.cost[cell] * adjustment.cost_factor[ad], total
            previous_gmv, previous_clicks, previous_conversions = curves.gmv[cell], clicks[cell], conversions[cell]
    return cost, gmv
