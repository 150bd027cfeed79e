"""Decides when the runner asks the Prefect API for scheduled runs, and keeps it alive through an outage."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import httpx
from prefect.client.orchestration import PrefectClient
from prefect.events.clients import get_events_subscriber
from prefect.events.filters import EventFilter, EventNameFilter, EventRelatedFilter
from prefect.utilities.services import is_transient_http_error

IDLE_POLL_INTERVAL_SECONDS = 10
# An event can arrive before its state change is committed, or before the finished run's slot is free.
ACTIVE_PERIOD_SECONDS = 2
OUTAGE_TIMEOUT_SECONDS = 3600
STATE_EVENTS = ("Scheduled", "Completed", "Failed", "Crashed", "Cancelled")


class PollingPolicy:
    """Sends the runner's polls to the API just after a run changes state, and otherwise only at a long interval."""

    def __init__(self) -> None:
        self._active_until = self._next_idle_poll_time = -math.inf
        self._outage_deadline = math.inf

    def wrap_client(self) -> None:
        """Apply the policy to every Prefect client of this process. `Runner` has no hook for its polls."""
        read_scheduled_runs = PrefectClient.get_scheduled_flow_runs_for_deployments

        async def read_scheduled_runs_if_due(*arguments: Any, **options: Any) -> list[Any]:
            now = time.monotonic()
            if self._active_until < now < self._next_idle_poll_time:
                return []
            try:
                flow_runs = await read_scheduled_runs(*arguments, **options)
                self._outage_deadline = math.inf
            except httpx.HTTPError as error:
                # Prefect ends the runner, and its runs, after three consecutive errors.
                self._outage_deadline = min(self._outage_deadline, now + OUTAGE_TIMEOUT_SECONDS)
                if not is_transient_http_error(error) or now > self._outage_deadline:
                    raise
                flow_runs = []
            self._next_idle_poll_time = now + IDLE_POLL_INTERVAL_SECONDS
            return flow_runs

        PrefectClient.get_scheduled_flow_runs_for_deployments = read_scheduled_runs_if_due  # type: ignore[method-assign]

    async def watch_events(self, deployment_ids: Sequence[str]) -> None:
        """Start an active period whenever a run of `deployment_ids` is created or ends. Runs until cancelled."""
        while True:
            event_filter = EventFilter(
                event=EventNameFilter(name=[f"prefect.flow-run.{name}" for name in STATE_EVENTS]),
                related=EventRelatedFilter(id=[f"prefect.deployment.{name}" for name in deployment_ids]),
            )
            with suppress(Exception):  # without events, the idle polls still find every run
                async with get_events_subscriber(event_filter, reconnection_attempts=0) as events:
                    async for _ in events:
                        self._active_until = time.monotonic() + ACTIVE_PERIOD_SECONDS
            await asyncio.sleep(3 * IDLE_POLL_INTERVAL_SECONDS)
