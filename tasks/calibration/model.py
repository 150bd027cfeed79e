"""A fitted calibration, and its application to the replay of a window."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.calibration.valuation import Valuation, estimate_gain_error, estimate_group_errors
from bidwright.analyses.kernels import Floats, Ints
from bidwright.storage.store.manifests import ObjectRef
from bidwright.tasks.calibration import CalibrationMetadata
from bidwright.tasks.calibration.daily import DAY_OUTCOMES_STAGE, get_pcvr_level
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.replay.batches import ReplayBatch
from bidwright.tasks.replay.window import Window

FACTOR_COLUMNS = ("click_factor", "conversion_factor", "value_factor")
VARIANCE_COLUMNS = ("click_variance", "click_shared_variance", "conversion_variance", "conversion_shared_variance")
AD_COLUMN_DEFAULTS = dict.fromkeys(FACTOR_COLUMNS, 1.0) | dict.fromkeys(VARIANCE_COLUMNS, 0.0)


@dataclass(frozen=True)
class Calibration:
    """`ads` has `ad_id`, FACTOR_COLUMNS, and the VARIANCE_COLUMNS of the factors' logarithms."""

    metadata: CalibrationMetadata
    ads: pa.Table

    def select_ads(self, ad_ids: pa.Array) -> "Calibration":
        """Return the calibration of `ad_ids`, in that order. An unknown ad gets the market's factors."""
        rows = self.ads.take(pc.index_in(ad_ids, self.ads["ad_id"].combine_chunks()))
        defaults = AD_COLUMN_DEFAULTS | dict(zip(FACTOR_COLUMNS, self.metadata.default_factors, strict=True))
        columns = {name: rows[name].fill_null(value) for name, value in defaults.items()}
        return replace(self, ads=pa.table({"ad_id": ad_ids} | columns))

    def compute_ad_factors(self, window: Window) -> Floats:
        """Return FACTOR_COLUMNS at the level of pcvr at which `window` is replayed, shape (ad_count, 3)."""
        # One level serves all days, because an older day's value scale also includes changes of item_price.
        last_log = window.logs[-1]
        pcvr_level = get_pcvr_level(window.store, last_log) * window.value_scales.get(last_log.day, 1.0)
        level_factor = (pcvr_level / self.metadata.reference_level) ** self.metadata.level_slope
        return self._stack_columns(*FACTOR_COLUMNS).T * [1, level_factor, 1]

    def calibrate_batches(self, context: StageContext, window: Window, batches: list[ReplayBatch]) -> list[ReplayBatch]:
        """Return `batches` with their valuation and features. `ads` must be those of `window`."""
        valuations, ad_factors = [], self.compute_ad_factors(window)
        feature_objects: dict[str, ObjectRef] = {}
        for log, ad_indices in zip(window.logs, window.ad_indices, strict=True):
            valuations.append(Valuation.from_slopes(np.array(self.metadata.slopes), ad_factors[ad_indices]))
            objects = DAY_OUTCOMES_STAGE.load_manifest(context.with_day(log.day)).tables["features"]
            feature_objects |= dict(zip((item.key for item in log.tables["partitions"]), objects, strict=True))
        return [
            replace(
                batch,
                valuation=valuations[batch.day_index],
                features=[feature_objects[partition.key] for partition in batch.partitions],
            )
            for batch in batches
        ]

    def estimate_gain_error(self, totals: Floats, base_totals: Floats) -> float:
        """Return the standard error of log(GMV / baseline GMV), given both calibrated totals by ad."""
        ad_variance = self._stack_columns("click_variance", "conversion_variance").sum(axis=0)
        return estimate_gain_error(totals, base_totals, np.array(self.metadata.slope_covariance), ad_variance)

    def estimate_campaign_errors(self, cost: Floats, gmv: Floats, campaign_index: Ints) -> dict[str, Floats]:
        """Return the relative standard errors of each campaign's cost and GMV, given each ad's."""
        click_variances, conversion_variances = self._stack_columns(*VARIANCE_COLUMNS).reshape(2, 2, -1)
        return {
            "cost_error": estimate_group_errors(cost, campaign_index, *click_variances),
            "gmv_error": estimate_group_errors(gmv, campaign_index, *(click_variances + conversion_variances)),
        }

    def _stack_columns(self, *names: str) -> Floats:
        return np.array([self.ads[name].to_numpy() for name in names])
