"""The time that the evaluation, gate and report stages add to a nightly run of `bids`."""

import shutil
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from statistics import median

from benchmarks.harness import ResultRow, delete_outputs, format_duration, time_command
from benchmarks.logs import FIRST_DAY, SETTINGS_TOML, with_outcomes, write_logs
from bidwright import Project
from bidwright.storage.ingest.metadata import AuctionsMetadata

DAY_COUNT = 8
REPEAT_COUNT = 2
ALL_STAGES = ("bids", "evaluation", "gate", "report")


def run_benchmark(temp_directory: Path, auction_count: int = 1_000_000, ad_count: int = 10_000) -> Iterator[ResultRow]:
    """Time the last day's run with and without the three stages."""
    config_path, log_directory = temp_directory / "bidwright.toml", temp_directory / "logs"
    config_path.write_text(SETTINGS_TOML)
    project, last_day = Project(config_path), FIRST_DAY + timedelta(DAY_COUNT - 1)
    logs = write_logs(log_directory, DAY_COUNT, auction_count, ad_count, transform=with_outcomes)
    project.ingest("auctions", *logs)
    shutil.rmtree(log_directory)
    project.run(last_day - timedelta(1), ALL_STAGES)

    def time_run(*stages: str) -> float:
        """As in a nightly run, only the last day has not been replayed yet."""
        delete_outputs(temp_directory, *(f"{name}/{last_day}" for name in ("day_curves", "curves", *ALL_STAGES)))
        return time_command(temp_directory, "run", "--day", last_day, "--only", ",".join(stages))

    time_run(*ALL_STAGES)  # compiles the kernels and initializes Prefect
    timings = [(time_run("bids"), time_run(*ALL_STAGES)) for _ in range(REPEAT_COUNT)]
    bids_seconds, total_seconds = map(median, zip(*timings, strict=True))
    manifest = project.store.get_head("auctions", last_day)
    assert manifest
    row_count = AuctionsMetadata.from_manifest(manifest).row_count
    yield ResultRow(
        f"A night with evaluation, gate and report: {row_count / 1e6:.0f}M rows a day, {ad_count:,} ads",
        format_duration(total_seconds),
        f"`run --only bids`: {format_duration(bids_seconds)}",
        f"{total_seconds / bids_seconds - 1:+.0%}",
        "adds at most 50%",
    )
