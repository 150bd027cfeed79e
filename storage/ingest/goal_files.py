"""Reads goals files into rows that have only the columns that their file has."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cache

import pyarrow as pa

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.goal_history import VALUE_COLUMNS, DayGoals, GoalKey, GoalRow, get_key
from bidwright.storage.ingest.request import IngestRequest
from bidwright.storage.readers.files import InputFile
from bidwright.storage.readers.header import DATE_COLUMNS, Header, normalize_alias
from bidwright.storage.schemas.goals import CAMPAIGN_COLUMNS, GOALS, MONEY_LIMIT_PATTERN
from bidwright.storage.settings import Settings


@dataclass
class NewGoals:
    """The rows of an ingest.

    Attributes:
        locations: The file name and row number of each row.
        unterminated_rows: The day, key, possibly truncated columns and location of each last line that has
            no line break.
    """

    rows_by_day: dict[date, DayGoals] = field(default_factory=dict)
    locations: dict[tuple[date, GoalKey], str] = field(default_factory=dict)
    unterminated_rows: list[tuple[date, GoalKey, list[str], str]] = field(default_factory=list)

    def add_row(self, day: date, row: GoalRow, location: str) -> None:
        """Merge `row` with any other row of its day and key. Raises InvalidInputError if they conflict."""
        key = get_key(row)
        merged_row = self.rows_by_day.setdefault(day, {}).setdefault(key, row)
        first_location = self.locations.setdefault((day, key), location)
        if merged_row is row:
            return
        for column, value in row.items():
            if merged_row.setdefault(column, value) != value and column != "file":
                raise InvalidInputError(
                    f"{location}, column {column!r}: {first_location} gives another value for "
                    f"{key[0]} {key[1]!r} on the same day. Keep one of the two rows."
                )


def read_new_goals(request: IngestRequest, settings: Settings) -> NewGoals:
    """Read the files of `request`, and validate what does not depend on the stored goals."""
    new_goals = NewGoals({day: {} for day in request.previous_days})
    for file in request.files:
        _read_file(file, request, settings, new_goals)
    return new_goals


def _read_file(file: InputFile, request: IngestRequest, settings: Settings, new_goals: NewGoals) -> None:
    @cache  # the rows and the final line break must come from the same version of a file that is being written
    def read_bytes() -> bytes:
        with file.open() as handle:
            return bytes(handle.read())

    snapshot = InputFile(file.name, lambda: pa.BufferReader(read_bytes()))
    last_row_number, last_row = 0, None
    for day, table in request.iter_rows_by_day(snapshot, settings, require_day=False):
        header = request.sources_by_file[file.name].header
        present_columns = {*header.positions, *table.column_names, *settings.columns.get(GOALS.name, {})}
        names = ["campaign_id", "ad_id", *(name for name in VALUE_COLUMNS if name in present_columns)]
        for source_row in table.to_pylist():
            row = {name: source_row.get(name) for name in names} | {"file": file.name}
            location = f"{file.name}, row {source_row['row']}"
            _validate_ad_row(row, location)
            new_goals.add_row(day, row, location)
            if source_row["row"] > last_row_number:
                last_row_number, last_row = source_row["row"], (day, get_key(row), location)
    if last_row:
        _reject_unread_money_limits(header, file.name)
        if _is_unterminated_text(file.name, read_bytes()):
            day, key, location = last_row
            new_goals.unterminated_rows.append((day, key, _list_truncatable_columns(header), location))


def _is_unterminated_text(file_name: str, data: bytes) -> bool:
    """The readers of Parquet, xlsx and compressed files detect truncation themselves."""
    with suppress(TypeError, ValueError):  # raised if the suffix names no codec
        pa.Codec.detect(file_name.lower())
        return False
    return not data.startswith((b"PAR1", b"PK\x03\x04")) and not data.rstrip(b"\0").endswith((b"\n", b"\r"))


def _list_truncatable_columns(header: Header) -> list[str]:
    """Only the last cell can be truncated, because a row with too few cells is rejected by the reader."""
    last_columns = [name for name, position in header.positions.items() if position == len(header.names) - 1]
    # A truncated id or date applies all the row's cells to another campaign, ad or day.
    return VALUE_COLUMNS if {"campaign_id", "ad_id", *DATE_COLUMNS} & {*last_columns} else last_columns


def _reject_unread_money_limits(header: Header, file_name: str) -> None:
    for _, name in header.list_undeclared_columns():
        if re.search(MONEY_LIMIT_PATTERN, normalize_alias(name)):
            raise InvalidInputError(
                f"{file_name}: column {name!r} looks like a money limit, but is not read, so it would not be "
                f"enforced. If it is the daily_budget or min_roi, rename it or map it under [columns.{GOALS.name}]. "
                "Otherwise remove it or use a dissimilar name."
            )


def _validate_ad_row(row: GoalRow, location: str) -> None:
    for name in CAMPAIGN_COLUMNS if row["ad_id"] is not None else ():
        if row.get(name) is not None:
            raise InvalidInputError(
                f"{location}, column {name!r}: this belongs to a whole campaign, but the row is for ad "
                f"{row['ad_id']!r}. Put it on a row with an empty ad_id."
            )
