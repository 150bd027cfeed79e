import shutil
import threading
from concurrent.futures import CancelledError
from datetime import timedelta

import pytest
from distributed import Client, LocalCluster
from threadpoolctl import threadpool_info, threadpool_limits

from bidwright import BidwrightError, Project
from bidwright.analyses.simulator.market import Market
from bidwright.flows.stages import IN_PROCESS_CLUSTER_OPTIONS
from bidwright.tasks.core.executors import ThreadExecutor
from bidwright.tasks.core.outcomes import FailedStepsError, Outcome, Run
from bidwright.tasks.core.stage import StaleUpstreamError
from bidwright.tasks.curves.increments import DAY_CURVES
from bidwright.tasks.pipeline import local
from bidwright.tasks.pipeline.execution import GraphRun, execute_step
from bidwright.tasks.pipeline.graph import GRAPH, Step
from bidwright.tasks.pipeline.schedule import get_days_to_run
from tests.support.projects import AUCTION_TOML, MONDAY, create_project, write_logs
from tests.support.stores import (
    create_sourced_project,
    get_day,
    get_done_steps,
    get_heads,
    get_states,
    list_differences,
    read_tables,
    replace_compute,
)

SHORT_WINDOW = "[bids]\nwindow_days = 2\n"


def test_late_data_recomputes_its_day_and_its_windows(tmp_path):
    project = create_sourced_project(tmp_path / "late", day_count=5, extra_settings=SHORT_WINDOW)
    project.backfill(get_day(0), get_day(4), ["bids"])
    assert not get_done_steps(project.backfill(get_day(0), get_day(4), ["bids"]))

    market = Market(campaign_count=8, ads_per_campaign=4, auction_count=2500)
    write_logs(tmp_path / "late/logs", get_day(1), 1, market)
    rerun = project.backfill(get_day(0), get_day(4), ["bids"])
    windows = {("curves", get_day(offset)) for offset in (1, 2)}
    windows |= {("bids", get_day(offset)) for offset in (1, 2, 3, 4)}  # calibration reads more days than the curves
    assert get_done_steps(rerun) == {("ingest auctions", get_day(1)), *windows}
    assert [item.version for item in get_heads(project.settings.store, [DAY_CURVES]).values()] == [1, 2, 1, 1, 1]

    reference_project = create_sourced_project(tmp_path / "punctual", day_count=5, extra_settings=SHORT_WINDOW)
    write_logs(tmp_path / "punctual/logs", get_day(1), 1, market)
    reference_project.backfill(get_day(0), get_day(4), ["bids"])
    assert not list_differences(project.settings.store, read_tables(reference_project.settings.store))


@pytest.mark.parametrize(
    ("variable", "value", "stages"),
    [
        ("SCHEDULE__CRON", "0 4 * * *", set()),
        ("GATE__MAX_JUMP", "0.9", {"gate"}),
        ("BIDS__BETA", "0.9", {"bids", "gate"}),
        ("AUCTION__RESERVE", "0.03", {"curves", "bids", "gate"}),
    ],
)
def test_changed_setting_recomputes_stages_that_read_it(tmp_path, monkeypatch, variable, value, stages):
    create_sourced_project(tmp_path, day_count=1).run(MONDAY, ["gate"])
    monkeypatch.setenv(f"BIDWRIGHT_{variable}", value)
    assert get_done_steps(Project(tmp_path / "bidwright.toml").run(MONDAY, ["gate"])) == {
        (item, MONDAY) for item in stages
    }


def test_failed_stage_blocks_only_its_dependents(tmp_path, monkeypatch):
    project = create_sourced_project(tmp_path, day_count=1)
    replace_compute(monkeypatch, "gate", lambda context: 1 / 0)
    with pytest.raises(FailedStepsError, match="gate FAILED: ZeroDivisionError") as failure:
        project.run(MONDAY)
    states = {step: state for (step, _), state in get_states(failure.value.run).items()}
    expected = {"bids": "done", "gate": "failed", "handover": "failed", "results": "skipped", "report": "done"}
    assert states.items() >= expected.items()
    assert "handover" not in str(failure.value)


def test_run_without_input_raises_error(tmp_path):
    with pytest.raises(BidwrightError, match=r"Nothing was run\. There are no auctions"):
        create_project(tmp_path).run(MONDAY)


def test_error_summary_names_all_days_and_first_causes():
    run = Run([], [Outcome("bids", get_day(offset), "failed", f"Cause {offset}.") for offset in range(12)])
    first, *causes = run.error_summary.splitlines()
    assert all(str(get_day(offset)) in first for offset in range(12))
    assert len(causes) == 11
    assert "2 more causes" in causes[-1]


def test_get_days_to_run_includes_missed_days(tmp_path):
    project = create_sourced_project(tmp_path, day_count=5)

    def get_offsets_to_run(offset, limit=30):
        settings = create_project(tmp_path, f"{AUCTION_TOML}[schedule]\ncatch_up_days = {limit}\n").settings
        return [(item - MONDAY) // timedelta(1) for item in get_days_to_run(settings, get_day(offset))]

    assert get_offsets_to_run(4) == [4]
    project.run(get_day(0), ["curves"])
    assert get_offsets_to_run(3) == [1, 2, 3]
    project.run(get_day(0))
    project.run(get_day(1), ["curves"])
    (tmp_path / f"logs/{get_day(2)}.parquet").write_text("cut short")
    with pytest.raises(BidwrightError):
        project.run(get_day(2))
    assert get_offsets_to_run(5) == [1, 3, 4, 5]
    assert get_offsets_to_run(5, limit=2) == [3, 4, 5]
    assert get_offsets_to_run(5, limit=0) == [5]


def test_blas_thread_limit_spans_run(tmp_path, monkeypatch):
    project, thread_counts = create_sourced_project(tmp_path, day_count=1), []

    def get_thread_counts():
        return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

    execute = local.execute_step

    def execute_and_count(*arguments, **options):
        outcome = execute(*arguments, **options)
        thread_counts.append(get_thread_counts())
        return outcome

    monkeypatch.setattr(local, "execute_step", execute_and_count)
    with threadpool_limits(2):
        project.run(MONDAY, ["curves"])
        assert (thread_counts, 2 in get_thread_counts()) == ([{1}, {1}], True)


def test_stage_never_computes_its_upstream(tmp_path):
    project = create_project(tmp_path)
    project.ingest("auctions", *write_logs(tmp_path / "logs", day_count=1))
    for stage, upstream in (("curves", "day_curves"), ("bids", "curves"), ("gate", "bids"), ("handover", "bids")):
        with pytest.raises(StaleUpstreamError, match=f"upstream stage {upstream} "):
            execute_step(project.settings, Step(MONDAY, stage), ThreadExecutor())
    assert not get_heads(project.settings.store, [DAY_CURVES, "curves", "bids"])


def test_failed_day_replay_is_reported_by_curves(tmp_path, monkeypatch):
    project = create_sourced_project(tmp_path, day_count=1)
    replace_compute(monkeypatch, "day_curves", lambda context: 1 / 0)
    with pytest.raises(FailedStepsError, match=r"curves FAILED: .*day_curves failed .*ZeroDivisionError") as failure:
        project.run(MONDAY, ["bids"])
    assert [outcome.step for outcome in failure.value.run.stages] == ["curves", "bids"]


def test_ingest_during_run_recomputes_stale_steps(tmp_path, monkeypatch):
    project = create_project(tmp_path)
    first_log, second_log = write_logs(tmp_path / "logs", day_count=2)
    project.ingest("auctions", second_log)
    compute_curves = GRAPH["curves"].stage.compute

    def ingest_after_compute(context):
        output = compute_curves(context)
        project.ingest("auctions", first_log)
        return output

    replace_compute(monkeypatch, "curves", ingest_after_compute)
    run = project.run(get_day(1), ["bids"])
    assert [(outcome.step, outcome.state) for outcome in run.outcomes] == [("curves", "done"), ("bids", "done")]
    assert "on 2 day(s)" in run.outcomes[0].message


def test_report_alone_recomputes_curves_that_it_charts(tmp_path):
    project = create_sourced_project(tmp_path, day_count=1)
    project.run(MONDAY, ["bids"])
    for name in ("curves", DAY_CURVES):
        shutil.rmtree(tmp_path / "bidwright-store/manifests" / name)
    assert get_done_steps(project.run(MONDAY, ["report"])) == {("report", MONDAY)}


def test_days_overlap_on_cluster_and_each_is_replayed_once(tmp_path, monkeypatch):
    project = create_project(tmp_path)
    project.ingest("auctions", *write_logs(tmp_path / "logs", day_count=3))
    barrier, replayed_days = threading.Barrier(3, timeout=60), []
    compute_day_curves = GRAPH["day_curves"].stage.compute

    def compute_concurrently(context):
        replayed_days.append(context.day)
        barrier.wait()
        return compute_day_curves(context)

    replace_compute(monkeypatch, "day_curves", compute_concurrently)
    with LocalCluster(**IN_PROCESS_CLUSTER_OPTIONS) as cluster, Client(cluster, set_as_default=False) as client:
        project.backfill(get_day(0), get_day(2), ["curves"], client=client)
    assert sorted(replayed_days) == [get_day(0), get_day(1), get_day(2)]


def test_progress_counts_selected_steps(tmp_path):
    project, events = create_project(tmp_path), []
    run = GraphRun(project.settings, [get_day(0), get_day(1)], ["curves", "bids"], on_progress=events.append)
    run.run_graph(lambda run: [run.resolve_step(step) for step in run.graph])
    assert [(event.completed_count, event.total_count) for event in events] == [(1, 4), (2, 4), (3, 4), (4, 4)]


def test_interrupted_step_is_not_recorded_as_failed(tmp_path):
    project = create_project(tmp_path)
    project.ingest("auctions", *write_logs(tmp_path / "logs", day_count=1))
    run = GraphRun(project.settings, [MONDAY], ["curves"])

    def interrupt_run(run):
        raise KeyboardInterrupt

    def fail_after_interrupt(step):
        with pytest.raises(KeyboardInterrupt):
            run.run_graph(interrupt_run)
        raise ConnectionError("The cluster has been stopped.")

    with pytest.raises(CancelledError):
        run.run_step(Step(MONDAY, "curves"), fail_after_interrupt)
    assert "failed" not in project.status()["state"].to_pylist()
