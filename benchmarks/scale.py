"""Ten times the rows and ten times the ads: one day of 100 million rows, through the command line."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.harness import COOLDOWN_SECONDS, ResultRow, format_duration, time_command, track_peak_memory
from benchmarks.logs import FIRST_DAY, SETTINGS_TOML, write_logs

STEPS = ("ingest", "curves", "bids")
REPEAT_COUNT = 3
ONE_ROW_LOG = "day,auction_id,ad_id,bid,pctr\n2099-01-01,1,a,1,0.1\n"  # dated outside every window


def measure_steps(directory: Path, auction_count: int, ad_count: int) -> list[tuple[float, float]]:
    """Return each step's seconds per row, excluding start-up, and its peak process memory in GB."""
    (log,) = write_logs(directory / "logs", 1, auction_count, ad_count)
    (directory / "bidwright.toml").write_text(SETTINGS_TOML)
    (one_row_log := directory / "one-row.csv").write_text(ONE_ROW_LOG)
    row_count, measurements = pq.read_metadata(log).num_rows, []
    for step in STEPS:
        # Start-up is the time of an ingest of one row, or of a repeated run that has nothing to compute.
        arguments = startup_arguments = ["run", "--day", FIRST_DAY, "--only", step]
        if step == "ingest":
            arguments, startup_arguments = ["ingest", "auctions", log], ["ingest", "auctions", one_row_log]
        time.sleep(COOLDOWN_SECONDS)
        with track_peak_memory() as peak_gb:
            seconds = time_command(directory, *arguments)
        startup_seconds = time_command(directory, *startup_arguments)
        measurements.append(((seconds - startup_seconds) / row_count, peak_gb[0]))
    shutil.rmtree(directory)
    return measurements


def run_benchmark(temp_directory: Path) -> Iterator[ResultRow]:
    """Compare each step's median time per row and memory at ten times the usual size with the usual size."""
    measure_steps(temp_directory / "warm-up", 10_000, 800)
    directory = temp_directory / "day"
    usual, large = (
        np.median([measure_steps(directory, 10**6 * scale, 10**4 * scale) for _ in range(REPEAT_COUNT)], axis=0)
        for scale in (1, 10)
    )
    for step, (seconds, peak_gb), (usual_seconds, usual_peak_gb) in zip(STEPS, large, usual, strict=True):
        yield ResultRow(
            f"`{step}`, a row; largest process",
            f"{format_duration(seconds)}; {peak_gb:.2f} GB",
            f"usual size: {format_duration(usual_seconds)}; {usual_peak_gb:.2f} GB",
            f"{seconds / usual_seconds:.2f}x the time",
            "at most 1.5x; 2 GB",
        )
