"""The `results` stage: cost per result by segment, from all export rows that have ended by the run's day."""

from bidwright.storage.ingest.results.metadata import Export, list_exports
from bidwright.tasks.core.stage import NoInputError, Stage, StageContext, StageOutput


def _list_available_exports(context: StageContext) -> list[Export]:
    exports = list_exports(context.store)
    if available_exports := [export for export in exports if export.first_end <= context.day]:
        return available_exports
    if exports:
        first_end = min(export.first_end for export in exports)
        raise NoInputError(f"No stored results end by {context.day}; the first end on {first_end}.")
    raise NoInputError("No results have been ingested.")


def get_results_inputs(context: StageContext) -> object:
    """Return the fingerprint's inputs: each export, the last day used from it, and the settings."""
    exports = []
    for export in _list_available_exports(context):
        last_day = export.is_dated and min(export.end, context.day)
        exports.append((export.object_ref.digest, export.file_name, export.is_replacement, last_day))
    return [exports, context.settings.results.model_dump()]


def compute_results(context: StageContext) -> StageOutput:
    """Estimate the cost per result of each segment and factor level, and compare the methods."""
    from bidwright.tasks.results.costs import estimate_costs
    from bidwright.tasks.results.rows import load_effective_rows

    rows = load_effective_rows(context, _list_available_exports(context))
    return estimate_costs(rows, context.settings.results.method)


RESULTS = Stage("results", 2, get_results_inputs, compute_results)
