"""The schema of auction logs."""

from bidwright.storage.schemas.base import Column, InputSchema

AUCTIONS = InputSchema(
    "auctions",
    "one candidate in one auction",
    (
        Column("auction_id", "key", "The auction; unique within a day", required=True),
        Column("ad_id", "id", "The candidate ad", required=True),
        Column("bid", "number", "The ad's bid per click", required=True),
        Column("pctr", "number", "Predicted click-through rate", required=True, maximum=1),
        Column("campaign_id", "id", "Default: the ad's id", similar_names=("campaign", "campaign name")),
        Column(
            "pcvr",
            "number",
            "Predicted conversions per click. Default: 1",
            nullable=False,
            maximum=1,
            similar_names=("cvr", "predicted cvr", "pred cvr", "conversion rate"),
        ),
        Column(
            "item_price",
            "number",
            "The value of a conversion. Default: 1",
            nullable=False,
            similar_names=("price", "product price", "unit price"),
        ),
        Column("keyword", "id", "The keyword that matched"),
        Column("category", "id", "The ad's product category, in which ads share evidence on their sales"),
        Column("keyword_bid", "number", "The advertiser's own bid. Default: `bid`", similar_names=("kw bid",)),
        Column(
            "market_price",
            "number",
            "The price per impression set by bidders outside the log",
            similar_names=("market bid",),
        ),
        Column("slot", "count", "The slot actually won, from 1; 0 or empty for none"),
        Column("paid", "number", "The actual price per click, clicked or not"),
        Column("clicked", "flag", "Whether the ad was clicked"),
        Column("sale", "number", "The value of the sale that followed"),
        Column("bucket", "id", "The arm of an A/B test"),
    ),
)
