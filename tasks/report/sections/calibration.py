"""The part of the bids section that compares predicted clicks and sales with logged ones."""

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.analyses.evaluation.comparison import CONFIDENCE_LEVEL
from bidwright.storage.store.manifests import Manifest, Store
from bidwright.tasks.bids import BidsMetadata
from bidwright.tasks.calibration import REPORT_TABLE
from bidwright.tasks.report.blocks import Block, Table, format_amount

UNVERIFIED_TEXT = (
    "The gain is unverified: no logged sales were available to check pcvr, so noise in it counts as gain, and "
    "min_roi holds only for predicted sales. To verify it, log clicked and sale, or ingest conversions."
)
LABELS = {
    ("clicks", None): "Clicks for each predicted click",
    ("conversions", None): "Sales for each predicted sale",
    ("order_value", None): "A sale's value over its item_price",
    ("slope", "ad"): "Real share of pcvr's differences between ads",
    ("slope", "ad_keyword"): "Real share of those between an ad's keywords",
    ("slope", "auction"): "Real share of those between auctions",
    ("slope", "residual"): "Real share of the remaining differences",
}


def build_calibration_blocks(store: Store, plan: Manifest) -> list[Block]:
    """Return what a `bids` manifest's calibration found, or that its gain is unverified."""
    metadata = BidsMetadata.from_manifest(plan)
    if not metadata.calibration:
        return [UNVERIFIED_TEXT]
    text = UNVERIFIED_TEXT
    if metadata.is_verified:
        predicted_gmv = pc.sum(store.read_table(plan, "campaigns", ["predicted_gmv"])["predicted_gmv"]).as_py()
        text = (
            f"The plan is calibrated against {metadata.calibration.sale_count:,} logged sales. The platform's models "
            f"predict {format_amount(predicted_gmv)} a day for it, and calibration makes that "
            f"{format_amount(metadata.gmv)}. In the table, 1 means that the predictions need no correction."
        )
    market_rows = store.read_table(plan, REPORT_TABLE).filter(pc.field("scope") == "market").to_pylist()
    rows = [
        {
            "Quantity": label,
            "Estimate": row["estimate"],
            f"{CONFIDENCE_LEVEL:.0%} interval": "" if row["low"] is None else f"{row['low']:.2f} to {row['high']:.2f}",
        }
        for row in market_rows
        if (label := LABELS.get((row["quantity"], row["name"])))
    ]
    return [text, Table("Calibration", pa.Table.from_pylist(rows), {"Estimate": ".2f"})]
