"""Cost per result: a comparison with Bambi's sampler, a million rows, and the coverage of the intervals."""

import subprocess
import sys
from collections.abc import Iterator
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow.csv

from benchmarks.harness import (
    PEERS_DIRECTORY,
    ResultRow,
    format_duration,
    install_peer_python,
    measure_seconds,
    time_command,
    track_peak_memory,
)
from benchmarks.inputs import generate_export
from bidwright.analyses.results.estimates import CostEstimator, CostSummary
from bidwright.analyses.results.methods import compute_poisson_deviance, iter_half_splits
from bidwright.analyses.results.observations import Observations
from bidwright.analyses.results.pooled import fit_pooled
from bidwright.analyses.results.synthetic import simulate_results


def run_benchmark(temp_directory: Path) -> Iterator[ResultRow]:
    """Measure the pooled model's speed, accuracy, memory and coverage on synthetic rows."""
    yield from compare_with_bambi(simulate_results(0, (3, 4, 2), 936, slope=0.55)[0], temp_directory)
    yield _measure_million_rows(temp_directory)
    yield _measure_coverage()


def compare_with_bambi(rows: Observations, directory: Path) -> Iterator[ResultRow]:
    """Compare the time to fit all `rows`, and the deviance on a held-out half."""
    training_indices, test_indices = next(iter_half_splits(len(rows.spend), 1))
    input_path, output_path = directory / "rows.npz", directory / "bambi.npz"
    np.savez(
        input_path,
        training_indices=training_indices,
        test_indices=test_indices,
        spend=rows.spend,
        results=rows.results,
        segment_index=rows.segment_index,
        levels=rows.levels,
    )
    python = install_peer_python("results")
    subprocess.run([python, PEERS_DIRECTORY / "results_bambi.py", input_path, output_path], check=True)
    peer_output, test_rows = np.load(output_path), rows.select_rows(test_indices)
    expected = fit_pooled(rows.select_rows(training_indices)).predict_results(test_rows)
    deviance = compute_poisson_deviance(test_rows.results, expected)
    peer_deviance = compute_poisson_deviance(test_rows.results, peer_output["expected"])
    seconds = measure_seconds(lambda: _estimate_segment_costs(rows))
    workload = f"Cost per result with intervals, {len(rows.spend):,} rows in {rows.segment_count} segments"
    yield ResultRow.from_comparison(workload, seconds, "Bambi", float(peer_output["seconds"]), "50x")
    yield ResultRow(
        "Its held-out Poisson deviance",
        f"{deviance:.4f}",
        f"Bambi: {peer_deviance:.4f}",
        f"{deviance / peer_deviance - 1:+.2%}",
        "within 1%",
    )


def _estimate_segment_costs(rows: Observations) -> CostSummary:
    return CostEstimator(rows, fit_pooled(rows)).summarize_costs(np.arange(rows.segment_count))


def _measure_million_rows(directory: Path) -> ResultRow:
    pyarrow.csv.write_csv(generate_export(1_000_000, date(2026, 3, 1)), directory / "export.csv")
    (directory / "bidwright.toml").write_text("")
    command = [sys.executable, "-c", "from bidwright import Project; Project().run('2026-03-02', ['results'])"]
    with track_peak_memory() as peak_gb:
        seconds = time_command(directory, "ingest", "results", "export.csv")
        seconds += measure_seconds(lambda: subprocess.run(command, cwd=directory, check=True))
    workload = "Cost per result from a CSV of a million rows in 10,000 segments, without Prefect"
    return ResultRow(workload, f"{format_duration(seconds)}, {peak_gb[0]:.2f} GB", target="30 s, 2 GB")


def _measure_coverage() -> ResultRow:
    is_covered, spends = [], []
    for seed in range(200):
        rows, expected = simulate_results(seed, (4, 5, 3), 1500)
        costs, spend = _estimate_segment_costs(rows), rows.sum_by_segment(rows.spend)
        true_cost = spend / rows.sum_by_segment(expected)
        is_covered.append((costs.low < true_cost) & (true_cost < costs.high))
        spends.append(spend)
    terciles = np.array_split(np.concatenate(is_covered)[np.argsort(np.concatenate(spends))], 3)
    coverages = ", ".join(f"{tercile.mean():.1%}" for tercile in terciles)
    workload = "Coverage of 80% intervals in small, middling and large segments"
    return ResultRow(workload, coverages, target="76% to 84%")
