"""Synthetic input of all five kinds for one nightly run, at the demo's size or a multiple of the usual size."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.creatives import write_images
from benchmarks.logs import SETTINGS_TOML, with_outcomes, write_logs
from bidwright import Project
from bidwright.analyses.context.synthetic import ImpressionSimulator
from bidwright.analyses.results.synthetic import simulate_results
from bidwright.tasks.core.days import list_days_ending
from bidwright.tasks.demo.project import create_demo_project

# The usual size.
AUCTION_COUNT, AD_COUNT = 1_000_000, 10_000
RESULT_ROW_COUNT = 100_000
CREATIVE_COUNT, CREATIVES_PER_CAMPAIGN, DAYS_PER_CREATIVE = 200, 10, 7
IMPRESSION_COUNT, IMPRESSION_DAY_COUNT = 1_000_000, 10


@dataclass(frozen=True)
class NightlyInputs:
    """The files for `day`, by kind. `base_directory` is a project with the earlier logs and the last plan."""

    day: date
    base_directory: Path
    files: dict[str, Path]
    images_to_score: list[Path]
    impressions_to_score: Path


def create_demo_inputs(directory: Path) -> NightlyInputs:
    """Write the demo's input under `directory`."""
    config_path, day = create_demo_project(directory / "demo")
    input_directory = config_path.parent / "inputs"
    *earlier_logs, log = sorted((input_directory / "auctions").iterdir())
    _create_base_project(directory / "base", SETTINGS_TOML, earlier_logs, day - timedelta(1))
    files = {
        "auctions": log,
        "goals": input_directory / "goals.csv",
        "results": input_directory / "meta-export.csv",
        "creatives": input_directory / "creatives" / "figures.csv",
        "impressions": input_directory / "impressions",
    }
    images = sorted((input_directory / "creatives" / "images").iterdir())
    return NightlyInputs(day, directory / "base", files, images[::10], max(files["impressions"].iterdir()))


def create_scaled_inputs(directory: Path, scale: int) -> NightlyInputs:
    """Write `scale` times the usual size, with a one-day window. One undated log is ingested for both days."""
    day = datetime.now(UTC).date()  # the hand-over skips a plan for a past day
    files = {kind: directory / f"{kind}.csv" for kind in ("goals", "results", "creatives")}
    with ThreadPoolExecutor() as pool:
        images_future = pool.submit(write_images, directory / "images", range(CREATIVE_COUNT * scale))
        (log,) = write_logs(directory, 1, AUCTION_COUNT * scale, AD_COUNT * scale, transform=_to_undated_log)
    settings = f"{SETTINGS_TOML}[bids]\nwindow_days = 1\n"
    project = _create_base_project(directory / "base", settings, [log], day - timedelta(1))
    csv.write_csv(_generate_goals(project), files["goals"])
    csv.write_csv(generate_export(RESULT_ROW_COUNT * scale, day), files["results"])
    csv.write_csv(_generate_creatives(images := images_future.result(), day), files["creatives"])
    simulator = ImpressionSimulator(
        IMPRESSION_COUNT * scale // IMPRESSION_DAY_COUNT, site_count=5000, ad_count=2000, has_titles=False
    )
    (impression_directory := directory / "impressions").mkdir()
    for log_day in list_days_ending(day, IMPRESSION_DAY_COUNT):
        pq.write_table(simulator.generate_log(log_day)[0], impression_directory / f"{log_day}.parquet")
    files = {"auctions": log, **files, "impressions": impression_directory}
    return NightlyInputs(day, directory / "base", files, images[::10], max(impression_directory.iterdir()))


def generate_export(row_count: int, last_day: date) -> pa.Table:
    """Return 60 days of results in Meta's layout, with 100 rows per segment."""
    rows, _ = simulate_results(0, (max(row_count // 20_000, 1), 20, 5, 2), row_count)
    names = ("Campaign name", "Ad name", "Age", "Gender")
    columns = {
        name: pa.array([f"{name} {level}" for level in levels]).take(rows.segment_index)
        for name, levels in zip(names, rows.levels, strict=True)
    }
    columns["Day"] = np.datetime64(last_day) - np.arange(row_count) % 60
    columns |= {"Amount spent (USD)": rows.spend.round(2), "Results": rows.results}
    return pa.table(columns | {"Impressions": rows.impressions, "Link clicks": rows.clicks})


def _to_undated_log(log: pa.Table) -> pa.Table:
    return with_outcomes(log.drop_columns("day"))


def _create_base_project(directory: Path, settings: str, logs: list[Path], day: date) -> Project:
    directory.mkdir()
    (directory / "bidwright.toml").write_text(settings)
    project = Project(directory / "bidwright.toml")
    project.ingest("auctions", *logs, day=day)
    project.run(day, ["bids"])
    return project


def _generate_goals(project: Project) -> pa.Table:
    """Return an `alpha_max` for every ad, and a binding budget for every tenth campaign."""
    ads = project.table("bids").select(["campaign_id", "ad_id"])
    campaigns = project.table("campaigns")[::10]
    budgets = {"campaign_id": campaigns["campaign_id"], "daily_budget": 0.9 * campaigns["cost"].to_numpy()}
    limits = ads.append_column("alpha_max", [np.full(len(ads), 3.0)])
    return pa.concat_tables([pa.table(budgets), limits], promote_options="default")


def _generate_creatives(images: list[Path], last_day: date) -> pa.Table:
    """Return daily rows for campaigns that start one day apart and run for a week."""
    rng = np.random.default_rng(0)
    creative_index, days_left = np.divmod(np.arange(len(images) * DAYS_PER_CREATIVE), DAYS_PER_CREATIVE)
    campaign_index, clicks = creative_index // CREATIVES_PER_CAMPAIGN, rng.poisson(150, len(creative_index))
    return pa.table(
        {
            "day": np.datetime64(last_day) - campaign_index - days_left,
            "creative_id": creative_index,
            "image": pa.array(map(str, images)).take(creative_index),
            "campaign_id": campaign_index,
            "clicks": clicks,
            "conversions": rng.binomial(clicks, 0.02 + 0.005 * (creative_index % 4)),
        }
    )
