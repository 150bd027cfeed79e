"""Settings of the auction that produced the logs."""

from itertools import pairwise
from typing import Annotated

from pydantic import Field, field_validator

from bidwright.analyses.parameters import SettingsSection

MAX_SLOTS = 100


class AuctionSettings(SettingsSection):
    """The `[auction]` settings."""

    slots: tuple[Annotated[float, Field(gt=0, le=1)], ...] = Field(
        (),
        max_length=MAX_SLOTS,
        description="Each slot's share of clicks, best first. Needed for auctions",
        examples=[[1.0, 0.7, 0.5]],
    )
    reserve: float = Field(0.0, ge=0, description="Lowest price of a click")

    @field_validator("slots")
    @classmethod
    def _check_slot_order(cls, slots: tuple[float, ...]) -> tuple[float, ...]:
        if any(lower > upper for upper, lower in pairwise(slots)):
            raise ValueError(f"click shares {list(slots)} must not increase: list the best slot first")
        return slots
