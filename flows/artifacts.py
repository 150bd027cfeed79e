"""The artifacts of a run in the Prefect UI. An error in creating one never fails the run."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact
from prefect.settings import get_current_settings

from bidwright.flows import markdown
from bidwright.flows.summaries import build_run_section
from bidwright.storage.errors import BidwrightError
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Store
from bidwright.tasks.core.executors import ProgressCallback, ProgressEvent, log_progress
from bidwright.tasks.core.outcomes import FailedStepsError, Run
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.report.blocks import Section
from bidwright.tasks.report.sections import SECTION_BUILDERS

PROGRESS_UPDATE_SECONDS = 2


def is_ui_enabled() -> bool:
    """Return whether the server has a UI. A temporary server has none, so it gets no artifacts."""
    return get_current_settings().server.ui.enabled


def create_section_artifact(key: str, section: Section) -> None:
    """Publish `section` as Markdown. Its metrics go in the description, which is all that a UI card shows."""
    if is_ui_enabled():
        with _suppress_artifact_errors(key):
            description = markdown.render_headline(section) or markdown.escape_text(section.title)
            create_markdown_artifact(markdown.render_section(section), key, description)


def create_run_artifacts(settings: Settings, run: Run) -> None:
    """Publish the summary of `run`, and each stage's section for its last successful day."""
    if not is_ui_enabled():
        return
    store, manifests = Store(settings.store), {}
    last_good_days = {outcome.step: outcome.day for outcome in run.stages if outcome.state in ("done", "unchanged")}
    with _suppress_artifact_errors("of a stage"):
        manifests = {
            stage: manifest for stage, day in last_good_days.items() if (manifest := store.get_head(stage, day))
        }
    for stage in (stage for stage in SECTION_BUILDERS if stage in manifests):
        with _suppress_artifact_errors(stage):
            manifest = manifests[stage]
            section = SECTION_BUILDERS[stage](StageContext(settings, store, manifest.day), manifest)
            create_section_artifact(stage, replace(section, title=f"{section.title} (run for {manifest.day})"))
    with _suppress_artifact_errors("run"):
        create_section_artifact("run", build_run_section(store, run, manifests))


@contextmanager
def report_early_failure() -> Iterator[None]:
    """Publish an error that ends the run before it has any outcomes."""
    try:
        yield
    except FailedStepsError:
        raise
    except BidwrightError as error:
        create_section_artifact("run", Section("The run failed", [str(error)]))
        raise


def create_progress_bar(day_count: int) -> ProgressCallback:
    """Return a callback that logs progress and, for a run of several days, also shows it in the UI."""
    artifact_id, updated_at = None, time.monotonic()
    if day_count > 1 and is_ui_enabled():
        with _suppress_artifact_errors("progress"):
            artifact_id = create_progress_artifact(0, "progress", f"{day_count} days")

    def update_progress(event: ProgressEvent) -> None:
        nonlocal updated_at
        log_progress(event)
        if artifact_id and (
            event.completed_count == event.total_count or time.monotonic() - updated_at > PROGRESS_UPDATE_SECONDS
        ):
            updated_at = time.monotonic()
            with _suppress_artifact_errors("progress"):
                update_progress_artifact(artifact_id, 100 * event.completed_count / event.total_count)  # type: ignore[arg-type]

    return update_progress


@contextmanager
def _suppress_artifact_errors(key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Another error's text may quote the server's address, with its password.
        cause = error if isinstance(error, BidwrightError) else type(error).__name__
        get_run_logger().warning("The artifact %s could not be created: %s", key, cause)
