"""The `report` stage: one HTML page per day, with a section for each stage that is up to date."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial

from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.outcomes import find_failure, get_blocking_ingest_failures, list_failed_days
from bidwright.tasks.core.stage import NoInputError, Stage, StageContext, StageOutput, get_stage_status
from bidwright.tasks.gate.forecast import list_recent_auction_counts
from bidwright.tasks.report import ReportMetadata
from bidwright.tasks.report.blocks import Section
from bidwright.tasks.report.page import render_page
from bidwright.tasks.report.sections import SECTION_BUILDERS
from bidwright.tasks.report.sections.actuals import build_actuals_section


def create_report_stage(analyses: Sequence[Stage]) -> Stage:
    """Return the `report` stage, which shows the results and the failures of `analyses`."""
    return Stage("report", 3, partial(get_report_inputs, analyses), partial(compute_report, analyses))


def get_report_inputs(analyses: Sequence[Stage], context: StageContext) -> object:
    """Return what the page depends on: the results and warnings, the previous plan and the recent traffic."""
    manifests, warnings = _collect_results(analyses, context)
    previous_plan = context.store.find_manifest("bids", context.day - timedelta(1))
    previous_fingerprint = previous_plan.fingerprint if previous_plan else None
    fingerprints = [manifest.fingerprint for manifest in manifests]
    return [fingerprints, warnings, previous_fingerprint, list_recent_auction_counts(context)]


def compute_report(analyses: Sequence[Stage], context: StageContext) -> StageOutput:
    """Render the day's page, and write it to the store."""
    store, day = context.store, context.day
    manifests, warnings = _collect_results(analyses, context)
    sections = [Section("The run", [], warnings=warnings, is_critical=True)]
    sections += [build_actuals_section(context, manifest) for manifest in manifests if "actuals" in manifest.tables]
    sections += [SECTION_BUILDERS[manifest.name](context, manifest) for manifest in manifests]
    page = render_page(f"Morning report: data up to {day:%A} {day.day} {day:%B %Y}", sections)
    object_ref = store.put_object("report", day, page.encode(), 1, suffix="html")
    address = store.bucket.get_address(object_ref.key)
    metadata = ReportMetadata(summary=f"The report is at {address}", address=address)
    return StageOutput({"page": [object_ref]}, metadata)


def _collect_results(analyses: Sequence[Stage], context: StageContext) -> tuple[list[Manifest], list[str]]:
    """Return the up-to-date manifests in page order, and a warning for each failed ingest or omitted stage."""
    manifest_by_name, warnings = {}, list(_iter_ingest_warnings(context))
    for stage in analyses:
        name = stage.name
        head = context.store.get_head(name, context.day)
        if not head and not find_failure(context.store, name, context.day):
            continue
        state, detail = get_stage_status(context, stage)
        if head and state == "done":
            manifest_by_name[name] = head
        elif state == "failed":
            warnings.append(f"The {name} stage failed. {detail}")
        elif state == "stale":
            warnings.append(f"The {name} stage is left out: its input or settings have changed since it ran.")
    manifests = [manifest_by_name[name] for name in SECTION_BUILDERS if name in manifest_by_name]
    if not manifests:
        raise NoInputError(f"No stage with a section is finished and up to date for {context.day}.")
    return manifests, warnings


def _iter_ingest_warnings(context: StageContext) -> Iterator[str]:
    for kind, message in get_blocking_ingest_failures(context.store, context.day):
        yield f"New {kind} could not be taken in. {message}"
    # A failed ingest of an earlier day blocks nothing, but that day of the window may be incomplete.
    for kind, settings in (("auctions", context.settings.bids), ("impressions", context.settings.context)):
        step = f"ingest {kind}"
        for day in list_failed_days(context.store, step):
            is_in_window = 0 < (context.day - day).days < settings.window_days
            if is_in_window and (failure := find_failure(context.store, step, day)):
                yield f"New {kind} for {day} could not be taken in. {failure.message}"
