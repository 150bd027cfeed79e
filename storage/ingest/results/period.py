"""Determines the reporting period of each row of an export."""

import re
from contextlib import suppress
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.ingest.results.columns import detect_network, find_alias_group
from bidwright.storage.ingest.results.totals import match_cells
from bidwright.storage.readers.dates import DAY_MONTH_YEAR_PATTERN, MONTH_PATTERN, parse_month
from bidwright.storage.readers.header import Header
from bidwright.storage.schemas.results_aliases import LEGACY_PERIOD_HEADERS

_GOOGLE_NO_END_DATE = np.datetime64("2037-12-30")  # the sentinel for a campaign without an end date
_DATE_PATTERNS = (
    r"(?P<year>\d{4})[-/](?P<month>\d\d)[-/](?P<day>\d\d)",
    rf"{MONTH_PATTERN}[ -](?P<day>\d\d?)(?:, |[ -])(?P<year>\d{{4}})",
    DAY_MONTH_YEAR_PATTERN,
)


def parse_title_period(title: str) -> tuple[date, date] | None:
    """Parse a title such as Google's `July 8, 2025 - July 31, 2025` or `5 de maio de 2026 - ...`."""
    for pattern in _DATE_PATTERNS:
        with suppress(ValueError):
            matches = re.finditer(rf"\b{pattern}\b", title.lower())
            days = [date(int(m["year"]), parse_month(m["month"]), int(m["day"])) for m in matches]
            # A single date among other words may be the download date.
            if len(days) == 2 or (days and re.fullmatch(pattern, title.lower())):
                return min(days), max(days)
    return None


def find_title_period(header: Header) -> tuple[date, date] | None:
    """Return the first period in the title rows above the header, or None."""
    titles = (" ".join(cell.strip() for cell in cells if cell.strip()) for cells in header.title_rows)
    return next(filter(None, map(parse_title_period, titles)), None)


def map_legacy_columns(table: pa.Table, header: Header) -> dict[str, str]:
    """Map `start` and `end` to Start Date and End Date if these may be the reporting period, or return {}."""
    is_google_report = detect_network(header) == "Google" and any(map(any, header.title_rows))
    if {"day", "start", "end"} & {*header.positions} or is_google_report or find_title_period(header):
        return {}
    source_names = {name: header.names[header.positions[name]] for name in header.extra_columns}
    columns = {find_alias_group(source_names[name], LEGACY_PERIOD_HEADERS): name for name in source_names}
    if not all(columns.get(bound) in table.column_names for bound in LEGACY_PERIOD_HEADERS):
        return {}
    has_start, has_end = (match_cells(table[columns[bound]], r".*\d.*") for bound in LEGACY_PERIOD_HEADERS)
    is_open_ended = (has_start & ~has_end).any() or not has_start.any()
    return {} if is_open_ended else {bound: source_names[columns[bound]] for bound in LEGACY_PERIOD_HEADERS}


def is_campaign_schedule(table: pa.Table) -> bool:
    """Return whether `start` and `end` are campaign schedules: reporting periods never overlap or lack an end."""
    periods = table.group_by(["start", "end"]).aggregate([]).drop_null()
    periods = periods.sort_by([("start", "ascending"), ("end", "ascending")])
    starts, ends = periods["start"].to_numpy(), periods["end"].to_numpy()
    return bool((starts[1:] < ends[:-1]).any() or (ends == _GOOGLE_NO_END_DATE).any())


def with_periods(table: pa.Table, default_period: tuple[date, date] | None) -> pa.Table:
    """Set `start` and `end` from the row's day, else its own period, else `default_period`, else to null."""
    date_columns = [name for name in ("day", "start", "end") if name in table.column_names]
    result = table.drop_columns(date_columns)
    for index, (bound, other_bound) in enumerate((("start", "end"), ("end", "start"))):
        candidates = [table[name] for name in ("day", bound, other_bound) if name in date_columns]
        default = pa.repeat(pa.scalar(default_period and default_period[index], pa.date32()), len(table))
        result = result.append_column(bound, pc.coalesce(*candidates, default))
    return result
