"""The graph of stages as Prefect tasks.

The tasks run on the flow's threads, where `allow_failure` works, and each submits its stage to Dask.
"""

import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from datetime import date, timedelta
from functools import partial
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, LocalCluster, Security, default_client
from distributed.client import ClosedClientError
from prefect import Task, allow_failure, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State, TaskRun
from prefect.futures import PrefectFuture
from prefect.runtime import task_run

from bidwright.flows import artifacts
from bidwright.storage.errors import BidwrightError, UnavailableError
from bidwright.storage.settings import Settings
from bidwright.storage.store.bucket import Bucket
from bidwright.storage.store.leases import acquire_lease
from bidwright.tasks.core.executors import DaskExecutor, ProgressEvent, ThreadExecutor, log_progress
from bidwright.tasks.core.outcomes import Outcome, Run, log_outcome
from bidwright.tasks.handover.stage import HANDOVER
from bidwright.tasks.ingest import sources
from bidwright.tasks.pipeline.execution import GraphRun, execute_step, execute_step_on_worker
from bidwright.tasks.pipeline.graph import GRAPH, Step, get_input_kinds

RETRY_DELAYS_SECONDS = [2.0, 15.0]
FIRST_WORKER_TIMEOUT_SECONDS = 300
MAX_CONCURRENT_DAYS = 16

# For a flow that is given no cluster, as in a work pool. The kernels release the GIL, and workers in this
# process need no `__main__` guard in a user's program.
IN_PROCESS_CLUSTER_OPTIONS: dict[str, Any] = {
    "processes": False,
    "protocol": "tls://",
    "security": True,  # a temporary certificate that only this process has
    "host": "127.0.0.1",
    "dashboard_address": "127.0.0.1:0",
    "worker_dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
    "n_workers": CPU_COUNT,
    "threads_per_worker": 1,
    "memory_limit": 0,
}
# Dask always listens for HTTP, which has no authentication.
IN_PROCESS_CLUSTER_CONFIG: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


class StepFailedError(BidwrightError):
    """Marks a task run as Failed. The step's failure is already stored."""


class SchedulerLostError(UnavailableError):
    """The connection to the Dask scheduler is closed, so a retry cannot succeed."""


def _is_retryable_error(_task: Task[..., Any], _task_run: TaskRun, state: State[Any]) -> bool:
    return isinstance(state.data, UnavailableError)


def _can_retry() -> bool:
    return bool(task_run.run_count <= len(RETRY_DELAYS_SECONDS))


# Prefect's cache is off, because manifests record what is finished.
retrying_task = task(
    cache_policy=NO_CACHE,
    persist_result=False,
    retries=len(RETRY_DELAYS_SECONDS),
    retry_delay_seconds=RETRY_DELAYS_SECONDS,
    retry_condition_fn=_is_retryable_error,
)


@retrying_task
def ingest_sources(settings: Settings, days: Sequence[date], stages: Sequence[str]) -> list[Outcome]:
    """Ingest the new and changed files under `[sources]`."""

    def report_or_retry(outcome: Outcome) -> None:
        if outcome.error_type is UnavailableError and _can_retry():
            raise UnavailableError(outcome.message)
        report_outcome(outcome)

    return sources.ingest_sources(settings, days, report_or_retry, stages, get_input_kinds(stages))


@retrying_task
def run_stage(run: GraphRun, step: Step, compute: Callable[[Step], Outcome]) -> Outcome:
    """Compute one stage for one day, unless it is up to date."""
    outcome = run.run_step(step, compute, can_retry=_can_retry())
    if outcome.state == "failed":
        raise StepFailedError(outcome.message)
    return outcome


INGEST_TASK = ingest_sources.with_options(name="ingest sources", task_run_name="ingest sources")
STAGE_TASKS: dict[str, Task[..., Outcome]] = {
    name: run_stage.with_options(name=name, task_run_name=f"{name} {{step.day}}") for name in GRAPH
}


def run_days(settings: Settings, days: Sequence[date], stages: Sequence[str]) -> Run:
    """Ingest the sources, run `stages` on each of `days`, and create the artifacts. Call it inside a flow."""
    bucket = Bucket(settings.store)
    with acquire_lease(bucket) as lease_key, _connect_to_dask(settings) as (client, progress_topic):
        # Without a timeout Dask would queue the steps indefinitely, and block every later night.
        worker_count = DaskExecutor(client).prepare_workers(bucket, lease_key, FIRST_WORKER_TIMEOUT_SECONDS)
        ingest = INGEST_TASK.submit(settings, days, stages) if settings.sources else None
        ingest_outcomes = ingest.result() if ingest else []
        compute = partial(_compute_step, settings, client, progress_topic)
        progress_bar = artifacts.create_progress_bar(len(days))
        run = GraphRun(settings, days, stages, ingest_outcomes, report_outcome, progress_bar).run_graph(
            partial(_submit_steps, compute, ingest, min(worker_count + 1, MAX_CONCURRENT_DAYS))
        )
        artifacts.create_run_artifacts(settings, run)
    return run.raise_on_failure()


def report_outcome(outcome: Outcome) -> None:
    """Log `outcome` and its notes to the `bidwright` logger and to the flow run."""
    log_outcome(outcome)
    run_logger = get_run_logger()
    (run_logger.error if outcome.state == "failed" else run_logger.info)("%s", outcome)
    for note in outcome.notes:
        run_logger.warning("%s", note)


def _submit_steps(
    compute: Callable[[Step], Outcome], ingest: PrefectFuture[Any] | None, concurrent_day_count: int, run: GraphRun
) -> None:
    """Submit a task for each step that is not finished, with its upstream edges, and wait for all of them."""
    futures: dict[Step, PrefectFuture[Outcome]] = {}
    unfinished_steps: deque[Step] = deque()

    def wait_for_steps(last_day: date) -> None:
        while unfinished_steps and unfinished_steps[0].day <= last_day:
            future = futures[step := unfinished_steps.popleft()]
            future.wait()
            if future.state.name == "NotReady":  # a required task failed, so Prefect did not run this one
                run.resolve_step(step)
            elif not isinstance(error := future.result(raise_on_failure=False), Outcome | StepFailedError):
                raise error

    for step, (required, optional) in run.graph.items():
        if step.day > run.days[0]:
            wait_for_steps(step.day - timedelta(concurrent_day_count))
        upstream: list[Any] = [futures[other] for other in required if other in futures]
        upstream += [allow_failure(futures[other]) for other in optional if other in futures]
        if upstream or not run.resolve_step(step):
            wait_for = upstream or ([ingest] if ingest else [])
            futures[step] = STAGE_TASKS[step.stage].submit(run, step, compute, wait_for=wait_for)
            unfinished_steps.append(step)
    wait_for_steps(date.max)


def _compute_step(settings: Settings, client: Client, progress_topic: str, step: Step) -> Outcome:
    if step.stage == HANDOVER:
        # On a worker it would outlive a cancelled flow, and could still change the live bids.
        return execute_step(settings, step, ThreadExecutor())
    try:
        key = f"{step.stage}-{uuid.uuid4().hex}"
        return client.submit(partial(execute_step_on_worker, settings, step, progress_topic), key=key).result()
    except KilledWorker:
        raise BidwrightError(
            f"Every Dask worker that ran {step.stage} for {step.day} was killed, probably out of memory. "
            "Increase the memory per worker or reduce the worker count."
        ) from None
    except (CancelledError, ClosedClientError):
        raise SchedulerLostError("The Dask scheduler was lost. Start it, and run this again.") from None


@contextmanager
def _connect_to_dask(settings: Settings) -> Iterator[tuple[Client, str]]:
    """Yield a client, and the topic on which workers send progress events to this process."""
    with ExitStack() as stack:
        address, security = _find_default_scheduler() or (settings.dask_address, None)
        if not address:
            with dask.config.set(IN_PROCESS_CLUSTER_CONFIG):
                address = stack.enter_context(LocalCluster(**IN_PROCESS_CLUSTER_OPTIONS))
        try:
            client = stack.enter_context(Client(address, security=security, set_as_default=False))
        except OSError:  # includes TimeoutError
            raise UnavailableError("The Dask scheduler does not answer. Start it, or unset dask_address.") from None
        progress_topic = f"bidwright-{uuid.uuid4().hex}"
        client.subscribe_topic(progress_topic, lambda event: log_progress(ProgressEvent(*event[1])))
        yield client, progress_topic


def _find_default_scheduler() -> tuple[Any, Security] | None:
    """Return the cluster or scheduler address, and the credentials, of the program's default Dask client, or None."""
    try:
        client = default_client()
    except ValueError:
        return None
    return client.cluster or client.scheduler.address, client.security
