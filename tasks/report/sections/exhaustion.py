"""The part of the bids section on campaigns that exhausted their budgets."""

from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from bidwright.tasks.report.blocks import Block, Table, get_amount_format


def build_exhaustion_blocks(campaigns: pa.Table, timezone: str, max_row_count: int) -> list[Block]:
    """Return a table of the largest of `campaigns` that exhausted a budget in the window, or nothing."""
    exhausted = campaigns.filter(pc.field("exhausted_days") > 0)
    if not len(exhausted):
        return []
    rows = exhausted.sort_by([("cost", "descending")]).slice(0, max_row_count)
    times = rows["exhausted_at"].to_pylist()
    budget = pc.coalesce(rows["daily_budget"], rows["inferred_budget"])
    columns = {
        "Campaign": rows["campaign_id"],
        "Days": rows["exhausted_days"],
        "Last exhausted": [f"{time.astimezone(ZoneInfo(timezone)):%Y-%m-%d %H:%M}" if time else "" for time in times],
        "Value missed": rows["missed_share"],
        "Budget": budget,
        "Budget source": pc.if_else(rows["inferred_budget"].is_valid(), "inferred from spend", "goals"),
    }
    title = f"Campaigns that exhausted their budgets ({len(rows)} of {len(exhausted):,})"
    return [
        Table(title, pa.table(columns), {"Value missed": ".0%", "Budget": get_amount_format(pc.max(budget).as_py())})
    ]
