"""The `evaluation` stage."""

from datetime import date

from bidwright.tasks.core.stage import StageMetadata

TABLES = ("evaluation", "forecast_outcomes", "ab_test", "actuals")


class EvaluationMetadata(StageMetadata):
    """`coverage` is the share of campaigns inside their forecast interval, for `cost` and for `gmv`."""

    plan_day: date
    gmv_unit: str
    coverage: dict[str, float | None]
