"""Runs a user's script in an isolated environment, and inspects the processes that it starts."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def wait_until(condition, timeout_seconds=60):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out after {timeout_seconds} s"
        time.sleep(0.1)
    return result


def get_live_processes(processes):
    """Return the processes that are running and are not zombies."""
    live_processes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                live_processes.append(process)
    return live_processes


def get_descendants(process):
    """Return the process tree below `process`, which is any object with a `pid`."""
    return psutil.Process(process.pid).children(recursive=True)


def get_listening_addresses(processes):
    """Return the (ip, port) pairs on which `processes` listen."""
    connections = [connection for process in processes for connection in process.net_connections()]
    return {connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN}


@contextmanager
def run_script(directory, source, **environment):
    """Start a script that has no `__main__` guard in its own process group, as a shell would."""
    for name in ("user", "tmp"):
        (directory / name).mkdir(exist_ok=True)
    script_path = directory / "script.py"
    script_path.write_text("from bidwright.launcher import start_services\n" + textwrap.dedent(source))
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "BIDWRIGHT_"))}
    isolated = {"HOME": str(directory / "user"), "TMPDIR": str(directory / "tmp"), "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(
        [sys.executable, "-u", script_path],
        cwd=directory,
        env=inherited | isolated | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
