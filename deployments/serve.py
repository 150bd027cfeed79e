"""Serves deployments until Ctrl-C or SIGTERM, then cancels their runs and stops their processes.

Prefect's runner is a child process, so Ctrl-C cannot interrupt a flow before the runner has cancelled it.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from urllib.parse import urlsplit

from prefect.deployments.runner import RunnerDeployment
from prefect.settings import get_current_settings

from bidwright.deployments.heartbeat import register_heartbeat_automation
from bidwright.deployments.process import ChildProcess, start_child_process
from bidwright.deployments.runner import run_runner
from bidwright.storage.errors import UnavailableError
from bidwright.storage.temp_directories import create_temp_directory

# Prefect gives a cancelled flow 30 s before it kills it.
STOP_TIMEOUT_SECONDS = 45


def serve_deployments(
    deployments: Sequence[RunnerDeployment],
    on_ready: Callable[[dict[str, str]], None],
    check_services: Callable[[], None],
) -> None:
    """Register `deployments` and execute their runs. Returns after Ctrl-C or SIGTERM, with the runs cancelled.

    Args:
        deployments: Created with `EntrypointType.MODULE_PATH`.
        on_ready: Called once with {deployment name: URL in the UI}.
        check_services: Polled while serving. If it raises, the runs are cancelled and the error propagates.

    Raises:
        UnavailableError: The runner exited, as it does when the server is unavailable for an hour.
    """
    with _record_stop_signals() as stop_signals, _start_runner(deployments) as runner:
        is_registered = False
        while not stop_signals and runner.is_running():
            if not is_registered and (deployment_ids := runner.read_ready_message()):
                is_registered = True
                register_heartbeat_automation(deployment_ids)
                urls = map(_build_deployment_url, deployment_ids)
                on_ready({deployment.name: url for deployment, url in zip(deployments, urls, strict=True)})
            check_services()
            time.sleep(0.1)
        if not stop_signals:
            exit_code = runner.process.returncode
            cause = f"it was killed by signal {-exit_code}." if exit_code < 0 else runner.read_log_tail(1)
            raise UnavailableError(f"The {runner.title} has stopped: {cause}")


@contextmanager
def _record_stop_signals() -> Iterator[list[int]]:
    """Yield a list to which SIGINT and SIGTERM are appended, instead of interrupting the block."""
    stop_signals: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, lambda number, _: stop_signals.append(number))
                stack.callback(signal.signal, signal_number, previous_handler)
        yield stop_signals


@contextmanager
def _start_runner(deployments: Sequence[RunnerDeployment]) -> Iterator[ChildProcess]:
    environment = get_current_settings().to_environment_variables(exclude_unset=True)
    with (
        create_temp_directory() as temp_directory,
        start_child_process(
            partial(run_runner, list(deployments)),
            title="deployment runner",
            # Prefect's runner creates a temporary directory too, which it cannot delete if it is killed.
            environment=environment | {"TMPDIR": str(temp_directory)},
            temp_directory=temp_directory,
            log_path=temp_directory / "runner.log",
            stop_timeout_seconds=STOP_TIMEOUT_SECONDS,
        ) as runner,
    ):
        yield runner


def _build_deployment_url(deployment_id: str) -> str:
    ui_url = urlsplit(get_current_settings().ui_url or "")
    without_password = ui_url._replace(netloc=ui_url.netloc.rpartition("@")[2]).geturl()
    return f"{without_password.rstrip('/')}/deployments/deployment/{deployment_id}"
