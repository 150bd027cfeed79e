"""Prints reference.md from the declarations of the inputs, settings and tables."""

from collections import defaultdict
from collections.abc import Iterator

from bidwright.storage.schemas import INPUT_SCHEMAS
from bidwright.storage.schemas.base import Column
from bidwright.storage.settings import render_template
from bidwright.tasks.pipeline.tables import STAGE_BY_TABLE

TYPE_LABELS = {"key": "id", "flag": "yes or no", "count": "integer"}


def _format_column_row(column: Column) -> str:
    choices = ", ".join(f"`{choice}`" for choice in column.choices)
    type_label = choices or TYPE_LABELS.get(column.type, column.type)
    type_label += f", at most {column.maximum:g}" if column.maximum else ""
    description = column.description
    if similar_names := " or ".join(f"`{name}`" for name in column.similar_names):
        description += f". If it is absent, an unmapped {similar_names} is rejected"
    return f"| `{column.name}` | {type_label} | {'yes' if column.required else ''} | {description} |"


def iter_lines() -> Iterator[str]:
    """Yield the Markdown of the reference page, in fragments to be joined with newlines."""
    yield "# Reference\n\n`make docs` generates this page from the declarations in the code.\n\n## Inputs\n"
    yield "Every kind of input also accepts `day` and `timestamp`: see [Your own data](your-data.md).\n"
    for schema in INPUT_SCHEMAS.values():
        extra_columns_note = " Other columns are read too." if schema.reads_extra_columns else ""
        yield f"### `{schema.name}`\n\nOne row is {schema.row_description}.{extra_columns_note}\n"
        yield "| column | type | required | meaning |\n| --- | --- | --- | --- |"
        yield from map(_format_column_row, schema.columns)
        yield ""
    tables_by_stage = defaultdict(list)
    for table, stage in STAGE_BY_TABLE.items():
        tables_by_stage[stage].append(f"`{table}`")
    yield "## Tables\n\n`bidwright show` prints these tables. Each analysis's page explains their columns.\n"
    yield "| stage | tables |\n| --- | --- |"
    yield from (f"| `{stage}` | {', '.join(names)} |" for stage, names in tables_by_stage.items())
    yield "\n## Settings\n\n`bidwright init` writes this file. An unknown key is an error, and relative paths are"
    yield "resolved against the file's directory. `--config FILE` or `BIDWRIGHT_CONFIG` selects another file.\n"
    yield f"```toml\n{render_template()}```"


if __name__ == "__main__":
    print("\n".join(iter_lines()))
