"""The public flows. They load the settings where they run, so no secret is ever a parameter.

Each docstring is the help text of the flow's form in the UI.
"""

import shlex
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from prefect import flow, get_client, get_run_logger
from prefect.runtime import flow_run

from bidwright.flows import artifacts
from bidwright.flows.stages import report_outcome, run_days
from bidwright.flows.summaries import build_what_if_section
from bidwright.storage.errors import InvalidInputError
from bidwright.storage.schemas import INPUT_SCHEMAS
from bidwright.storage.settings import Settings, load_settings, resolve_settings_path
from bidwright.tasks.bids.what_if import WhatIf
from bidwright.tasks.core.days import list_days_between, parse_day, validate_run_days
from bidwright.tasks.core.outcomes import Run
from bidwright.tasks.ingest.files import summarize_outcomes
from bidwright.tasks.pipeline.graph import BACKFILL_STAGES, SELECTABLE_STAGES, select_stages
from bidwright.tasks.pipeline.schedule import get_days_to_run, get_last_complete_day
from bidwright.tasks.project import Project

if TYPE_CHECKING:
    StageName = str
    BackfillStageName = str
    InputKind = str
else:  # a Literal becomes a dropdown
    StageName, BackfillStageName, InputKind = (
        Literal[*SELECTABLE_STAGES],
        Literal[*BACKFILL_STAGES],
        Literal[*INPUT_SCHEMAS],
    )


@flow(persist_result=False)
def nightly(day: date | None = None) -> Run:
    """Ingest new files, catch up on missed days, run every stage, and publish the bids.

    Args:
        day: The last day of data. By default, the day that had just ended when the run was due.
    """
    with artifacts.report_early_failure():
        settings = load_settings()
        # The scheduled start, unlike the clock, is the same for a late or retried run.
        day = parse_day(day) if day else get_last_complete_day(settings, flow_run.scheduled_start_time)
        with get_client(sync_client=True) as client:
            client.set_flow_run_name(flow_run.id, f"nightly {day}")
        return _run_stages(settings, get_days_to_run(settings, day), select_stages((), include_handover=True))


@flow(flow_run_name="run {day}", persist_result=False)
def run(day: date, only: list[StageName] = []) -> Run:  # noqa: B006
    """Run stages on the data up to a day.

    Args:
        day: The last day of data. The bids are for the day after.
        only: The stages to run, with those that they need. Empty runs a whole night's.
    """
    with artifacts.report_early_failure():
        return _run_stages(load_settings(), [parse_day(day)], select_stages(only, include_handover=True))


@flow(flow_run_name="backfill {first_day} to {last_day}", persist_result=False)
def backfill(first_day: date, last_day: date, only: list[BackfillStageName] = []) -> Run:  # noqa: B006
    """Compute each day's tables as its nightly run would have. The live bids are never touched.

    Args:
        first_day: The first day to compute.
        last_day: The last day, included.
        only: The stages to run, with those that they need. Empty runs a whole night's.
    """
    with artifacts.report_early_failure():
        days = list_days_between(parse_day(first_day), parse_day(last_day))
        return _run_stages(load_settings(), days, select_stages(only, include_handover=False))


@flow(flow_run_name="ingest {kind}", persist_result=False)
def ingest(
    kind: InputKind, files: list[str], day: date | None = None, replace: bool = False, force: bool = False
) -> Run:
    """Validate and store input: all of the files, or none.

    Args:
        kind: What the files hold.
        files: Paths, directories, URLs or patterns on the server. A path is relative to the settings file.
        day: The day of rows that have no date.
        replace: Replace the days that the files contain, instead of adding to them.
        force: Allow a replacement, or a changed file under [sources], to drop most of a stored day.
    """
    with artifacts.report_early_failure():
        project = Project()
        outcomes = project.ingest(kind, *map(_resolve_location, files), day=day, replace=replace, force=force)
    for outcome in summarize_outcomes(outcomes):
        report_outcome(outcome)
    artifacts.create_run_artifacts(project.settings, ingested := Run([], outcomes))
    return ingested


@flow(flow_run_name="what-if {day}", persist_result=False)
def replay(day: date, bids: str = "") -> WhatIf:
    """Replay a day's auctions with other bids, within the budgets in goals. It changes nothing.

    Args:
        day: The day whose auctions are replayed.
        bids: The path or URL of a file with the columns ad_id and take_rate. Other ads bid as logged.
    """
    with artifacts.report_early_failure():
        project, file = Project(), _resolve_location(bids) if bids.strip() else None
        what_if = project.replay(day, file)
    get_run_logger().info("%s", what_if.summary)
    if artifacts.is_ui_enabled():
        command = shlex.join(["bidwright", "replay", "--day", str(day), *(["--bids", file] if file else [])])
        logged = project.replay(day) if file else what_if
        artifacts.create_section_artifact("what-if", build_what_if_section(day, what_if, logged, command))
    return what_if


def _run_stages(settings: Settings, days: Sequence[date], stages: Sequence[str]) -> Run:
    return run_days(settings, validate_run_days(settings, days), stages)


def _resolve_location(location: str) -> str:
    location = location.strip()
    if not location:  # it would name the whole directory
        raise InvalidInputError("One of the files is blank. Fill it in or remove it.")
    return location if "://" in location else str(resolve_settings_path(None).parent / Path(location).expanduser())
