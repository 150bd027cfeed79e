"""The local Dask cluster, a `LocalCluster` in a child process, and the check of an external cluster."""

import asyncio
import importlib.util
import multiprocessing.forkserver
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path

from bidwright.deployments.process import (
    LOOPBACK,
    ChildProcess,
    ParentProcess,
    disable_garbage_collection,
    start_child_process,
)
from bidwright.launcher.credentials import CERTIFICATE_FILE_NAME, create_certificate
from bidwright.storage.errors import UnavailableError

CONNECT_TIMEOUT_SECONDS = 4
TLS_HINT = " If it is running, check the TLS certificate. For the cluster of `serve`, source its client.env."
PRELOAD_MODULE = "bidwright.launcher.worker_preload"

# HTTP has no authentication, so these omit Dask's proxy and its API, whatever the user's Dask configuration says.
DASHBOARD_ROUTES = [
    f"distributed.http.{name}"
    for name in ("scheduler.prometheus", "scheduler.info", "scheduler.json", "health", "statics")
]

DASK_CONFIG: dict[str, object] = {
    # A long kernel can hold the GIL and delay heartbeats. A dead worker drops its connection anyway.
    "distributed.scheduler.worker-ttl": None,
    "distributed.admin.tick.limit": "1h",
    "distributed.worker.profile.enabled": False,
    "distributed.worker.http.routes": [],
    "distributed.worker.daemon": False,  # a daemon process cannot start a process pool
}

# Variables that the user has set take precedence.
WORKER_ENVIRONMENT_DEFAULTS = {
    "MKL_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc keeps freed arrays for the next task, instead of faulting their pages in again.
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(1 << 28),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


def start_cluster(
    temp_directory: Path, cluster_directory: Path, worker_count: int | None, enable_dashboard: bool
) -> AbstractContextManager[ChildProcess]:
    """Start a cluster of `worker_count` single-threaded workers, by default one for each usable core.

    Every connection requires a new TLS certificate, which is written to `cluster_directory` with the log. The child's
    ready message is [scheduler address, dashboard URL or None, certificate path]. The dashboard requires bokeh.
    """
    environment = {name: os.environ.get(name, value) for name, value in WORKER_ENVIRONMENT_DEFAULTS.items()}
    environment |= {"DASK_LOGGING__DISTRIBUTED": "warning", "DASK_TEMPORARY_DIRECTORY": str(temp_directory)}
    has_dashboard = enable_dashboard and importlib.util.find_spec("bokeh") is not None
    return start_child_process(
        partial(_run_cluster, temp_directory, cluster_directory / CERTIFICATE_FILE_NAME, worker_count, has_dashboard),
        title="local Dask cluster",
        environment=environment,
        temp_directory=temp_directory,
        log_path=cluster_directory / "cluster.log",
        stop_timeout_seconds=1,
    )


@contextmanager
def configure_client_tls(certificate_path: str) -> Iterator[dict[str, str]]:
    """Make this process's Dask clients use `certificate_path`, and yield the equivalent environment variables.

    Encryption is not required of them, so they can still connect to other clusters over plain TCP.
    """
    import dask

    config = {f"distributed.comm.tls.{name}": certificate_path for name in ("ca_file", "client.cert", "client.key")}
    with dask.config.set(config):
        yield {f"DASK_{name.upper().replace('.', '__')}": value for name, value in config.items()}


def check_external_cluster(address: str, display_address: str) -> str | None:
    """Return the dashboard URL of the scheduler at `address`, which errors name as `display_address`.

    Raises:
        UnavailableError: The scheduler is unreachable. It may have no workers: an adaptive cluster starts them later.
    """
    from distributed import Client

    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except Exception:
        raise UnavailableError(
            f"The Dask scheduler at {display_address} does not answer. "
            "Start it, or unset dask_address to use a local cluster."
            + (TLS_HINT if address.startswith("tls://") else "")
        ) from None
    with client:
        return str(client.dashboard_link) or None


def _run_cluster(
    temp_directory: Path, certificate_path: Path, worker_count: int | None, has_dashboard: bool, parent: ParentProcess
) -> None:
    # SIGTERM ends every process but multiprocessing's resource tracker, which then deletes its semaphores.
    parent.on_death = partial(os.killpg, os.getpid(), signal.SIGTERM)
    config = DASK_CONFIG | {"distributed.worker.multiprocessing-method": _prepare_start_method(temp_directory)}
    config["distributed.scheduler.http.routes"] = DASHBOARD_ROUTES if has_dashboard else []
    with disable_garbage_collection():
        import dask
        from dask.system import CPU_COUNT
        from distributed import LocalCluster, Security

    create_certificate(certificate_path)
    tls_files = [f"tls_{role}_{part}" for role in ("client", "scheduler", "worker") for part in ("cert", "key")]
    security = Security(require_encryption=True, **dict.fromkeys(["tls_ca_file", *tls_files], str(certificate_path)))

    async def serve_cluster() -> None:
        async with LocalCluster(
            n_workers=worker_count or CPU_COUNT,
            threads_per_worker=1,
            # A worker's memory is its running task's arrays. Dask cannot spill those, so pausing would stall.
            memory_limit=0,
            preload=[PRELOAD_MODULE],
            host=LOOPBACK,
            security=security,
            dashboard_address=f"{LOOPBACK}:0",
            scheduler_kwargs={"dashboard": has_dashboard},
            asynchronous=True,
        ) as cluster:
            dashboard_url = cluster.dashboard_link if has_dashboard else None
            parent.report_ready([cluster.scheduler_address, dashboard_url, str(certificate_path)])
            await cluster.scheduler.finished()

    with dask.config.set(config):
        asyncio.run(serve_cluster())


def _prepare_start_method(temp_directory: Path) -> str:
    """Start a fork server if possible, so that all workers share one import, and return the start method."""
    if sys.platform == "linux":  # the system libraries of macOS are not fork-safe
        tempfile.tempdir = str(temp_directory)  # for the fork server's Unix socket
        with suppress(OSError):  # the socket's path is too long
            # Before Dask would start it, with a preload list of its own.
            multiprocessing.set_forkserver_preload([PRELOAD_MODULE])
            multiprocessing.forkserver.ensure_running()
            return "forkserver"
    return "spawn"
