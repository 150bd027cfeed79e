"""The `day_curves` and `curves` stages, and lookups on their results."""

from datetime import date

from bidwright.tasks.core.stage import StageMetadata

TABLES = ("curves",)


class CurvesMetadata(StageMetadata):
    """`days` are the days of the window that have a log, and `missing_days` those that do not."""

    days: list[date]
    missing_days: list[date]
    gmv_unit: str
