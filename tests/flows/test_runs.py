import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import UTC, date, datetime, timedelta

import dask
import httpx
import pytest
from distributed import Client, LocalCluster
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.flow_engine import run_flow
from prefect.futures import PrefectConcurrentFuture
from prefect.states import Scheduled

from bidwright import Project
from bidwright.flows import runs, stages
from bidwright.storage.errors import BidwrightError, RunFailedError, UnavailableError
from bidwright.storage.settings import Settings
from bidwright.storage.store.bucket import Bucket
from bidwright.tasks.core import executors
from bidwright.tasks.core.executors import ThreadExecutor
from bidwright.tasks.core.outcomes import FailedStepsError
from bidwright.tasks.pipeline import execution
from tests.support.projects import AUCTION_TOML, MONDAY, create_project, run_command, write_logs
from tests.support.scripts import wait_until
from tests.support.servers import check_certificate_required
from tests.support.stores import (
    YESTERDAY,
    create_live_project,
    create_sourced_project,
    get_day,
    get_states,
    list_differences,
    read_tables,
)


def read_artifacts(run_id):
    with get_client(sync_client=True) as client:
        artifacts = client.read_artifacts(flow_run_filter=FlowRunFilter(id={"any_": [run_id]}))
    assert len({item.key for item in artifacts}) == len(artifacts)
    return {item.key: item.data for item in artifacts}


def run_flow_with_artifacts(flow, *arguments, **options):
    state = flow(*arguments, **options, return_state=True)
    return state, read_artifacts(state.state_details.flow_run_id)


def test_backfill_continues_past_invalid_day_and_equals_nightly_runs(tmp_path, use_project):
    project = create_sourced_project(tmp_path / "flow", day_count=4)
    invalid_path = tmp_path / f"flow/logs/{get_day(1)}.parquet"
    valid_bytes = invalid_path.read_bytes()
    invalid_path.write_text("<b>not Parquet")
    use_project(tmp_path / "flow")

    state, artifacts = run_flow_with_artifacts(runs.backfill, get_day(0), get_day(3))
    assert state.is_failed()
    with pytest.raises(RunFailedError, match=rf"failed for {get_day(1)}\.\n.*{invalid_path.name}"):
        state.result()
    assert project.store.list_nonempty_days("bids") == [get_day(0), get_day(2), get_day(3)]
    assert artifacts["progress"] == 100
    assert f"failed for {get_day(1)}" in artifacts["run"]
    assert "data/report/" in artifacts["run"]
    assert f"run for {get_day(3)}" in artifacts["bids"]
    assert "data:image/svg" in artifacts["bids"]

    invalid_path.write_bytes(valid_bytes)
    runs.backfill(get_day(0), get_day(3))
    nightly = create_sourced_project(tmp_path / "nights", day_count=0)
    for offset in range(4):
        write_logs(tmp_path / "nights/logs", get_day(offset), 1)
        nightly.run(get_day(offset))
    assert not list_differences(project.settings.store, read_tables(nightly.settings.store))
    assert not project.store.bucket.list_objects("current")


def test_late_nightly_run_uses_scheduled_day_and_catches_up(tmp_path, use_project):
    project = create_sourced_project(tmp_path, day_count=5, top_settings='timezone = "Pacific/Auckland"\n')
    project.run(MONDAY)
    use_project(tmp_path)
    scheduled_time = datetime(2026, 3, 5, 14, tzinfo=UTC)  # 03:00 on the 6th in Auckland
    with get_client(sync_client=True) as client:
        late_run = client.create_flow_run(runs.nightly, state=Scheduled(scheduled_time=scheduled_time))
        night = run_flow(runs.nightly, flow_run=late_run)
        assert client.read_flow_run(late_run.id).name == "nightly 2026-03-05"
    assert night.days == [date(2026, 3, 3), date(2026, 3, 4), date(2026, 3, 5)]
    assert project.store.list_nonempty_days("bids") == [MONDAY, *night.days]
    assert [(item.day, item.state) for item in night.outcomes if item.step == "handover"] == [(get_day(3), "skipped")]


def test_ingest_and_replay_paths_are_relative_to_settings_file(tmp_path, use_project):
    project = create_project(tmp_path)
    write_logs(tmp_path / "logs", day_count=1)
    (tmp_path / "bids.csv").write_text("ad_id,take_rate\nad-000003,0\n<b>x,1\n")
    use_project(tmp_path)

    state, artifacts = run_flow_with_artifacts(runs.ingest, "auctions", ["logs"])
    assert state.is_completed()
    assert "The day holds" in artifacts["run"]

    state, artifacts = run_flow_with_artifacts(runs.replay, MONDAY, "bids.csv")
    assert state.result().ads == project.replay(MONDAY, {"ad-000003": 0}).ads
    assert "data:image/svg" in artifacts["what-if"]
    assert "| ad-000003 |" in artifacts["what-if"]
    assert "<b>" not in artifacts["what-if"]

    state, artifacts = run_flow_with_artifacts(runs.ingest, "auctions", ["nowhere.csv"])
    assert state.is_failed()
    assert "There is no file at" in artifacts["run"]
    with pytest.raises(BidwrightError, match="blank"):
        runs.ingest("auctions", [" "])


def test_section_error_does_not_fail_run(tmp_path, use_project, monkeypatch):
    create_sourced_project(tmp_path, day_count=1)
    use_project(tmp_path)
    monkeypatch.setitem(runs.artifacts.SECTION_BUILDERS, "bids", lambda *_: 1 / 0)
    state, artifacts = run_flow_with_artifacts(runs.run, MONDAY, ["bids"])
    assert state.is_completed()
    assert set(artifacts) == {"run"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--day", MONDAY, "--only", "bid"], "'bid' is not a stage"),
        (["backfill", "--from", get_day(1), "--to", MONDAY], "Swap them"),
        (["backfill", "--from", MONDAY, "--to", MONDAY, "--only", "handover"], "never touches the live bids"),
    ],
)
def test_invalid_arguments_are_rejected_before_services_start(tmp_path, arguments, message):
    result = run_command(tmp_path, *arguments, check=False, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 1
    assert message in result.stderr
    assert " prefect" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["nullcontext()", "start_services()"])
def test_user_program_can_call_flow(tmp_path, setting):
    project = create_sourced_project(tmp_path, day_count=2)
    (tmp_path / "program.py").write_text(
        "from contextlib import nullcontext\n"
        "from bidwright.launcher import start_services\n"
        f"with {setting}:\n"
        "    from bidwright.flows.runs import backfill\n"
        f"    print(len(backfill('{get_day(0)}', '{get_day(1)}', only=['bids']).stages))\n"
    )
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    variables["PREFECT_HOME"] = str(tmp_path / "prefect")
    variables["PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS"] = "200"
    program = subprocess.run(
        [sys.executable, "program.py"], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert program.stdout == "4\n", program.stderr
    assert project.store.list_nonempty_days("bids") == [get_day(0), get_day(1)]


@pytest.mark.parametrize("prefix", ["manifests/sources-auctions", "manifests/curves"])
def test_transient_store_outage_is_retried(tmp_path, use_project, monkeypatch, prefix):
    project, list_objects, outages = (create_sourced_project(tmp_path, day_count=1), Bucket.list_objects, [prefix])

    def list_or_fail(bucket, directory):
        if directory in outages:
            raise UnavailableError(f"Cannot list {outages.pop()}.")
        return list_objects(bucket, directory)

    use_project(tmp_path)
    monkeypatch.setattr(Bucket, "list_objects", list_or_fail)
    runs.run(MONDAY, ["curves"])
    assert (outages, project.store.list_nonempty_days("curves")) == ([], [MONDAY])


@pytest.fixture
def cluster(tmp_path, use_project, monkeypatch):
    """In this process, with no worker yet."""
    create_sourced_project(tmp_path, day_count=1)
    use_project(tmp_path)
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        LocalCluster(
            **stages.IN_PROCESS_CLUSTER_OPTIONS | {"n_workers": 0, "protocol": "tcp://", "security": None}
        ) as started,
    ):
        monkeypatch.setenv("BIDWRIGHT_DASK_ADDRESS", started.scheduler_address)
        yield started


def test_adaptive_cluster_starts_worker_and_is_checked(cluster, monkeypatch):
    cluster.adapt(minimum=0, maximum=1, interval="100ms")
    with monkeypatch.context() as patch:
        patch.setattr(executors, "_is_key_visible", lambda *_: False)
        with pytest.raises(BidwrightError, match="cannot see the store"):
            runs.run(MONDAY, ["curves"])
    wait_until(lambda: not cluster.scheduler.workers)
    assert not runs.run(MONDAY, ["curves"]).failures
    assert Project().store.list_nonempty_days("curves") == [MONDAY]


def test_in_process_cluster_requires_certificate_and_serves_no_http_route():
    with stages._connect_to_dask(Settings()) as (client, _):
        nodes = [client.cluster.scheduler, *client.cluster.workers.values()]
        for node in nodes:
            check_certificate_required(node.address)
            assert httpx.get(f"http://127.0.0.1:{node.http_server.port}/health", trust_env=False).status_code == 404
        assert client.submit(abs, -7).result() == 7


def test_cluster_without_workers_or_scheduler_fails_run(cluster, monkeypatch):
    monkeypatch.setattr(stages, "FIRST_WORKER_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(UnavailableError, match="has no workers"):
        runs.run(MONDAY, ["curves"])
    cluster.close()
    with pytest.raises(UnavailableError, match="does not answer"):
        runs.run(MONDAY, ["curves"])


@pytest.mark.slow
def test_lost_scheduler_is_named(cluster, monkeypatch):
    cluster.scale(1)
    monkeypatch.setattr(execution, "execute_step", lambda *_: cluster.sync(cluster.scheduler.close))
    with pytest.raises(RunFailedError, match="curves FAILED: The Dask scheduler was lost"):
        runs.run(MONDAY, ["curves"])


@pytest.mark.slow
def test_killed_workers_are_named(tmp_path, use_project, monkeypatch):
    create_sourced_project(tmp_path, day_count=1)
    use_project(tmp_path)
    monkeypatch.setattr(stages, "execute_step_on_worker", lambda *_: os._exit(1))
    with pytest.raises(RunFailedError, match="curves FAILED: Every Dask worker that ran curves"):
        runs.run(MONDAY, ["curves"])


def read_task_graph(flow_run_id, task_count):
    """Return the upstream task names and the state name of each task run, once the server has all of them."""

    def read_task_runs():
        with get_client(sync_client=True) as client:
            task_runs = client.read_task_runs(flow_run_filter=FlowRunFilter(id={"any_": [flow_run_id]}))
        ended = [run for run in task_runs if run.state.is_final() or run.state.name == "NotReady"]
        return len(ended) == task_count and ended

    task_runs = wait_until(read_task_runs)
    names = {run.id: run.name for run in task_runs}
    upstream_names = {run.name: {names[edge.id] for edge in run.task_inputs.get("wait_for", [])} for run in task_runs}
    return upstream_names, {run.name: run.state.name for run in task_runs}


def test_prefect_records_upstream_edges_and_omits_finished_steps(tmp_path, use_project):
    create_live_project(tmp_path, day_count=2)
    use_project(tmp_path)
    state = runs.run(YESTERDAY, return_state=True)
    upstream_names, _ = read_task_graph(state.state_details.flow_run_id, 11)
    replays = {f"day_curves {YESTERDAY - timedelta(offset)}" for offset in range(2)}
    curves, bids, gate, evaluation = (f"{name} {YESTERDAY}" for name in ("curves", "bids", "gate", "evaluation"))
    assert (
        upstream_names.items()
        >= {
            f"day_curves {YESTERDAY}": {"ingest sources"},
            curves: replays,
            bids: {curves, *(name.replace("day_curves", "day_outcomes") for name in replays)},
            gate: {bids},
            f"handover {YESTERDAY}": {bids, gate},
            f"report {YESTERDAY}": {curves, bids, gate, evaluation},
        }.items()
    )

    repeat = runs.run(YESTERDAY, return_state=True)
    _, states = read_task_graph(repeat.state_details.flow_run_id, 2)
    assert [name for name in states if not name.startswith("ingest")] == [f"handover {YESTERDAY}"]


def fail_stage(monkeypatch, failing_stage, error):
    compute_step = stages._compute_step

    def compute_or_fail(*arguments):
        if arguments[-1].stage == failing_stage:
            raise error
        return compute_step(*arguments)

    monkeypatch.setattr(stages, "_compute_step", compute_or_fail)


def test_failed_task_blocks_only_its_dependents(tmp_path, use_project, monkeypatch):
    project = create_live_project(tmp_path, day_count=1)
    (tmp_path / "results.csv").write_text("age,spend,results\nyoung,10,2\nold,12,1\n")
    project.ingest("results", tmp_path / "results.csv", day=YESTERDAY)
    use_project(tmp_path)
    fail_stage(monkeypatch, "bids", BidwrightError("No solution."))
    state = runs.run(YESTERDAY, return_state=True)
    with pytest.raises(FailedStepsError, match="bids FAILED: No solution") as failure:
        state.result()
    blocked = {outcome.step for outcome in failure.value.run.outcomes if outcome.is_blocked}
    assert blocked == {"gate", "handover", "evaluation"}
    assert get_states(failure.value.run)["report", YESTERDAY] == "done"
    _, states = read_task_graph(state.state_details.flow_run_id, 10)
    assert [states[f"{name} {YESTERDAY}"] for name in ("bids", "gate", "report")] == ["Failed", "NotReady", "Completed"]


def test_handover_does_not_wait_for_other_analyses(tmp_path, use_project, monkeypatch):
    project = create_live_project(tmp_path, day_count=1)
    (tmp_path / "results.csv").write_text("age,spend,results\nyoung,10,2\nold,12,1\n")
    project.ingest("results", tmp_path / "results.csv", day=YESTERDAY)
    use_project(tmp_path)
    compute_step = stages._compute_step

    def compute_results_after_handover(*arguments):
        if arguments[-1].stage == "results":
            wait_until(lambda: project.store.bucket.list_objects("current"))
        return compute_step(*arguments)

    monkeypatch.setattr(stages, "_compute_step", compute_results_after_handover)
    assert not runs.run(YESTERDAY).failures


def test_interrupted_flow_changes_no_live_bids(tmp_path, use_project, monkeypatch):
    project = create_live_project(tmp_path, day_count=1)
    project.run(YESTERDAY, ["bids"])
    use_project(tmp_path)
    compute_step, gate_started, interrupted = stages._compute_step, threading.Event(), threading.Event()
    connect_to_dask = stages._connect_to_dask

    def finish_gate_after_interrupt(settings, client, topic, step):
        if step.stage != "gate":
            return compute_step(settings, client, topic, step)
        gate_started.set()
        assert interrupted.wait(60)
        return execution.execute_step(settings, step, ThreadExecutor())

    def interrupt_wait(self, timeout=None):
        if threading.current_thread() is threading.main_thread() and gate_started.wait(60):
            raise SystemExit
        return wait(self, timeout)

    @contextmanager
    def connect_and_signal(settings):
        try:
            with connect_to_dask(settings) as connection:
                yield connection
        finally:
            interrupted.set()

    wait = PrefectConcurrentFuture.wait
    (tmp_path / "bidwright.toml").write_text(AUCTION_TOML)  # no sources, so the first wait is for the gate
    monkeypatch.setattr(stages, "_compute_step", finish_gate_after_interrupt)
    monkeypatch.setattr(stages, "_connect_to_dask", connect_and_signal)
    monkeypatch.setattr(PrefectConcurrentFuture, "wait", interrupt_wait)
    with pytest.raises(SystemExit):
        runs.run(YESTERDAY, ["handover"])
    assert project.store.find_manifest("gate", YESTERDAY)
    assert not project.store.bucket.list_objects("current")
    assert "failed" not in project.status()["state"].to_pylist()


def test_default_dask_client_replaces_dask_address(cluster, services, monkeypatch):
    cluster.scale(1)
    monkeypatch.setattr(stages, "FIRST_WORKER_TIMEOUT_SECONDS", 20)
    monkeypatch.setenv("BIDWRIGHT_DASK_ADDRESS", services.dask_address)
    with Client(cluster) as client:
        assert not runs.run(MONDAY, ["curves"]).failures
        assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())
