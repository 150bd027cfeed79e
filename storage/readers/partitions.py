"""Parses Hive-style `name=value` directories, in which a partitioned writer stores a column."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

_NULL_VALUES = ("", "__HIVE_DEFAULT_PARTITION__")


@dataclass(frozen=True)
class PathColumn:
    """A `name=value` directory of a file's path. `is_below_root` is false if the user's pattern spells it out."""

    name: str
    value: str | None
    is_below_root: bool


def parse_path_columns(file_name: str, root: str | None) -> list[PathColumn]:
    """Return the unescaped `name=value` directories of `file_name`. Of two with one name, the inner one applies."""
    columns = {}
    for match in re.finditer(r"(?<![^/\\])([^/\\=]+)=([^/\\]*)(?=[/\\])", file_name):
        name, value = unquote(match[1]).strip(), None if match[2] in _NULL_VALUES else unquote(match[2])
        columns[name] = PathColumn(name, value, root is not None and match.start() >= len(root))
    return list(columns.values())
