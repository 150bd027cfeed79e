"""The input schema of impression logs. Every undeclared column is context."""

from bidwright.storage.schemas.base import Column, InputSchema
from bidwright.storage.schemas.results_aliases import TOTAL_PATTERN

TOTAL_LABEL_PATTERN = f"^((?i:{TOTAL_PATTERN})|.+ Total)$"  # a pivot table labels subtotals "X Total"

IMPRESSIONS = InputSchema(
    "impressions",
    "an impression, or a count of impressions with the same context",
    (
        Column(
            "clicked",
            "flag",
            "Whether this one impression was clicked",
            nullable=False,
            aliases=(("clicked",), ("click", "is_click")),
        ),
        Column(
            "impressions",
            "count",
            "Instead of `clicked`: the number of impressions in the row",
            nullable=False,
            maximum=1e12,
            similar_names=("count", "cnt"),
        ),
        Column("clicks", "count", "With `impressions`: how many of them were clicked", nullable=False, maximum=1e12),
    ),
    reads_extra_columns=True,
    total_label_pattern=TOTAL_LABEL_PATTERN,
)
UNLABELED = InputSchema(IMPRESSIONS.name, "an impression to score", (), reads_extra_columns=True)
