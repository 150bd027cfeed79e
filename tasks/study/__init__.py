"""The `study` stage."""

from datetime import date

from pydantic import Field

from bidwright.tasks.core.stage import StageMetadata

TABLES = ("study", "study_plans")


class StudyMetadata(StageMetadata):
    """The strategies are planned on `training_days` and compared on `test_days`."""

    training_days: list[date] = Field(alias="planned_on")
    test_days: list[date] = Field(alias="compared_on")
    gmv_unit: str
