"""Rejects the data files of Delta, Hudi and Iceberg tables, whose directories also keep deleted rows."""

import re
from collections.abc import Iterable, Iterator, Sequence

from bidwright.storage.errors import InvalidInputError

_MARKER_PATTERN = re.compile(
    r"(?P<root>.*?/)(?:(?P<Delta>_delta_log/)|(?P<Hudi>\.hoodie/)|(?P<Iceberg>metadata/[^/]+\.metadata\.json))"
)


def iter_metadata_directories(paths: Iterable[str]) -> Iterator[str]:
    """Yield the directories that hold a table's metadata if one of `paths` is in a table."""
    ancestors = {path[: match.end()] for path in paths for match in re.finditer("/", path)}
    for ancestor in sorted(ancestors):
        yield from (f"{ancestor}_delta_log", f"{ancestor}.hoodie")
        if f"{ancestor}data/" in ancestors:
            yield f"{ancestor}metadata"


def reject_table_files(data_files: Sequence[str], other_files: Iterable[str]) -> None:
    """Raise if one of `other_files` is the metadata of a table that contains one of `data_files`."""
    formats_by_root = {match["root"]: match.lastgroup for match in map(_MARKER_PATTERN.match, other_files) if match}
    for root, table_format in formats_by_root.items():
        data_prefix = f"{root}data/" if table_format == "Iceberg" else root
        if any(name.startswith(data_prefix) for name in data_files):
            raise InvalidInputError(
                f"{root} is a table in the {table_format} format, so its files may include deleted and outdated rows. "
                "Export the table's current rows to another directory as plain Parquet, and ingest that."
            )
