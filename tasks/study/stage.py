"""The `study` stage: the paper's comparisons of bidding strategies, out of sample."""

from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa

from bidwright.storage.errors import MissingDataError
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.stage import Stage, StageContext, StageOutput, to_table
from bidwright.tasks.replay.window import Window
from bidwright.tasks.study import StudyMetadata


def split_logs(context: StageContext) -> tuple[list[Manifest], list[Manifest]]:
    """Return the training logs and the later test logs. Training gets a full window if a test day remains."""
    settings = context.settings.bids
    logs = Window.from_context(context, 2 * settings.window_days).logs
    if not (split_index := min(settings.window_days, len(logs) - 1)):
        return [], logs
    return Window.from_context(context.with_day(logs[split_index - 1].day)).logs, logs[split_index:]


def get_study_inputs(context: StageContext) -> object:
    """Return what the study depends on: its logs, and the settings that its strategies do not override."""
    log_fingerprints = [[(log.day, log.fingerprint) for log in logs] for logs in split_logs(context)]
    bid_settings = context.settings.bids.model_dump(exclude={"goal", "beta", "exclude_days"})
    return [log_fingerprints, context.settings.get_auction_settings(), bid_settings]


def compute_study(context: StageContext) -> StageOutput:
    """Plan each strategy on the training days, and compare the strategies on the test days."""
    from bidwright.tasks.study.experiments import Study

    training_days, test_days = ([log.day for log in logs] for logs in split_logs(context))
    if not training_days:
        raise MissingDataError(
            f"The study needs a training day and a later test day, but the {2 * context.settings.bids.window_days} "
            f"days to {context.day} have auctions only for {test_days[0]}. Ingest at least one more day."
        )
    full_window = Window.from_days(context.store, training_days + test_days)
    full_window.validate_columns()
    study = Study(context.with_day(training_days[-1]), Window.from_days(context.store, test_days))
    rows = list(study.iter_rows())
    headline = {row["measure"]: row for row in rows if (row["strategy"], row["baseline"]) == ("CIA-CAMP1", "KB")}
    summary = (
        f"Planned on {format_day_range(training_days)}, compared on {format_day_range(test_days)}. "
        f"The gmv goal against keyword bids: GMV {format_change_with_margin(headline['gmv'])}, "
        f"cost {format_change_with_margin(headline['cost'])}."
    )
    if np.isnan(study.plan_rows[0]["spend"]):
        study.notes.append(
            "No ad with any spend has enough data for a plan, so the strategies hardly differ. See min_auctions."
        )
    metadata = StudyMetadata(
        summary=summary,
        notes=[*study.notes, *full_window.build_notes()],
        training_days=training_days,
        test_days=test_days,
        gmv_unit=full_window.gmv_unit,
    )
    return StageOutput({"study": _build_table(rows), "study_plans": _build_table(study.plan_rows)}, metadata)


def format_day_range(days: list[date]) -> str:
    """Return the first and last of `days` with their count, or the only day."""
    return f"{days[0]} to {days[-1]} ({len(days)} days)" if len(days) > 1 else str(days[0])


def format_change_with_margin(row: dict[str, Any]) -> str:
    """Format the change in a row of the `study` table with half its interval's width, as in "+5.0% ± 1.2%"."""
    change, low, high = np.array([row["change"], row["low"], row["high"]], float)
    if np.isnan(change):
        return "n/a"
    return f"{change:+.1%}" + ("" if np.isnan(high) else f" ± {(high - low) / 2:.1%}")


def _build_table(rows: list[dict[str, Any]]) -> pa.Table:
    return to_table({name: np.array([row[name] for row in rows]) for name in rows[0]})


STUDY = Stage("study", 3, get_study_inputs, compute_study)
