"""The functions that the toy flows run on Dask workers, which do not import Prefect."""

import os
import time
from pathlib import Path

from distributed import worker_client


def sum_range_on_worker(count):
    with worker_client() as client:
        return sum(client.gather(client.map(abs, range(count))))


def sleep_with_pid_file(seconds, pid_file):
    """Write this process's id to `pid_file`, if one is named, and sleep in short, interruptible steps."""
    if pid_file:
        Path(pid_file).write_text(str(os.getpid()))
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.05)
