"""The schema of sales that are reported after their clicks."""

from bidwright.storage.schemas.base import Column, InputSchema

CONVERSIONS = InputSchema(
    "conversions",
    "a sale or a refund, dated by its own `timestamp` or `day`",
    (
        Column("auction_id", "key", "The auction of the click", required=True),
        Column("ad_id", "id", "The ad that was clicked", required=True),
        Column("click_day", "date", "The day of that auction in the log", required=True),
        Column("sale", "number", "The value of the sale; negative for a refund", required=True, signed=True),
    ),
    allows_empty_files=True,
)
