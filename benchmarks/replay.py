"""From logs to bids at the usual size: seven days of ten million rows and 10,000 ads.

Environment variables:
    BENCH_LOGS: A directory of daily Parquet logs to use instead of the simulator's.
    BENCH_CURVES_PEER: A script to use instead of peers/duckdb_curves.py.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from datetime import date
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.harness import (
    COOLDOWN_SECONDS,
    PEERS_DIRECTORY,
    ResultRow,
    delete_outputs,
    format_duration,
    measure_seconds,
    time_command,
    track_peak_memory,
)
from benchmarks.logs import SETTINGS_TOML, write_logs
from benchmarks.optimizer import build_campaign_options, maximize_gmv_with_highs
from bidwright import Project
from bidwright.launcher import start_services
from bidwright.tasks.bids.stage import load_bidding_inputs
from bidwright.tasks.core.stage import StageContext

REPEAT_COUNT = 3
LOOKUP_COUNT = 1_000_000


def run_benchmark(temp_directory: Path) -> Iterator[ResultRow]:
    """Time ingest, curves, a whole run, curve lookups, replay with budgets, and the read-only commands."""
    if log_directory := os.environ.get("BENCH_LOGS"):
        logs = sorted(Path(log_directory).glob("*.parquet"))[:7]
    else:
        logs = write_logs(temp_directory / "logs", 7, 1_000_000, 10_000)
    (temp_directory / "bidwright.toml").write_text(SETTINGS_TOML)
    project, last_day = Project(temp_directory / "bidwright.toml"), date.fromisoformat(logs[-1].stem)
    yield from measure_ingest(temp_directory, logs[0])
    project.ingest("auctions", *logs)
    project.run(date.fromisoformat(logs[0].stem), ["bids"])  # compiles the kernels, once per installation

    duckdb_timings, parallel_timings, serial_timings = [], [], []
    for _ in range(REPEAT_COUNT):
        duckdb_timings.append(measure_duckdb_seconds(logs))
        parallel_timings.append(measure_curves_seconds(project, temp_directory, last_day, worker_count=2))
        serial_timings.append(measure_curves_seconds(project, temp_directory, last_day, worker_count=1))
    duckdb_seconds, day_count = median(duckdb_timings), len(logs)
    for state, seconds, serial_seconds in zip(
        ("new", "running"), np.median(parallel_timings, axis=0), np.median(serial_timings, axis=0), strict=True
    ):
        workload = f"`curves` a day, on {state} workers"
        yield ResultRow.from_comparison(
            workload, seconds / day_count, "DuckDB", duckdb_seconds / day_count, "6x; aim 10x"
        )
        workload = f"`curves` a week, on two {state} workers"
        yield ResultRow.from_comparison(workload, seconds, "one", serial_seconds, "1.7x")

    delete_outputs(temp_directory, "day_curves", "curves", "bids")
    with track_peak_memory() as peak_gb:
        run_seconds = time_command(temp_directory, "run", "--day", last_day, "--only", "bids")
    peer_seconds = duckdb_seconds + measure_highs_seconds(project, last_day)
    workload = "`run --only bids`, seven new days, start-up included"
    yield ResultRow.from_comparison(workload, run_seconds, "DuckDB and HiGHS", peer_seconds, "3x")
    yield ResultRow("Largest process in that run", f"{peak_gb[0]:.2f} GB", target="2 GB")
    yield from measure_lookups(project)
    yield measure_budgeted_replay(project, temp_directory, last_day)
    for arguments in (["--help"], ["show", "bids"], ["show", "curves"]):
        seconds = median(time_command(temp_directory, *arguments) for _ in range(REPEAT_COUNT))
        yield ResultRow(f"`bidwright {' '.join(arguments)}`", format_duration(seconds), target="1 s")


def measure_ingest(directory: Path, parquet_path: Path) -> Iterator[ResultRow]:
    """Compare ingest with a DuckDB sort to Parquet. Both run as processes, so both include start-up."""
    csv_path, sorted_path = directory / "day.csv", directory / "sorted.parquet"
    csv.write_csv(pq.read_table(parquet_path), csv_path, csv.WriteOptions(quoting_style="none"))
    for format_name, path in (("Parquet", parquet_path), ("CSV", csv_path)):
        query = f"copy (from '{path}' order by auction_id) to '{sorted_path}'"
        command = [sys.executable, "-c", "import duckdb, sys; duckdb.execute(sys.argv[1])", query]
        timings, peer_timings = [], []
        for _ in range(REPEAT_COUNT):
            peer_timings.append(measure_seconds(partial(subprocess.run, command, check=True, capture_output=True)))
            sorted_path.unlink()
            timings.append(time_command(directory, "ingest", "auctions", path))
            delete_outputs(directory, "auctions")
        workload = f"`ingest` a day of {format_name}"
        yield ResultRow.from_comparison(workload, median(timings), "DuckDB", median(peer_timings), "1x")
    csv_path.unlink()


def measure_duckdb_seconds(logs: list[Path]) -> float:
    """Return the query time that the peer script prints for `logs`."""
    script = os.environ.get("BENCH_CURVES_PEER", PEERS_DIRECTORY / "duckdb_curves.py")
    result = subprocess.run([sys.executable, script, *logs], check=True, capture_output=True)
    return float(result.stdout.split()[-1])


def measure_curves_seconds(project: Project, directory: Path, last_day: date, worker_count: int) -> tuple[float, float]:
    """Time `curves` on new workers that have only imported the code (`run`), and again on them (`serve`)."""
    delete_outputs(directory, "day_curves", "curves")
    (warmup_directory := directory / "warm-up").mkdir(exist_ok=True)
    (warmup_directory / "bidwright.toml").write_text(SETTINGS_TOML)
    warmup_project = Project(warmup_directory / "bidwright.toml")
    warmup_project.ingest("auctions", *write_logs(warmup_directory, 7, 1000, 80))
    delete_outputs(warmup_directory, "day_curves", "curves")
    with start_services(workers=worker_count) as services:
        from distributed import Client

        with Client(services.dask_address) as client:
            warmup_project.run(last_day, ["curves"], client=client)
            run_curves = partial(project.run, last_day, ["curves"], client=client)
            cold_seconds = measure_seconds(run_curves)
            delete_outputs(directory, "day_curves", "curves")
            time.sleep(COOLDOWN_SECONDS)
            return cold_seconds, measure_seconds(run_curves)


def measure_highs_seconds(project: Project, last_day: date) -> float:
    """Time HiGHS on every campaign's knapsack problem once, on all cores."""
    inputs = load_bidding_inputs(StageContext(project.settings, project.store, last_day))
    knapsacks = list(build_campaign_options(inputs, project.settings.bids))
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        list(pool.map(maximize_gmv_with_highs, *zip(*knapsacks[:8], strict=True)))  # starts the workers
        return measure_seconds(
            lambda: list(pool.map(maximize_gmv_with_highs, *zip(*knapsacks, strict=True), chunksize=5))
        )


def measure_lookups(project: Project) -> Iterator[ResultRow]:
    """Time forward and inverse curve lookups, per element of one large batch."""
    curves, rng = project.curves(), np.random.default_rng(1)
    ad_ids = curves.ad_ids.take(rng.integers(0, len(curves.ad_ids), LOOKUP_COUNT))
    alphas = rng.uniform(0.5, 2, LOOKUP_COUNT)
    costs, _ = curves.forward(ad_ids, alphas)
    curves.inverse(ad_ids[:1], costs[:1])  # compiles the kernel
    for name, lookup in (
        ("alpha to cost and GMV", partial(curves.forward, ad_ids, alphas)),
        ("cost to alpha", partial(curves.inverse, ad_ids, costs)),
    ):
        duration = format_duration(measure_seconds(lookup) / LOOKUP_COUNT)
        yield ResultRow(f"A look-up by ad id in a batch, {name}", duration, target="1 µs")


def measure_budgeted_replay(project: Project, directory: Path, last_day: date) -> ResultRow:
    """Compare a replay without budgets with one in which each campaign's budget is 70% of its spend."""

    def measure_replay_seconds() -> float:
        return median(measure_seconds(lambda: project.replay(last_day)) for _ in range(2 * REPEAT_COUNT + 1))

    unbudgeted_seconds = measure_replay_seconds()
    spend = project.replay(last_day).ads.group_by("campaign_id").aggregate([("cost", "sum")])
    budgets = {"campaign_id": spend["campaign_id"], "daily_budget": 0.7 * spend["cost_sum"].to_numpy()}
    pq.write_table(pa.table(budgets), directory / "goals.parquet")
    project.ingest("goals", directory / "goals.parquet")
    budgeted_seconds = measure_replay_seconds()
    return ResultRow(
        "Replay of a day within budgets",
        format_duration(budgeted_seconds),
        f"no budgets: {format_duration(unbudgeted_seconds)}",
        f"{budgeted_seconds / unbudgeted_seconds:.1f}x the time",
        "at most 2x",
    )
