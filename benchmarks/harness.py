"""Shared benchmark utilities. A benchmark is a module with `run_benchmark(temp_directory) -> Iterator[ResultRow]`."""

import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

PEERS_DIRECTORY = Path(__file__).parent / "peers"
EXECUTABLE = Path(sys.executable).with_name("bidwright")
COOLDOWN_SECONDS = 3  # without a pause, recently freed memory pages make the next writes unusually fast


@dataclass(frozen=True)
class ResultRow:
    """One row of a table in docs/benchmarks.md. Every cell is text, with its unit."""

    workload: str
    measurement: str
    peer: str = ""
    ratio: str = ""
    target: str = ""

    @staticmethod
    def from_comparison(workload: str, seconds: float, peer_name: str, peer_seconds: float, target: str) -> "ResultRow":
        """Return a row with both durations, and Bidwright's speedup over the peer."""
        peer = f"{peer_name}: {format_duration(peer_seconds)}"
        return ResultRow(workload, format_duration(seconds), peer, f"{peer_seconds / seconds:,.1f}x", target)


def format_duration(seconds: float) -> str:
    """Format a duration with three significant digits, in s, ms, µs or ns."""
    for unit, unit_seconds in (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= unit_seconds:
            return f"{seconds / unit_seconds:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call of `function`."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def time_command(directory: Path, *arguments: object) -> float:
    """Run `bidwright` with `arguments` in `directory`, and return its wall time in seconds."""
    start = time.perf_counter()
    result = subprocess.run([EXECUTABLE, *map(str, arguments)], cwd=directory, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(result.stderr)
    return time.perf_counter() - start


def delete_outputs(directory: Path, *names: str) -> None:
    """Delete each `NAME` or `NAME/DAY` from the store of the project in `directory`, so that it is recomputed."""
    for name in names:
        for prefix in ("data", "manifests"):
            shutil.rmtree(directory / "bidwright-store" / prefix / name, ignore_errors=True)


@contextmanager
def track_peak_memory() -> Iterator[list[float]]:
    """Yield a one-element list that holds the peak resident size of any one child process, in GB."""
    peak_gb, stop_event = [0.0], threading.Event()

    def poll_memory() -> None:
        while not stop_event.wait(0.1):
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    peak_gb[0] = max(peak_gb[0], child.memory_info().rss / 1e9)

    thread = threading.Thread(target=poll_memory)
    thread.start()
    try:
        yield peak_gb
    finally:
        stop_event.set()
        thread.join()


def install_peer_python(name: str) -> Path:
    """Install peers/NAME.txt into a separate virtual environment, and return its interpreter."""
    venv_directory = PEERS_DIRECTORY.parent.parent / f".venv-peer-{name}"
    uv, python = Path(sys.executable).with_name("uv"), venv_directory / "bin" / "python"
    if not python.exists():
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, venv_directory], check=True)
    requirements = PEERS_DIRECTORY / f"{name}.txt"
    subprocess.run([uv, "pip", "install", "--quiet", "--python", python, "-r", requirements], check=True)
    return python
