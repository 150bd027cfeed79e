"""A report section as Markdown. Prefect's UI renders HTML too, so all text is escaped for both."""

import base64
import re
from collections.abc import Iterable, Sequence

from bidwright.tasks.report.blocks import Block, Picture, Section, Table, format_cell
from bidwright.tasks.report.page import MAX_TABLE_ROWS

# Includes the characters that would turn a bare URL into a link, or a line into a list item.
_MARKUP_PATTERN = re.compile(r"[\\`*_\[\]<>&|~#!$@]|:(?=//)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )", re.IGNORECASE)


def escape_text(text: str) -> str:
    """Return `text` on one line, with every markup character as an HTML entity."""
    return _MARKUP_PATTERN.sub(lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def render_headline(section: Section) -> str:
    """Return the section's metrics on one line."""
    return " · ".join(f"{escape_text(metric.label)}: **{escape_text(metric.value)}**" for metric in section.metrics)


def render_section(section: Section) -> str:
    """Return the whole section, with its pictures inline."""
    paragraphs = [
        f"# {escape_text(section.title)}",
        *(f"> {escape_text(line)}" for line in section.warnings[:MAX_TABLE_ROWS]),
    ]
    if section.metrics:
        rows = [(metric.label, metric.value, metric.detail) for metric in section.metrics]
        paragraphs.append(_render_table(("metric", "value", "detail"), rows))
    return "\n\n".join([*paragraphs, *map(_render_block, section.blocks)])


def _render_block(block: Block) -> str:
    if isinstance(block, Picture):
        caption, data = escape_text(block.caption), base64.b64encode(block.data).decode()
        return f"![{caption}](data:{block.media_type};base64,{data})\n\n{caption}"
    if isinstance(block, Table):
        rows = (
            [format_cell(value, block.formats.get(name, "")) for name, value in row.items()]
            for row in block.rows[:MAX_TABLE_ROWS].to_pylist()
        )
        truncation_note = (
            f" (the first {MAX_TABLE_ROWS} of {len(block.rows):,})" if len(block.rows) > MAX_TABLE_ROWS else ""
        )
        return f"### {escape_text(block.title)}{truncation_note}\n\n{_render_table(block.rows.column_names, rows)}"
    return escape_text(block)


def _render_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [map(escape_text, headings), ["---"] * len(headings), *(map(escape_text, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
