"""Conversion of a file's impressions to their stored form: counts, any timestamp, and non-identifying context."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from bidwright.analyses.context.columns import (
    find_configured_role,
    find_withholding_reason,
    get_context_columns,
    replace_dictionary,
    strip_url_queries,
)
from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.impressions.numbers import NumberNormalizer
from bidwright.storage.ingest.impressions.partitions import HASH_COLUMN, NON_CONTEXT_COLUMNS
from bidwright.storage.ingest.impressions.totals import TotalRowDetector
from bidwright.storage.ingest.request import UNDATED, IngestRequest
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.readers.dates import TOTALS_DAY, make_missing_date_error
from bidwright.storage.readers.files import InputFile
from bidwright.storage.readers.header import HeaderMatcher
from bidwright.storage.schemas.impressions import IMPRESSIONS
from bidwright.storage.settings import Settings

_SENTINEL_DAYS = {UNDATED, TOTALS_DAY}
_LEGACY_TOTAL_PATTERN = r"(?i)^((grand )?totals?|gesamt|summe)\s*(:.*)?$"
_LARGE_FLOAT_PATTERN = r"^-?\d(\.\d+)?e\+\d+$"


@dataclass(frozen=True)
class ImpressionBatch:
    """Some of a file's rows for one day.

    Attributes:
        content_hash: The sum of the row hashes, which is independent of row order, batching and file format.
        raw_hash: The same sum before numbers are normalized and total rows are detected.
        capped_row_count: The number of rows that had more clicks than impressions.
        withheld_columns: The reason for each column that must not be stored.
    """

    day: date
    table: pa.Table
    content_hash: int
    raw_hash: int
    capped_row_count: int
    skipped_total_count: int
    withheld_columns: dict[str, str]


def read_impressions(file: InputFile, request: IngestRequest, settings: Settings) -> Iterator[ImpressionBatch]:
    """Yield the validated and normalized rows of `file`. Total rows are counted and dropped."""
    normalizer, detector = NumberNormalizer(file.name, settings.context), TotalRowDetector(file.name)

    def classify_rows() -> Iterator[tuple[date, pa.Table, bool]]:
        """Yield `(day, table, is_data)`, where `is_data` is false for total rows."""
        for day, table in request.iter_rows_by_day(file, settings, require_day=False):
            if not _has_counts(table, settings):
                _validate_clicked_column(table, file.name, settings)
            elif day != TOTALS_DAY:
                table = detector.buffer_candidates(day, table, request.sources_by_file[file.name].header)
            yield day, table, day != TOTALS_DAY
        yield from detector.resolve_candidates()

    def assign_days() -> Iterator[tuple[date, pa.Table, bool]]:
        """Reject undated data rows, and assign undated total rows to the file's last day."""
        undated_totals = []
        for day, table, is_data in classify_rows():
            if day not in _SENTINEL_DAYS:
                yield day, table, is_data
            elif not is_data:
                undated_totals.append(table)
            elif len(table):
                matcher, header = (HeaderMatcher(file.name, IMPRESSIONS, {}), request.sources_by_file[file.name].header)
                raise make_missing_date_error(matcher, header, table["row"][0].as_py())
        days = request.days_by_file[file.name]
        days -= _SENTINEL_DAYS  # in place, since the caller reads `days_by_file`
        yield from ((max(days), table, False) for table in undated_totals if days)

    batches = (
        (day, table, normalizer.normalize_table(table, request.sources_by_file[file.name]) if is_data else table[:0])
        for day, table, is_data in assign_days()
    )
    return map_in_threads(lambda batch: _build_batch(*batch, settings), batches)


def _is_clicked_mapped(settings: Settings) -> bool:
    return "clicked" in settings.columns.get(IMPRESSIONS.name, {})


def _has_counts(table: pa.Table, settings: Settings) -> bool:
    return {"impressions", "clicks"} <= {*table.column_names} and not _is_clicked_mapped(settings)


def _validate_clicked_column(table: pa.Table, file_name: str, settings: Settings) -> None:
    """Require `clicked`, and reject rows grouped by it, which would count as one impression each."""
    if "clicked" not in table.column_names:
        raise InvalidInputError(
            f"{file_name}, row {table['row'][0]}: it needs a clicked column, or both impressions and clicks. "
            f"Its columns are {', '.join(name for name in table.column_names if name != 'row')}. "
            'Map the column names under [columns.impressions], as in clicked = "click"; '
            'for a log of only clicks, set clicked = "=1".'
        )
    may_be_grouped = "impressions" in table.column_names and not _is_clicked_mapped(settings)
    if may_be_grouped and len(rows := table.filter(pc.field("impressions") != 1)):
        raise InvalidInputError(
            f"{file_name}, row {rows['row'][0]}: it counts {rows['impressions'][0].as_py():g} impressions, but "
            "clicked describes a single impression. Add a clicks column. If each row is one impression, map "
            'clicked under [columns.impressions], as in clicked = "clicked".'
        )


def _build_batch(day: date, raw: pa.Table, normalized: pa.Table, settings: Settings) -> ImpressionBatch:
    columns, capped_count, withheld = _extract_columns(normalized, settings), 0, {}
    if _has_counts(normalized, settings):
        is_capped = pc.greater(normalized["clicks"], normalized["impressions"])
        capped_count = pc.sum(is_capped, min_count=0).as_py()
    hashes, skipped_count = _hash_rows(columns), len(raw) - len(normalized)
    raw = _to_legacy_form(raw, _has_counts(raw, settings))
    raw_hashes = hashes if raw is normalized else _hash_rows(_extract_columns(raw, settings))
    for name, column in get_context_columns(pa.table(columns)).items():
        if reason := find_withholding_reason(name, column.dictionary, settings.context):
            withheld[name] = reason
            del columns[name]
        elif find_configured_role(name, settings.context) != "categorical":
            columns[name] = strip_url_queries(column)
    table = pa.table(columns | {HASH_COLUMN: hashes.view(np.int64)})
    content_hash, raw_hash = int(hashes.sum()), int(raw_hashes.sum())
    return ImpressionBatch(day, table, content_hash, raw_hash, capped_count, skipped_count, withheld)


def _to_legacy_form(table: pa.Table, has_counts: bool) -> pa.Table:
    """Return the rows as version 0.1.0 read them. Stored segments have their hashes, so never change this."""
    columns = get_context_columns(table)
    for name, column in columns.items():
        if (has_exponent := pc.match_substring_regex(column.dictionary, _LARGE_FLOAT_PATTERN)).true_count:
            floats = map(float, column.dictionary.filter(has_exponent).to_pylist())
            expanded = pa.array([np.format_float_positional(value, trim="-") for value in floats])
            values = pc.replace_with_mask(column.dictionary, has_exponent, expanded)
            table = table.drop_columns(name).append_column(name, replace_dictionary(column, values))
    if has_counts and (first_column := next(iter(columns.values()), None)):
        is_total = pc.match_substring_regex(first_column.dictionary, _LEGACY_TOTAL_PATTERN)
        if is_total.true_count:
            table = table.filter(pc.invert(is_total.take(first_column.indices).fill_null(False)))
    return table


def _extract_columns(table: pa.Table, settings: Settings) -> dict[str, pa.Array]:
    if _has_counts(table, settings):
        table = table.filter(pc.greater(table["impressions"], 0))
        impressions, clicks = table["impressions"], pc.min_element_wise(table["clicks"], table["impressions"])
    else:
        impressions, clicks = pa.repeat(1, len(table)), table["clicked"]
    columns = {"impressions": impressions.cast(pa.int64()), "clicks": clicks.cast(pa.int64())}
    if "timestamp" in table.column_names:
        columns["timestamp"] = table["timestamp"].cast(pa.timestamp("us", "UTC"), safe=False)
    return columns | get_context_columns(table)


def hash_stored_rows(table: pa.Table) -> NDArray[np.int64]:
    """Hash each row of a stored partition, which lacks the withheld columns."""
    columns = {name: table[name] for name in NON_CONTEXT_COLUMNS if name in table.column_names}
    return _hash_rows(columns | get_context_columns(table)).view(np.int64)


def _hash_rows(columns: dict[str, pa.Array]) -> NDArray[np.uint64]:
    """Hash each row. Withheld columns are included, since two files may differ only in those."""
    hashes = np.zeros(len(columns["clicks"]), np.uint64)
    for name, column in columns.items():
        seed = xxhash.xxh3_64_intdigest(name.encode())
        if pa.types.is_dictionary(column.type):
            values = column.dictionary.cast(pa.binary()).to_pylist()
            digests = np.array([*(xxhash.xxh3_64_intdigest(value, seed) for value in values), 0], np.uint64)
            hashes += digests.take(column.indices.fill_null(len(values)).to_numpy())
        else:
            hashes += column.cast(pa.int64()).to_numpy().astype(np.uint64) * np.uint64(seed | 1)
    for _ in range(2):  # nonlinear mixing, so that swapping cells between rows changes the sum
        hashes ^= hashes >> np.uint64(31)
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    return hashes
