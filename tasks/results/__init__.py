"""The tables and metadata of the `results` stage."""

from pydantic import Field

from bidwright.tasks.core.stage import StageMetadata

TABLES = ("cost_per_result", "cost_per_level", "result_methods")


class ResultsMetadata(StageMetadata):
    """`fallback_warnings` has a message for each result type and currency that fell back to `pooled`."""

    fallback_warnings: list[str] = Field(alias="fallbacks")
