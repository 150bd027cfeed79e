"""The published tables and the summary of the `context` stage."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from bidwright.analyses.context.features import filter_counts
from bidwright.analyses.context.model_selection import CONSTANT, CandidateResult, ModelSelection
from bidwright.analyses.context.one_class import project_rows
from bidwright.analyses.context.placements import estimate_placement_rates
from bidwright.analyses.context.sampling import rank_values
from bidwright.tasks.context.dataset import ImpressionWindow
from bidwright.tasks.core.stage import to_table

MAX_POINTS_PER_CLASS = 1000
CALIBRATION_COLUMNS = ("share", "predicted", "observed", "observed_low", "observed_high")
PROJECTION_SCHEMA = pa.schema([("x", "f8"), ("y", "f8"), ("clicked", "bool"), ("predicted_click", "bool")])


def build_models_table(results: Sequence[CandidateResult], chosen: CandidateResult) -> pa.Table:
    """Return `context_models`: the metrics of each model."""
    metrics = {name: np.array([result.metrics[name] for result in results]) for name in chosen.metrics}
    names = np.array([result.name for result in results])
    return to_table({"model": names, "chosen": names == chosen.name} | metrics)


def build_calibration_table(results: Sequence[CandidateResult]) -> pa.Table:
    """Return `context_calibration`: the calibration bins of each model."""
    rows = [(result.name, row) for result in results for row in result.calibration]
    columns = {name: np.array([row[name] for _, row in rows]) for name in CALIBRATION_COLUMNS}
    return to_table({"model": pa.array([name for name, _ in rows], pa.string())} | columns)


def build_placements_table(counts: pa.Table, column: str | None) -> pa.Table:
    """Return `context_placements`: the click rate of each value of `column`, best first."""
    totals = rank_values(filter_counts(counts, column or "")).drop_null()
    clicks, impressions = (totals[name].to_numpy().astype(float) for name in ("clicks", "impressions"))
    columns = {"column": pa.repeat(column or "", len(totals)), "placement": totals["value"]}
    columns |= {"impressions": totals["impressions"], "clicks": totals["clicks"]}
    return pa.table(columns | estimate_placement_rates(clicks, impressions)).sort_by([("low", "descending")])


def build_projection_table(selection: ModelSelection, one_class_result: CandidateResult | None) -> pa.Table:
    """Return `context_projection`: equally many clicked and unclicked test rows, on two principal components."""
    if not one_class_result:
        return PROJECTION_SCHEMA.empty_table()
    test = selection.test
    clicked_rows, unclicked_rows = np.flatnonzero(test.clicks), np.flatnonzero(test.impressions > test.clicks)
    size = min(MAX_POINTS_PER_CLASS, *(len(rows) for rows in (clicked_rows, unclicked_rows) if len(rows)))
    rows = np.concatenate([clicked_rows[:size], unclicked_rows[:size]])
    x, y = project_rows(test.matrix.select_rows(rows), selection.features).T
    is_clicked = np.arange(len(rows)) < len(clicked_rows[:size])
    return pa.table([x, y, is_clicked, one_class_result.predicts_click[rows]], schema=PROJECTION_SCHEMA)


def build_summary(window: ImpressionWindow, chosen: CandidateResult, has_candidates: bool) -> str:
    """Return the stage's summary. `has_candidates` is whether any model but the constant was fitted."""
    metrics, click_count, impression_count = chosen.metrics, window.click_count, window.impression_count
    data = f"{impression_count:,} impressions with {click_count:,} clicks on {len(window.manifests)} day(s)"
    if not window.has_rates:
        result = f"{chosen.name} accepts {metrics['click_recall']:.0%} of held-out clicks"
        result = result if has_candidates else "they are too few, or too similar, to fit a model"
        return f"The log has only clicks, so no click rate can be estimated. From {data}: {result}."
    if chosen.name == CONSTANT:
        reason = "no model beats the constant" if has_candidates else "too little data to fit a model"
        rate = click_count / impression_count
        return f"No signal: {reason} on {data}. The constant click rate, {rate:.3%}, is published."
    return (
        f"Chose {chosen.name} on {data}. On the test rows: AUC {metrics['auc']:.3f} ({metrics['auc_low']:.3f} to "
        f"{metrics['auc_high']:.3f}), log loss {metrics['log_loss']:.4f}, {metrics['gain']:.1%} below the constant's."
    )
