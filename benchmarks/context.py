"""The click model against pandas with LightGBM: speed on synthetic impressions, and log loss on Avazu's."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.harness import PEERS_DIRECTORY, ResultRow, install_peer_python, track_peak_memory
from bidwright import Project
from bidwright.analyses.context.synthetic import ImpressionSimulator
from bidwright.tasks.context.dataset import ImpressionWindow
from bidwright.tasks.core.days import list_days_ending
from bidwright.tasks.core.stage import StageContext

IMPRESSION_COUNT = int(os.environ.get("BENCH_IMPRESSIONS", 10_000_000))
AVAZU_PATH = Path(os.environ.get("BENCH_AVAZU", PEERS_DIRECTORY.parents[2] / "shared/data/impressions/avazu.csv.gz"))
LAST_DAY, DAY_COUNT = date(2026, 3, 11), 10
PEER = "pandas with LightGBM"
PEER_SCRIPT = PEERS_DIRECTORY / "context_lightgbm.py"

# As in the peer, the timer starts after the imports.
NIGHTLY_SCRIPT = f"""
import json, time
import numpy as np
import bidwright.tasks.context.scoring, bidwright.tasks.context.training, bidwright.tasks.pipeline
from bidwright import Project
project, start = Project(), time.perf_counter()
project.ingest("impressions", "logs")
project.run("{LAST_DAY}", ["context"])
fitted = time.perf_counter()
rates = project.score_context("next.parquet")["pctr"].to_numpy()
print(json.dumps({{"fit": fitted - start, "score": time.perf_counter() - fitted}}))
np.save("rates.npy", rates)
"""


def run_benchmark(temp_directory: Path) -> Iterator[ResultRow]:
    """Yield the comparisons of log loss, training time, memory and scoring time."""
    python = install_peer_python("context")
    if AVAZU_PATH.exists():
        yield _measure_avazu(temp_directory / "avazu", python)
    _write_logs(temp_directory / "warmup", ImpressionSimulator(has_titles=False))
    _run_command(temp_directory / "warmup", sys.executable, "-c", NIGHTLY_SCRIPT)  # compiles the kernels
    clicked = _write_logs(
        temp_directory,
        ImpressionSimulator(IMPRESSION_COUNT // DAY_COUNT, site_count=5000, ad_count=2000, has_titles=False),
    )
    with track_peak_memory() as memory:
        all_models = _run_command(temp_directory, sys.executable, "-c", NIGHTLY_SCRIPT)
    (temp_directory / "bidwright.toml").write_text('store = "second"\n[context]\nmodels = ["boosting"]\n')
    boosting = _run_command(temp_directory, sys.executable, "-c", NIGHTLY_SCRIPT)
    rates = np.load(temp_directory / "rates.npy")
    loss = -np.log(np.where(clicked, rates, 1 - rates)).mean()
    with track_peak_memory() as peer_memory:
        peer = _run_command(temp_directory, python, PEER_SCRIPT, "match-loss", temp_directory, loss)
    peer_label = f"{PEER}, one fit of {peer['rounds']} rounds"
    if peer["loss"] > loss:
        peer_label += ", never as accurate"
    label = f"Boosting on {IMPRESSION_COUNT:,} synthetic impressions, from Parquet: ingest, tuning and refit"
    yield ResultRow.from_comparison(label, boosting["fit"], peer_label, peer["fit"], "2x")
    yield ResultRow.from_comparison(
        "The same with every candidate, as each night", all_models["fit"], peer_label, peer["fit"], ""
    )
    yield ResultRow("Log loss on the next day", f"{loss:.5f}", f"{PEER}: {peer['loss']:.5f}", target="no worse")
    yield ResultRow("Peak memory", f"{memory[0]:.2f} GB", f"{PEER}: {peer_memory[0]:.2f} GB", target="under 4 GB")
    yield ResultRow.from_comparison(
        f"Score {len(rates):,} rows of Parquet", boosting["score"], PEER, peer["score"], "1x"
    )


def _run_command(directory: Path, *command: object) -> dict[str, float]:
    return json.loads(subprocess.run(list(map(str, command)), cwd=directory, stdout=subprocess.PIPE, check=True).stdout)


def _write_logs(directory: Path, simulator: ImpressionSimulator) -> np.ndarray:
    """Write the training logs and the next day's log, and return the latter's labels."""
    (directory / "logs").mkdir(parents=True)
    for day in list_days_ending(LAST_DAY, DAY_COUNT):
        pq.write_table(simulator.generate_log(day)[0], directory / "logs" / f"{day}.parquet")
    pq.write_table(log := simulator.generate_log(LAST_DAY + timedelta(1))[0], directory / "next.parquet")
    return log["clicked"].to_numpy()


def _measure_avazu(directory: Path, python: Path) -> ResultRow:
    directory.mkdir()
    (directory / "bidwright.toml").write_text('[columns.impressions]\nclicked = "click"\n')
    project = Project(directory / "bidwright.toml")
    last_day = project.ingest("impressions", AVAZU_PATH, day=LAST_DAY)[-1].day
    project.run(last_day, ["context"])
    models = project.table("context_models")
    chosen = models.filter(models["chosen"]).to_pylist()[0]
    window = ImpressionWindow.from_context(context := StageContext(project.settings, project.store, last_day))
    sample, _ = window.reduce_partitions(context, window.choose_split(context)[0])
    pq.write_table(sample.drop_columns(["#impressions", "#day"]), directory / "split.parquet")
    peer = _run_command(directory, python, PEER_SCRIPT, "grid-search", "split.parquet")
    return ResultRow(
        f"Log loss on {len(sample):,} real Avazu impressions, same split",
        f"{chosen['log_loss']:.4f} (AUC {chosen['auc']:.3f})",
        f"LightGBM, best of 24 settings: {peer['loss']:.4f} (AUC {peer['auc']:.3f})",
        target="no worse",
    )
