"""The execution of a run's steps, shared by the Prefect flows and `Project`, which only schedule them."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from datetime import date

from bidwright.storage.errors import BidwrightError, DamagedObjectError, UnavailableError
from bidwright.storage.settings import Settings
from bidwright.storage.store.leases import acquire_lease
from bidwright.storage.store.manifests import Manifest, Metadata, Store, parse_key
from bidwright.tasks.bids.stage import BIDS
from bidwright.tasks.core.executors import (
    DaskExecutor,
    Executor,
    ProgressCallback,
    ProgressEvent,
    limit_blas_threads,
    log_progress,
    logger,
)
from bidwright.tasks.core.outcomes import Outcome, Run, State, is_day_blocked, log_outcome, record_error
from bidwright.tasks.core.stage import NoInputError, StageContext, StageMetadata, StaleUpstreamError
from bidwright.tasks.gate import GateMetadata
from bidwright.tasks.gate.stage import GATE
from bidwright.tasks.handover.stage import publish_plan
from bidwright.tasks.pipeline.graph import GRAPH, SELECTABLE_STAGES, Step, build_step_graph, list_steps, select_stages
from bidwright.tasks.pipeline.recovery import recover_from_damage
from bidwright.tasks.pipeline.schedule import record_attempted_days

MAX_GRAPH_PASSES = 3


def execute_step(
    settings: Settings, step: Step, executor: Executor, on_progress: ProgressCallback = log_progress
) -> Outcome:
    """Compute one step in this process, on a new snapshot of the store. It is idempotent."""
    context = StageContext(settings, Store(settings.store), step.day, executor, on_progress)
    # On a worker, a step can outlive its run and that run's lease.
    with acquire_lease(context.store.bucket), limit_blas_threads():
        if stage := GRAPH[step.stage].stage:
            return _to_outcome(stage.get_or_compute(context), "done")
        plan, verdict = BIDS.load_manifest(context), GateMetadata.from_manifest(GATE.load_manifest(context))
        return publish_plan(settings, plan, verdict.hold_reasons)


def execute_step_on_worker(settings: Settings, step: Step, progress_topic: str) -> Outcome:
    """Compute one step in a Dask task, with its batches as further tasks and its progress as Dask events."""
    from distributed import get_worker, worker_client

    worker = get_worker()
    with worker_client() as client:
        return execute_step(
            settings, step, DaskExecutor(client), lambda event: worker.log_event(progress_topic, list(event))
        )


class GraphRun:
    """The state of one run: its step graph, and the outcome of each step that has ended. It is thread-safe.

    Args:
        days: The days to run, in order.
        stages: The result of `select_stages`.
        ingest_outcomes: The outcomes of the ingest that preceded the run.
        on_outcome: Called when a selected step ends.
        on_progress: Called at the same time, if there are several days.
    """

    def __init__(
        self,
        settings: Settings,
        days: Sequence[date],
        stages: Sequence[str],
        ingest_outcomes: Sequence[Outcome] = (),
        on_outcome: Callable[[Outcome], None] = log_outcome,
        on_progress: ProgressCallback = log_progress,
    ) -> None:
        self.settings, self.days, self._stages = settings, days, stages
        self._ingest_outcomes, self._on_outcome, self._on_progress = ingest_outcomes, on_outcome, on_progress
        self._store, self._lock, self._has_ended = Store(settings.store), threading.Lock(), False
        self._selected_steps = dict.fromkeys(list_steps(days, stages))
        self._outcomes: dict[Step, Outcome] = {}
        self._reported_outcomes: dict[Step, Outcome] = {}
        self._recovered_sources: set[tuple[str, date]] = set()  # manifest names and days
        self._has_new_damage, self._invalidated_steps = False, set[Step]()
        self._build_graph(self._selected_steps)

    def run_graph(self, schedule_steps: Callable[["GraphRun"], None]) -> Run:
        """Run every step, and return the outcomes of the selected ones.

        Args:
            schedule_steps: Calls `run_step` or `resolve_step` for each step of `graph`, after its upstream
                steps have ended. It is called again if an ingest made an upstream result stale meanwhile,
                and after a recovery from damage.
        """
        try:
            for pass_number in range(1, MAX_GRAPH_PASSES + 1):
                self._run_pass(schedule_steps)
                error_types = {outcome.error_type for outcome in self._outcomes.values()}
                if StaleUpstreamError not in error_types or pass_number == MAX_GRAPH_PASSES:
                    break
                self._build_graph(self._selected_steps)
        finally:
            self._has_ended = True  # after an interrupt, threads that still run must start nothing
        if set(self._stages) >= set(select_stages((), include_handover=False)):
            record_attempted_days(self._store.refresh_snapshot(), self.days)
        outcomes = [self._outcomes[step] for step in self._selected_steps]
        return Run(list(self.days), [*self._ingest_outcomes, *outcomes])

    def resolve_step(self, step: Step) -> Outcome | None:
        """End `step` if it is blocked, has no input or is up to date. Returns None if it must be computed."""
        with suppress(Exception):  # `run_step` raises the same error, and records it
            return self._record_outcome(step, self._find_outcome(step, self._create_context(step)))
        return None

    def run_step(self, step: Step, compute: Callable[[Step], Outcome], *, can_retry: bool = False) -> Outcome:
        """End `step`, calling `compute` unless it is blocked, has no input or is up to date.

        An error becomes a stored failure and a failed outcome. If `can_retry`, an UnavailableError is raised
        instead, for the caller to retry.
        """
        context, fingerprint = self._create_context(step), ""
        try:
            if not (outcome := self._find_outcome(step, context)):
                stage = GRAPH[step.stage].stage
                fingerprint = stage.compute_fingerprint(context) if stage else ""
                if self._has_ended:
                    raise CancelledError
                outcome = compute(step)
        except NoInputError as error:
            outcome = Outcome(step.stage, step.day, "skipped", str(error))
        except Exception as error:
            if self._has_ended:
                raise CancelledError("The run was interrupted.") from None
            if can_retry and type(error) is UnavailableError:
                raise
            cause = self._recover(error) if isinstance(error, DamagedObjectError) and error.key else error
            outcome = record_error(context.store.refresh_snapshot(), step.stage, step.day, fingerprint, cause)
        self._record_outcome(step, outcome)
        return outcome

    def _run_pass(self, schedule_steps: Callable[["GraphRun"], None]) -> None:
        """Run the graph. While steps meet new damage, compute the invalidated results and run it again."""
        schedule_steps(self)
        while self._has_new_damage:
            self._has_new_damage, invalidated_steps, self._invalidated_steps = False, self._invalidated_steps, set()
            if invalidated_steps:
                self._recompute_steps(schedule_steps, invalidated_steps)
            self._build_graph(self._selected_steps)
            schedule_steps(self)

    def _recompute_steps(self, schedule_steps: Callable[["GraphRun"], None], steps: set[Step]) -> None:
        required_steps = {
            Step(day, name)
            for day, stage in steps
            for name in ([stage] if stage not in SELECTABLE_STAGES else select_stages([stage], include_handover=False))
        }
        self._build_graph(sorted(required_steps, key=lambda step: (step.day, list(GRAPH).index(step.stage))))
        schedule_steps(self)
        store = self._store.refresh_snapshot()
        for step in steps:
            outcome = self._outcomes[step]
            if outcome.state == "skipped" and not store.find_intact_head(step.stage, step.day):
                store.commit_manifest(step.stage, step.day, "", {}, Metadata())  # its input is gone, so it is empty
            elif outcome.state == "failed" and self._has_new_damage:
                self._invalidated_steps.add(step)  # it may have met further damage

    def _recover(self, error: DamagedObjectError) -> Exception:
        """Start the recovery from `error`, and return the error to record for the step."""
        with self._lock:
            try:
                recovery = recover_from_damage(self._store, error.key)
            except BidwrightError as recovery_error:
                return recovery_error
            # One attempt for each manifest, so that a disk that corrupts every write cannot prolong the run.
            if (source := parse_key(error.key)) not in self._recovered_sources:
                self._recovered_sources.add(source)
                self._invalidated_steps.update(recovery.steps)
                self._has_new_damage = True
                if not recovery.required_inputs:
                    logger.warning("Recovering from damage to %s.", self._store.bucket.get_address(error.key))
        if recovery.required_inputs:
            return DamagedObjectError(
                f"{' '.join(map(str, recovery.required_inputs))} The damage is in {error.key}.", error.key
            )
        return error

    def _build_graph(self, steps: Iterable[Step]) -> None:
        steps = list(steps)
        self.graph = build_step_graph(self._create_context(steps[-1]), steps)

    def _create_context(self, step: Step) -> StageContext:
        return StageContext(self.settings, self._store.refresh_snapshot(), step.day)

    def _find_outcome(self, step: Step, context: StageContext) -> Outcome | None:
        for upstream in self._list_required_outcomes(step):
            if upstream.state == "failed":
                message = f"It needs {upstream.step}, which failed."
                return Outcome(step.stage, step.day, "failed", message, is_blocked=True)
            if upstream.state == "skipped":
                return Outcome(step.stage, step.day, "skipped", f"It needs {upstream.step}, which has no input.")
        stage = GRAPH[step.stage].stage
        try:
            manifest = stage.find_cached_manifest(context) if stage else None
        except NoInputError as error:
            return Outcome(step.stage, step.day, "skipped", str(error))
        return _to_outcome(manifest, "unchanged") if manifest else None

    def _list_required_outcomes(self, step: Step) -> list[Outcome]:
        # A supporting step uses whatever is stored for its day, as a later window does.
        kinds = GRAPH[step.stage].input_kinds if step in self._selected_steps else ()
        return [self._outcomes[upstream] for upstream in self.graph[step].required] + [
            ingest
            for ingest in self._ingest_outcomes
            for kind in kinds
            if ingest.step == f"ingest {kind}" and is_day_blocked(kind, ingest.day, step.day)
        ]

    def _record_outcome(self, step: Step, outcome: Outcome | None) -> Outcome | None:
        with self._lock:
            earlier = self._outcomes.get(step)
            is_repeat = earlier and outcome and earlier.state == "done" and outcome.state == "unchanged"
            if outcome and not is_repeat:
                self._outcomes[step] = outcome
                # After damage every step runs again, so a failure is not final yet.
                if step in self._selected_steps and not (self._has_new_damage and outcome.state == "failed"):
                    self._report_outcome(step, outcome)
        return outcome

    def _report_outcome(self, step: Step, outcome: Outcome) -> None:
        if outcome != self._reported_outcomes.get(step):
            self._reported_outcomes[step] = outcome
            self._on_outcome(outcome)
            if len(self.days) > 1:
                label = f"{self.days[0]} to {self.days[-1]}, steps"
                self._on_progress(ProgressEvent(label, len(self._reported_outcomes), len(self._selected_steps)))


def _to_outcome(manifest: Manifest, state: State) -> Outcome:
    metadata = StageMetadata.from_manifest(manifest)
    return Outcome(manifest.name, manifest.day, state, metadata.summary, tuple(metadata.notes))
