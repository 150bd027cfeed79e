"""The child process of Prefect's runner, which polls for scheduled runs and starts a process for each."""

import asyncio
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil
from prefect.deployments.runner import RunnerDeployment
from prefect.runner import Runner

from bidwright.deployments.heartbeat import HEARTBEAT_INTERVAL_SECONDS
from bidwright.deployments.polling import PollingPolicy
from bidwright.deployments.process import ParentProcess

POLL_INTERVAL_SECONDS = 0.5  # when idle, PollingPolicy skips most polls
CRASH_REPORT_SECONDS = 2


def run_runner(deployments: Sequence[RunnerDeployment], parent: ParentProcess) -> None:
    """Register `deployments`, report their ids to `parent`, and execute their runs until SIGTERM."""
    parent.on_death = _kill_flow_processes
    try:
        asyncio.run(_execute_runs(deployments, parent))
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        # HTTP errors quote the server's URL, which may contain a password.
        message = re.sub(r"//[^/\s]*@", "//", " ".join(str(error).split()))
        sys.exit(f"{type(error).__name__}: {message[:1000]}")


async def _execute_runs(deployments: Sequence[RunnerDeployment], parent: ParentProcess) -> None:
    runner = Runner(
        name="bidwright",
        query_seconds=POLL_INTERVAL_SECONDS,
        prefetch_seconds=0,
        heartbeat_seconds=HEARTBEAT_INTERVAL_SECONDS,
        pause_on_shutdown=False,
    )
    deployment_ids = [str(await runner.aadd_deployment(deployment)) for deployment in deployments]
    parent.report_ready(deployment_ids)
    polling_policy = PollingPolicy()
    polling_policy.wrap_client()
    events_task = asyncio.create_task(polling_policy.watch_events(deployment_ids))
    runner_task = asyncio.create_task(runner.start())
    cancel_tasks = []
    while not runner_task.done():
        if runner.stopping:
            # Prefect cancels one run at a time, and misses a run whose process is just starting.
            cancel_tasks.append(asyncio.create_task(runner.cancel_all()))
        await asyncio.wait([runner_task], timeout=0.25)
    events_task.cancel()
    await runner_task


def _kill_flow_processes() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
    # Let the runner report the crashed runs, in case the server is still running.
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(CRASH_REPORT_SECONDS)
