"""Thread-parallel mapping in bounded memory, and helpers that avoid copies and page faults."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 8  # each holds a block of rows, and more of them gain little


def raise_malloc_thresholds() -> None:
    """Make glibc reuse freed arrays. It unmaps every freed block that is larger than any it has freed before."""
    bytes(30 << 20)  # never touched, and just under glibc's maximum dynamic threshold


def map_in_threads(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    max_pending_count: int = MAX_THREADS + 1,
    thread_count: int | None = None,
) -> Generator[Result, None, None]:
    """Like the built-in `map`, but on threads, with at most `max_pending_count` items in progress.

    `thread_count` defaults to Arrow's CPU count, which is 1 on a Dask worker.
    """
    thread_count = min(thread_count or pa.cpu_count(), MAX_THREADS)
    pending: deque[Future[Result]] = deque()
    pool, is_abandoned = ThreadPoolExecutor(thread_count), False
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) >= min(thread_count + 1, max_pending_count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except GeneratorExit:
        is_abandoned = True  # the garbage collector may be closing this while it holds a lock that `join` needs
        raise
    finally:
        pool.shutdown(wait=not is_abandoned, cancel_futures=True)


def combine_chunks(values: pa.ChunkedArray) -> pa.Array:
    """Return `values` as one array. Unlike Arrow's method, this does not copy a single chunk."""
    return values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
