"""Writes to local disk that survive a power failure. obstore does not sync what it writes."""

import errno
import os
import secrets
from collections.abc import Sequence
from pathlib import Path


def sync_files(root: Path, keys: Sequence[str]) -> None:
    """Flush the files at `keys`, and then each directory from theirs up to `root`. A missing file is ignored."""
    directories = {directory for key in keys for directory in Path(key).parents}
    for path in (*map(Path, keys), *directories):
        try:
            descriptor = os.open(root / path, os.O_RDONLY)
        except FileNotFoundError:
            continue
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems sync no directories
                raise
        finally:
            os.close(descriptor)


def write_durably(root: Path, key: str, data: bytes | memoryview, *, overwrite: bool) -> None:
    """Write a file atomically, and flush it before it is visible.

    Raises FileExistsError if `key` exists and `overwrite` is False.
    """
    path = root / key
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}#{secrets.randbits(63)}")  # obstore's listings omit such names
    try:
        with temporary_path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if overwrite else os.link)(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_files(root, [key])
