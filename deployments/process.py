"""Supervises the child processes that run the Prefect server, the Dask cluster and the deployment runner.

Each child leads its own process group, so Ctrl-C reaches only the parent, which stops its children in order.
If the parent is killed, the child kills its own group. This module imports neither Prefect nor Dask.
"""

import gc
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from bidwright.storage.errors import UnavailableError

LOOPBACK = "127.0.0.1"
START_TIMEOUT_SECONDS = 180
KILL_TIMEOUT_SECONDS = 5
LOG_TAIL_LINE_COUNT = 15


@dataclass(frozen=True)
class ChildProcess:
    """The parent's handle on a child process. `title` names the child in error messages."""

    title: str
    process: subprocess.Popen[bytes]
    log_path: Path
    ready_path: Path

    def is_running(self) -> bool:
        """Return whether the child has not exited."""
        return self.process.poll() is None

    def read_ready_message(self) -> Any:
        """Return the value that the child passed to `report_ready`, or None if it is still starting."""
        return json.loads(self.ready_path.read_text()) if self.ready_path.exists() else None

    def wait_until_ready(self) -> Any:
        """Return the child's ready message. Raises UnavailableError if it exits or times out first."""
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while not self.ready_path.exists():
            if not self.is_running() or time.monotonic() > deadline:
                raise self._create_error("did not start.")
            time.sleep(0.01)
        return self.read_ready_message()

    def check_running(self) -> None:
        """Raise UnavailableError if the child has exited."""
        if not self.is_running():
            raise self._create_error("has stopped, and runs cannot execute without it. Restart Bidwright.")

    def read_log_tail(self, line_count: int = LOG_TAIL_LINE_COUNT) -> str:
        """Return the last `line_count` lines of the child's standard output and standard error."""
        return "\n".join(self.log_path.read_text(errors="replace").strip().splitlines()[-line_count:])

    def _create_error(self, problem: str) -> UnavailableError:
        tail = self.read_log_tail()
        return UnavailableError(f"The {self.title} {problem}" + (f" End of its log:\n{tail}" if tail else ""))


@dataclass
class ParentProcess:
    """The child's handle on its parent. If the parent dies, `on_death` runs before the group is killed."""

    pid: int
    ready_path: Path
    on_death: Callable[[], None] = lambda: None

    def report_ready(self, message: object) -> None:
        """Tell the parent that start-up is complete. `message` must be serializable as JSON."""
        temp_path = self.ready_path.with_suffix(".tmp")
        temp_path.write_text(json.dumps(message))
        temp_path.replace(self.ready_path)


@contextmanager
def start_child_process(
    target: Callable[[ParentProcess], None],
    *,
    title: str,
    environment: Mapping[str, str],
    temp_directory: Path,
    log_path: Path,
    stop_timeout_seconds: float,
    inherited_descriptors: Sequence[int] = (),
) -> Iterator[ChildProcess]:
    """Run `target` in a new interpreter, and stop its whole process group when the block ends.

    Unlike `multiprocessing`, this does not import the caller's script, which so needs no `__main__` guard.

    Args:
        target: A picklable function.
        title: The child's name in error messages.
        environment: Variables to add to this process's own.
        temp_directory: Holds the ready message. The child deletes it if this process is killed.
        log_path: Receives the child's output. An existing file is renamed to `*.previous.log`.
        stop_timeout_seconds: How long the child has to exit after SIGTERM.
        inherited_descriptors: File descriptors that stay open in the child.
    """
    ready_path = temp_directory / f"{log_path.stem}.json"
    with suppress(FileNotFoundError):
        log_path.replace(log_path.with_suffix(".previous.log"))
    # Workers and flows must be able to import whatever the caller can.
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    program = f"from {__name__} import run_child; run_child()"
    with log_path.open("wb") as log_file, tempfile.TemporaryFile() as target_file:
        pickle.dump(target, target_file)
        target_file.seek(0)
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", program, str(os.getpid()), str(ready_path)],
            env={**os.environ, "PYTHONPATH": python_path, **environment},
            stdin=target_file,
            stdout=log_file,
            stderr=log_file,
            pass_fds=inherited_descriptors,
            start_new_session=True,
        )
    try:
        yield ChildProcess(title, process, log_path, ready_path)
    finally:
        _stop_process_group(process, stop_timeout_seconds)


def run_child() -> None:
    """The child's entry point: watch the parent, and call the pickled target on standard input."""
    parent = ParentProcess(int(sys.argv[1]), Path(sys.argv[2]))
    threading.Thread(target=_watch_parent, args=[parent], daemon=True).start()
    pickle.load(sys.stdin.buffer)(parent)


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Speed up imports, which create little garbage but spend a third of their time collecting it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _watch_parent(parent: ParentProcess) -> None:
    while os.getppid() == parent.pid:
        time.sleep(0.2)
    shutil.rmtree(parent.ready_path.parent, ignore_errors=True)
    try:
        parent.on_death()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _stop_process_group(leader: subprocess.Popen[bytes], timeout_seconds: float) -> None:
    # Only the leader at first: the runner must cancel its flows before they receive a signal.
    leader.terminate()
    with suppress(subprocess.TimeoutExpired):
        leader.wait(timeout_seconds)
    for signal_number, wait_seconds in (
        (signal.SIGTERM, min(timeout_seconds, 1)),
        (signal.SIGKILL, KILL_TIMEOUT_SECONDS),
    ):
        # macOS raises PermissionError for a group that contains only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(leader.pid, signal_number)
        deadline = time.monotonic() + wait_seconds
        while _has_live_process(leader.pid) and time.monotonic() < deadline:
            time.sleep(0.005)
    leader.wait()


def _has_live_process(group_id: int) -> bool:
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group_id and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False
