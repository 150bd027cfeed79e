"""Classifies an export's columns as metrics, breakdowns or neither."""

import re
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.readers.header import Header, normalize_alias
from bidwright.storage.schemas.results import BREAKDOWNS
from bidwright.storage.schemas.results_aliases import DASH_PATTERN, DESCRIPTIVE_PATTERN, SPEND_HEADERS_BY_NETWORK

_NUMBER_PATTERN = r"^([<>] ?)?[+-]?(\pL{0,2}\p{Sc}|[A-Z]{3} )? ?-?\d[\d.,:\s\x{a0}]*([eE][+-]?\d+)? ?(%|\p{Sc})?$"
_DATE_PATTERN = r"^(\d{4}-\d\d-\d\d|\d\d?/\d\d?/\d{4})"
_INTEGER_PATTERN = r"^\d+(\.0)?$|[eE]\+"


def is_alias(source_name: str, aliases: Sequence[str]) -> bool:
    """Return whether `source_name` equals one of `aliases` after normalization."""
    return normalize_alias(source_name) in map(normalize_alias, aliases)


def find_alias_group(source_name: str, groups: Mapping[str, str]) -> str:
    """Return the first key of `groups` whose `|`-separated aliases include `source_name`, or else ""."""
    return next((key for key, aliases in groups.items() if is_alias(source_name, aliases.split("|"))), "")


def detect_network(header: Header) -> str:
    """Return "Meta", "Google" or "", according to the name of the spend column."""
    position = header.positions.get("spend")
    return "" if position is None else find_alias_group(header.names[position], SPEND_HEADERS_BY_NETWORK)


def _compute_match_rate(column: pa.ChunkedArray, pattern: str) -> float:
    """Return the fraction of the first 1,000 distinct values, excluding dashes, that match `pattern`."""
    values = column.chunk(0).dictionary.slice(0, 1000)
    values = values.filter(pc.invert(pc.match_substring_regex(values, f"^{DASH_PATTERN}$")))
    return pc.match_substring_regex(values, pattern).true_count / max(len(values), 1)


def find_unused_metrics(table: pa.Table, header: Header) -> list[str]:
    """Return the extra numeric columns, such as rates. Integer columns are excluded, since they may be ids."""
    return [
        name
        for name in table.column_names
        if name in header.extra_columns
        and _compute_match_rate(table[name], _NUMBER_PATTERN) >= 0.5
        and _compute_match_rate(table[name], _INTEGER_PATTERN) < 0.9
    ]


def find_breakdowns(table: pa.Table, extra_columns: Sequence[str]) -> list[str]:
    """Return the recognized breakdowns, then other text columns. If there are neither, return the id columns."""
    pattern = f"{_NUMBER_PATTERN}|{_DATE_PATTERN}"
    text_columns = [name for name in extra_columns if _compute_match_rate(table[name], pattern) < 0.5]
    breakdowns = [name for name in BREAKDOWNS if name in table.column_names]
    breakdowns += [name for name in text_columns if not re.search(f"(^|_)({DESCRIPTIVE_PATTERN})(_|$)", name)]
    return breakdowns or [name for name in extra_columns if name.endswith("_id") and name not in text_columns]
