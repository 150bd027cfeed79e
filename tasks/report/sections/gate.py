"""The report's section on the gate: its checks, and the calibration of `pctr`."""

from datetime import date

import numpy as np
import pyarrow as pa

from bidwright.analyses.gate.calibration import CONFIDENCE_LEVEL, estimate_click_ratio
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.stage import StageContext
from bidwright.tasks.gate import GateMetadata
from bidwright.tasks.report.blocks import Block, HeadlineMetric, Section, Table

CHECK_LABELS = {
    "volume": "Traffic",
    "bid": "Bids",
    "keyword_bid": "Keyword bids",
    "item_price": "Item prices",
    "market_price": "Market prices",
    "value_columns": "Value columns",
    "real_spend": "Real spend",
    "pctr": "Predicted click rate",
    "pcvr": "Predicted conversion rate",
    "replay": "Auction rules",
    "rivals": "Complete logs",
    "baseline": "Baseline",
    "spend": "Total spend",
}
STATUS_LABELS = {"passed": "✓ passed", "held": "✗ HELD", "skipped": "not checked"}
MAX_CALIBRATION_FACTOR = 1.2


def build_gate_section(context: StageContext, manifest: Manifest) -> Section:
    """Return the section for a `gate` manifest. Its warnings are critical if the plan is held."""
    metadata = GateMetadata.from_manifest(manifest)
    checks, warnings = context.store.read_table(manifest, "checks").to_pylist(), list(metadata.hold_reasons)
    rows = [
        {"Check": CHECK_LABELS[row["check"]], "Result": STATUS_LABELS[row["status"]], "Finding": row["detail"]}
        for row in checks
    ]
    blocks: list[Block] = [Table("Checks before the bids go live", pa.Table.from_pylist(rows))]
    check_count, is_held = sum(row["status"] != "skipped" for row in checks), bool(metadata.hold_reasons)
    detail = f"{check_count - len(metadata.hold_reasons)} of {check_count} checks passed"
    metrics = [HeadlineMetric("The plan", "Held" if is_held else "Passed", detail)]
    if is_held:
        fix = f"If it is sound, `bidwright release --day {context.day}` hands it over."
        warnings.insert(0, f"This plan is held, and the earlier bids stay live. {fix}")
    if "calibration" in manifest.tables:
        bands = context.store.read_table(manifest, "calibration")
        totals = (np.sum(bands[name].to_numpy(), keepdims=True) for name in ("clicks", "expected_clicks"))
        (ratio,), (low,), (high,) = estimate_click_ratio(*totals)
        interval = f"{CONFIDENCE_LEVEL:.0%} interval {low:.0%} to {high:.0%}"
        metrics.append(HeadlineMetric("Real clicks against predicted", f"{ratio:.0%}", interval))
        blocks.append(_build_calibration_table(bands, metadata.audited_day))
        if low > MAX_CALIBRATION_FACTOR or high < 1 / MAX_CALIBRATION_FACTOR:
            warnings.append(
                f"Real clicks were {ratio:.0%} of those predicted, so real spend and GMV will be off by about as "
                "much. Check the click model, and the slots' shares under [auction]."
            )
    return Section("Safety checks", blocks, metrics, warnings, is_critical=is_held)


def _build_calibration_table(bands: pa.Table, day: date) -> Table:
    rows = [
        {
            "Predicted click rate": f"{100 * band['pctr_from']:.3g}% to {100 * band['pctr_to']:.3g}%",
            "Impressions": band["impressions"],
            "Predicted clicks": band["expected_clicks"],
            "Real clicks": band["clicks"],
            "Real against predicted": band["ratio"],
            f"{CONFIDENCE_LEVEL:.0%} interval": f"{band['ratio_low']:.0%} to {band['ratio_high']:.0%}",
        }
        for band in bands.to_pylist()
        if band["expected_clicks"]
    ]
    formats = {"Impressions": ",", "Predicted clicks": ",.1f", "Real clicks": ",", "Real against predicted": ".0%"}
    return Table(f"How well clicks were predicted on {day}", pa.Table.from_pylist(rows), formats)
