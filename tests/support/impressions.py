"""Small projects with synthetic impressions."""

from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bidwright.analyses.context.synthetic import ImpressionSimulator
from bidwright.tasks.context import ContextMetadata
from tests.support.projects import MONDAY, create_project

SUPERVISED_SETTINGS = '[context]\nmodels = ["logistic", "boosting"]\n'
SIMULATOR = ImpressionSimulator(5000, site_count=24, ad_count=10, has_titles=False)
FRIDAY, SATURDAY = MONDAY + timedelta(4), MONDAY + timedelta(5)


def simulate_impressions(simulator=SIMULATOR, day_count=5):
    """Return one table with the impressions of `day_count` days, starting on MONDAY."""
    return pa.concat_tables(simulator.generate_log(MONDAY + timedelta(offset))[0] for offset in range(day_count))


def train_project(directory, log, settings=SUPERVISED_SETTINGS, day=FRIDAY):
    """Create a project, ingest `log`, and run the context stage."""
    project = create_project(directory, settings)
    project.ingest("impressions", write_parquet(directory, log), day=day)
    project.run(day, ["context"])
    return project


def write_parquet(directory, table, name="log.parquet"):
    """Write a table or a dictionary of columns, and return its path."""
    pq.write_table(pa.table(table), directory / name)
    return directory / name


def predict_rates(project, directory, table):
    """Return the `pctr` of each row of `table`, which is written under `directory`."""
    return project.score_context(write_parquet(directory, table, "rows.parquet"))["pctr"].to_numpy()


def read_models(project):
    """Return the rows of `context_models` by model name."""
    return {row["model"]: row for row in project.table("context_models").to_pylist()}


def read_context_metadata(project, day=FRIDAY):
    """Return the metadata of the context stage's manifest."""
    return ContextMetadata.from_manifest(project.store.get_head("context", day))


def compute_divergence(true_rates, rates):
    """Return the mean Kullback-Leibler divergence of `rates` from `true_rates`."""
    click_term = true_rates * np.log(true_rates / rates)
    return np.mean(click_term + (1 - true_rates) * np.log((1 - true_rates) / (1 - rates)))
