"""Finds input files on local disk or in an object store."""

import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa

from bidwright.storage.errors import InvalidInputError, UnavailableError
from bidwright.storage.readers.listing import InputBucket, ListObjects
from bidwright.storage.readers.table_formats import iter_metadata_directories, reject_table_files
from bidwright.storage.settings import STORE_SCHEMES
from bidwright.storage.store.bucket import Bucket

DAY_PLACEHOLDER = "{day}"


@dataclass(frozen=True)
class InputFile:
    """A readable file. `name` is its path or URL, and each `open()` returns a new seekable handle."""

    name: str
    open: Callable[[], pa.NativeFile]
    root: str | None = field(default=None, kw_only=True)  # the start of `name` that the user gave without wildcards


@dataclass(frozen=True)
class VersionedFile(InputFile):
    """An input file whose `version` (its size, and its mtime or ETag) changes when the file does."""

    version: str


def find_files(pattern: str, list_objects: ListObjects = Bucket.list_objects) -> list[VersionedFile]:
    """Return the sorted files that match a path or URL: a file, a directory, or a glob with `*`, `?` and `**`."""
    pattern = _normalize_pattern(pattern)
    if "://" not in pattern:
        return _find_local_files(Path(pattern))
    scheme, _, address = pattern.partition("://")
    bucket_name, _, key_pattern = address.partition("/")
    if scheme not in STORE_SCHEMES:
        raise InvalidInputError(f"{scheme}:// is not supported. Use a path, s3://, gs:// or az://.")
    if "@" in bucket_name:
        raise InvalidInputError("Credentials belong in environment variables, not in a file's URL.")
    return _find_remote_files(InputBucket(f"{scheme}://{bucket_name}"), key_pattern, list_objects)


def find_dated_files(pattern: str) -> list[tuple[str, VersionedFile]]:
    """Return (YYYY-MM-DD text, file) for each file that matches `pattern` with any date as its `{day}`."""
    match_name = _compile_glob(_normalize_pattern(pattern), capture_day=True)
    files = find_files(pattern.replace(DAY_PLACEHOLDER, "????-??-??"))
    return [(match["day"], file) for file in files if (match := match_name(file.name))]


def _normalize_pattern(pattern: str) -> str:
    """Return the form that file names have: an absolute path, or a URL without a trailing slash."""
    if pattern.startswith("file://"):  # not parsed as a URL, where `?` would end the path
        pattern = "/" + unquote(pattern.removeprefix("file://").partition("/")[2])
    elif "://" in pattern:
        return re.sub(r"(?<=[^:/])/+$", "", pattern)
    return os.path.abspath(Path(pattern).expanduser())  # noqa: PTH100 - symbolic links must stay unresolved


def _find_local_files(pattern: Path) -> list[VersionedFile]:
    if pattern.is_file():
        paths = [pattern]
    else:
        match_path = _compile_glob(pattern.as_posix())
        roots = map(Path, glob.glob(str(pattern).replace("[", "[[]"), recursive=True))  # noqa: PTH207
        candidates = (path for root in roots for path in (root.rglob("*") if root.is_dir() else [root]))
        paths = sorted({path for path in candidates if path.is_file() and match_path(path.as_posix())})
    if parquet_names := [path.as_posix() for path in paths if path.suffix == ".parquet"]:
        entries = (entry for path in iter_metadata_directories(parquet_names) for entry in Path(path).glob("*"))
        reject_table_files(parquet_names, map(Path.as_posix, entries))
    root = _get_literal_prefix(pattern.as_posix())
    return [
        VersionedFile(str(path), partial(pa.OSFile, str(path)), f"{stat.st_size}:{stat.st_mtime_ns}", root=root)
        for path, stat in zip(paths, map(Path.stat, paths), strict=True)
    ]


def _find_remote_files(bucket: InputBucket, pattern: str, list_objects: ListObjects) -> list[VersionedFile]:
    def may_contain_match(directory: str) -> bool:
        segments = "".join(pattern.partition("**/")[:2]).removesuffix("/").split("/")
        return bool(_compile_glob("/".join(segments[: directory.count("/") + 1]))(directory))

    prefix, match_key = _get_literal_prefix(pattern), _compile_glob(pattern)
    listing = bucket.list_tree(prefix, may_contain_match, list_objects)
    if pattern and prefix == pattern and not listing:
        listing = [info] if (info := bucket.find_object(pattern)) else []
    objects = [info for info in listing if match_key(info.key) and not bucket.is_directory_marker(info)]
    if parquet_keys := [info.key for info in objects if info.key.endswith(".parquet")]:
        for directory in iter_metadata_directories(f"/{key}" for key in parquet_keys):
            if prefix and not directory.startswith(f"/{prefix}/"):
                with suppress(UnavailableError):  # the credentials may allow only `prefix`
                    listing += list_objects(bucket, directory[1:])
        reject_table_files([*map(bucket.get_address, parquet_keys)], (bucket.get_address(info.key) for info in listing))
    return [
        VersionedFile(
            bucket.get_address(info.key),
            partial(bucket.open_object, info.key, info.size),
            f"{info.size}:{info.etag}",
            root=bucket.get_address(prefix),
        )
        for info in sorted(objects, key=lambda info: info.key)
    ]


def _get_literal_prefix(pattern: str) -> str:
    """Return the segments of `pattern` that precede its first segment with a wildcard."""
    return re.sub(r"(^|/)[^/]*[*?].*", "", pattern, count=1)


def _compile_glob(pattern: str, *, capture_day: bool = False) -> Callable[[str], re.Match[str] | None]:
    """Return a matcher of `pattern` and its descendants. Wildcards skip names that start with `.` or `_`."""
    visible_name = r"(?![._])[^/]+"
    segment_regexes = []
    for segment in pattern.split("/"):
        segment_regex = re.escape(segment).replace(r"\*", "[^/]*").replace(r"\?", "[^/]")
        lookahead = "(?![._])" if segment.startswith(("*", "?")) else ""
        segment_regexes.append(f"(?:{visible_name}/)*" if segment == "**" else f"{lookahead}{segment_regex}/")
    regex = "".join(segment_regexes) if pattern else ""
    if capture_day:
        regex = regex.replace(re.escape(DAY_PLACEHOLDER), r"(?P<day>\d{4}-\d\d-\d\d)", 1)
        regex = regex.replace(re.escape(DAY_PLACEHOLDER), "(?P=day)")
    compiled = re.compile(f"{regex}(?:{visible_name}/)*")
    return lambda key: compiled.fullmatch(f"{key}/")
