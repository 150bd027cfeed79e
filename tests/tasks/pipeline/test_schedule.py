import pytest

from bidwright import BidwrightError
from bidwright.tasks.pipeline.schedule import get_days_to_run, record_attempted_days
from tests.support.clock import set_modified_day, set_today
from tests.support.projects import MONDAY, create_project
from tests.support.stores import get_day


def test_future_run_and_backfill_are_rejected(tmp_path, monkeypatch):
    set_today(monkeypatch, MONDAY)
    project = create_project(tmp_path)
    with pytest.raises(BidwrightError, match=f"{get_day(1)} is in the future: today is {MONDAY}"):
        project.run(get_day(1))
    with pytest.raises(BidwrightError, match=f"{get_day(3)} is in the future"):
        project.backfill(get_day(-3), get_day(3))
    assert project.store.bucket.is_absent


def test_catch_up_includes_days_attempted_before_they_ended(tmp_path):
    project = create_project(tmp_path)
    record_attempted_days(project.store, [get_day(offset) for offset in range(4)])
    set_modified_day(tmp_path, get_day(2))
    assert get_days_to_run(project.settings, get_day(5)) == [get_day(offset) for offset in (2, 3, 4, 5)]
    record_attempted_days(project.store, [get_day(2), get_day(3)])
    assert get_days_to_run(project.settings, get_day(5)) == [get_day(4), get_day(5)]
