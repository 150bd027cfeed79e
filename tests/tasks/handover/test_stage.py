"""Publication, release and rollback of the live bids."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from pyarrow import csv

from bidwright import BidwrightError
from bidwright.storage.errors import UnavailableError
from bidwright.storage.store.bucket import Bucket
from bidwright.tasks.handover import stage
from bidwright.tasks.handover.history import FILE_COLUMNS, HISTORY_DAY, LIVE_BIDS_KEY, PublicationHistory
from bidwright.tasks.handover.stage import publish_plan
from tests.support.projects import AUCTION_TOML, create_project, run_command
from tests.support.stores import SOURCES, YESTERDAY, create_live_project, create_sourced_project, get_day, get_states


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project with plans from three days. Today is the day of the last."""
    monkeypatch.setattr(stage, "get_today", lambda settings: get_day(2))
    project = create_sourced_project(tmp_path)
    project.backfill(get_day(0), get_day(2), ["gate"])
    return project


def read_live_file(project):
    return project.store.bucket.get_object(LIVE_BIDS_KEY).to_pybytes()


def run_handover(project, offset, today_offset=None):
    """Run the hand-over of a day, by default on the morning after it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage, "get_today", lambda settings: get_day(today_offset or offset + 1))
        return get_states(project.run(get_day(offset), ["handover"]))["handover", get_day(offset)]


def get_handover_state(project, offset):
    rows = project.status(get_day(offset), get_day(offset)).to_pylist()
    return next(row["state"] for row in rows if row["stage"] == "handover")


def test_live_file_has_all_bids_and_valid_on(project):
    assert not project.store.bucket.list_objects("current")
    assert [run_handover(project, 0), run_handover(project, 0)] == ["done", "unchanged"]
    rows = csv.read_csv(io.BytesIO(read_live_file(project))).to_pylist()
    assert rows == project.table("bids", get_day(0)).select(FILE_COLUMNS).to_pylist()
    assert {row["valid_on"] for row in rows} == {get_day(1)}


def test_publish_rejects_past_or_superseded_plan(project, monkeypatch):
    run_handover(project, 2)
    original_file = read_live_file(project)
    assert run_handover(project, 1) == "skipped"
    with pytest.raises(BidwrightError, match="A later plan"):
        project.release(get_day(1))
    monkeypatch.setattr(stage, "get_today", lambda settings: get_day(4))
    with pytest.raises(BidwrightError, match="is past"):
        project.release(get_day(2))
    with pytest.raises(BidwrightError, match="There is no plan"):
        project.release(get_day(5))
    assert read_live_file(project) == original_file


def test_held_plan_fails_run_until_released(project, tmp_path):
    run_handover(project, 0)
    original_file = read_live_file(project)
    strict_project = create_project(tmp_path, f"{AUCTION_TOML}{SOURCES}[gate]\nmax_jump = 1e-9\n")
    with pytest.raises(BidwrightError, match=f"held.*release --day {get_day(1)}"):
        run_handover(strict_project, 1)
    assert (read_live_file(project), get_handover_state(strict_project, 1)) == (original_file, "held")
    strict_project.release(get_day(1))
    assert read_live_file(project) != original_file
    assert (run_handover(strict_project, 1), get_handover_state(strict_project, 1)) == ("unchanged", "live")
    run_handover(project, 2)
    assert get_handover_state(strict_project, 1) == "done"


def test_rollback_skips_rerun_with_equal_bids(project, tmp_path):
    run_handover(project, 0)
    original_file = read_live_file(project)
    run_handover(project, 1)
    perturbed_project = create_project(tmp_path, f"{AUCTION_TOML}{SOURCES}[bids]\nbeta = {1 - 1e-12}\n")
    assert run_handover(perturbed_project, 1) == "done"
    project.rollback()
    assert read_live_file(project) == original_file


def test_rollback_persists_across_reruns_and_prune_until_next_plan(project):
    run_handover(project, 0)
    first_file = read_live_file(project)
    run_handover(project, 1)
    second_file = read_live_file(project)
    project.prune()
    project.rollback()
    assert run_handover(project, 1) == "skipped"
    assert (read_live_file(project), get_handover_state(project, 1)) == (first_file, "rolled back")
    with pytest.raises(BidwrightError, match="No earlier plan"):
        project.rollback()
    project.release(get_day(1))
    assert read_live_file(project) == second_file
    project.rollback()
    assert run_handover(project, 2) == "done"


def test_rollback_restores_earlier_plan_of_same_day(project, tmp_path):
    run_handover(project, 0)
    first_file = read_live_file(project)
    low_beta_project = create_project(tmp_path, f"{AUCTION_TOML}{SOURCES}[bids]\nbeta = 0.9\n")
    low_beta_project.backfill(get_day(0), get_day(0), ["bids"])
    assert (read_live_file(project), get_handover_state(low_beta_project, 0)) == (first_file, "stale")
    assert run_handover(low_beta_project, 0) == "done"
    project.prune()
    project.rollback()
    assert run_handover(low_beta_project, 0) == "skipped"
    assert (read_live_file(project), get_handover_state(low_beta_project, 0)) == (first_file, "live")


def test_retry_of_interrupted_rollback_reverts_only_one_plan(project, monkeypatch):
    files = [run_handover(project, offset) and read_live_file(project) for offset in range(3)]
    with monkeypatch.context() as patch, pytest.raises(UnavailableError):  # noqa: PT012
        patch.setattr(Bucket, "put_object", lambda *_, **__: Bucket("/dev/null/store").get_object("key"))
        project.rollback()
    assert get_handover_state(project, 1) == "failed"
    project.rollback()
    assert read_live_file(project) == files[1]


def test_concurrent_publications_leave_latest_plan_live(project):
    plans = [project.store.get_head("bids", get_day(offset)) for offset in (1, 2)] * 4
    with ThreadPoolExecutor(len(plans)) as pool:
        list(pool.map(lambda plan: publish_plan(project.settings, plan, []), plans))
    assert set(csv.read_csv(io.BytesIO(read_live_file(project)))["valid_on"].to_pylist()) == {get_day(3)}


def test_history_uses_format_1_metadata_keys(project):
    run_handover(project, 0)
    run_handover(project, 1)
    project.rollback()
    plan = {"day": str(get_day(0)), "fingerprint": project.store.get_head("bids", get_day(0)).fingerprint}
    expected = {"action": "rollback", "plans": [plan], "rolled_back": [str(get_day(1))]}
    assert project.store.get_head("handover", HISTORY_DAY).metadata == expected


def test_release_rollback_prune_and_status_commands(tmp_path):
    project = create_live_project(tmp_path, day_count=1)
    project.run(YESTERDAY, ["bids"])
    assert "holds the plan" in run_command(tmp_path, "release", "--day", YESTERDAY).stderr
    assert "No earlier plan" in run_command(tmp_path, "rollback", check=False).stderr
    assert "Deleted 0 objects" in run_command(tmp_path, "prune").stderr
    headings, row = map(str.split, run_command(tmp_path, "status").stdout.splitlines())
    status = dict(zip(headings, row, strict=True))
    expected = {"day": str(YESTERDAY), "bids": "done", "gate": "missing", "handover": "live"}
    assert status.items() >= expected.items()
    assert "study" not in status


def test_future_plan_is_never_published(project, monkeypatch):
    monkeypatch.setattr(stage, "get_today", lambda settings: get_day(1))
    with pytest.raises(BidwrightError, match="after today"):
        run_handover(project, 2, today_offset=1)
    with pytest.raises(BidwrightError, match="after today"):
        project.release(get_day(2))
    assert not project.store.bucket.list_objects("current")


@pytest.mark.parametrize(
    ("recover", "offset"),
    [
        (lambda project: run_handover(project, 1, today_offset=1), 1),
        (lambda project: run_handover(project, 0), 0),
        (lambda project: project.release(get_day(1)), 1),
        (lambda project: project.rollback(), 0),
    ],
)
def test_live_plan_from_future_blocks_nothing(project, monkeypatch, recover, offset):
    run_handover(project, 0)
    run_handover(project, 2)
    monkeypatch.setattr(stage, "get_today", lambda settings: get_day(1))
    recover(project)
    assert set(csv.read_csv(io.BytesIO(read_live_file(project)))["valid_on"].to_pylist()) == {get_day(offset + 1)}
    history = PublicationHistory.from_store(project.store)
    assert get_day(2) not in [*history.rolled_back_days, *(plan.day for plan in history.plans)]
