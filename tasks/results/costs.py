"""Builds the tables of the `results` stage, separately for each unit: a result type and a currency."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.results.estimates import MAX_SEGMENTS, CostEstimator, CostSummary
from bidwright.analyses.results.methods import METHODS, MethodScore, compare_methods
from bidwright.analyses.results.observations import (
    Codes,
    Floats,
    MethodFit,
    NotApplicableError,
    Observations,
    combine_codes,
)
from bidwright.storage.errors import InvalidSettingsError
from bidwright.tasks.core.stage import StageOutput
from bidwright.tasks.results import TABLES, ResultsMetadata
from bidwright.tasks.results.rows import UNKNOWN_RESULT_TYPE, EffectiveRows

METHODS_SCHEMA = pa.schema(
    {
        "result_type": pa.string(),
        "currency": pa.string(),
        "method": pa.string(),
        "deviance": pa.float64(),
        "splits": pa.int64(),
        "chosen": pa.bool_(),
        "slope": pa.float64(),
        "dispersion": pa.float64(),
        "note": pa.string(),
    }
)


def estimate_costs(rows: EffectiveRows, method: str) -> StageOutput:
    """Fit `method` to each unit, and return the stage's tables with the units in descending order of spend."""
    unit_index = combine_codes(rows.currency.codes, rows.result_type.codes)
    unit_order = np.argsort(-np.bincount(unit_index, rows.metrics["spend"]), kind="stable")
    outputs = [_estimate_unit(rows, np.flatnonzero(unit_index == index), method) for index in unit_order]
    tables = {name: pa.concat_tables(unit_tables[name] for unit_tables, _ in outputs) for name in TABLES}
    warnings = [warning for _, unit_warnings in outputs for warning in unit_warnings]
    segments, notes = tables["cost_per_result"], [*warnings, *rows.notes]
    if unpaid_count := np.count_nonzero(segments["results_without_spend"].to_numpy()):
        notes.append(
            f"Results in rows with no spend, in {unpaid_count:,} of the segments, are under "
            "results_without_spend and are excluded from every cost."
        )
    if pc.sum(segments.filter(pc.field("result_type") == UNKNOWN_RESULT_TYPE)["spend"]).as_py():
        notes.append(f"Spend without results or an inferable result type is listed as {UNKNOWN_RESULT_TYPE!r}.")
    factor_list = f" by {', '.join(rows.factors)}" if rows.factors else ""
    summary = f"Cost per result of {len(segments):,} segment{'s' * (len(segments) > 1)}{factor_list}."
    return StageOutput(tables, ResultsMetadata(summary=summary, notes=notes, fallback_warnings=warnings))


def _estimate_unit(rows: EffectiveRows, indices: Codes, method: str) -> tuple[dict[str, pa.Table], list[str]]:
    """Return the tables and fallback warnings of the rows at `indices`, which are those of one unit."""
    result_type = rows.result_type.get_values(indices[:1])[0]
    unit = {"result_type": result_type, "currency": rows.currency.get_values(indices[:1])[0]}
    all_rows, first_row_indices = _build_observations(rows, indices)
    paid_rows = all_rows.select_rows(np.flatnonzero(all_rows.spend > 0))
    estimator, methods_table, warnings = None, METHODS_SCHEMA.empty_table(), []
    if len(paid_rows.spend):
        try:
            fit = METHODS[method](paid_rows)
        except NotApplicableError as error:
            warnings.append(f"The {method} method does not apply to {result_type}: {error}. Pooled was used.")
            method, fit = "pooled", METHODS["pooled"](paid_rows)
        estimator = CostEstimator(paid_rows, fit)
        methods_table = _build_methods_table(unit, compare_methods(paid_rows), method, fit)

    def build_table(labels: dict[str, pa.Array], group_index: Codes) -> pa.Table:
        metrics = _compute_metrics(all_rows, paid_rows, group_index, estimator)
        columns = {name: pa.repeat(value, len(metrics["spend"])) for name, value in unit.items()}
        columns |= {name: pa.array(values, from_pandas=True) for name, values in metrics.items()}
        labels = {f"{name}_2" if name in columns else name: values for name, values in labels.items()}
        return pa.table(labels | columns).sort_by("cost_per_result")

    segment_labels = {name: factor.get_values(first_row_indices) for name, factor in rows.factors.items()}
    level_tables = []
    for name, level_index in zip(segment_labels, all_rows.levels, strict=True):
        levels = segment_labels[name].take(np.unique(level_index, return_index=True)[1])
        labels = {"factor": pa.repeat(name, len(levels)), "level": levels}
        level_tables.append(build_table(labels, level_index))
    if not level_tables:
        labels = dict.fromkeys(("factor", "level"), pa.array(["all"]))
        level_tables.append(build_table(labels, all_rows.segment_index[:1]))
    return {
        "cost_per_result": build_table(segment_labels, np.arange(all_rows.segment_count)),
        "cost_per_level": pa.concat_tables(level_tables),
        "result_methods": methods_table,
    }, warnings


def _build_observations(rows: EffectiveRows, indices: Codes) -> tuple[Observations, Codes]:
    """Return the rows at `indices`, and the index in `rows` of each segment's first row."""
    factor_codes = [factor.codes[indices] for factor in rows.factors.values()]
    segment_index = combine_codes(np.zeros(len(indices), np.intp), *factor_codes)
    first_rows = np.unique(segment_index, return_index=True)[1]
    if len(first_rows) > MAX_SEGMENTS:
        raise InvalidSettingsError(
            f"The columns {', '.join(rows.factors)} define {len(first_rows):,} segments, and the limit is "
            f"{MAX_SEGMENTS:,}. Name fewer columns under [results] by."
        )
    level_codes = [combine_codes(codes[first_rows]) for codes in factor_codes]
    levels = np.array(level_codes, np.intp).reshape(-1, len(first_rows))
    metrics = {name: values[indices] for name, values in rows.metrics.items()}
    unsorted = Observations(**metrics, segment_index=segment_index, levels=levels)
    # Sorted, so that the order of rows in the file affects no floating-point sum or validation split.
    return unsorted.select_rows(np.lexsort([*metrics.values(), segment_index])), indices[first_rows]


def _build_methods_table(
    unit: dict[str, pa.Scalar], scores: list[MethodScore], method: str, fit: MethodFit
) -> pa.Table:
    chosen_columns = {"chosen": True, "slope": fit.slope, "dispersion": fit.dispersion}
    records = [
        {"method": score.method, "deviance": score.deviance, "splits": score.split_count, "note": score.note}
        | unit
        | (chosen_columns if score.method == method else {"chosen": False})
        for score in scores
    ]
    return pa.Table.from_pylist(records, METHODS_SCHEMA)


def _compute_metrics(
    all_rows: Observations, paid_rows: Observations, group_index: Codes, estimator: CostEstimator | None
) -> dict[str, Floats]:
    """Return the numeric columns for the groups of segments in `group_index`. NaN is an undefined value."""
    spend = np.bincount(group_index, all_rows.sum_by_segment(all_rows.spend))
    results = np.bincount(group_index, all_rows.sum_by_segment(all_rows.results))
    paid_results = np.bincount(group_index, paid_rows.sum_by_segment(paid_rows.results))
    nans = np.full(len(spend), np.nan)
    costs = estimator.summarize_costs(group_index) if estimator else CostSummary(nans, nans, nans, nans)
    return {
        "spend": spend,
        "results": results,
        "results_without_spend": results - paid_results,
        "raw_cost_per_result": np.divide(spend, paid_results, nans.copy(), where=paid_results > 0),
        "cost_per_result": costs.cost_per_result,
        "low": costs.low,
        "high": costs.high,
        "p_best": costs.p_best,
        "results_per_spend": 1 / costs.cost_per_result,
    }
