"""Finds a file's header row, and matches its column names to an input schema.

A schema name is a column name that the schema declares. A source name is a column name in the file.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from functools import lru_cache, partial
from itertools import chain, count
from typing import TypeVar

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.readers.partitions import PathColumn
from bidwright.storage.schemas.base import InputSchema

MAX_TITLE_ROWS = 100
MAX_IN_MEMORY_ROWS = 20_000_000
DATE_COLUMNS = ("day", "timestamp")
EMPTY_FILE_MESSAGE = "the file is empty. Export it again, with a header row."
CURRENCY_CODES = (
    "USD|EUR|GBP|JPY|CNY|INR|BRL|CAD|AUD|CHF|SEK|PLN|MXN|COP|ARS|CLP|PEN|AED|BDT|BGN|BOB|CRC|CZK|DKK|DZD|EGP"
    "|GTQ|HKD|HNL|HUF|IDR|ILS|ISK|KES|KRW|LKR|MAD|MOP|MYR|NGN|NIO|NOK|NZD|PHP|PKR|PYG|QAR|RON|RSD|RUB|SAR|SGD"
    "|THB|TRY|TWD|UAH|UYU|VND|ZAR"
)
# In brackets: any three capitals except ALL, as in CLICKS (ALL); a known code in any case; or a symbol.
CURRENCY_SUFFIX_PATTERN = re.compile(
    rf"[(\[]\s*((?!ALL)[A-Z]{{3}}|(?i:{CURRENCY_CODES}|[A-Z]{{0,2}}\$)|[€£¥₹])\s*[)\]]\s*$"
)

_DATE_WORDS = "date|day|time|timestamp|hour|epoch|dt|ds|pt|ts|fecha|dia|data|datum|jour|日期|日付"
_QUALIFIERS = r"event|log|report(ing)?|stats?|business|segments|partition|key|by|utc|gmt|local|[mun]s|unix|\d"
# These name the row's date only in an event log, not in a table of goals or creatives.
_EVENT_QUALIFIERS = "request|auction|bid|impression|imp|server|start|ad"
_EVENT_DATE_NAMES = "(created|logged|served|occurred|received|event)at|reportingstarts"

Location = TypeVar("Location")


@lru_cache(maxsize=1024)  # many files share one header
def normalize_header(name: str) -> str:
    """Case-fold a column name, and remove whitespace, underscores, hyphens and byte-order marks."""
    return re.sub(r"[\s_\-\ufeff]", "", unicodedata.normalize("NFKC", name)).casefold()


def normalize_alias(name: str) -> str:
    """Case-fold a column name, and remove its accents, punctuation, whitespace and currency suffix."""
    stem = CURRENCY_SUFFIX_PATTERN.sub("", unicodedata.normalize("NFKD", name))
    return "".join(filter(str.isalnum, stem.casefold()))


def to_column_name(name: str) -> str:
    """Convert a source name to snake case, for an extra column: `Ad Set Name` becomes `ad_set_name`."""
    text = unicodedata.normalize("NFKC", name).lower()
    return "_".join("".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in text).split())


def _strip_bracketed_suffix(name: str) -> str:
    return re.sub(r"[(\[].*", "", name)


def _is_row_date_name(source_name: str, *, is_event_log: bool) -> bool:
    """Return whether the name denotes the row's own day or time: `Date` does, `signup_date` does not."""
    qualifiers = f"{_QUALIFIERS}|{_EVENT_QUALIFIERS}" if is_event_log else _QUALIFIERS
    pattern = f"({qualifiers}){{0,3}}({_DATE_WORDS}){{1,2}}({qualifiers}){{0,4}}"
    pattern += f"|{_EVENT_DATE_NAMES}" if is_event_log else ""
    return bool(re.fullmatch(pattern, normalize_alias(_strip_bracketed_suffix(source_name))))


def _compute_similarity(source_key: str, schema_name: str) -> float:
    """Return a ratio from 0 to 1. `source_key` is a source name after `normalize_header`."""
    return SequenceMatcher(None, source_key, normalize_header(schema_name)).ratio()


def _is_similar_name(source_key: str, schema_name: str) -> bool:
    schema_key = normalize_header(schema_name)
    return (
        _compute_similarity(source_key, schema_name) >= 0.75
        or (len(source_key) > 2 and source_key in schema_key and schema_key != "timestamp")
        or (len(schema_key) > 5 and schema_key in source_key)
        or (source_key, schema_key) == ("date", "day")
    )


@dataclass(frozen=True)
class Header:
    """A file's header row, matched to a schema."""

    names: Sequence[str]  # the source names, in file order
    positions: Mapping[str, int]  # the index in `names` of each column that is read
    extra_columns: Sequence[str]  # the keys of `positions` that the schema does not declare
    title_rows: Sequence[Sequence[str]]  # the rows above the header
    unmapped_date_columns: Sequence[str] = ()  # keys of `positions` whose source names suggest the row's date
    path_values: Mapping[str, str | None] = field(default_factory=dict)  # by key of `positions`, if not in the file

    def list_undeclared_columns(self) -> list[tuple[int, str]]:
        """Return the position and source name of each named column that matches no schema column."""
        undeclared_keys = (*self.extra_columns, *self.unmapped_date_columns)
        declared = {position for key, position in self.positions.items() if key not in undeclared_keys}
        return [(index, name) for index, name in enumerate(self.names) if name and index not in declared]

    def is_blank_or_header(self, cells: Sequence[str]) -> bool:
        """Return whether a row is blank or repeats the header."""
        return not "".join(cells).strip() or all(
            index < len(cells) and normalize_header(cells[index]) == normalize_header(self.names[index])
            for index in self.positions.values()
        )


class HeaderMatcher:
    """Matches one file's header to a schema and a column mapping, and builds the errors that name the file."""

    def __init__(
        self, file_name: str, schema: InputSchema, mapping: Mapping[str, str], path_columns: Sequence[PathColumn] = ()
    ) -> None:
        self.file_name = file_name
        self.schema = schema
        self.settings_section = f"[columns.{schema.name}]"
        names = [column.name for column in schema.columns] + list(DATE_COLUMNS if schema.is_dated else ())
        if unknown := [name for name in mapping if name not in names]:
            message = f"{self.settings_section} maps {unknown[0]!r}, which is not one of {', '.join(names)}."
            raise self.make_error(message)
        self.constants = {name: value[1:] for name, value in mapping.items() if value.startswith("=")}
        self.number_columns = [column.name for column in schema.columns if column.type in ("number", "count")]
        self.date_columns = [*DATE_COLUMNS, *(column.name for column in schema.columns if column.type == "date")]
        self._aliases = {
            column.name: [*map(normalize_alias, chain(*column.aliases))]
            for column in schema.columns
            if column.aliases and column.name not in mapping
        }
        self._source_names = {name: mapping.get(name, name) for name in names if name not in self.constants}
        self._source_keys = {name: normalize_header(value) for name, value in self._source_names.items()}
        required = {column.name for column in schema.columns if column.required}
        self._required_names = [name for name in self._source_names if name in required or name in mapping]
        self._path_columns = [column for column in path_columns if self._is_path_column_read(column, mapping)]
        positions = self._locate_columns([column.name for column in self._path_columns])
        self.path_columns_by_name = {name: self._path_columns[position] for name, position in positions.items()}

    def make_error(self, message: str, row_number: int | None = None, column: str | None = None) -> InvalidInputError:
        """Return an error whose message starts with the file name, and the row and column if specified."""
        location = (f", row {row_number}" if row_number else "") + (f", column {column!r}" if column else "")
        return InvalidInputError(f"{self.file_name}{location}: {message}")

    def validate_row_count(self, row_count: int) -> None:
        """Raise if the schema's files are loaded into memory and `row_count` exceeds the limit."""
        if self.schema.fits_in_memory and row_count > MAX_IN_MEMORY_ROWS:
            message = f"the file has over {MAX_IN_MEMORY_ROWS:,} rows, the {self.schema.name} limit. Split it."
            raise self.make_error(message)

    def score_row(self, cells: Sequence[str]) -> tuple[bool, int]:
        """Return whether a row names every required or mapped column, and how many of its cells match."""
        positions = self._locate_columns(cells)
        is_complete = all(name in positions or name in self.path_columns_by_name for name in self._required_names)
        return is_complete, len(set(positions.values()))

    def find_header_row(self, candidates: Iterable[tuple[Location, Sequence[str]]]) -> tuple[Location, Sequence[str]]:
        """Return the (location, cells) candidate that is most likely the header. Locations are opaque."""
        scored_rows = []
        for location, cells in candidates:
            is_complete, match_count = self.score_row(cells)
            # A single match may be a label in a title row, so the search continues.
            if is_complete and match_count > 1:
                return location, cells
            if cell_count := sum(bool(cell.strip()) for cell in cells):
                score = (is_complete, match_count, 0 if match_count else cell_count)
                scored_rows.append((score, location, cells))
        if not scored_rows:
            raise self.make_error(EMPTY_FILE_MESSAGE)
        if self.schema.reads_extra_columns and not self._required_names:
            # No name is required and a data value may equal one, so use the most common row width.
            widths = Counter(len(cells) for _, _, cells in scored_rows).most_common()
            width = next((n for n, row_count in widths if n > 1 and row_count * 16 > len(scored_rows)), 1)
            for _, location, cells in scored_rows:
                is_title = width > 1 and sum(bool(cell.strip()) for cell in cells[1:]) < width // 2
                if len(cells) == width and not is_title:
                    return location, cells
                if len(cells) > 1 and all(cells) and abs(len(cells) - width) == 1 and width > 3:
                    return location, cells  # the header or the data rows have a trailing delimiter
        return max(scored_rows, key=lambda scored_row: scored_row[0])[1:]

    def resolve_columns(self, cells: Sequence[str], title_rows: Sequence[Sequence[str]] = ()) -> Header:
        """Return the result of `resolve_all_columns` without the columns of the path, for decoding the file."""
        header = self.resolve_all_columns(cells, title_rows)
        positions = {name: position for name, position in header.positions.items() if position < len(cells)}
        extra_columns = [name for name in header.extra_columns if name in positions]
        date_columns = [name for name in header.unmapped_date_columns if name in positions]
        return Header(header.names[: len(cells)], positions, extra_columns, title_rows, date_columns)

    def resolve_all_columns(self, cells: Sequence[str], title_rows: Sequence[Sequence[str]]) -> Header:
        """Match the header row `cells`, followed by the path's other columns, to the schema.

        Raise for missing, duplicate or misspelled columns.
        """
        path_columns = self._list_path_only_columns(cells)
        names = [cell.strip() for cell in cells] + [column.name for column in path_columns]
        keys = [normalize_header(name) for name in names]
        positions = self._locate_columns(names)
        if missing_names := [name for name in self._required_names if name not in positions]:
            raise self._make_missing_column_error(missing_names, names)
        for name, position in positions.items():
            duplicates = [repr(names[index]) for index, key in enumerate(keys) if key == keys[position]]
            if len(duplicates) > 1 and name not in self.schema.text_columns:
                message = f"columns {' and '.join(duplicates)} both match {name}. Rename or remove one."
                raise self.make_error(message)
        extras = self._locate_extra_columns(names, positions) if self.schema.reads_extra_columns else {}
        positions |= extras
        path_values = {name: path_columns[i - len(cells)].value for name, i in positions.items() if i >= len(cells)}
        header = Header(names, positions, list(extras), title_rows, path_values=path_values)
        self._reject_similar_names(header)
        self._reject_data_above_header(header)
        return self._add_unmapped_date_columns(header)

    def _is_path_column_read(self, column: PathColumn, mapping: Mapping[str, str]) -> bool:
        if names := self._locate_columns([column.name]):
            # A date in a path may be that of the export, so it overrides the rows' timestamps only if mapped.
            return all(name in mapping or name not in self.date_columns for name in names)
        similar_names = {normalize_alias(name) for other in self.schema.columns for name in other.similar_names}
        is_context = self.schema.reads_extra_columns and not self.schema.fits_in_memory
        return column.is_below_root and (is_context or normalize_alias(column.name) in similar_names)

    def _list_path_only_columns(self, cells: Sequence[str]) -> list[PathColumn]:
        keys, positions = {*map(normalize_header, cells)}, self._locate_columns(cells)
        return [
            column
            for column in self._path_columns
            if normalize_header(column.name) not in keys
            and positions.keys().isdisjoint(self._locate_columns([column.name]))
        ]

    def _make_missing_column_error(self, missing_names: list[str], names: list[str]) -> InvalidInputError:
        expected = ", ".join(
            repr(name) if self._source_names[name] == name else f"{self._source_names[name]!r} (for {name})"
            for name in missing_names
        )
        actual = ", ".join(repr(name[:40]) for name in names[:100] if name)
        mapping_fix = f'map it under {self.settings_section}: {missing_names[0]} = "your column"'
        fix = mapping_fix if self.schema.mappable else "rename an existing one"
        message = f"missing column {expected}. The file's columns are {actual}. Add the column, or {fix}."
        return self.make_error(message)

    def _locate_columns(self, cells: Sequence[str]) -> dict[str, int]:
        keys = [normalize_header(cell) for cell in cells]
        positions = {name: keys.index(key) for name, key in self._source_keys.items() if key in keys}
        if self._aliases:
            used_keys = {keys[position] for name, position in positions.items() if name not in self._aliases}
            alias_keys = ["" if key in used_keys else normalize_alias(cells[i]) for i, key in enumerate(keys)]
            for name, aliases in self._aliases.items():
                positions.pop(name, None)
                if alias := next((alias for alias in aliases if alias in alias_keys), None):
                    positions[name] = alias_keys.index(alias)
        return positions

    def _locate_extra_columns(self, names: Sequence[str], positions: Mapping[str, int]) -> dict[str, int]:
        """A name that is already in use gets a numeric suffix: a second `Campaign` is `campaign_2`."""
        extra_positions: dict[str, int] = {}
        used_names = {*self._source_names, *self.constants, "row"}
        for position, source_name in enumerate(names):
            if position not in positions.values() and (stem := to_column_name(source_name)):
                candidates = chain([stem], (f"{stem}_{number}" for number in count(2)))
                name = next(name for name in candidates if name not in used_names)
                used_names.add(name)
                extra_positions[name] = position
        return extra_positions

    def _add_unmapped_date_columns(self, header: Header) -> Header:
        """These columns are read only to validate a default day that applies to the whole file."""
        if not self.schema.is_dated or {*DATE_COLUMNS} & {*header.positions, *self.constants}:
            return header
        extra_names = {header.positions[name]: name for name in header.extra_columns}
        positions = {
            extra_names.get(position, f"unmapped {position}"): position
            for position, source_name in header.list_undeclared_columns()
            if _is_row_date_name(source_name, is_event_log=not self.schema.fits_in_memory)
            and header.names.count(source_name) == 1
        }
        return replace(header, positions={**header.positions, **positions}, unmapped_date_columns=[*positions])

    def _reject_similar_names(self, header: Header) -> None:
        """Raise if an unmapped column is similar to an absent one, whose default would silently apply.

        Logs have many unrelated columns, such as `keyword_id`, so only `Column.similar_names` applies to them.
        """
        absent_names = [name for name in self._source_names if name not in header.positions]
        schema_name_by_alias = {
            normalize_alias(alias): column.name
            for column in self.schema.columns
            if column.similar_names and column.name in absent_names
            for alias in (column.name, *column.similar_names)
        }
        for _, source_name in header.list_undeclared_columns():
            key = normalize_header(_strip_bracketed_suffix(source_name))
            schema_name = schema_name_by_alias.get(normalize_alias(key))
            if self.schema.fits_in_memory and not self.schema.reads_extra_columns:
                candidates = [name for name in absent_names if _is_similar_name(key, name)]
                schema_name = max(candidates, key=partial(_compute_similarity, key), default=schema_name)
            if schema_name:
                mapping_fix = f', or write {schema_name} = "{source_name}" under {self.settings_section}'
                raise self.make_error(
                    f"unmapped column {source_name!r} looks like {schema_name!r}, which is missing. "
                    f"Rename it to {schema_name!r}{mapping_fix if self.schema.mappable else ''}. "
                    "If it is unrelated, remove it or use a dissimilar name."
                )

    def _reject_data_above_header(self, header: Header) -> None:
        number_positions = {i for name, i in header.positions.items() if name in self.number_columns}
        for row_number, cells in enumerate(header.title_rows, 1):
            non_empty = [i for i in header.positions.values() if i < len(cells) and cells[i].strip()]
            number_cells = (cells[i] for i in non_empty if i in number_positions)
            if len(non_empty) > 2 and any(re.fullmatch(r"[\d.,eE+\- ]+", cell) for cell in number_cells):
                message = "this row looks like data, but is above the header. Move the header up."
                raise self.make_error(message, row_number)
