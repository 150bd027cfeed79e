"""Writes tables to standard output as aligned text, CSV or JSON."""

import re
import sys
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv
from pydantic_core import to_json

from bidwright.cli.terminal import escape_unprintable, print_message
from bidwright.tasks.report.blocks import format_cell

DEFAULT_TEXT_ROW_LIMIT = 50
JSON_BATCH_SIZE = 1 << 16
# A spreadsheet evaluates a cell that matches the first pattern, which is harmless if it matches the second.
FORMULA_PATTERN, NEGATIVE_NUMBER_PATTERN = r"^[=+\-@\t\r]", r"^-[0-9.]+$"


def write_table(table: pa.Table, output_format: str, limit: int | None = None) -> None:
    """Write one table. The arguments are as in `write_batches`."""
    write_batches([table], len(table), output_format, limit)


def write_batches(
    batches: Iterable[pa.Table], row_count: int | None, output_format: str, limit: int | None = None
) -> None:
    """Write tables with the same columns as one table.

    Args:
        row_count: The total number of rows, if known, for the message that reports truncation.
        output_format: "table", "csv" or "json".
        limit: The maximum number of rows; 0 is unlimited. By default, only "table" is limited.
    """
    if limit is None and output_format == "table":
        limit = DEFAULT_TEXT_ROW_LIMIT
    writer = {"table": _write_text, "csv": _write_csv, "json": _write_json}[output_format]
    writer(_limit_rows(batches, limit or sys.maxsize))
    sys.stdout.flush()
    if limit and row_count and row_count > limit:
        print_message(f"The first {limit:,} of {row_count:,} rows. For all, use --format csv or json, or --limit 0.")


def _limit_rows(batches: Iterable[pa.Table], remaining_count: int) -> Iterator[pa.Table]:
    for batch in batches:
        yield batch.slice(0, min(remaining_count, len(batch)))
        if (remaining_count := remaining_count - len(batch)) <= 0:
            return


def _write_json(batches: Iterable[pa.Table]) -> None:
    stdout, separator = sys.stdout.buffer, b""
    stdout.write(b"[")
    for records in (records for batch in batches for records in batch.to_batches(JSON_BATCH_SIZE)):
        if len(records):
            stdout.write(separator + to_json(records.to_pylist(), inf_nan_mode="null")[1:-1])
            separator = b","
    stdout.write(b"]\n")


def _write_csv(batches: Iterable[pa.Table]) -> None:
    for index, batch in enumerate(batches):
        names = _escape_formulas(pa.array(batch.column_names)).to_pylist()
        table = pa.table([_escape_formulas(column) for column in batch.columns], names)
        quoting = "needed" if re.search(r'[",\r\n]', "".join(names)) else "none"
        csv.write_csv(table, sys.stdout.buffer, csv.WriteOptions(include_header=index == 0, quoting_header=quoting))


def _escape_formulas(column: pa.Array) -> pa.Array:
    if getattr(column.type, "value_type", column.type) not in (pa.string(), pa.large_string()):
        return column
    column = column.cast(pa.string())
    is_formula = pc.and_not(
        pc.match_substring_regex(column, FORMULA_PATTERN), pc.match_substring_regex(column, NEGATIVE_NUMBER_PATTERN)
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)


def _format_column(column: pa.ChunkedArray) -> list[str]:
    """Format each cell. Floats are padded so that their decimal points line up when right-aligned."""
    cells = list(map(format_cell, column.to_pylist()))
    if not pa.types.is_floating(column.type):
        return cells
    fraction_widths = [len(cell.lstrip("-0123456789,")) for cell in cells]
    max_width = max(fraction_widths, default=0)
    return [cell + " " * (max_width - width) for cell, width in zip(cells, fraction_widths, strict=True)]


def _write_text(batches: Iterable[pa.Table]) -> None:
    from rich.cells import cell_len

    table = pa.concat_tables(batches)
    # Free-text columns go last, so that the numeric columns stay close together.
    names = sorted(table.column_names, key=lambda name: name in ("reason", "detail"))
    columns = []
    for name in names:
        cells = list(map(escape_unprintable, [name, *_format_column(table[name])]))
        width = max(map(cell_len, cells))
        is_number = pa.types.is_floating(table[name].type) or pa.types.is_integer(table[name].type)
        pads = [" " * (width - cell_len(cell)) for cell in cells]
        columns.append([pad + cell if is_number else cell + pad for cell, pad in zip(cells, pads, strict=True)])
    text = "".join("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True))
    sys.stdout.buffer.write(text.encode())
