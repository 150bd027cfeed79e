"""After each fault, a rerun gives an undisturbed run's tables, and what was published is still there."""

import os
import random
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import pytest
from distributed import Client

from bidwright.flows import runs
from bidwright.storage.errors import BidwrightError, UnavailableError
from bidwright.storage.store.bucket import Bucket
from bidwright.tasks.handover.stage import LIVE_BIDS_KEY
from tests.support.projects import COMMAND, run_command
from tests.support.scripts import wait_until
from tests.support.stores import YESTERDAY, create_live_project, get_heads, list_differences, read_tables

FIRST = YESTERDAY - timedelta(2)
BACKFILL = ("backfill", "--from", str(FIRST), "--to", str(YESTERDAY))


@dataclass
class ExpectedState:
    tables: dict
    live_bids: bytes

    def assert_after_rerun(self, project):
        store = project.settings.store
        published = get_heads(store)
        assert read_tables(store).items() <= self.tables.items()
        project.prune()
        project.backfill(FIRST, YESTERDAY)
        project.run(YESTERDAY)
        assert not list_differences(store, self.tables)
        assert published.items() <= get_heads(store).items()
        assert project.store.bucket.get_object(LIVE_BIDS_KEY).to_pybytes() == self.live_bids


@pytest.fixture(scope="module")
def expected(tmp_path_factory, _isolated_environment):
    project = create_live_project(tmp_path_factory.mktemp("undisturbed"))
    project.backfill(FIRST, YESTERDAY)
    project.run(YESTERDAY)
    return ExpectedState(
        read_tables(project.settings.store), project.store.bucket.get_object(LIVE_BIDS_KEY).to_pybytes()
    )


@contextmanager
def read_and_prune_concurrently(project, expected):
    """During the block, prune repeatedly and check that every readable table is complete."""
    has_ended = threading.Event()

    def check_and_prune():
        while not has_ended.wait(0.5):
            project.prune()
            assert not [
                key for key, table in read_tables(project.settings.store).items() if table != expected.tables[key]
            ]

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(check_and_prune)
        try:
            yield
        finally:
            has_ended.set()
        future.result()


@contextmanager
def start_command(directory, *arguments):
    with subprocess.Popen([COMMAND, *arguments], cwd=directory, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def get_lease_holder_pids(project, excluded_pids):
    return {int(item.key.split("-")[1]) for item in project.store.bucket.list_objects("leases")} - set(excluded_pids)


def test_run_survives_killed_worker(tmp_path, use_project, services, expected):
    project = create_live_project(tmp_path)
    use_project(tmp_path)
    with Client(services.dask_address, set_as_default=False) as dask, ThreadPoolExecutor(1) as pool:
        workers = set(dask.run(os.getpid).values())
        flow = pool.submit(runs.backfill, FIRST, YESTERDAY)
        os.kill(wait_until(lambda: get_lease_holder_pids(project, []) & workers).pop(), signal.SIGKILL)
        with read_and_prune_concurrently(project, expected):
            assert not flow.result().failures
    expected.assert_after_rerun(project)


def test_prune_keeps_objects_of_workers_after_flow_is_killed(tmp_path, use_project, expected):
    project = create_live_project(tmp_path)
    with start_command(tmp_path, *BACKFILL) as flow:
        wait_until(lambda: get_lease_holder_pids(project, [flow.pid]))
    with read_and_prune_concurrently(project, expected):
        wait_until(lambda: not get_lease_holder_pids(project, [flow.pid, os.getpid()]))
    expected.assert_after_rerun(project)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_rerun_recovers_from_kills_at_random_times(tmp_path, services, expected):
    def wait_for_start(directory, flow):
        return wait_until(lambda: (directory / "bidwright-store").exists() or flow.poll()) and time.monotonic()

    create_live_project(tmp_path)
    with start_command(tmp_path, *BACKFILL) as flow:
        start = wait_for_start(tmp_path, flow)
        wait_until(lambda: (tmp_path / f"bidwright-store/manifests/report/{YESTERDAY}").exists())
        seconds = time.monotonic() - start
    for seed in range(10):
        project = create_live_project(directory := tmp_path / str(seed))
        with start_command(directory, *BACKFILL) as flow:
            wait_for_start(directory, flow)
            time.sleep(seconds * (seed + random.Random(seed).random()) / 10)
        expected.assert_after_rerun(project)


def test_concurrent_runs_of_one_day_commit_once(tmp_path, use_project, expected):
    project = create_live_project(tmp_path)
    project.backfill(FIRST, YESTERDAY - timedelta(1))
    use_project(tmp_path)
    with read_and_prune_concurrently(project, expected), ThreadPoolExecutor(2) as pool:
        assert not any(run.failures for run in pool.map(runs.run, [YESTERDAY] * 2))
    assert {manifest.version for manifest in get_heads(project.settings.store).values()} == {1}
    with pytest.raises(BidwrightError, match="No earlier plan"):
        project.rollback()
    expected.assert_after_rerun(project)


@pytest.mark.parametrize("failing_prefix", ["data/curves", "manifests/auctions", "manifests/bids", "current"])
def test_rerun_recovers_from_failed_write(tmp_path, expected, monkeypatch, failing_prefix):
    project = create_live_project(tmp_path)

    def wrap_with_failure(write):
        def write_or_fail(bucket, key, data, **options):
            if key.startswith(failing_prefix):
                raise UnavailableError("The disk is full.")
            return write(bucket, key, data, **options)

        return write_or_fail

    with monkeypatch.context() as patch, pytest.raises(BidwrightError, match="disk is full"):  # noqa: PT012
        patch.setattr(Bucket, "put_object", wrap_with_failure(Bucket.put_object))
        patch.setattr(Bucket, "create_object", wrap_with_failure(Bucket.create_object))
        project.backfill(FIRST, YESTERDAY)
        project.run(YESTERDAY)
    assert "failed" in project.status()["state"].to_pylist()
    expected.assert_after_rerun(project)
    assert "failed" not in project.status()["state"].to_pylist()


@pytest.mark.slow
def test_rerun_recovers_from_s3_outage(tmp_path, services, s3, expected):
    project = create_live_project(tmp_path, top_settings=f'store = "{s3.url}/store"\n')
    with start_command(tmp_path, *BACKFILL) as flow:
        wait_until(lambda: project.store.list_nonempty_days("bids"))
        s3.stop()
        with suppress(subprocess.TimeoutExpired):
            flow.wait(30)
        s3.start()
        assert "Traceback" not in flow.communicate()[1]
    run_command(tmp_path, *BACKFILL)
    expected.assert_after_rerun(project)
