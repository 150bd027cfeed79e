"""The input schema of creatives: the daily metrics of image ads."""

from bidwright.storage.schemas.base import Column, InputSchema

CREATIVES = InputSchema(
    "creatives",
    "a creative's metrics on a day",
    (
        Column("creative_id", "id", "The creative", required=True),
        Column("image", "id", "A path relative to this file, or an s3://, gs:// or az:// URL", required=True),
        Column("clicks", "count", "Clicks on that day", required=True),
        Column("conversions", "number", "Conversions on that day", required=True),
        Column("impressions", "count", "Impressions on that day"),
        Column("campaign_id", "id", "Ads are compared within a campaign, or else within their category"),
        Column("category", "id", "The kind of product. Clusters are found within each"),
        Column("family", "id", "Creatives that are one design. Default: found from the images"),
        Column("cost", "number", "What the clicks cost"),
        Column("revenue", "number", "What the conversions brought"),
    ),
    fits_in_memory=True,
    manifest_name="input-creatives",
)
