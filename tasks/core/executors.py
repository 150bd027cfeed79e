"""Executors, which run a stage's batches on threads or on a Dask cluster, and their progress events."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from bidwright.storage.errors import BidwrightError, UnavailableError
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.store.bucket import Bucket

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")

logger = logging.getLogger("bidwright")


class ProgressEvent(NamedTuple):
    """The progress of the work named `label`. A `total_count` of 0 means that the total is unknown."""

    label: str
    completed_count: int
    total_count: int


ProgressCallback = Callable[[ProgressEvent], None]


def log_progress(event: ProgressEvent) -> None:
    """Log `event` as the `progress` attribute of a record, which each interface displays in its own way."""
    logger.debug("%s: %d of %d", *event, extra={"progress": event})


class Executor(Protocol):
    def map_items(self, function: Callable[..., Result], *arguments: Sequence[Any]) -> Iterator[Result]:
        """Like the built-in `map`. Results are in argument order, so sums do not depend on scheduling."""


class ThreadExecutor:
    """Runs each call on a thread of this process."""

    def map_items(self, function: Callable[..., Result], *arguments: Sequence[Any]) -> Iterator[Result]:
        return map_in_threads(lambda item: function(*item), zip(*arguments, strict=True))


class DaskExecutor:
    """Runs each call as a plain Dask future, because a Prefect task costs more than a batch does."""

    def __init__(self, client: "Client") -> None:
        self.client = client

    def map_items(self, function: Callable[..., Result], *arguments: Sequence[Any]) -> Iterator[Result]:
        futures = self.client.map(function, *arguments, pure=False)[::-1]
        while futures:
            yield futures.pop().result()

    def prepare_workers(self, bucket: Bucket, key: str, timeout_seconds: float | None = None) -> int:
        """Limit each worker to one BLAS thread, and check that it can list `key`, a new object in `bucket`.

        If the cluster has no worker, this requests one, and waits for at most `timeout_seconds`.

        Returns:
            The number of workers.
        """
        # While this future exists, an adaptive cluster keeps the worker that holds its result.
        _placeholder = None if self.client.nthreads() else self._request_worker(timeout_seconds)
        try:
            self.client.run(_limit_worker_threads)
            _limit_later_workers(self.client)
            visibility_by_worker = self.client.run(_is_key_visible, bucket, key)
        except ImportError:
            raise BidwrightError(
                "The Dask workers cannot import Bidwright. Install the same version on each of them."
            ) from None
        for worker, is_visible in visibility_by_worker.items():
            if not is_visible:
                fix = (
                    "Use an s3://, gs:// or az:// store, or mount the directory at the same path on every worker."
                    if bucket.local_directory
                    else "Give the workers the same endpoint and credentials in their environment."
                )
                raise BidwrightError(f"The Dask worker {worker} cannot see the store {bucket.location}. {fix}")
        return len(visibility_by_worker)

    def _request_worker(self, timeout_seconds: float | None) -> object:
        """Submit a trivial task, because an adaptive cluster starts workers only for work, and return its future."""
        logger.info("Waiting for the Dask cluster to start a worker.")
        future = self.client.submit(int, pure=False)
        try:
            future.result(timeout_seconds)
        except TimeoutError:
            if self.client.nthreads():  # the new workers are busy with other tasks
                return future
            future.cancel()
            raise UnavailableError(
                f"The Dask cluster has no workers after {timeout_seconds} s. Start them with `dask worker`, "
                "or unset dask_address to use a local cluster."
            ) from None
        return future


def limit_blas_threads() -> AbstractContextManager[object]:
    """Limit BLAS and OpenMP to one thread, so that rounding does not depend on the number of cores."""
    import scipy.linalg  # noqa: F401 - the limit applies only to libraries that are already loaded
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1)


def _limit_worker_threads() -> None:
    # The limit is permanent: steps on a worker overlap, so none may restore the default when it ends.
    limit_blas_threads()
    for library in ("OMP", "OPENBLAS", "MKL"):  # for libraries that are loaded later
        os.environ[f"{library}_NUM_THREADS"] = "1"


def _limit_later_workers(client: "Client") -> None:
    """Apply the thread limit to workers that join later, as most workers of an adaptive cluster do."""
    from distributed import WorkerPlugin

    class ThreadLimitPlugin(WorkerPlugin):
        name = "bidwright-thread-limit"
        idempotent = True

        def setup(self, worker: object) -> None:
            # The plugin outlives the run, and must not stop a worker with another installation from starting.
            with suppress(ImportError):
                from bidwright.tasks.core.executors import _limit_worker_threads

                _limit_worker_threads()

    client.register_plugin(ThreadLimitPlugin())


def _is_key_visible(bucket: Bucket, key: str) -> bool:
    try:
        return any(item.key == key for item in bucket.list_objects(key.rpartition("/")[0]))
    except BidwrightError:
        return False
