"""Renders sections as one self-contained HTML page, with no scripts or external resources."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from bidwright.tasks.report.blocks import Section, Table, format_cell

MAX_TABLE_ROWS = 50
MAX_WARNINGS_PER_SECTION = 8


def render_page(title: str, sections: Sequence[Section]) -> str:
    """Return the HTML page: the headline metrics, then all warnings, then each section's content."""
    from jinja2 import Template

    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    warning_sections = [section for section in sections if section.warnings]
    return Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True).render(
        title=title,
        headline_count=2 if any(section.is_lead for section in sections) else 1,
        sections=[section for section in sections if section.blocks or section.metrics],
        warning_sections=sorted(warning_sections, key=lambda section: not section.is_critical),
        max_rows=MAX_TABLE_ROWS,
        max_warnings=MAX_WARNINGS_PER_SECTION,
        mark_numeric_columns=_mark_numeric_columns,
        format_rows=_format_rows,
        b64encode=b64encode,
    )


def _mark_numeric_columns(table: Table) -> list[bool]:
    return [pa.types.is_integer(dtype) or pa.types.is_floating(dtype) for dtype in table.rows.schema.types]


def _format_rows(table: Table) -> Iterator[tuple[str, ...]]:
    rows = table.rows.slice(0, MAX_TABLE_ROWS)
    columns = (
        [format_cell(value, table.formats.get(name, "")) for value in column.to_pylist()]
        for name, column in zip(rows.column_names, rows.columns, strict=True)
    )
    return zip(*columns, strict=True)
