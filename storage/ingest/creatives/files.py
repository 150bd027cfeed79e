"""Access to users' image files, on disk or in a bucket. Error texts are published in the `problem` column."""

import os
import posixpath
import stat
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bidwright.storage.settings import STORE_SCHEMES
from bidwright.storage.store.bucket import Bucket, ObjectInfo

MAX_IMAGE_BYTES = 50_000_000
TOO_LARGE_PROBLEM = f"is larger than {MAX_IMAGE_BYTES // 10**6} MB"
MAGIC_NUMBERS = (b"\xff\xd8", b"\x89PNG", b"RIFF", b"GIF8")


class ImageFile(NamedTuple):
    """A source file. `version` is its size with its mtime or ETag, so an unchanged file is not read again."""

    address: str
    size: int
    version: str


def resolve_image_address(image: str, file_name: str) -> str:
    """Return the path or URL for an `image` cell. A relative path starts at the directory of `file_name`."""
    if "://" in image:
        return str(Bucket(image).local_directory) if image.startswith("file://") else image
    image = image.replace("\\", "/")
    scheme, separator, path = file_name.rpartition("://")
    if not separator:
        return os.path.normpath(Path(file_name).parent / image)
    bucket, _, key = path.partition("/")
    return f"{scheme}://{bucket}{posixpath.normpath(posixpath.join('/', posixpath.dirname(key), image))}"


def list_directory(bucket: Bucket, prefix: str) -> dict[str, ObjectInfo]:
    """Return the objects under `prefix`, by key."""
    return {info.key: info for info in bucket.list_objects(prefix)}


def inspect_image(address: str, list_objects: Callable[[Bucket, str], dict[str, ObjectInfo]]) -> ImageFile:
    """Return a file's size and version without reading it. Raises OSError or ValueError if it is unusable."""
    if "://" in address:
        bucket, key = _parse_url(address)
        if not (info := list_objects(bucket, posixpath.dirname(key)).get(key)):
            raise FileNotFoundError
        size, version = info.size, info.etag
    else:
        status = Path(address).stat()
        if not stat.S_ISREG(status.st_mode):
            raise ValueError("is not a file")
        size, version = status.st_size, str(status.st_mtime_ns)
    if size > MAX_IMAGE_BYTES:
        raise ValueError(TOO_LARGE_PROBLEM)
    return ImageFile(address, size, f"{size}:{version}")


def read_image(address: str) -> bytes | str:
    """Return the image's bytes, or the `problem` text if it is unreadable or not an image."""
    is_url = "://" in address
    try:
        data = Bucket.get_object(*_parse_url(address)).to_pybytes() if is_url else Path(address).read_bytes()
    except OSError as error:
        return describe_problem(error)
    # A row can name any file, and only images may be copied into the store.
    return data if data.startswith(MAGIC_NUMBERS) else "is not a JPEG, PNG, WebP or GIF image"


def describe_problem(error: Exception) -> str:
    """Return the `problem` text for an error from inspecting or reading an image."""
    return f"cannot be read ({error.strerror})" if isinstance(error, OSError) else str(error)


def _parse_url(address: str) -> tuple[Bucket, str]:
    scheme, _, path = address.partition("://")
    if scheme not in STORE_SCHEMES:
        raise ValueError("is a web address, and those are never fetched; download it and give its path")
    bucket_name, _, key = path.partition("/")
    return Bucket(f"{scheme}://{bucket_name}"), key
