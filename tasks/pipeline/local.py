"""A run in the caller's process, without Prefect."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import date
from functools import partial
from typing import TYPE_CHECKING

from bidwright.storage.settings import Settings
from bidwright.storage.store.bucket import Bucket
from bidwright.storage.store.leases import acquire_lease
from bidwright.tasks.core.executors import DaskExecutor, Executor, ThreadExecutor, limit_blas_threads
from bidwright.tasks.core.outcomes import Outcome, Run, log_outcome
from bidwright.tasks.ingest.sources import ingest_sources
from bidwright.tasks.pipeline.execution import GraphRun, execute_step
from bidwright.tasks.pipeline.graph import Step, get_input_kinds

if TYPE_CHECKING:
    from distributed import Client

# A day's replay is only a few batches, so one step at a time would leave a cluster idle.
CONCURRENT_STEPS_ON_CLUSTER = 12


def run_locally(settings: Settings, days: Sequence[date], stages: Sequence[str], client: "Client | None") -> Run:
    """Ingest the sources and run `stages` on `days`, with batches on threads or on the cluster of `client`."""
    bucket = Bucket(settings.store)
    executor = DaskExecutor(client) if client else ThreadExecutor()
    # The thread limit spans the run: with overlapping steps, the first to end would lift its own.
    with acquire_lease(bucket) as lease_key, limit_blas_threads():
        if isinstance(executor, DaskExecutor):
            executor.prepare_workers(bucket, lease_key)
        ingest_outcomes = ingest_sources(settings, days, log_outcome, stages, get_input_kinds(stages))
        run = GraphRun(settings, days, stages, ingest_outcomes)
        return run.run_graph(partial(_run_steps, executor, CONCURRENT_STEPS_ON_CLUSTER if client else 1))


def _run_steps(executor: Executor, thread_count: int, run: GraphRun) -> None:
    futures: dict[Step, Future[Outcome]] = {}

    def run_after_upstream(step: Step) -> Outcome:
        required, optional = run.graph[step]
        wait([futures[upstream] for upstream in required + optional])
        return run.run_step(step, partial(execute_step, run.settings, executor=executor))

    pool = ThreadPoolExecutor(thread_count)
    try:
        for step in run.graph:  # steps start in topological order, so waiting cannot deadlock
            futures[step] = pool.submit(run_after_upstream, step)
        for future in futures.values():
            future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
