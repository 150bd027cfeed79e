"""The `gate` stage."""

from datetime import date

from pydantic import Field

from bidwright.tasks.core.stage import StageMetadata

TABLES = ("checks", "calibration", "forecast")


class GateMetadata(StageMetadata):
    """The verdict on the plan with `plan_fingerprint`. It may go live if `hold_reasons` is empty."""

    hold_reasons: list[str] = Field(alias="held_because")
    plan_fingerprint: str = Field(alias="plan")
    audited_day: date
