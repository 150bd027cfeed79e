"""Settings for bid optimization: the default goal, the cost band and the limits on take rates."""

from datetime import date
from typing import Literal, Self

from pydantic import Field, model_validator

from bidwright.analyses.parameters import SettingsSection

Goal = Literal["gmv", "per_ad", "style", "style_cost", "off"]


class BidSettings(SettingsSection):
    """The `[bids]` settings."""

    window_days: int = Field(7, ge=1, le=366, description="Days of logs that a plan averages")
    calibration_days: int = Field(
        28, ge=0, le=366, description="Days of clicks and sales that correct pcvr and pctr; 0 turns calibration off"
    )
    exclude_days: tuple[date, ...] = Field(
        (), description="Outage or promotion days that no window uses", examples=[["2026-11-27"]]
    )
    goal: Goal = Field("gmv", description="For campaigns with no row in `goals`: gmv, per_ad, style, style_cost or off")
    beta: float = Field(1.0, gt=0, description="Spend this share of the baseline cost...")
    tolerance: float = Field(0.05, gt=0, le=1, description="...or up to this share of the baseline less, never more")
    alpha_min: float = Field(0.25, gt=0, description="Lowest multiple of an ad's own take rate")
    alpha_max: float = Field(4.0, gt=0, description="Highest multiple of an ad's own take rate")
    max_step: float = Field(
        0.4, ge=0, description="A take rate stays within a factor 1 + max_step of the ad's neutral one"
    )
    max_bid_ratio: float = Field(10.0, gt=0, description="No bid exceeds this multiple of the row's keyword_bid")
    min_auctions: int = Field(
        50, ge=1, description="An ad that entered fewer auctions in the window stays on its keyword bids"
    )
    max_rounds: int = Field(
        12, ge=1, le=100, description="Maximum rounds of the equilibrium search, before the repair phase"
    )

    @model_validator(mode="after")
    def _check_alpha_limits(self) -> Self:
        if self.alpha_min > self.alpha_max:
            raise ValueError(f"alpha_min ({self.alpha_min}) is above alpha_max ({self.alpha_max})")
        return self
