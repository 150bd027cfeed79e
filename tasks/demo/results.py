"""The demo's `results` input: a synthetic export in Meta's layout."""

import csv
from datetime import date, timedelta
from pathlib import Path

import numpy as np

from bidwright.analyses.results.synthetic import simulate_results

FACTORS = {
    "Campaign name": ("Prospecting", "Lookalikes", "Retargeting"),
    "Age": ("18-24", "25-34", "35-44", "45-54", "55+"),
    "Gender": ("female", "male"),
}
METRIC_HEADERS = ("Result type", "Results", "Amount spent (USD)", "Impressions", "Link clicks")
ROW_COUNT, DAY_COUNT = 900, 28


def write_results(input_directory: Path, last_day: date) -> dict[str, str]:
    """Write the export, and return its `[sources]` entry, relative to `input_directory`."""
    level_counts = [len(names) for names in FACTORS.values()]
    rows, _ = simulate_results(3, level_counts, ROW_COUNT, slope=0.95, dispersion=0.15)
    label_columns = list(map(np.take, FACTORS.values(), rows.levels[:, rows.segment_index]))
    input_directory.mkdir(parents=True, exist_ok=True)
    with (input_directory / "meta-export.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["Day", *FACTORS, *METRIC_HEADERS])
        for index in range(ROW_COUNT):
            labels = [column[index] for column in label_columns]
            results = ["Leads", int(rows.results[index])] if rows.results[index] else ["", ""]
            metrics = [f"{rows.spend[index]:.2f}", int(rows.impressions[index]), int(rows.clicks[index])]
            writer.writerow([last_day - timedelta(index % DAY_COUNT), *labels, *results, *metrics])
    return {"results": "meta-export.csv"}
