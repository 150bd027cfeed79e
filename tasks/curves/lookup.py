"""Lookups on a day's published curves, by ad id and alpha."""

from collections.abc import Sequence
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from bidwright.analyses.kernels import Floats, Ints
from bidwright.analyses.replay.curves import Curves
from bidwright.storage.errors import MissingDataError, NonStringIdError
from bidwright.storage.store.manifests import Store
from bidwright.tasks.core.stage import get_published_manifest
from bidwright.tasks.curves.stage import count_cells, iter_curves


class ResponseCurves:
    """Each ad's daily totals as a function of its alpha, with every other ad bidding as logged."""

    def __init__(self, store: Store, day: date | None) -> None:
        manifest = get_published_manifest(store, "curves", day)
        ads = store.read_table(manifest, "ads", ["ad_id", "tk"])
        self.ad_ids, self.tk = ads["ad_id"].combine_chunks(), ads["tk"].to_numpy()
        chunks = (curves for _, curves in iter_curves(store, manifest.tables["curves"], self.ad_ids))
        self._curves = Curves.concat_ads(chunks, count_cells(manifest))

    def forward(self, ad_ids: Sequence[str], alpha: ArrayLike) -> tuple[Floats, Floats]:
        """Return each ad's cost and GMV at `alpha`, which is a scalar or has one value per ad."""
        ad_indices = self._get_ad_indices(ad_ids)
        take_rates = _to_nonnegative_array(alpha, "alpha", len(ad_indices)) * self.tk[ad_indices]
        cost, gmv, _ = self._curves.interpolate_totals(ad_indices, np.nan_to_num(take_rates))
        return cost, gmv

    def inverse(self, ad_ids: Sequence[str], cost: ArrayLike) -> Floats:
        """Return the alpha at which each ad's spend is nearest to `cost`. Ties go to the alpha closest to 1."""
        ad_indices = self._get_ad_indices(ad_ids)
        target_cost, tk = _to_nonnegative_array(cost, "cost", len(ad_indices)), self.tk[ad_indices]
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._curves.find_rate(self._curves.cost, ad_indices, target_cost, tk) / tk

    def _get_ad_indices(self, ad_ids: Sequence[str]) -> Ints:
        try:
            ids = pa.array(ad_ids, pa.string())
        except pa.ArrowException:
            raise NonStringIdError from None
        indices = pc.index_in(ids, self.ad_ids)
        if indices.null_count:
            raise MissingDataError(f"There is no curve for ad {ids.filter(indices.is_null())[0].as_py()!r}.")
        return indices.to_numpy()


def _to_nonnegative_array(values: ArrayLike, parameter_name: str, length: int) -> Floats:
    array = np.broadcast_to(np.asarray(values, float), length)
    if not (is_valid := array >= 0).all():
        raise ValueError(f"{parameter_name} must be a non-negative number, but got {array[~is_valid][0]}")
    return array
