"""Leases, which protect the objects of running work from garbage collection."""

import functools
import os
import re
import socket
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path

from bidwright.storage.errors import UnavailableError
from bidwright.storage.store.bucket import Bucket
from bidwright.storage.store.manifests import compute_fingerprint

HEARTBEAT_INTERVAL = timedelta(minutes=1)
LEASE_TIMEOUT = timedelta(hours=6)
LEASE_KEY_PATTERN = re.compile(r"leases/(?P<machine>[0-9a-f]{32})-(?P<pid>\d+)-[0-9a-f]{32}(\.beat)?")


@contextmanager
def acquire_lease(bucket: Bucket) -> Iterator[str]:
    """Protect the objects that the block reads or writes from `prune`, and yield the lease's key."""
    key = f"leases/{_get_machine_id()}-{os.getpid()}-{uuid.uuid4().hex}"
    released, written_keys = threading.Event(), [key]

    def send_heartbeats() -> None:
        while not released.wait(HEARTBEAT_INTERVAL.total_seconds()):
            written_keys[:] = f"{key}.beat", key
            with suppress(UnavailableError):
                bucket.put_object(f"{key}.beat", b"")

    bucket.put_object(key, b"")
    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    try:
        yield key
    finally:
        released.set()
        heartbeat_thread.join()
        with suppress(UnavailableError):  # the lease then expires
            bucket.delete_objects(written_keys)


def is_only_lease(bucket: Bucket, own_lease: str) -> bool:
    """Return whether `own_lease` is the only live lease."""
    return inspect_leases(bucket, own_lease)[0] is None


def inspect_leases(bucket: Bucket, own_lease: str) -> tuple[datetime | None, list[str]]:
    """Return the start time of the oldest live lease other than `own_lease`, and the keys of expired ones."""
    modified_times = {item.key: item.modified for item in bucket.list_objects("leases")}
    start_times, expired_keys = [], []
    for key, start_time in modified_times.items():
        if key.removesuffix(".beat") == own_lease or not (holder := LEASE_KEY_PATTERN.fullmatch(key)):
            continue
        idle_time = modified_times[own_lease] - modified_times.get(f"{key.removesuffix('.beat')}.beat", start_time)
        if idle_time > LEASE_TIMEOUT or (
            holder["machine"] == _get_machine_id() and _is_process_dead(int(holder["pid"]))
        ):
            expired_keys.append(key)
        else:
            start_times.append(start_time)
    return min(start_times, default=None), expired_keys


@functools.cache
def _get_machine_id() -> str:
    """Return an id shared by processes in one PID namespace, or a unique one if that cannot be determined."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        return compute_fingerprint([socket.gethostname(), boot_id, Path("/proc/self/ns/pid").stat().st_ino])
    except OSError:
        return uuid.uuid4().hex


def _is_process_dead(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
