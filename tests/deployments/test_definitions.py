import asyncio
import os
import subprocess
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import pytest
import yaml
from prefect import get_client
from prefect.flows import load_flow_from_entrypoint
from prefect.server.schemas.schedules import CronSchedule

from bidwright.deployments import definitions
from bidwright.launcher import start_services
from bidwright.storage.errors import InvalidSettingsError
from bidwright.storage.settings import Settings
from bidwright.tasks.pipeline.schedule import get_last_complete_day
from tests.support.projects import MONDAY
from tests.support.scripts import wait_until
from tests.support.servers import BIN_DIRECTORY, start_process
from tests.support.stores import create_sourced_project

WORK_POOL_FILE = Path(definitions.__file__).with_name("prefect.yaml")


def test_deployment_forms_have_help_date_pickers_and_dropdowns():
    deployments = {deployment.name: deployment for deployment in definitions.build_deployments(Settings())}
    forms = {
        name: load_flow_from_entrypoint(deployment.entrypoint).parameters.properties
        for name, deployment in deployments.items()
    }
    for name, deployment in deployments.items():
        assert not deployment.description.startswith(" ")
        assert all(field["description"] for field in forms[name].values())
    backfill = forms["backfill"]
    assert backfill["first_day"]["format"] == "date"
    assert {"bids", "report"} <= set(backfill["only"]["items"]["enum"])
    assert "handover" not in backfill["only"]["items"]["enum"]
    assert "auctions" in forms["ingest"]["kind"]["enum"]
    pool_deployments = yaml.safe_load(WORK_POOL_FILE.read_text())["deployments"]
    assert {deployment["entrypoint"] for deployment in pool_deployments} == {
        deployment.entrypoint for deployment in deployments.values()
    }


@pytest.mark.parametrize("cron", ["daily", "61 3 * * *", "0 3 * *", ""])
def test_build_deployments_rejects_invalid_cron(cron):
    with pytest.raises(InvalidSettingsError, match=r"schedule\.cron: .* is not a cron expression"):
        definitions.build_deployments(Settings(schedule={"cron": cron}))


@pytest.mark.parametrize("cron", ["0 0 * * *", "30 1 * * *", "30 2 * * *", "0 3 * * *"])
@pytest.mark.parametrize("timezone", ["America/New_York", "Europe/Paris", "America/Santiago", "Pacific/Auckland"])
def test_nightly_schedule_covers_each_day_of_year_once(timezone, cron):
    settings = Settings(timezone=timezone, schedule={"cron": cron})
    schedule = CronSchedule(**definitions.build_nightly_schedule(settings).model_dump())
    start_times = asyncio.run(schedule.get_dates(365, datetime(2026, 1, 1, tzinfo=UTC)))
    days = [get_last_complete_day(settings, start) for start in start_times]
    assert days[0] in (date(2025, 12, 31), date(2026, 1, 1))
    assert days == [days[0] + timedelta(offset) for offset in range(365)]


@pytest.mark.slow
def test_work_pool_runs_backfill(tmp_path, monkeypatch):
    project = create_sourced_project(tmp_path / "project", day_count=1)
    (tmp_path / "worker").mkdir()
    with start_services(ui_port=0, workers=1), get_client(sync_client=True) as client:
        monkeypatch.delenv("BIDWRIGHT_DASK_ADDRESS")
        environment = os.environ | {"BIDWRIGHT_CONFIG": str(tmp_path / "project/bidwright.toml")}
        for command in (
            ["work-pool", "create", "bidwright", "--type", "process"],
            ["deploy", "--all", "--prefect-file", WORK_POOL_FILE],
        ):
            subprocess.run(
                [BIN_DIRECTORY / "prefect", "--no-prompt", *command], cwd=tmp_path, env=environment, check=True
            )
        parameters = {"first_day": str(MONDAY), "last_day": str(MONDAY), "only": ["bids"]}
        deployment = client.read_deployment_by_name("backfill/backfill")
        run = client.create_flow_run_from_deployment(deployment.id, parameters=parameters)
        with start_process(tmp_path / "worker", BIN_DIRECTORY / "prefect", "worker", "start", "--pool", "bidwright"):
            wait_until(lambda: client.read_flow_run(run.id).state.is_final(), timeout_seconds=240)
        assert client.read_flow_run(run.id).state.is_completed(), (tmp_path / "worker/servers.log").read_text()
    assert project.store.list_nonempty_days("bids") == [MONDAY]
