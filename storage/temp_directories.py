"""Temporary directories that are removed even if their process is killed."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

PREFIX = "bidwright-temp-"


@contextmanager
def create_temp_directory() -> Iterator[Path]:
    """Yield a new temporary directory and then remove it. Those that dead processes left are removed first."""
    for path in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with suppress(OSError), _lock_directory(path, fcntl.LOCK_NB):  # fails if it is in use, or another user's
            shutil.rmtree(path)
    with ExitStack() as stack:
        while True:
            path = Path(tempfile.mkdtemp(prefix=PREFIX))
            with suppress(OSError):  # on a file system without locks, no other process removes it either
                stack.enter_context(_lock_directory(path))
            if path.exists():  # another process can remove it before it is locked
                break
        stack.callback(shutil.rmtree, path, ignore_errors=True)
        yield path


@contextmanager
def _lock_directory(path: Path, flags: int = 0) -> Iterator[None]:
    """The kernel releases the lock when its process dies, which works across PID namespaces too."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
