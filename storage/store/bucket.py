"""Objects by key, on local disk or in an object store, through one interface."""

import io
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import unquote, urlsplit

import obstore
import pyarrow as pa
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, ObjectStore

from bidwright.storage.errors import InvalidInputError, ObjectNotFoundError, UnavailableError
from bidwright.storage.store.durability import sync_files, write_durably
from bidwright.storage.store.remote_client import get_remote_client

CONFLICT_RETRY_DELAYS_SECONDS = (0.05, 0.2, 0.5, 1, 2, 4)
SECRET_VARIABLE_PATTERN = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN|SAS)")
PARTIAL_OBJECT_SUFFIX = re.compile(r"#\d+$")  # obstore writes a local file under such a name, then renames it


@dataclass(frozen=True)
class ObjectInfo:
    """One entry of a listing."""

    key: str
    size: int
    modified: datetime
    etag: str | None


@dataclass(frozen=True)
class Bucket:
    """A local directory or a prefix in an object store. Pickling it stores the location, never a credential."""

    location: str

    @property
    def local_directory(self) -> Path | None:
        """The directory, or None if the bucket is remote."""
        if self.location.startswith("file://"):
            return Path(unquote(urlsplit(self.location).path))
        return None if "://" in self.location else Path(self.location)

    @property
    def is_absent(self) -> bool:
        """Whether this is a local directory that does not exist yet. The first write creates it."""
        return bool(self.local_directory and not self.local_directory.exists())

    def get_address(self, key: str) -> str:
        """Return the path or URL of `key`."""
        return f"{self.location.rstrip('/')}/{key}"

    def put_object(self, key: str, data: bytes | pa.Buffer, *, is_durable: bool = False) -> None:
        """Write or overwrite an object atomically. On local disk, it is flushed only if `is_durable`."""
        with self._open_client("write", key, create_directory=True, upload_bytes=len(data)) as client:
            if is_durable and self.local_directory:
                write_durably(self.local_directory, key, memoryview(data), overwrite=True)
            else:
                obstore.put(client, key, memoryview(data).cast("B"), use_multipart=False)

    def create_object(self, key: str, data: bytes) -> bool:
        """Write a durable object unless `key` exists. Of several concurrent writers, exactly one gets True."""
        for delay_seconds in CONFLICT_RETRY_DELAYS_SECONDS:
            with (
                self._open_client("write", key, create_directory=True, upload_bytes=len(data)) as client,
                suppress(AlreadyExistsError, FileExistsError),
            ):
                if self.local_directory:
                    write_durably(self.local_directory, key, data, overwrite=False)
                else:
                    obstore.put(client, key, data, mode="create")
                return True
            # obstore also reports S3's 409 as "exists", although it means that a concurrent write is in progress.
            with suppress(ObjectNotFoundError):
                return bool(self.get_object(key).to_pybytes() == data)  # a retry may find its own first attempt
            time.sleep(delay_seconds)
        raise UnavailableError(f"Cannot write {self.get_address(key)}: every attempt met a conflict. Try again.")

    def sync_objects(self, keys: Sequence[str]) -> None:
        """Flush written objects to local disk. In an object store, every write is already durable."""
        if self.local_directory and keys:
            with self._open_client("write", keys[0]):
                sync_files(self.local_directory, keys)

    def get_object(self, key: str, start: int = 0, length: int | None = None) -> pa.Buffer:
        """Return the whole object or, if `length` is given, that many bytes from `start`."""
        with self._open_client("read", key) as client:
            if length is None:
                return pa.py_buffer(obstore.get(client, key).bytes())
            return pa.py_buffer(obstore.get_range(client, key, start=start, length=length))

    def open_object(self, key: str, size: int) -> pa.NativeFile:
        """Return a seekable file of `size` bytes that fetches only the ranges that are read."""
        if self.local_directory:  # a copy would cost as much as the decoding
            with self._open_client("read", key):
                return pa.memory_map(str(self.local_directory / key))
        return pa.PythonFile(_RangeReader(self, key, size), mode="r")

    def list_objects(self, prefix: str) -> Sequence[ObjectInfo]:
        """Return every object under the directory `prefix`, sorted by key."""
        if self.is_absent:
            return []
        with self._open_client("list", prefix) as client:
            listing = obstore.list(client, prefix or None).collect()
        objects = (ObjectInfo(item["path"], item["size"], item["last_modified"], item["e_tag"]) for item in listing)
        return sorted(objects, key=lambda item: item.key)

    def list_partial_objects(self, prefix: str) -> Sequence[ObjectInfo]:
        """Return the partly written local files under `prefix`, which `list_objects` omits."""
        if not (directory := self.local_directory):
            return []
        objects = []
        for path in (directory / prefix).rglob("*#*"):
            with suppress(FileNotFoundError):
                key, stat = path.relative_to(directory).as_posix(), path.stat()
                objects.append(ObjectInfo(key, stat.st_size, datetime.fromtimestamp(stat.st_mtime, UTC), None))
        return objects

    def delete_objects(self, keys: Sequence[str]) -> None:
        """Delete the objects. A key that does not exist is ignored."""
        for key in keys:
            with self._open_client("delete", key) as client, suppress(FileNotFoundError):
                if self.local_directory and PARTIAL_OBJECT_SUFFIX.search(key):
                    (self.local_directory / key).unlink()
                else:
                    obstore.delete(client, key)

    @contextmanager
    def _open_client(
        self, action: str, key: str, *, create_directory: bool = False, upload_bytes: int = 0
    ) -> Iterator[ObjectStore]:
        try:
            if self.local_directory:
                yield LocalStore(self.local_directory, mkdir=create_directory)
            else:
                yield get_remote_client(self.location, upload_bytes)
        except (BaseError, OSError) as error:
            cause = str(error).split("\n\nDebug source")[0].strip().partition("\n")[0]
            raise (ObjectNotFoundError if isinstance(error, FileNotFoundError) else UnavailableError)(
                f"Cannot {action} {self.get_address(key)}: {_redact_secrets(cause)}. Check that it is reachable, "
                "has free space, and that the credentials in the environment allow this."
            ) from None
        except ValueError as error:  # such as `//` or `..` in a key
            cause = _redact_secrets(str(error).partition("\n")[0])
            raise InvalidInputError(f"Cannot {action} {self.get_address(key)}: {cause}. Check the address.") from None


def _redact_secrets(text: str) -> str:
    """Remove credentials and query strings, because a server's error response may quote the request."""
    for name, value in os.environ.items():
        if SECRET_VARIABLE_PATTERN.match(name) and len(value) >= 8:
            text = text.replace(value, f"${name}")
    return re.sub(r"(?<=//)[^/\s]*@|(?<=\w)\?\S+", "", text)


class _RangeReader(io.RawIOBase):
    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket, self._key, self._size, self._position = bucket, key, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        return self.read_buffer(size).to_pybytes()

    def read_buffer(self, size: int = -1) -> pa.Buffer:
        """Arrow calls this instead of `read`, and uses the result without a copy."""
        remaining_bytes = self._size - self._position
        length = remaining_bytes if size < 0 else min(size, remaining_bytes)
        if length <= 0:
            return pa.py_buffer(b"")
        self._position += length
        return self._bucket.get_object(self._key, self._position - length, length)
