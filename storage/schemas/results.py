"""The schema of the `results` input: a row of a Meta or Google Ads export."""

from typing import Any

from bidwright.storage.schemas.base import Column, ColumnType, InputSchema
from bidwright.storage.schemas.results_aliases import ALL_PATTERN, DASH_PATTERN, HEADER_ALIASES, TOTAL_PATTERN

_NULL_DATE_PATTERN = f"(?i){DASH_PATTERN}|{ALL_PATTERN}|{TOTAL_PATTERN}"


def _define_column(name: str, column_type: ColumnType, description: str, **options: Any) -> Column:
    aliases = tuple(tuple(tier.split("|")) for tier in HEADER_ALIASES[name])
    if name.capitalize() not in aliases[0]:
        aliases = ((name,), *aliases)
    null_pattern = _NULL_DATE_PATTERN if column_type == "date" else DASH_PATTERN
    return Column(name, column_type, description, aliases=aliases, null_pattern=null_pattern, **options)


_VALUE_COLUMNS = (
    _define_column("spend", "number", "The amount spent", required=True, null_value=0.0),
    _define_column("results", "number", "Results, which may be fractional", required=True, null_value=0.0),
    _define_column("result_type", "text", "What counts as a result"),
    _define_column("currency", "text", "The currency of the spend"),
    _define_column("impressions", "number", "Impressions", null_value=0.0),
    _define_column("clicks", "number", "Clicks", null_value=0.0),
    _define_column("day", "date", "The row's day"),
    _define_column("start", "date", "The first day of the row's period"),
    _define_column("end", "date", "The last day of the row's period"),
)
BREAKDOWNS = tuple(name for name in HEADER_ALIASES if name not in {column.name for column in _VALUE_COLUMNS})
AD_HIERARCHY = ("account", "campaign", "ad_set", "ad_group", "ad")  # from coarsest to finest

RESULTS = InputSchema(
    "results",
    "a row of a Meta or Google Ads export",
    (*_VALUE_COLUMNS, *(_define_column(name, "text", "A breakdown") for name in BREAKDOWNS)),
    fits_in_memory=True,
    is_dated=False,  # rows have periods, not days
    reads_extra_columns=True,
    sheet_name="Raw Data Report",  # Meta's other sheet is a formatted copy
    manifest_name="input-results",
)
