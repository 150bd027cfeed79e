"""Parses date and timestamp columns, and converts timestamps to days in the configured time zone."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from zoneinfo import ZoneInfo

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
from dateutil import parser

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.readers.header import Header, HeaderMatcher
from bidwright.storage.readers.locale_format import DAY_FIRST, MONTH_FIRST, NUMERIC_DATE_PATTERN, LocaleFormat
from bidwright.storage.readers.raw_column import InvalidCellError, RawColumn, try_cast

MIN_YEAR, MAX_YEAR = 1900, 2199
TOTALS_DAY = date(9000, 1, 1)  # sentinel for a date cell that matches `InputSchema.total_label_pattern`
DAY_DIRECTORY_PATTERN = re.compile(r"(?:^|[/\\])day=(\d{4}-\d\d-\d\d)(?=[/\\])")
_MONTH_PREFIXES = (
    "jan|ene",
    "feb|fev|fév",
    "mar|mär",
    "apr|abr|avr",
    "may|mai",
    "jun|juin",
    "jul|juil",
    "aug|ago|aoû",
    "sep|set",
    "oct|out|okt",
    "nov",
    "dec|dic|dez|déc",
)
MONTH_PATTERN = rf"(?P<month>(?:{'|'.join(_MONTH_PREFIXES)})[^\W\d]*)\.?"
DAY_MONTH_YEAR_PATTERN = rf"(?P<day>\d\d?)[.º]? (?:de )?{MONTH_PATTERN},? (?:de )?(?P<year>\d{{4}})"

_MICROSECONDS_PER_DAY = 86_400_000_000
_MICROSECONDS_PER_QUARTER_HOUR = 900_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MIN_EPOCH_SECONDS, _MAX_EPOCH_SECONDS = 631_152_000, 4_102_444_800  # 1990 to 2100: magnitude implies unit
_TIMESTAMP_TYPE = pa.timestamp("us", "UTC")
_DATE_NAME_PATTERN = re.compile(r"(date|time|hour)$", re.IGNORECASE)
_INVALID_DATE_MESSAGE = "is not a date. Write it like 2026-03-02, or 2026-03-02T14:30:00Z with a time."
_YEAR_RANGE_MESSAGE = f"is not in the years {MIN_YEAR} to {MAX_YEAR}. Correct it."
# The numbers of the groups of NUMERIC_DATE_PATTERN that contain (year, month, day), for each field order.
_DATE_GROUPS = {DAY_FIRST: (4, 3, 1), MONTH_FIRST: (4, 1, 3), "year first": (1, 3, 4)}

# Limits of `validate_default_day`.
_MAX_SAMPLE_SIZE = 100  # values per column and batch; parsing all would take longer than the ingest
_MAX_TIMEZONE_OFFSET = timedelta(hours=14)  # a log's days may be those of another time zone
_MAX_DAY_SPAN = timedelta(hours=30)  # allows for late rows
_MAX_DATE_DISTANCE = timedelta(days=366)  # a more distant value is a placeholder or a numeric id

Microseconds = npt.NDArray[np.int64]


def parse_month(word: str) -> int:
    """Return the number of a month from its lowercase name or abbreviation, or from digits."""
    matches = (number for number, prefixes in enumerate(_MONTH_PREFIXES, 1) if re.match(prefixes, word))
    return next(matches, None) or int(word)


def _format_iso_date(match: re.Match[str], order: str) -> str:
    """Format a match of NUMERIC_DATE_PATTERN as YYYY-MM-DD. `order` is a key of _DATE_GROUPS."""
    year, month, day = match.group(*_DATE_GROUPS[order])
    return f"{year if len(year) == 4 else f'20{year:0>2}'}-{month:0>2}-{day:0>2}"


def _resolve_date_order(match: re.Match[str], locale_format: LocaleFormat) -> str:
    """Return the field order of a match of NUMERIC_DATE_PATTERN. Raise if it is ambiguous or inconsistent."""
    first, separator, second, year = match.groups()
    order = DAY_FIRST if separator == "." or int(first) == int(second) else locale_format.get_date_order()
    if order is None:
        problem = "is ambiguous: no date in the file shows whether the day or the month comes first"
    elif len(year) == 2 and separator != "." and locale_format.get_date_order() != MONTH_FIRST:
        problem = "is ambiguous: the year may come first or last"
    elif int(second if order == DAY_FIRST else first) > 12:
        problem = f"is not a date with the {order}, which is the file's order"
    else:
        return order
    raise InvalidCellError(f"{problem}. Write dates as YYYY-MM-DD.")


def _require_numeric_offset(name: str | None, offset: int | None) -> int | None:
    """The `tzinfos` callback of dateutil. It rejects a time zone abbreviation that has no offset."""
    if name and offset is None:
        raise InvalidCellError(f"names the zone {name}, which is ambiguous. Write an offset, such as -05:00.")
    return offset


def _infer_ticks_per_second(number: float) -> int | None:
    """Return the resolution of a Unix time from its magnitude, or None if `number` is out of range."""
    resolutions = (1, 10**3, 10**6, 10**9)
    return next((n for n in resolutions if _MIN_EPOCH_SECONDS * n <= number < _MAX_EPOCH_SECONDS * n), None)


def _parse_compact_hour(text: str, column_label: str) -> datetime | None:
    """Parse YYYYMMDDHH, or YYMMDDHH if the column's name or the century rules out YYYYMMDD."""
    if len(text) == 8 and ("hour" in column_label.lower() or text < "19"):
        text = f"20{text}"
    if re.fullmatch(r"20\d{8}", text):
        with suppress(ValueError):
            return datetime.fromisoformat(f"{text[:8]}T{text[8:]}")
    return None


def _parse_datetime(text: str, raw: RawColumn) -> datetime:
    """Parse a date with an optional time and offset. Raise if a date field is missing or ambiguous."""
    if hour := _parse_compact_hour(text.removesuffix(".0"), raw.label):
        return hour
    if fields := re.fullmatch(rf"(?:[^\d,]+, )?{DAY_MONTH_YEAR_PATTERN}", text.lower()):  # optional weekday
        text = f"{fields['year']}-{parse_month(fields['month']):02}-{fields['day']:0>2}"
    if number := re.fullmatch(r"(\d{8,19})(\.\d+)?", text):
        digits, fraction = number[1], float(number[2] or 0)
        if ticks_per_second := _infer_ticks_per_second(int(digits)):
            microticks = int(digits) * 10**6 + round(fraction * 10**6)
            return _EPOCH + timedelta(microseconds=microticks // ticks_per_second)
        if len(digits) not in (8, 14) or fraction:
            raise InvalidCellError(_INVALID_DATE_MESSAGE)
        text = f"{digits[:8]}T{digits[8:] or '00'}"
    text = NUMERIC_DATE_PATTERN.sub(lambda m: _format_iso_date(m, _resolve_date_order(m, raw.locale_format)), text)
    with suppress(ValueError):
        return datetime.fromisoformat(text.replace("/", "-"))
    # dateutil would invert the sign of GMT+2, and swap the day and month if the month is above 12.
    text = re.sub(r"(UTC|GMT)(?=[+-]\d)", "", text)
    year_month = re.match(r"(\d{4})[/.-](\d\d?)[/.-]\d", text)
    if len(text) < 100 and (int(year_month[2]) <= 12 if year_month else re.search("[A-Za-z]{3}", text)):
        with suppress(ValueError, ArithmeticError):
            # The results for two defaults differ if dateutil had to fill in a missing field.
            result, other_result = (
                parser.parse(text, default=datetime.combine(default, time()), tzinfos=_require_numeric_offset)
                for default in (date(2000, 1, 1), date(2004, 3, 3))
            )
            result.utcoffset()  # raises for an offset of a day or more
            if result == other_result:
                return result
    raise InvalidCellError(_INVALID_DATE_MESSAGE)


def _parse_cell(value: object, raw: RawColumn) -> datetime:
    if (pattern := raw.matcher.schema.total_label_pattern) and re.match(pattern, str(value)):
        return datetime.combine(TOTALS_DAY, time(12))
    timestamp = value if isinstance(value, datetime) else _parse_datetime(str(value), raw)
    if not MIN_YEAR <= timestamp.year <= MAX_YEAR:
        raise InvalidCellError(_YEAR_RANGE_MESSAGE)
    return timestamp


def _validate_years(raw: RawColumn) -> None:
    """Check the year range of a column of Arrow dates or timestamps."""
    for bound in pc.min_max(raw.values).values():
        year = pc.year(bound.cast(pa.timestamp("s"), safe=False)).as_py() if bound.is_valid else MIN_YEAR
        if not MIN_YEAR <= year <= MAX_YEAR:
            raw.reject_cells(pc.equal(raw.values, bound), _YEAR_RANGE_MESSAGE)


def _cast_to_microseconds(raw: RawColumn) -> pa.Array:
    """Validate a column of Arrow dates or timestamps, and cast it to timestamp[us] in the same time zone."""
    _validate_years(raw)
    return raw.values.cast(pa.timestamp("us", getattr(raw.values.type, "tz", None)), safe=False)


def convert_days(raw: RawColumn, timezone: ZoneInfo) -> pa.Array:
    """Convert a column to date32. A timestamp with an offset gets its date in `timezone`, except at midnight."""

    def parse_day(value: object) -> date:
        timestamp = _parse_cell(value, raw)
        # Many tools store a date as its midnight in UTC, which must not become the previous day.
        is_instant = timestamp.tzinfo and timestamp.time() != time()
        return (timestamp.astimezone(timezone) if is_instant else timestamp).date()

    raw = raw.normalize_type()
    if pa.types.is_date(raw.values.type):
        _validate_years(raw)
        return raw.values.cast(pa.date32(), safe=False)
    if pa.types.is_timestamp(raw.values.type):
        raw = replace(raw, values=_cast_to_microseconds(raw))
    return raw.parse_values(parse_day, pa.date32())


def _compute_utc_offsets(times: Microseconds, timezone: ZoneInfo, *, is_local: bool) -> Microseconds | int:
    """Return the UTC offset at each local or UTC time. A repeated or skipped local hour has the earlier one."""
    if timezone.key == "UTC":
        return 0
    # Offsets change only on quarter hours, so one lookup per distinct quarter hour is enough.
    quarters = pa.array(times // _MICROSECONDS_PER_QUARTER_HOUR).dictionary_encode()
    starts = (_EPOCH + timedelta(minutes=15 * quarter) for quarter in quarters.dictionary.to_pylist())
    local_starts = (t.replace(tzinfo=timezone) if is_local else t.astimezone(timezone) for t in starts)
    offsets = np.array([start.utcoffset() for start in local_starts], "timedelta64[us]").astype(np.int64)
    return offsets[quarters.indices.to_numpy()]


def _try_cast_timestamps(raw: RawColumn) -> pa.Array | None:
    """The vectorized path: for Arrow temporal types, ISO 8601 text, and Unix times of one resolution."""
    values = raw.values
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        return _cast_to_microseconds(raw)
    if values.type == pa.string():
        if str(values[0]).endswith(" UTC"):  # BigQuery's export format
            values = pc.replace_substring(values, " UTC", "Z")
        for timezone in (None, "UTC"):
            if (timestamps := try_cast(values, pa.timestamp("ns", timezone))) is not None:
                return _cast_to_microseconds(replace(raw, values=timestamps))
    for number_type in () if values.null_count else (pa.int64(), pa.float64()):
        if (numbers := try_cast(values, number_type)) is not None:
            ticks = numbers.to_numpy()
            if _parse_compact_hour(f"{ticks.min():.0f}", raw.label):  # as Unix seconds, it is in the 2030s
                return None
            ticks_per_second = _infer_ticks_per_second(ticks.min())
            if ticks_per_second and ticks_per_second == _infer_ticks_per_second(ticks.max()):
                microseconds = ticks // 1000 if ticks_per_second == 10**9 else ticks * (10**6 // ticks_per_second)
                return pa.array(microseconds.round().astype(np.int64), _TIMESTAMP_TYPE)
    return None


def convert_timestamps(raw: RawColumn, timezone: ZoneInfo) -> pa.Array | None:
    """Convert a column to UTC timestamps, or None if it is all null. Naive values are local to `timezone`."""

    def parse_timestamp(value: object) -> datetime:
        timestamp = _parse_cell(value, raw)
        return (timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=timezone)).astimezone(UTC)

    raw = raw.normalize_type()
    if (timestamps := _try_cast_timestamps(raw)) is None:
        timestamps = raw.parse_values(parse_timestamp, _TIMESTAMP_TYPE)
    if timestamps.null_count == len(timestamps):
        return None
    raw.reject_cells(timestamps.is_null(), "is empty, but other rows have a time. Fill it in or remove the row.")
    if timestamps.type.tz:
        return timestamps.cast(_TIMESTAMP_TYPE)
    local_times = timestamps.cast(pa.int64()).to_numpy()
    return pa.array(local_times - _compute_utc_offsets(local_times, timezone, is_local=True), _TIMESTAMP_TYPE)


def to_local_days(timestamps: pa.Array, timezone: ZoneInfo) -> pa.Array:
    """Return the date in `timezone` of each UTC timestamp[us], as date32."""
    utc_times = timestamps.cast(pa.int64()).to_numpy()
    local_times = utc_times + _compute_utc_offsets(utc_times, timezone, is_local=False)
    return pa.array((local_times // _MICROSECONDS_PER_DAY).astype(np.int32), pa.date32())


def make_missing_date_error(matcher: HeaderMatcher, header: Header, row_number: int) -> InvalidInputError:
    """Return the error for a row without a day. It suggests a mapping if a column's name implies a date."""
    if "day" in header.positions:
        message = "the cell has no value, so the row has no date. Fill it in, or pass --day."
        return matcher.make_error(message, row_number, header.names[header.positions["day"]])
    source_names = [header.names[header.positions[name]] for name in header.unmapped_date_columns]
    source_names += filter(_DATE_NAME_PATTERN.search, header.names)
    example = ""
    if source_names:
        schema_name = "timestamp" if re.search("(?i)time|hour|ts", source_names[0]) else "day"
        example = f', as in {schema_name} = "{source_names[0]}"'
    return matcher.make_error(
        f"its rows have no date. Add a day or timestamp column, map one under {matcher.settings_section}"
        f"{example}, or pass --day YYYY-MM-DD if all rows are from one day."
    )


def validate_default_day(columns: Iterable[RawColumn], day: date) -> None:
    """Raise if a sample of the unmapped date `columns` contradicts `day`, the default for the whole file.

    If any column has times of day, columns with only dates are ignored: they may use another time zone.
    """
    noon, samples = datetime.combine(day, time(12)), []
    for raw in columns:
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # for example, bytes that are not UTF-8
            samples.append((normalized := raw.normalize_type(), _sample_datetimes(normalized, noon)))
    timed_samples = [(raw, sample) for raw, sample in samples if any(t.time() != time() for _, t in sample)]
    max_distance = timedelta(hours=12) + _MAX_TIMEZONE_OFFSET
    for raw, sample in timed_samples or samples:
        earliest = min((timestamp for _, timestamp in sample), default=noon)
        for value, timestamp in sample:
            is_near = abs(timestamp - noon) <= max_distance and timestamp - earliest <= _MAX_DAY_SPAN
            if not (is_near if timed_samples else timestamp.date() == day):
                raw.raise_cell_error(
                    raw.values.index(value).as_py(),
                    f"is not on {day}, the day specified for this file. To date rows by this column, write "
                    f'{"timestamp" if timed_samples else "day"} = "{raw.label}" under '
                    f"{raw.matcher.settings_section}. If it is unrelated, rename it.",
                )


def _sample_datetimes(raw: RawColumn, noon: datetime) -> list[tuple[pa.Scalar, datetime]]:
    """Return sampled values, each with its interpretation nearest to `noon`, by descending distance."""
    distinct = raw.values.unique().drop_null()
    values = distinct.take(np.linspace(0, len(distinct) - 1, min(len(distinct), _MAX_SAMPLE_SIZE), dtype=int))
    sample = []
    for value, text in zip(values, values.cast(pa.string()).to_pylist(), strict=True):
        candidates = [t for t in _parse_in_all_orders(text.strip(), raw) if abs(t - noon) <= _MAX_DATE_DISTANCE]
        if candidates:
            sample.append((value, min(candidates, key=lambda timestamp: abs(timestamp - noon))))
    return sorted(sample, key=lambda pair: -abs(pair[1] - noon))


def _parse_in_all_orders(text: str, raw: RawColumn) -> list[datetime]:
    """Return a naive datetime for each order of year, month and day in which `text` is valid."""
    variants = {NUMERIC_DATE_PATTERN.sub(partial(_format_iso_date, order=key), text) for key in _DATE_GROUPS}
    timestamps = []
    for variant in sorted(variants):
        with suppress(InvalidCellError):
            timestamps.append(_parse_datetime(variant, raw).replace(tzinfo=None))
    return timestamps
