import pytest

from bidwright import BidwrightError
from tests.support.projects import AUCTION_TOML, create_project
from tests.support.stores import (
    SOURCES,
    YESTERDAY,
    create_live_project,
    create_sourced_project,
    get_day,
    replace_compute,
)


def get_states(project, stage, *days):
    return [row["state"] for row in project.status(*days).to_pylist() if row["stage"] == stage]


def test_status_shows_done_stale_failed_and_missing(tmp_path):
    project = create_sourced_project(tmp_path, day_count=4)
    project.backfill(get_day(0), get_day(1), ["bids"])
    (tmp_path / f"logs/{get_day(3)}.parquet").write_text("cut short")
    with pytest.raises(BidwrightError):
        project.run(get_day(3), ["bids"])
    (tmp_path / "goals.csv").write_text("campaign_id,beta\ncampaign-00001,0.8\n")
    project.ingest("goals", tmp_path / "goals.csv", day=get_day(1))

    assert get_states(project, "auctions") == ["done", "done", "done", "failed"]
    assert get_states(project, "curves") == ["done", "done", "missing", "blocked"]
    assert get_states(project, "bids") == ["done", "stale", "missing", "blocked"]
    assert set(get_states(project, "results") + get_states(project, "study")) == {"none"}
    assert get_states(project, "auctions", get_day(9)) == ["missing"]


def test_dependents_are_blocked_until_failure_is_fixed(tmp_path, monkeypatch):
    project = create_live_project(tmp_path, day_count=1)
    with monkeypatch.context() as patch:
        replace_compute(patch, "bids", lambda context: 1 / 0)
        with pytest.raises(BidwrightError) as failure:
            project.run(YESTERDAY)
    run_messages = {item.step: item.message for item in failure.value.run.outcomes if item.is_blocked}
    status_details = {row["stage"]: row["detail"] for row in project.status().to_pylist() if row["state"] == "blocked"}
    assert (
        status_details
        == run_messages
        == dict.fromkeys(("evaluation", "gate", "handover"), "It needs bids, which failed.")
    )
    project.run(YESTERDAY, ["bids"])
    assert get_states(project, "gate") == ["missing"]


def test_invalid_goals_block_their_day_and_later_days(tmp_path):
    project = create_sourced_project(tmp_path, extra_settings='goals = "goals-{day}.csv"')
    (tmp_path / f"goals-{get_day(1)}.csv").write_text("campaign_id,beta\nc,much\n")
    with pytest.raises(BidwrightError):
        project.backfill(get_day(0), get_day(2), ["bids"])
    assert get_states(project, "curves") == ["done"] * 3
    assert get_states(project, "bids") == ["done", "blocked", "blocked"]
    assert get_states(project, "handover") == ["none"] * 3


def test_invalid_settings_show_as_failed_until_fixed(tmp_path):
    create_sourced_project(tmp_path, day_count=1)
    project_without_slots = create_project(tmp_path, SOURCES)
    with pytest.raises(BidwrightError, match="slots"):
        project_without_slots.run(get_day(0), ["curves"])
    assert [get_states(project_without_slots, stage) for stage in ("curves", "bids")] == [["failed"], ["blocked"]]
    assert get_states(create_project(tmp_path, AUCTION_TOML + SOURCES), "curves") == ["missing"]


def test_status_of_empty_store_and_undated_input(tmp_path):
    project = create_project(tmp_path)
    assert not len(project.status())
    (tmp_path / "goals.csv").write_text("campaign_id,beta\nc,0.8\n")
    project.ingest("goals", tmp_path / "goals.csv")
    assert get_states(project, "goals") == ["done"]
