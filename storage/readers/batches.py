"""Detects a file's format, and decodes and validates its batches on a thread pool."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain, islice
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.parallel import combine_chunks, map_in_threads
from bidwright.storage.readers import dates
from bidwright.storage.readers.csv import open_delimited
from bidwright.storage.readers.files import InputFile
from bidwright.storage.readers.header import EMPTY_FILE_MESSAGE, HeaderMatcher
from bidwright.storage.readers.locale_format import LocaleFormat
from bidwright.storage.readers.parquet import open_parquet
from bidwright.storage.readers.partitions import parse_path_columns
from bidwright.storage.readers.raw_column import RawColumn
from bidwright.storage.readers.source import BatchDecoders, RowBatch, RowNumbers, RowSource
from bidwright.storage.readers.values import convert_column
from bidwright.storage.readers.xlsx import open_workbook
from bidwright.storage.schemas.base import Column, InputSchema

_MAX_PENDING_BATCHES = 4  # a batch can have a million rows
_TOTAL_LABEL_PATTERN = re.compile(r"(grand |sub)?totals?(:.*)?|sum|summe|gesamt", re.IGNORECASE)
_PARQUET_MAGIC, _ZIP_MAGIC, _OLE_MAGIC = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def read_batches(
    file: InputFile,
    schema: InputSchema,
    *,
    mapping: Mapping[str, str],
    timezone: str,
    day: date | None = None,
    require_day: bool = True,
) -> Iterator[RowBatch]:
    """Stream a file as validated, non-empty batches, in file order.

    Args:
        file: A Parquet, delimited text or xlsx file. A `name=value` directory in its path can supply a column.
        schema: The columns to read.
        mapping: Maps a schema column to the file's column name, or to a constant such as `"=1"`.
        timezone: The time zone of days, and of timestamps that have no offset.
        day: The default day. A row's `day` cell, its timestamp and a `day=YYYY-MM-DD` directory in the
            file's path take precedence, in that order.
        require_day: Whether a row without a day is an error. Otherwise its day is null.

    Yields:
        The schema's columns that have a value in the batch, typed as `Column` describes; the extra columns,
        except nested ones, if `schema.reads_extra_columns`; and `day` and any UTC `timestamp` if
        `schema.is_dated`.

    Raises:
        InvalidInputError: Possibly after valid batches, so commit nothing until the iterator is exhausted.
    """
    matcher = HeaderMatcher(file.name, schema, mapping, parse_path_columns(file.name, file.root))
    try:
        with file.open() as handle:
            if schema.allows_empty_files and not handle.size():
                return
            source = _open_source(file, handle, matcher)
            source = replace(source, header=matcher.resolve_all_columns(source.header.names, source.header.title_rows))
            converter = _BatchConverter(matcher, source, ZoneInfo(timezone), day, require_day)
            decode, decoders = converter.decode_batch, source.batch_decoders
            last_batch, row_count = None, 0
            with closing(map_in_threads(decode, decoders, _MAX_PENDING_BATCHES)) as remaining_batches:
                # The calling thread decodes the first batch, so a small file starts no thread.
                for batch in chain(map(decode, islice(decoders, 1)), remaining_batches):
                    if len(batch.row_numbers):
                        row_count += len(batch.row_numbers)
                        yield (last_batch := batch)
            if last_batch and row_count > 1:
                converter.reject_total_row(last_batch)
    except UnicodeError as error:
        raise matcher.make_error(
            "the file is neither UTF-8 nor UTF-16 with a byte-order mark. Save it as UTF-8 (in Excel, "
            "'CSV UTF-8'); if it is compressed, use gzip and a name that ends in .gz."
        ) from error
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        message = f"the file cannot be opened ({error}). Check the path and its permissions."
        raise matcher.make_error(message) from error
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, MemoryError):
            raise
        reason = " ".join(str(error).split())[:200]
        message = f"the file may be cut off or corrupt ({reason}). Copy or export it again."
        raise matcher.make_error(message) from error


def _open_source(file: InputFile, handle: pa.NativeFile, matcher: HeaderMatcher) -> RowSource:
    magic, file_name = handle.read(4), file.name.lower()
    handle.seek(0)
    if not magic:
        raise matcher.make_error(EMPTY_FILE_MESSAGE)
    if magic == _PARQUET_MAGIC or file_name.endswith((".parquet", ".pq")):
        return open_parquet(file, handle, matcher)
    if magic not in (_ZIP_MAGIC, _OLE_MAGIC):
        return open_delimited(file, handle, matcher)
    if file_name.endswith(".zip"):
        raise matcher.make_error("zip archives are not supported. Extract the file, or use gzip.")
    if not matcher.schema.fits_in_memory:
        raise matcher.make_error(f"a workbook cannot be read as {matcher.schema.name}. Use CSV or Parquet.")
    if magic == _OLE_MAGIC:
        raise matcher.make_error("the workbook is xls or password-protected. Save it as plain xlsx or CSV.")
    return open_workbook(handle, matcher)


@dataclass(frozen=True)
class _BatchConverter:
    """Validates one file's raw batches and converts them to the schema's types."""

    matcher: HeaderMatcher
    source: RowSource
    timezone: ZoneInfo
    default_day: date | None
    require_day: bool

    def decode_batch(self, decoders: BatchDecoders) -> RowBatch:
        """Return the converted result of the first decoder whose batch is valid."""
        for decode in decoders[:-1]:
            with suppress(pa.ArrowInvalid, InvalidInputError):
                return self._convert_batch(decode())
        return self._convert_batch(decoders[-1]())

    def reject_total_row(self, batch: RowBatch) -> None:
        """Raise if the last row is a total, which would otherwise be read as an id such as "Total"."""
        for name in (column.name for column in self.matcher.schema.columns if column.required):
            text = str(batch.table[name][-1].as_py())
            if name not in self.source.header.path_values and _TOTAL_LABEL_PATTERN.fullmatch(text):
                message = f"{text!r} marks a total row. Remove it; if it is a real id, move the row up."
                raise self.matcher.make_error(message, int(batch.row_numbers[-1]), self._get_label(name))

    def _get_label(self, name: str) -> str:
        header = self.source.header
        return header.names[header.positions[name]] if name in header.positions else name

    def _repeat_value(
        self, value: str | None, row_numbers: RowNumbers, label: str, null_pattern: str = ""
    ) -> RawColumn:
        """Return a constant column. The file's number and date format does not apply to it."""
        values = pa.repeat(pa.scalar(value, pa.string()), len(row_numbers))
        locale_format = LocaleFormat(list, self.matcher, ambiguous_separators=",")
        return RawColumn(values, row_numbers, label, self.matcher, locale_format, null_pattern)

    def _get_raw_column(self, batch: RowBatch, name: str, null_pattern: str = "") -> RawColumn | None:
        header, label = self.source.header, self._get_label(name)
        if name in self.matcher.constants:
            label = f"{name} in {self.matcher.settings_section}"
            return self._repeat_value(self.matcher.constants[name], batch.row_numbers, label, null_pattern)
        if name in header.path_values:
            return self._repeat_value(header.path_values[name], batch.row_numbers, label, null_pattern)
        if name not in header.positions:
            return None
        values = combine_chunks(batch.table[name])
        raw = RawColumn(values, batch.row_numbers, label, self.matcher, self.source.locale_format, null_pattern)
        if pa.types.is_nested(values.type):
            raw.raise_type_error("scalar values")
        return raw

    def _convert_batch(self, batch: RowBatch) -> RowBatch:
        if not len(batch.row_numbers):
            return batch
        extra_names = _drop_nested_columns(batch, self.source.header.extra_columns)
        arrays = {}
        for column in (*self.matcher.schema.columns, *(Column(name, "text", "") for name in extra_names)):
            if raw := self._get_raw_column(batch, column.name, column.null_pattern):
                is_date = column.type == "date"
                arrays[column.name] = dates.convert_days(raw, self.timezone) if is_date else convert_column(raw, column)
                self._reject_path_conflict(raw, column, arrays[column.name])
        if self.matcher.schema.is_dated:
            raw = self._get_raw_column(batch, "timestamp")
            timestamps = dates.convert_timestamps(raw, self.timezone) if raw else None
            arrays |= {"day": self._resolve_days(batch, timestamps), "timestamp": timestamps}
        table = pa.table({name: values for name, values in arrays.items() if values is not None})
        return RowBatch(table, batch.row_numbers, self.source)

    def _reject_path_conflict(self, raw: RawColumn, column: Column, values: pa.Array | None) -> None:
        """Raise if a column is in both the file and its path, with different values. Free text and dates may differ."""
        path_column = self.matcher.path_columns_by_name.get(column.name)
        is_comparable = column.name not in self.source.header.path_values and column.type not in ("text", "date")
        if not path_column or values is None or not is_comparable:
            return
        path_raw = self._repeat_value(path_column.value, raw.row_numbers[:1], f"{path_column.name} in the path")
        if (expected := convert_column(path_raw, replace(column, required=False, nullable=True))) is not None:
            raw.reject_cells(
                pc.not_equal(values.cast(pa.string()), expected.cast(pa.string())[0]),
                f"contradicts the directory {path_column.name}={path_column.value}. Correct one of them.",
            )

    def _resolve_days(self, batch: RowBatch, timestamps: pa.Array | None) -> pa.Array:
        raw, row_count = self._get_raw_column(batch, "day"), len(batch.row_numbers)
        days = dates.convert_days(raw, self.timezone) if raw else pa.nulls(row_count, pa.date32())
        if not days.null_count:
            return days
        if timestamps is not None:
            return days.fill_null(dates.to_local_days(timestamps, self.timezone))
        if default_day := self._parse_directory_day() or self.default_day:
            names = _drop_nested_columns(batch, self.source.header.unmapped_date_columns)
            columns = filter(None, (self._get_raw_column(batch, name) for name in names))
            dates.validate_default_day(columns, default_day)
            return days.fill_null(default_day)
        if not self.require_day:
            return days
        row_number = batch.row_numbers[days.is_null().index(True).as_py()]
        raise dates.make_missing_date_error(self.matcher, self.source.header, row_number)

    def _parse_directory_day(self) -> date | None:
        matches = dates.DAY_DIRECTORY_PATTERN.findall(self.matcher.file_name)
        try:
            return date.fromisoformat(matches[-1]) if matches else None
        except ValueError as error:
            message = f"the directory day={matches[-1]} is not a date. Rename it."
            raise self.matcher.make_error(message) from error


def _drop_nested_columns(batch: RowBatch, names: Sequence[str]) -> list[str]:
    return [
        name for name in names if name not in batch.table.column_names or not pa.types.is_nested(batch.table[name].type)
    ]
