"""The demo's auction logs, and the sales that follow their clicks."""

from datetime import date
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bidwright.analyses.simulator.market import Market


def write_logs(input_directory: Path, market: Market, days: list[date]) -> None:
    """Write the files of `days` that `auctions/` and `conversions/` do not have yet."""
    sales = []
    for day in days:
        log, conversions = market.generate_logs(day)
        sales.append(pa.table(conversions))
        due_sales = pa.concat_tables(sales).filter(pc.field("timestamp").cast(pa.date32()) == day)
        for kind, table in (("auctions", pa.table(log)), ("conversions", due_sales)):
            if not (path := input_directory / kind / f"{day}.parquet").exists():
                path.parent.mkdir(exist_ok=True)
                pq.write_table(table, partial_path := path.with_suffix(".partial"))
                partial_path.rename(path)
