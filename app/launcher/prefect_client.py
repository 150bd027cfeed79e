"""The launcher's Prefect client: its settings, its logging, and its requests at start-up and shutdown.

This is the only launcher module that imports Prefect when it is loaded.
"""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import httpx
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.context import SettingsContext, get_settings_context, refresh_global_settings_context
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import Settings, get_current_settings, temporary_settings
from prefect.states import Crashed

from bidwright.launcher.prefect_server import override_environment
from bidwright.storage.errors import UnavailableError

REQUEST_TIMEOUT_SECONDS = 4
FLUSH_TIMEOUT_SECONDS = 5

# Run logs still reach the API, through the handlers of prefect.flow_runs and prefect.task_runs.
LIBRARY_LOGGERS = ("prefect", "prefect._internal", "dask", "distributed", "tornado", "websockets")

IN_PROGRESS_FILTER = {"state": {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}}
# A work pool's runs execute on other machines, and survive a restart of this server.
NO_WORK_POOL_FILTER = {"work_queue_name": {"is_null_": True}}


@contextmanager
def configure_client() -> Iterator[None]:
    """Apply the current environment to Prefect, and flush its logs and events when the block ends."""
    reload_global_settings()  # for other threads
    # For this thread, which may be inside a settings context of the caller's.
    with SettingsContext(profile=get_settings_context().profile, settings=Settings()):
        try:
            yield
        finally:
            flush_logs_and_events()


def reload_global_settings() -> None:
    """Make Prefect read the environment again, which it otherwise does only on import."""
    prefect_home = Settings().home
    home_existed = prefect_home.exists()
    # The refresh creates Prefect's home directory, or warns if it cannot. The launcher has no use for it.
    with warnings.catch_warnings(action="ignore"):
        refresh_global_settings_context()
    if not home_existed:
        with suppress(OSError):
            prefect_home.rmdir()


def flush_logs_and_events() -> None:
    """Send the queued logs and events now. At interpreter exit they would wait for a stopped server."""

    def flush_queues() -> None:
        for queue in (APILogWorker, EventsWorker):
            with suppress(Exception):
                queue.drain_all(timeout=FLUSH_TIMEOUT_SECONDS)

    # In a thread that runs an event loop, `drain_all` would return a coroutine instead of waiting.
    thread = threading.Thread(target=flush_queues, daemon=True)
    thread.start()
    thread.join()


@contextmanager
def suppress_library_logs() -> Iterator[None]:
    """Keep Prefect's and Dask's log records off the terminal, in this process and in new child processes."""
    with ExitStack() as stack:
        stack.enter_context(override_environment({"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}))
        for logger in map(logging.getLogger, LIBRARY_LOGGERS):
            stack.callback(setattr, logger, "handlers", logger.handlers)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.handlers, logger.propagate = [logging.NullHandler()], False
        yield


def check_external_server(display_url: str) -> str | None:
    """Return the UI URL of the configured server, which errors name as `display_url`.

    Raises:
        UnavailableError: The API is unreachable or rejects the credentials.
    """
    try:
        with (
            temporary_settings({"client.max_retries": 0, "api.request_timeout": REQUEST_TIMEOUT_SECONDS}),
            get_client(sync_client=True) as client,
        ):
            client.read_flows(limit=1)  # unlike the health check, this requires authentication
    except Exception as error:
        # The error's message quotes the whole URL, which may contain a password.
        status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
        if status in (401, 403):
            problem = "rejected the credentials. Check PREFECT_API_AUTH_STRING or PREFECT_API_KEY"
        else:
            problem = (
                f"does not answer ({f'HTTP {status}' if status else type(error).__name__}). Check that it is "
                "running and that PREFECT_API_URL ends in /api, or unset PREFECT_API_URL to use a local server"
            )
        raise UnavailableError(f"The Prefect server at {display_url} {problem}.") from None
    return get_current_settings().ui_url


@contextmanager
def recover_abandoned_runs() -> Iterator[None]:
    """Mark in-progress runs Crashed on entry and on exit, when no process can be executing them."""
    _mark_runs_crashed()
    try:
        yield
    finally:
        flush_logs_and_events()  # task runs report their states through events
        with suppress(httpx.HTTPError), temporary_settings({"client.max_retries": 0}):
            _mark_runs_crashed()


def _mark_runs_crashed() -> None:
    message = "Bidwright stopped while this run was in progress."
    with get_client(sync_client=True) as client:
        flow_run_filter = FlowRunFilter.model_validate(IN_PROGRESS_FILTER | NO_WORK_POOL_FILTER)
        for flow_run in _read_all_pages(client.read_flow_runs, flow_run_filter=flow_run_filter):
            client.set_flow_run_state(flow_run.id, Crashed(message=message), force=True)
        for task_run in _read_all_pages(
            client.read_task_runs,
            flow_run_filter=FlowRunFilter.model_validate(NO_WORK_POOL_FILTER),
            task_run_filter=TaskRunFilter.model_validate(IN_PROGRESS_FILTER),
        ):
            client.set_task_run_state(task_run.id, Crashed(message=message), force=True)


def _read_all_pages(read_page: Callable[..., list[Any]], **filters: object) -> list[Any]:
    records: list[Any] = []
    while page := read_page(**filters, offset=len(records)):
        records += page
    return records
