"""The definition of a stage: its inputs, its fingerprint, and how its tables are committed and read."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal, NamedTuple, TypeVar

import pyarrow as pa
from pydantic import Field

from bidwright.storage.errors import BidwrightError, DamagedObjectError, MissingDataError, UnavailableError
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Manifest, Metadata, ObjectRef, Store, compute_fingerprint
from bidwright.tasks.core.executors import Executor, ProgressCallback, ProgressEvent, ThreadExecutor, log_progress
from bidwright.tasks.core.outcomes import find_failure

Result = TypeVar("Result")


class NoInputError(MissingDataError):
    """A stage has no input for the day, and is skipped."""


class StaleUpstreamError(MissingDataError):
    """The inputs of an upstream stage changed after it ran."""


@dataclass(frozen=True)
class StageContext:
    """What a stage runs with: the settings, one snapshot of the store, the day and an executor."""

    settings: Settings
    store: Store
    day: date
    executor: Executor = field(default_factory=ThreadExecutor)
    on_progress: ProgressCallback = log_progress

    def with_day(self, day: date) -> "StageContext":
        """Return this context for another day, on the same snapshot."""
        return replace(self, day=day)

    def refresh_snapshot(self) -> "StageContext":
        """Return this context on a new snapshot of the store."""
        return replace(self, store=self.store.refresh_snapshot())

    def map_items(self, label: str, function: Callable[..., Result], *arguments: Sequence[Any]) -> Iterator[Result]:
        """Like the built-in `map`, but on the executor, and with progress events named `label`."""
        item_count = len(arguments[0])
        self.on_progress(ProgressEvent(label, 0, item_count))
        for completed_count, result in enumerate(self.executor.map_items(function, *arguments), 1):
            self.on_progress(ProgressEvent(label, completed_count, item_count))
            yield result


class StageMetadata(Metadata):
    """What every stage records: a one-sentence `summary`, and `notes` such as a missing day."""

    summary: str
    notes: list[str] = Field(default_factory=list)


@dataclass(frozen=True)
class StageOutput:
    """The result of a stage. Each table is in memory, or a list of objects that are already written."""

    tables: Mapping[str, pa.Table | list[ObjectRef]]
    metadata: StageMetadata


@dataclass(frozen=True)
class Stage:
    """A set of tables that is a pure function of its inputs. `pipeline/graph.py` has its dependencies.

    Attributes:
        version: The algorithm version. Increment it when the same inputs would give different tables.
        get_inputs: Returns everything that the tables depend on, as JSON values. It must be cheap, and
            raises NoInputError to skip the stage.
        compute: Computes the tables. It reads upstream stages with `load_manifest`, and never runs them.
    """

    name: str
    version: int
    get_inputs: Callable[[StageContext], object]
    compute: Callable[[StageContext], StageOutput]

    def compute_fingerprint(self, context: StageContext) -> str:
        """Return the hash of the stage's name, version and current inputs."""
        return compute_fingerprint([self.name, self.version, self.get_inputs(context)])

    def find_cached_manifest(self, context: StageContext) -> Manifest | None:
        """Return the day's manifest if it was computed from the current inputs, or else None."""
        expected_fingerprint = self.compute_fingerprint(context)
        head = context.store.find_intact_head(self.name, context.day)
        return head if head and head.fingerprint == expected_fingerprint else None

    def load_manifest(self, context: StageContext) -> Manifest:
        """Return the day's up-to-date manifest to a downstream stage, or raise an error with the cause."""
        if manifest := self.find_cached_manifest(context):
            return manifest
        state, detail = get_stage_status(context, self)
        if state == "failed":
            raise MissingDataError(f"The upstream stage {self.name} failed for {context.day}. {detail}")
        context.store.get_head(self.name, context.day)  # raises if it is damaged
        raise StaleUpstreamError(
            f"The upstream stage {self.name} is not up to date for {context.day}: its inputs changed during "
            "the run. Run it again."
        )

    def get_or_compute(self, context: StageContext) -> Manifest:
        """Return the day's up-to-date manifest, computing and committing it if there is none."""
        if cached_manifest := self.find_cached_manifest(context):
            return cached_manifest
        store, day = context.store, context.day
        fingerprint, output = self.compute_fingerprint(context), self.compute(context)
        tables = {
            name: store.put_table(self.name, day, table) if isinstance(table, pa.Table) else table
            for name, table in output.tables.items()
        }
        while not (manifest := store.commit_manifest(self.name, day, fingerprint, tables, output.metadata)):
            concurrent_manifest = store.find_intact_head(self.name, day)
            if concurrent_manifest and concurrent_manifest.fingerprint == fingerprint:
                return concurrent_manifest
            if self.compute_fingerprint(context.refresh_snapshot()) != fingerprint:
                raise UnavailableError(
                    f"The inputs of {self.name} for {day} changed while another run was computing it too. Run it again."
                )
        return manifest


class StageStatus(NamedTuple):
    """The state of a stage on one day. `none` means no input; `missing` means input but no result."""

    state: Literal["done", "stale", "failed", "damaged", "missing", "none"]
    detail: str


def get_stage_status(context: StageContext, stage: Stage) -> StageStatus:
    """Return the state of `stage` on the context's day, without running it."""
    head = context.store.find_intact_head(stage.name, context.day)
    try:
        fingerprint = stage.compute_fingerprint(context)
    except NoInputError as error:
        return StageStatus("stale" if head else "none", str(error))
    except UnavailableError:
        raise
    except BidwrightError as error:
        return StageStatus("failed", str(error))
    if head and head.fingerprint == fingerprint:
        return StageStatus("done", StageMetadata.from_manifest(head).summary)
    failure = find_failure(context.store, stage.name, context.day)
    if failure and failure.fingerprint == fingerprint:
        return StageStatus("failed", failure.message)
    try:
        context.store.get_head(stage.name, context.day)
    except DamagedObjectError as error:
        return StageStatus("damaged", str(error))
    return StageStatus("stale", "Its input or settings have changed.") if head else StageStatus("missing", "")


def get_published_manifest(store: Store, stage_name: str, day: date | None) -> Manifest:
    """Return what the stage published for `day`, or for its latest day if `day` is None."""
    days = store.list_days(stage_name)
    if days and (manifest := store.find_manifest(stage_name, day or days[-1])):
        return manifest
    history = f"It has run for {days[0]} to {days[-1]}" if days else f"It has not run in {store.bucket.location}"
    command = "study" if stage_name == "study" else f"run --only {stage_name}"
    raise MissingDataError(
        f"The {stage_name} stage has nothing{f' for {day}' if day else ''}. {history}; "
        f"use `bidwright {command} --day {day or 'YYYY-MM-DD'}`."
    )


def to_table(columns: Mapping[str, Any]) -> pa.Table:
    """Return a table of `columns`, in which NaN is null."""
    return pa.table({name: pa.array(values, from_pandas=True) for name, values in columns.items()})
