"""The outcome of each step of a run, and the stored failure records that `status` and the report read."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Literal, NamedTuple

from bidwright.storage.errors import BidwrightError, RunFailedError, UnavailableError
from bidwright.storage.schemas import INPUT_SCHEMAS
from bidwright.storage.store.manifests import Metadata, Store
from bidwright.tasks.core.executors import logger

State = Literal["done", "unchanged", "skipped", "failed"]
STATE_LABELS = {"done": "", "unchanged": " (up to date)", "skipped": " skipped", "failed": " FAILED"}
MAX_LISTED_CAUSES = 10


@dataclass(frozen=True)
class Outcome:
    """How one step ended.

    Attributes:
        step: The name of a stage, or `ingest KIND`.
        day: The step's day, or `date.min` for an ingest of undated rows.
        is_blocked: Whether the step failed only because a step that it requires failed.
        error_type: The class of the exception that the step raised.
    """

    step: str
    day: date
    state: State
    message: str
    notes: tuple[str, ...] = ()
    is_blocked: bool = False
    error_type: type[Exception] | None = None

    def __str__(self) -> str:
        day_prefix = "" if self.day == date.min else f"{self.day} "
        return f"{day_prefix}{self.step}{STATE_LABELS[self.state]}: {self.message}"


@dataclass(frozen=True)
class Run:
    """The days of a run, and the outcomes of its ingests and stages, in that order."""

    days: list[date]
    outcomes: list[Outcome]

    @property
    def stages(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.step.startswith("ingest ")]

    @property
    def failures(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.state == "failed"]

    @property
    def error_summary(self) -> str | None:
        """A message with each failed day and its cause, or None if the run succeeded."""
        if self.failures:
            days = ", ".join(sorted({str(failure.day) for failure in self.failures if failure.day != date.min}))
            failure_by_message: dict[str, Outcome] = {}
            for failure in self.failures:
                if not failure.is_blocked:
                    failure_by_message.setdefault(failure.message, failure)
            lines = list(map(str, failure_by_message.values()))
            if (omitted_count := len(lines) - MAX_LISTED_CAUSES) > 0:
                lines[MAX_LISTED_CAUSES:] = [f"`bidwright status` gives {omitted_count} more causes."]
            return "\n  ".join([f"The run failed for {days}." if days else "The run failed.", *lines])
        if self.stages and all(outcome.state == "skipped" for outcome in self.stages):
            return f"Nothing was run. {self.stages[0].message}"
        return None

    def raise_on_failure(self) -> "Run":
        """Return this run. Raises FailedStepsError if a step failed, or if every stage was skipped."""
        if not (error_summary := self.error_summary):
            return self
        error = FailedStepsError(error_summary)
        error.run = self
        raise error


class FailedStepsError(RunFailedError):
    """A run failed. `run` has the outcomes of all its steps, including those that succeeded."""

    run: Run


class FailureMetadata(Metadata):
    """A `message` of None clears the earlier failure."""

    message: str | None = None


class Failure(NamedTuple):
    """A stored failure. `fingerprint` identifies the inputs of a stage, and is empty for other steps."""

    fingerprint: str
    message: str


def log_outcome(outcome: Outcome) -> None:
    """Log `outcome` as the `outcome` attribute of a record."""
    logger.info("%s", outcome, extra={"outcome": outcome})


def record_error(store: Store, step: str, day: date, fingerprint: str, error: Exception) -> Outcome:
    """Store `error` as the step's failure, and return the failed outcome. Call it in an `except` block."""
    message = str(error)
    if not isinstance(error, BidwrightError):
        logger.exception("%s for %s raised an unexpected error", step, day)
        message = f"{type(error).__name__}: {error}"
    record_failure(store, step, day, fingerprint, message)
    return Outcome(step, day, "failed", message, error_type=type(error))


def record_failure(store: Store, step: str, day: date, fingerprint: str, message: str | None) -> None:
    """Store the step's failure, or clear it if `message` is None."""
    with suppress(UnavailableError):  # an unavailable store may be the cause of the failure
        if message or find_failure(store, step, day):
            store.commit_manifest(_get_manifest_name(step), day, fingerprint, {}, FailureMetadata(message=message))


def find_failure(store: Store, step: str, day: date) -> Failure | None:
    """Return the step's latest failure on `day`, unless it was cleared or its record is damaged."""
    head = store.find_intact_head(_get_manifest_name(step), day)
    if head and (message := FailureMetadata.from_manifest(head).message):
        return Failure(head.fingerprint, message)
    return None


def list_failed_days(store: Store, step: str) -> list[date]:
    """Return the days on which the step has a stored failure."""
    return [day for day in store.list_days(_get_manifest_name(step)) if find_failure(store, step, day)]


def is_day_blocked(kind: str, failed_day: date, day: date) -> bool:
    """Return whether a failed ingest of `kind` for `failed_day` blocks the stages that read it on `day`.

    Later windows treat a rejected log as a missing day. A kind that fits in memory is read over its whole
    history, so its failure blocks every later day too.
    """
    return failed_day <= day if INPUT_SCHEMAS[kind].fits_in_memory else failed_day in (day, date.min)


def get_blocking_ingest_failures(store: Store, day: date) -> list[tuple[str, str]]:
    """Return the kind and the message of each stored ingest failure that blocks `day`."""
    return [
        (kind, failure.message)
        for kind in INPUT_SCHEMAS
        for failed_day in store.list_days(_get_manifest_name(f"ingest {kind}"))
        if is_day_blocked(kind, failed_day, day) and (failure := find_failure(store, f"ingest {kind}", failed_day))
    ]


def _get_manifest_name(step: str) -> str:
    return f"failures-{step.replace(' ', '-')}"
