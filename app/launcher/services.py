"""Starts and stops a run's Prefect server and Dask cluster, in order."""

import importlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from bidwright.deployments.process import ChildProcess, disable_garbage_collection
from bidwright.launcher.credentials import create_client_environment_file
from bidwright.launcher.dask_cluster import check_external_cluster, configure_client_tls, start_cluster
from bidwright.launcher.prefect_server import (
    build_isolated_environment,
    build_retry_environment,
    override_environment,
    read_prefect_setting,
    start_server,
)
from bidwright.storage.temp_directories import create_temp_directory


@dataclass(frozen=True)
class Services:
    """The addresses of the server and the cluster. `ui_url` and `dashboard_url` are None if not served.

    `password_path` is the file of the server's generated password. It is None if the server is external, or if the
    user has set the password.
    """

    api_url: str
    ui_url: str | None
    dask_address: str
    dashboard_url: str | None
    children: tuple[ChildProcess, ...]
    password_path: Path | None = None

    def check_running(self) -> None:
        """Raise UnavailableError if a service that `start_services` started has exited."""
        for child in self.children:
            child.check_running()


@contextmanager
def start_services(
    dask_address: str | None = None, *, ui_port: int | None = None, home: Path | None = None, workers: int | None = None
) -> Iterator[Services]:
    """Provide a Prefect server and a Dask cluster to the flows that are called inside the block.

    A server is started unless PREFECT_API_URL is set, in the environment or the active Prefect profile.
    Local services require generated credentials, which clients and subprocesses inside the block receive.
    Import flows inside the block: Prefect then loads while the services start, and with telemetry disabled.

    Args:
        dask_address: The address of a running scheduler. By default, a local cluster is started.
        ui_port: Serve the UI on this port (0: any free port), and run schedules and automations.
        home: The directory for the server's database, logs and credentials. By default, they are temporary.
        workers: The number of processes in the local cluster. By default, one for each usable core.

    Raises:
        UnavailableError: A local service fails to start, or an external one is unreachable.
    """
    if workers is not None and workers < 1:
        raise ValueError(f"workers must be at least 1, not {workers}")
    with ExitStack() as stack:
        stack.enter_context(_handle_sigterm())
        stack.callback(_restore_prefect_settings)
        temp_directory = stack.enter_context(create_temp_directory())
        home = home.expanduser().absolute() if home else None
        api_url = read_prefect_setting("PREFECT_API_URL")
        stack.enter_context(
            override_environment(build_isolated_environment(temp_directory) | build_retry_environment())
        )

        # Both children start in the background while this process imports its own libraries.
        server = cluster = password_path = None
        if not api_url:
            api_url, password_path, server = stack.enter_context(start_server(temp_directory, home, ui_port))
        if not dask_address:
            cluster_directory = home if server and home else temp_directory
            cluster = stack.enter_context(
                start_cluster(temp_directory, cluster_directory, workers, enable_dashboard=ui_port is not None)
            )
        _import_flow_dependencies()
        from bidwright.launcher import prefect_client

        stack.enter_context(prefect_client.configure_client())
        stack.enter_context(prefect_client.suppress_library_logs())
        if server:
            ui_url = server.wait_until_ready()
        elif ui_url := prefect_client.check_external_server(_strip_credentials(api_url)):
            ui_url = _strip_credentials(ui_url)
        client_environment = {"PREFECT_API_URL": api_url}
        if cluster:
            dask_address, dashboard_url, certificate_path = cluster.wait_until_ready()
            client_environment |= stack.enter_context(configure_client_tls(certificate_path))
            client_environment["BIDWRIGHT_DASK_ADDRESS"] = dask_address
        assert dask_address
        if not cluster:
            dashboard_url = check_external_cluster(dask_address, _strip_credentials(dask_address))
        stack.enter_context(override_environment(client_environment | {"BIDWRIGHT_DASK_ADDRESS": dask_address}))

        if server and home:
            if password_path:  # the user's own password is never written to disk
                client_environment["PREFECT_API_AUTH_STRING"] = os.environ["PREFECT_API_AUTH_STRING"]
            stack.enter_context(create_client_environment_file(home, client_environment))
            stack.enter_context(prefect_client.recover_abandoned_runs())
        yield Services(
            api_url, ui_url, dask_address, dashboard_url, tuple(filter(None, (server, cluster))), password_path
        )


def _import_flow_dependencies() -> None:
    with disable_garbage_collection():
        for module_name in ("prefect.main", "prefect.flow_engine", "prefect.task_engine", "distributed"):
            importlib.import_module(module_name)
        with suppress(Exception):  # the error recurs, with its context, where the pipeline is used
            importlib.import_module("bidwright.tasks.pipeline.execution")


def _restore_prefect_settings() -> None:
    """Called after the caller's environment is restored. Does nothing if start-up failed before the import."""
    if prefect_client := sys.modules.get("bidwright.launcher.prefect_client"):
        prefect_client.reload_global_settings()


def _strip_credentials(url: str) -> str:
    scheme, separator, remainder = url.rpartition("://")
    return scheme + separator + remainder.rpartition("@")[2].partition("?")[0]


@contextmanager
def _handle_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that the stack unwinds, unless the caller has its own handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
