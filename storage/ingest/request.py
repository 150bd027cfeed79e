"""What the preparers of all input kinds share: the request, the object writer and the staged day."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import chain, islice

import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.metadata import InputMetadata
from bidwright.storage.ingest.snapshot import IngestSnapshot
from bidwright.storage.parallel import map_in_threads
from bidwright.storage.readers import read_batches
from bidwright.storage.readers.dates import DAY_DIRECTORY_PATTERN
from bidwright.storage.readers.files import InputFile
from bidwright.storage.readers.header import DATE_COLUMNS
from bidwright.storage.readers.source import RowSource
from bidwright.storage.schemas import INPUT_SCHEMAS
from bidwright.storage.schemas.base import InputSchema
from bidwright.storage.settings import Settings
from bidwright.storage.store.manifests import Manifest, ObjectRef

UNDATED = date.min  # the day under which rows without a date are stored, for kinds that allow them
_DAY_IN_PATH_PATTERN = re.compile(r"(?<![0-9a-zA-Z])(20\d\d)([-_/]?)(0[1-9]|1[0-2])\2([0-2]\d|3[01])(?![0-9a-f])")


def get_manifest_name(kind: str) -> str:
    """Return the name under which the manifests of an input kind are stored."""
    return INPUT_SCHEMAS[kind].manifest_name or kind


@dataclass(frozen=True)
class IngestRequest:
    """Files of one kind that are ingested in one transaction.

    Attributes:
        day: The day of rows that have no date.
        replace: Drop everything stored for the days that the files contain.
        replace_by_source: Drop the stored rows that came from files of the same names.
        previous_days: The days to which those files contributed before.
        removed_files: Files that no longer exist, whose rows are dropped from the days that the files contain.
        force: Allow a replacement to drop most of a stored day.
        today: The last day that rows may have, except for goals.
        on_rows: Called with the row count of each batch that is read.
        days_by_file: The days in each file. Filled in as it is read.
        sources_by_file: Each file's header and locale format. Filled in as it is read.
    """

    schema: InputSchema
    files: Sequence[InputFile]
    day: date | None = None
    replace: bool = False
    replace_by_source: bool = False
    previous_days: frozenset[date] = frozenset()
    removed_files: frozenset[str] = frozenset()
    force: bool = False
    today: date = date.max
    on_rows: Callable[[int], None] = lambda row_count: None
    days_by_file: dict[str, set[date]] = field(default_factory=dict)
    sources_by_file: dict[str, RowSource] = field(default_factory=dict)
    _file_by_path_day: dict[str, str] = field(default_factory=dict)

    @property
    def replaced_files(self) -> frozenset[str]:
        """The names of the files whose stored rows are dropped."""
        return self.removed_files.union(file.name for file in self.files if self.replace_by_source)

    def list_expired_days(self) -> set[date]:
        """Return the `previous_days` that a rolling export has moved past, once the files are read. They are kept."""
        days = set().union(*self.days_by_file.values())
        # An export of results is stored under its last day, so its successor must remove it from there.
        if self.schema.name == "results" or not days or max(days) <= max(self.previous_days, default=date.max):
            return set()
        return {day for day in self.previous_days if day < min(days)}

    def iter_rows_by_day(
        self, file: InputFile, settings: Settings, *, require_day: bool = True, non_null_columns: Sequence[str] = ()
    ) -> Iterator[tuple[date, pa.Table]]:
        """Yield the validated rows of `file`, a day of a batch at a time, with their row numbers in `row`.

        A column that is empty throughout counts as absent, which is an error for `non_null_columns`.
        """
        days = self.days_by_file.setdefault(file.name, set())
        mapping = settings.columns.get(self.schema.name, {})
        for batch in read_batches(
            file, self.schema, mapping=mapping, timezone=settings.timezone, day=self.day, require_day=require_day
        ):
            assert batch.source
            self.sources_by_file[file.name], header = batch.source, batch.source.header
            if not days and not {*DATE_COLUMNS} & {*header.positions}:
                self._validate_days_in_paths(file.name)
            for name in non_null_columns:
                if name in header.positions and name not in batch.table.column_names:
                    raise InvalidInputError(
                        f"{file.name}, row {batch.row_numbers[0]}, column {header.names[header.positions[name]]!r}: "
                        f"the cell is empty, but every row needs {name}. Fill it in, or leave the whole column out."
                    )
            table = batch.table.append_column("row", pa.array(batch.row_numbers))
            for day, rows in _split_by_day(table):
                days.add(day)
                yield day, rows
            self.on_rows(table.num_rows)

    def prefetch_files(
        self, settings: Settings, *, non_null_columns: Sequence[str] = ()
    ) -> Iterator[tuple[InputFile, Iterator[tuple[date, pa.Table]]]]:
        """Yield each file with its `iter_rows_by_day`, while threads read the first batches of the next files."""

        def start_file(file: InputFile) -> tuple[InputFile, Iterator[tuple[date, pa.Table]]]:
            tables = self.iter_rows_by_day(file, settings, non_null_columns=non_null_columns)
            return file, chain(list(islice(tables, 1)), tables)

        return map_in_threads(start_file, self.files)

    def describe_unread_columns(self) -> list[str]:
        """Return a note that names the columns that were not read, if there are any."""
        unread = {
            name for source in self.sources_by_file.values() for _, name in source.header.list_undeclared_columns()
        }
        names = ", ".join(map(repr, sorted(unread)))
        note = f"These columns are not read: {names}. If one should be, map it under [columns.{self.schema.name}]."
        return [note] if unread else []

    def _validate_days_in_paths(self, name: str) -> None:
        """Reject undated files whose paths name different days. A single date may be that of the export."""
        path_days = ["-".join(match.group(1, 3, 4)) for match in _DAY_IN_PATH_PATTERN.finditer(name)]
        if not self.day or not path_days or DAY_DIRECTORY_PATTERN.search(name):
            return
        requested_day = str(self.day)
        self._file_by_path_day.setdefault(
            requested_day if requested_day in name or requested_day in path_days else path_days[-1], name
        )
        if len(files := sorted(self._file_by_path_day.copy().values())) > 1:
            raise InvalidInputError(
                f"{files[0]} and {files[1]} are named for different days, but their rows have no date, so all "
                f"would go to {self.day}. Ingest each one's day by itself, or use {{day}} under [sources]."
            )


@dataclass(frozen=True)
class StagedDay:
    """A day whose objects are written and whose manifest is not yet committed."""

    day: date
    fingerprint: str
    tables: dict[str, list[ObjectRef]]
    metadata: InputMetadata


class ObjectWriter:
    """Writes the objects of one ingest and tracks them, so that a rejected ingest can delete them.

    Attributes:
        healed_days: The days for which damaged data was written again. Filled in as objects are written.
    """

    def __init__(self, store: IngestSnapshot, schema: InputSchema, healed_days: set[date]) -> None:
        self.store, self.manifest_name, self.schema = store, get_manifest_name(schema.name), schema
        self.written_objects: list[ObjectRef] = []
        self.healed_days = healed_days

    def find_manifest(self, day: date) -> Manifest | None:
        """Return what is already stored for `day`, or None if there is nothing that new rows can be merged with."""
        return self.store.find_manifest(self.manifest_name, day)

    def put_object(self, day: date, data: pa.Buffer, row_count: int) -> ObjectRef:
        """Write an object for `day`, or reuse a stored one with the same digest, which is restored if damaged."""
        head, digest = self.store.find_intact_head(self.manifest_name, day), xxhash.xxh3_128_hexdigest(memoryview(data))
        for object_ref in head.objects if head else ():
            if object_ref.digest == digest:
                if not self.store.is_intact(object_ref):
                    self.store.bucket.put_object(object_ref.key, data)  # the bytes that its manifests describe
                    self.healed_days.add(day)
                return object_ref
        self.written_objects.append(object_ref := self.store.put_object(self.manifest_name, day, data, row_count))
        return object_ref


def _split_by_day(table: pa.Table) -> Iterator[tuple[date, pa.Table]]:
    days = table["day"].fill_null(UNDATED)
    table = table.drop_columns("day")
    day_range = pc.min_max(days).as_py()
    if day_range["min"] == day_range["max"]:
        yield day_range["min"], table
        return
    order, start = pc.sort_indices(days), 0
    for count in pc.value_counts(days.take(order)).to_pylist():
        # Not slices of one table: a few late rows would keep all of it in memory while they wait.
        yield count["values"], table.take(order.slice(start, count["counts"]))
        start += count["counts"]
