"""Reads an xlsx workbook into a single batch."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any
from xml.parsers.expat import ExpatError

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from bidwright.storage.readers.header import MAX_TITLE_ROWS, Header, HeaderMatcher
from bidwright.storage.readers.locale_format import LocaleFormat
from bidwright.storage.readers.source import RowSource, build_text_batch
from bidwright.storage.readers.xlsx_sheets import UNCALCULATED, preprocess_workbook


def _format_cell(value: object) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        # A sheet stores 15 digits. Scientific notation lets validation detect a longer id as rounded.
        return f"{value:.14E}" if abs(value) >= 1e15 else repr(value).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _format_number_cell(value: object) -> str:
    """Format 1.234 as 1234e-3, so that numeric cells do not depend on the inferred decimal separator."""
    if not isinstance(value, float):
        return str(value)
    sign, digits, exponent = Decimal(repr(value)).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"


def _iter_records(
    sheet: CalamineSheet, grid: Sequence[list[Any]], header_index: int, header: Header, matcher: HeaderMatcher
) -> Iterator[tuple[int, list[str]]]:
    """Yield the row number and cells of each data row. Only text columns may have merged or error cells."""
    number_positions = {i for name, i in header.positions.items() if name in matcher.number_columns}
    text_columns = (*header.extra_columns, *header.unmapped_date_columns, *matcher.schema.text_columns)
    typed_positions = [i for name, i in header.positions.items() if name not in text_columns]
    declared_positions = [i for name, i in header.positions.items() if name in matcher.schema.text_columns]
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        if header_index < top < min(bottom, len(grid)) and left < len(grid[top]) and grid[top][left] != "":
            if merged_positions := [position for position in typed_positions if left <= position <= right]:
                message = "the cell is merged over several rows. Unmerge it, and fill in each row."
                raise matcher.make_error(message, top + 1, header.names[merged_positions[0]])
            for row in grid[top : bottom + 1]:  # a merged label applies to every row that it spans
                row[left] = grid[top][left]
    for row_number, row in enumerate(grid[header_index + 1 :], header_index + 2):
        cells = [_format_cell(value) for value in row]
        if header.is_blank_or_header(cells):
            continue
        for position in (*typed_positions, *(i for i in declared_positions if cells[i] == UNCALCULATED)):
            if re.fullmatch(r"#([A-Z/0]+[!?]|N/A)", cells[position]):
                message = f"the cell contains {cells[position]}. Fix its formula, recalculate and save again."
                raise matcher.make_error(message, row_number, header.names[position])
        cells = [_format_number_cell(row[i]) if i in number_positions else cells[i] for i in range(len(row))]
        yield row_number, cells


def open_workbook(handle: pa.NativeFile, matcher: HeaderMatcher) -> RowSource:
    """Read the visible sheet that the schema names, or else the one whose header matches the schema."""
    try:
        workbook = CalamineWorkbook.from_filelike(preprocess_workbook(handle.read(), matcher))
        names = [info.name for info in workbook.sheets_metadata if info.visible == SheetVisibleEnum.Visible]
        names = [matcher.schema.sheet_name] if matcher.schema.sheet_name in names else names
        sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=True) for name in names}
        grids = {name: sheet.to_python(skip_empty_area=False) for name, sheet in sheets.items()}
    except (CalamineError, ExpatError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        message = f"the file is truncated, or is not an xlsx workbook ({error}). Save it again."
        raise matcher.make_error(message) from error
    top_rows = {name: [[*map(_format_cell, row)] for row in grids[name][: MAX_TITLE_ROWS + 1]] for name in names}
    matches = [repr(name) for name in names if any(matcher.score_row(row) >= (True, 2) for row in top_rows[name])]
    if len(matches) > 1:
        message = f"sheets {' and '.join(matches)} each contain {matcher.schema.name}. Keep only one."
        raise matcher.make_error(message)
    (name, header_index), header_cells = matcher.find_header_row(
        ((name, index), row) for name in names for index, row in enumerate(top_rows[name])
    )
    header = matcher.resolve_columns(header_cells, top_rows[name][:header_index])
    matcher.validate_row_count(len(grids[name]))
    batch = build_text_batch(_iter_records(sheets[name], grids[name], header_index, header, matcher), header)
    return RowSource(header, LocaleFormat(lambda: [batch.table], matcher, ".,"), iter([[lambda: batch]]))
