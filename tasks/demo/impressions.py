"""The demo's synthetic impressions."""

from datetime import date
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from bidwright.analyses.context.synthetic import ImpressionSimulator
from bidwright.tasks.core.days import list_days_ending

DAY_COUNT = 7


def write_impressions(input_directory: Path, last_day: date) -> dict[str, str]:
    """Write the logs that are missing, and return their `[sources]` pattern, relative to `input_directory`."""
    (directory := input_directory / "impressions").mkdir(parents=True, exist_ok=True)
    for day in list_days_ending(last_day, DAY_COUNT):
        if not (path := directory / f"{day}.parquet").exists():
            log, _ = ImpressionSimulator().generate_log(day)
            # An identifying column and one that leaks the label, both of which must be excluded.
            log = log.append_column("user_id", [np.arange(len(log)) % 1000])
            log = log.append_column("dwell_seconds", [log["clicked"].to_numpy() * 30])
            pq.write_table(log, temp_path := path.with_suffix(".partial"))
            temp_path.rename(path)
    return {"impressions": "impressions/{day}.parquet"}
