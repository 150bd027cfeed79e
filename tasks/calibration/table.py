"""The rows of the table `conversion_calibration`."""

from statistics import NormalDist
from typing import Any

import numpy as np
import pyarrow as pa

from bidwright.analyses.calibration.regression import CountData, CountFit
from bidwright.analyses.calibration.valuation import estimate_group_errors
from bidwright.analyses.evaluation.comparison import CONFIDENCE_LEVEL
from bidwright.analyses.kernels import Floats, Ints

SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("quantity", "scope", "name")]
    + [(name, pa.float64()) for name in ("observed", "predicted", "estimate", "low", "high")]
)
NORMAL_QUANTILE = NormalDist().inv_cdf((1 + CONFIDENCE_LEVEL) / 2)


def build_rows(**columns: Any) -> pa.Table:
    """Return rows with SCHEMA. A scalar is repeated, and an absent column is null."""
    row_count = max((len(values) for values in columns.values() if not np.isscalar(values)), default=1)
    arrays = (columns.get(name) for name in SCHEMA.names)
    return pa.table(
        [
            pa.repeat(pa.scalar(values, field.type), row_count) if values is None or np.isscalar(values) else values
            for values, field in zip(arrays, SCHEMA, strict=True)
        ],
        schema=SCHEMA,
    )


def concat_rows(tables: list[pa.Table]) -> pa.Table:
    """Concatenate `tables`, with the few rows on the whole market first and those of the ads last."""
    table = pa.concat_tables(tables)
    scope = table["scope"].to_numpy()
    return table.take(np.argsort((scope != "market") * 1 + (scope == "category") + 2 * (scope == "ad"), kind="stable"))


def build_slope_rows(fit: CountFit, names: tuple[str, ...]) -> pa.Table:
    """Return a row for each coefficient after the intercept. A slope of 1 needs no correction; 0 is noise."""
    slopes, margin = 1 + fit.coefficients[1:], NORMAL_QUANTILE * np.sqrt(fit.covariance.diagonal()[1:])
    return build_rows(
        quantity="slope", scope="market", name=list(names), estimate=slopes, low=slopes - margin, high=slopes + margin
    )


def build_count_rows(
    quantity: str,
    data: CountData,
    fit: CountFit,
    market_variance: float,
    ad_ids: pa.Array,
    categories: pa.DictionaryArray,
) -> pa.Table:
    """Return the fitted over the predicted count for the market, and for each category and ad with a prediction."""
    ad_count, factors = len(ad_ids), fit.factors
    ad_predicted = np.bincount(data.ad_index, data.predicted, ad_count)

    def build_scope_rows(scope: str, names: pa.Array, group_index: Ints, errors: Floats | float) -> pa.Table:
        totals = np.array([np.bincount(group_index, values) for values in (data.counts, ad_predicted, fit.fitted)])
        groups = np.flatnonzero((totals[1] > 0) & (names.to_numpy(zero_copy_only=False) != ""))
        observed, predicted, fitted = totals[:, groups]
        ratio, margin = fitted / predicted, np.exp(NORMAL_QUANTILE * np.broadcast_to(errors, len(names))[groups])
        counts = {"observed": observed, "predicted": predicted}
        interval = {"estimate": ratio, "low": ratio / margin, "high": ratio * margin}
        return build_rows(quantity=quantity, scope=scope, name=names.take(groups), **counts, **interval)

    tables = [build_scope_rows("market", pa.nulls(1, pa.string()), np.zeros(ad_count, int), market_variance**0.5)]
    shared_variance = factors.category_variance + market_variance
    for scope, names, group_index in (
        ("category", categories.dictionary, data.category_index),
        ("ad", ad_ids, np.arange(ad_count)),
    ):
        errors = estimate_group_errors(fit.fitted, group_index, factors.ad_variance, shared_variance)
        tables.append(build_scope_rows(scope, names, group_index, errors))
    return pa.concat_tables(tables)
