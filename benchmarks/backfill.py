"""A 30-day backfill against a single run, from the command line. Each has a new store and includes ingest."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import ResultRow, format_duration, measure_seconds, time_command
from benchmarks.logs import SETTINGS_TOML, write_logs

DAY_COUNT, WINDOW_DAYS = 30, 7
AUCTION_COUNT, AD_COUNT = 100_000, 2_000
STARTUP_SCRIPT = "from bidwright.launcher import start_services\nwith start_services(): import bidwright.flows.runs"


def run_benchmark(temp_directory: Path) -> Iterator[ResultRow]:
    """Time the backfill with and without start-up, and a repeat that has nothing to compute."""
    logs = write_logs(temp_directory / "logs", DAY_COUNT + WINDOW_DAYS - 1, AUCTION_COUNT, AD_COUNT)
    first_day, last_day = logs[-DAY_COUNT].stem, logs[-1].stem
    settings = SETTINGS_TOML + '[sources]\nauctions = "../logs/{day}.parquet"\n'
    for name in ("warm-up", "run", "backfill"):
        (temp_directory / name).mkdir()
        (temp_directory / name / "bidwright.toml").write_text(settings)
    # Compile the kernels.
    time_command(temp_directory / "warm-up", "run", "--day", logs[0].stem, "--only", "bids")
    startup_seconds = measure_seconds(lambda: subprocess.run([sys.executable, "-c", STARTUP_SCRIPT], check=True))
    run_seconds = time_command(temp_directory / "run", "run", "--day", last_day, "--only", "bids")
    arguments = ("backfill", "--from", first_day, "--to", last_day, "--only", "bids")
    backfill_seconds = time_command(temp_directory / "backfill", *arguments)
    repeat_seconds = time_command(temp_directory / "backfill", *arguments)
    yield ResultRow(
        f"{DAY_COUNT}-day backfill of `bids`, 1M rows a day, {AD_COUNT:,} ads, with start-up and ingest",
        format_duration(backfill_seconds),
        f"one run: {format_duration(run_seconds)}",
        f"{backfill_seconds / run_seconds:.1f}x as long",
        "at most 6x",
    )
    yield ResultRow(
        "The same, less start-up",
        format_duration(backfill_seconds - startup_seconds),
        f"one run: {format_duration(run_seconds - startup_seconds)}",
        f"{(backfill_seconds - startup_seconds) / (run_seconds - startup_seconds):.1f}x as long",
    )
    yield ResultRow(
        "Repeating the finished backfill",
        format_duration(repeat_seconds),
        f"start-up: {format_duration(startup_seconds)}",
        f"{repeat_seconds - startup_seconds:.1f} s more",
        "under 5 s more",
    )
