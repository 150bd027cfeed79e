"""The `bids` stage, and the what-if and budget curve that use its goals."""

from datetime import date

from pydantic import Field

from bidwright.tasks.calibration import REPORT_TABLE, CalibrationMetadata
from bidwright.tasks.core.stage import StageMetadata

TABLES = ("bids", "campaigns", REPORT_TABLE)


class BidsMetadata(StageMetadata):
    """The expected daily totals of a plan. `base_cost` and `base_gmv` are those of keyword bids."""

    base_cost: float
    cost: float
    base_gmv: float
    gmv: float
    valid_on: date
    round_count: int = Field(alias="rounds")
    campaign_count_by_status: dict[str, int] = Field(alias="campaigns")
    gmv_unit: str
    calibration: CalibrationMetadata | None = None

    @property
    def is_verified(self) -> bool:
        """Whether GMV is calibrated against logged sales."""
        return bool(self.calibration and self.calibration.sale_count)
