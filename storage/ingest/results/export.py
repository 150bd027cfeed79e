"""Reads one unedited export, and normalizes it into rows that can be summed."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bidwright.storage.errors import InvalidInputError
from bidwright.storage.ingest.request import IngestRequest
from bidwright.storage.ingest.results import columns, period
from bidwright.storage.ingest.results.totals import Mask, find_total_rows, match_cells
from bidwright.storage.readers import read_batches
from bidwright.storage.readers.files import InputFile
from bidwright.storage.readers.header import CURRENCY_SUFFIX_PATTERN, Header, to_column_name
from bidwright.storage.readers.source import RowSource
from bidwright.storage.readers.values import ROUNDED_ID_PATTERN
from bidwright.storage.schemas.results import AD_HIERARCHY, BREAKDOWNS, RESULTS
from bidwright.storage.schemas.results_aliases import CURRENCY_CODES, DASH_PATTERN, HEADERS_BY_RESULT_TYPE

_ID_HEADER = re.compile("(^|_)id(_|$)|^identifica")
_FLOAT_ID_PATTERN = r"^(\d+)[.,]0$"
_MAX_LISTED_ITEMS = 8


@dataclass(frozen=True)
class ParsedExport:
    """An export that is not yet stored.

    Attributes:
        table: spend, results, result_type, currency, start and end, and the file's other usable columns.
        breakdowns: The columns that can define segments, the recognized ones first.
        source_names: The file's normalized header for each recognized breakdown.
    """

    file_name: str
    table: pa.Table
    breakdowns: list[str]
    source_names: dict[str, str]
    network: str
    notes: list[str]


def read_export(
    file: InputFile, request: IngestRequest, mapping: Mapping[str, str], timezone: str
) -> ParsedExport | None:
    """Read `file` with the `[columns.results]` settings in `mapping`. Return None if it has no data rows."""
    tables: list[pa.Table] = []
    source = None
    for batch in read_batches(file, RESULTS, mapping=mapping, timezone=timezone):
        source = batch.source
        assert source
        if not (tables or request.day) and (legacy := period.map_legacy_columns(batch.table, source.header)):
            dated_export = read_export(file, request, {**mapping, **legacy}, timezone)
            if not (dated_export and period.is_campaign_schedule(dated_export.table)):
                return dated_export
        table = batch.table.drop_columns(columns.find_unused_metrics(batch.table, source.header))
        tables.append(table.append_column("row", pa.array(batch.row_numbers)))
        request.on_rows(len(table))
    if source is None:
        return None
    table = pa.concat_tables(tables, promote_options="default").unify_dictionaries().combine_chunks()
    table = table.drop_columns([name for name in table.column_names if table[name].null_count == len(table)])
    return _ExportNormalizer(file.name, source, mapping).normalize_table(table, request.day)


@dataclass(frozen=True)
class _ExportNormalizer:
    file_name: str
    source: RowSource
    mapping: Mapping[str, str]

    @property
    def header(self) -> Header:
        return self.source.header

    def normalize_table(self, table: pa.Table, day: date | None) -> ParsedExport | None:
        table = self._strip_id_decimals(table)
        recognized = [name for name in BREAKDOWNS if name in table.column_names]
        extra_columns = [name for name in self.header.extra_columns if name in table.column_names]
        breakdowns = columns.find_breakdowns(table, extra_columns)
        entity_column = next((name for name in reversed(AD_HIERARCHY) if name in recognized), None)

        is_total = find_total_rows(table, breakdowns, extra_columns, entity_column)
        total_rows, table = table.filter(is_total), table.filter(~is_total)
        if not len(table):
            return None
        self._validate_alignment(table)
        self._validate_unambiguous_columns()
        self._validate_breakdown_ids(table, breakdowns)
        rounded_columns = [name for name in extra_columns if match_cells(table[name], ROUNDED_ID_PATTERN).any()]
        for name in (*recognized, *extra_columns, "result_type", "currency"):
            if name in table.column_names and (is_dash := match_cells(table[name], DASH_PATTERN)).any():
                table = _put_column(table, name, pc.if_else(is_dash, None, table[name]))
        table = self._add_result_type(self._add_currency(self._add_periods(table, day)))
        table = table.drop_columns(["row", *rounded_columns])
        notes = [self._describe_rows(table), *self._describe_totals(total_rows, table)]
        for source_name in map(self._get_source_name, rounded_columns):
            notes.append(f"{self.file_name}: column {source_name!r} is ignored, because its ids are rounded.")
        source_names = {name: to_column_name(self._get_source_name(name)) for name in recognized}
        network = columns.detect_network(self.header)
        return ParsedExport(self.file_name, table, breakdowns, source_names, network, notes)

    def _get_source_name(self, name: str) -> str:
        return self.header.names[self.header.positions[name]] if name in self.header.positions else name

    def _strip_id_decimals(self, table: pa.Table) -> pa.Table:
        """Turn the id `123.0` into `123`. pandas writes floats in a column with a null, such as a total row's."""
        for index, name in enumerate(table.column_names):
            is_text = pa.types.is_dictionary(table[name].type)
            is_id = is_text and _ID_HEADER.search(to_column_name(self._get_source_name(name)))
            if is_id and match_cells(table[name], _FLOAT_ID_PATTERN).any():
                ids = pc.replace_substring_regex(table[name].cast(pa.string()), _FLOAT_ID_PATTERN, r"\1")
                table = table.set_column(index, name, ids.dictionary_encode())
        return table

    def _raise_cell_error(self, table: pa.Table, is_invalid: Mask, name: str, problem: str) -> NoReturn:
        index = int(np.argmax(is_invalid))
        value = table[name][index].as_py()
        raise InvalidInputError(
            f"{self.file_name}, row {table['row'][index]}, column {self._get_source_name(name)!r}: "
            f"{'the cell' if value is None else repr(str(value))} {problem}"
        )

    def _validate_alignment(self, table: pa.Table) -> None:
        """Reject fractional counts and numeric genders, since shifted cells can all parse as valid numbers."""
        count_columns = [name for name in ("impressions", "clicks") if name in table.column_names]
        masks = {name: table[name].to_numpy() % 1 > 0 for name in count_columns}
        if "gender" in table.column_names and not (is_numeric := match_cells(table["gender"], r"[\d.]+"))[0]:
            masks["gender"] = is_numeric
        if errors := [(int(np.argmax(mask)), name) for name, mask in masks.items() if mask.any()]:
            name = min(errors)[1]
            problem = (
                "is not valid in this column. The row's cells may be shifted, or its number format may differ "
                "from the other rows'. Correct the row, or export the file again."
            )
            self._raise_cell_error(table, masks[name], name, problem)

    def _validate_breakdown_ids(self, table: pa.Table, breakdowns: list[str]) -> None:
        for name in breakdowns:
            if (is_rounded := match_cells(table[name], ROUNDED_ID_PATTERN)).any():
                problem = (
                    "is an id that a spreadsheet has rounded, so different ids may now be equal. "
                    "Ingest the export as it was downloaded, or one with names instead of ids."
                )
                self._raise_cell_error(table, is_rounded, name, problem)

    def _validate_unambiguous_columns(self) -> None:
        """Reject a file in which several headers of equal priority match an unmapped required column."""
        for column in RESULTS.columns:
            source_name = self._get_source_name(column.name)
            if not column.required or column.name in self.mapping or _is_meta_results_header(source_name):
                continue
            aliases = next(aliases for aliases in column.aliases if columns.is_alias(source_name, aliases))
            candidates = [name for name in self.header.names if columns.is_alias(name, aliases)]
            if len(candidates) > 1:
                raise InvalidInputError(
                    f"{self.file_name}: columns {' and '.join(map(repr, candidates))} could each be the "
                    f"{column.name}. Choose one in the settings, under [columns.results]: "
                    f'{column.name} = "{candidates[-1]}".'
                )

    def _add_periods(self, table: pa.Table, day: date | None) -> pa.Table:
        default_period = period.find_title_period(self.header) or ((day, day) if day else None)
        date_column = next((name for name in ("day", "end", "start") if name in table.column_names), "end")
        dated = period.with_periods(table, default_period)
        if 0 < dated["end"].null_count < len(table):
            problem = "is empty, but other rows have a date. Fill it in, or pass --day."
            self._raise_cell_error(table, dated["end"].is_null().to_numpy(), date_column, problem)
        if (is_reversed := pc.less(dated["end"], dated["start"]).fill_null(False).to_numpy()).any():
            self._raise_cell_error(dated, is_reversed, "end", "is before the period's start. Correct it.")
        return dated

    def _add_currency(self, table: pa.Table) -> pa.Table:
        """Use the spend header's suffix, else the row's currency, else the spend's symbol or the only currency."""
        spend_name = self._get_source_name("spend")
        suffix = CURRENCY_SUFFIX_PATTERN.search(unicodedata.normalize("NFKC", spend_name))
        cell_symbols = self.source.locale_format.currencies.get(spend_name, ())
        symbol = suffix[1].upper() if suffix else min(cell_symbols, default=None)
        currency = pc.utf8_upper(_get_text_column(table, "currency"))
        if symbol is None and len(distinct_currencies := currency.drop_null().unique()) == 1:
            symbol = distinct_currencies[0].as_py()
        code = pa.scalar(CURRENCY_CODES.get(symbol or "", symbol), pa.string())
        currency = pa.repeat(code, len(table)) if suffix else currency.fill_null(code)
        return _put_column(table, "currency", currency.dictionary_encode())

    def _add_result_type(self, table: pa.Table) -> pa.Table:
        """Use the row's type, else the results header. Meta's rows without results stay null for the stage."""
        results_name = self._get_source_name("results")
        header_type = columns.find_alias_group(results_name, HEADERS_BY_RESULT_TYPE)
        header_type = header_type or to_column_name(results_name).replace("_", " ")
        is_known = pc.or_(pc.greater(table["results"], 0), header_type != "results")
        result_type = pc.if_else(is_known, header_type, None)
        if self._should_use_type_column(header_type):
            result_type = pc.coalesce(_get_text_column(table, "result_type"), result_type)
        return _put_column(table, "result_type", result_type.dictionary_encode())

    def _should_use_type_column(self, header_type: str) -> bool:
        """Meta's result type describes its Results column, and not a Leads or Purchases column beside it."""
        if header_type == "results" or "result_type" in self.mapping:
            return True
        has_results_column = any(map(_is_meta_results_header, self.header.names))
        return not has_results_column and header_type not in ("leads", "purchases")

    def _describe_rows(self, table: pa.Table) -> str:
        def format_sums(metric: str, unit: str, format_spec: str) -> str:
            rows = table.group_by(unit, use_threads=False).aggregate([(metric, "sum")]).to_pylist()
            sums = [(row[f"{metric}_sum"], row[unit] or "") for row in rows]
            return _format_list([f"{total:{format_spec}} {label}".strip() for total, label in sums if total]) or "0"

        start, end = pc.min(table["start"]).as_py(), pc.max(table["end"]).as_py()
        return (
            f"{self.file_name}: {len(table):,} rows {f'from {start} to {end}' if end else 'without a date'}. "
            f"Spend, from {self._get_source_name('spend')!r}: {format_sums('spend', 'currency', ',.2f')}. "
            f"Results, from {self._get_source_name('results')!r}: {format_sums('results', 'result_type', ',.10g')}."
        )

    def _describe_totals(self, total_rows: pa.Table, table: pa.Table) -> list[str]:
        if not len(total_rows):
            return []
        row_numbers = _format_list(total_rows["row"][: _MAX_LISTED_ITEMS + 1].to_pylist())
        note = f"{self.file_name}: totals were skipped, in row{'s' * (len(total_rows) > 1)} {row_numbers}."
        if (max_total := pc.max(total_rows["spend"]).as_py()) > 1.01 * pc.sum(table["spend"]).as_py():
            note += f" One has a spend of {max_total:,.2f}, so the export omits some rows."
        return [note]


def _is_meta_results_header(source_name: str) -> bool:
    """Meta's Results column counts the campaign's objective, so it takes precedence over other candidates."""
    return columns.find_alias_group(source_name, HEADERS_BY_RESULT_TYPE) == "results"


def _format_list(items: list[str] | list[int]) -> str:
    return ", ".join(map(str, items[:_MAX_LISTED_ITEMS])) + " and more" * (len(items) > _MAX_LISTED_ITEMS)


def _get_text_column(table: pa.Table, name: str) -> pa.Array | pa.ChunkedArray:
    return (table[name] if name in table.column_names else pa.nulls(len(table))).cast(pa.string())


def _put_column(table: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    return (table.drop_columns(name) if name in table.column_names else table).append_column(name, values)
