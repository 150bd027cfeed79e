"""The limits at which the gate holds a plan."""

from pydantic import Field

from bidwright.analyses.parameters import SettingsSection


class GateSettings(SettingsSection):
    """The `[gate]` settings."""

    min_volume: float = Field(
        0.5, ge=0, le=1, description="A day is anomalous with under this share of the usual auctions or rows"
    )
    max_volume: float = Field(
        2.5, ge=1, description="A day is anomalous with over this multiple of the usual auctions or rows"
    )
    max_jump: float = Field(
        0.5,
        gt=0,
        description="A day is anomalous if mean pctr, keyword_bid or market_price moves by over a factor 1 + max_jump",
    )
    max_disagreement: float = Field(
        0.05, ge=0, le=1, description="Hold if replay misses the logged slot or paid of more winners than this"
    )
    price_tolerance: float = Field(
        0.02, ge=0, description="A replayed price within this share of the logged `paid` agrees with it"
    )
    max_unrivalled: float = Field(
        0.5, ge=0, le=1, description="Hold if more last-slot winners than this have no rival or market_price"
    )
    max_own_bids: float = Field(
        0.25, ge=0, le=1, description="Hold if more of the baseline's bids than this are an earlier plan's own"
    )
    max_spend_drift: float = Field(
        0.1, ge=0, description="Hold if total spend is further than this share beyond what the goals ask"
    )
    max_real_spend_ratio: float = Field(
        3.0, gt=1, description="Hold if the plan spends over this multiple of recent real spend, beyond its goals"
    )
