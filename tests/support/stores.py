"""Projects that ingest from `[sources]`, and comparisons of their stores."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from bidwright.storage.store.manifests import Store
from bidwright.tasks.pipeline.graph import ANALYSES, GRAPH
from tests.support.projects import AUCTION_TOML, MONDAY, create_project, write_logs

SOURCES = '[sources]\nauctions = "logs/{day}.parquet"\n'
ANALYSIS_NAMES = tuple(stage.name for stage in ANALYSES)
YESTERDAY = datetime.now(UTC).date() - timedelta(1)


def get_day(offset):
    return MONDAY + timedelta(offset)


def create_sourced_project(directory, day_count=3, first=MONDAY, top_settings="", extra_settings="", market=None):
    write_logs(directory / "logs", first, day_count, market)
    return create_project(directory, top_settings + AUCTION_TOML + SOURCES + extra_settings)


def create_live_project(directory, day_count=3, **options):
    """Return a project whose logs end yesterday, so that its last plan can go live."""
    return create_sourced_project(directory, day_count, YESTERDAY - timedelta(day_count - 1), **options)


def get_heads(location, names=ANALYSIS_NAMES):
    store = Store(location)
    return {(name, day): store.get_head(name, day) for name in names for day in store.list_nonempty_days(name)}


def read_tables(location):
    """Return every stored Parquet table of the analyses as text, so that NaN equals itself."""
    store = Store(location)
    return {
        (*step, name): repr(store.read_table(manifest, name).to_pydict())
        for step, manifest in get_heads(location).items()
        for name, objects in manifest.tables.items()
        if objects and objects[0].key.endswith(".parquet")
    }


def list_differences(location, expected):
    """Return only the keys that differ: pytest would take minutes to diff the long texts."""
    actual = read_tables(location)
    assert expected
    return sorted(key for key in actual.keys() | expected.keys() if actual.get(key) != expected.get(key))


def get_states(run):
    return {(outcome.step, outcome.day): outcome.state for outcome in run.outcomes}


def get_done_steps(run):
    return {step for step, state in get_states(run).items() if state == "done"}


def replace_compute(monkeypatch, stage_name, compute):
    """Make the stage call `compute` instead of its own function."""
    node = GRAPH[stage_name]
    monkeypatch.setitem(GRAPH, stage_name, replace(node, stage=replace(node.stage, compute=compute)))
