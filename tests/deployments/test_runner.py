"""`serve_deployments` and its runner, on toy flows."""

import json
import os
import signal
import sqlite3
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path
from subprocess import Popen

import psutil
import pytest
from playwright.sync_api import expect

from bidwright.launcher import start_services
from tests.support.browser import get_artifacts_url, needs_chromium, open_page, sign_in, submit_run
from tests.support.proxy import start_proxy
from tests.support.scripts import get_descendants, get_live_processes, run_script, wait_until

slow = pytest.mark.slow

SERVE_SCRIPT = """
    from pathlib import Path
    with start_services(ui_port=0, home=Path("server"), workers=1) as services:
        from tests.support.toy_flows import serve_toy_flows
        serve_toy_flows(services)
"""


@dataclass
class ToyServer:
    script: Popen
    deployment_urls: dict
    client: object
    directory: Path
    password: str

    def get_deployment_id(self, name):
        return self.deployment_urls[name].rpartition("/")[2]

    def get_state(self, run_id):
        return self.client.read_flow_run(run_id).state

    def start_sleep_run(self, seconds=600, name="sleep"):
        """Return the run's id and its process, once the flow is running."""
        pid_file = self.directory / "flow.pid"
        pid_file.write_text("")
        parameters = {"seconds": seconds, "pid_file": str(pid_file)}
        run = self.client.create_flow_run_from_deployment(self.get_deployment_id(name), parameters=parameters)
        return run.id, psutil.Process(int(wait_until(pid_file.read_text)))

    def count_active_slots(self):
        return self.client.read_deployment(self.get_deployment_id("sleep")).global_concurrency_limit.active_slots


@contextmanager
def start_toy_server(directory, **environment):
    with run_script(directory, SERVE_SCRIPT, **environment) as script:
        line = script.stdout.readline()
        assert line, script.stderr.read()
        api_url, deployment_urls = json.loads(line)
        from prefect.client.orchestration import SyncPrefectClient

        password = environment.get("PREFECT_API_AUTH_STRING") or (directory / "server/password").read_text().strip()
        with SyncPrefectClient(api_url, auth_string=password, httpx_settings={"trust_env": False}) as client:
            yield ToyServer(script, deployment_urls, client, directory, password)


@pytest.fixture
def shared_server():
    with start_services(ui_port=0, workers=1) as services:
        yield {
            "PREFECT_API_URL": services.api_url,
            "PREFECT_API_AUTH_STRING": services.password_path.read_text().strip(),
        }


@slow
@needs_chromium
def test_ui_form_starts_run_and_shows_artifact(tmp_path):
    today = date.today()  # noqa: DTZ011
    days = {"first_day": today - timedelta(70), "last_day": today + timedelta(35), "day": today}
    other_fields = {"goal": "per_ad", "only": ["curves", "report"], "note": "Hi", "force": True, "files": ["a", "b"]}
    with start_toy_server(tmp_path) as server, open_page() as page:
        sign_in(page, server.deployment_urls["form"], server.password)
        run_id = submit_run(page, server.deployment_urls["form"], **days, **other_fields)
        wait_until(lambda: server.get_state(run_id).is_final())
        run = server.client.read_flow_run(run_id)
        assert run.state.is_completed(), run.state.message
        assert run.parameters.items() >= (other_fields | {name: str(day) for name, day in days.items()}).items()
        page.goto(get_artifacts_url(server.deployment_urls["form"].partition("/deployments")[0], run_id))
        page.get_by_role("tabpanel").get_by_role("link", name="headline").click()
        expect(page.get_by_role("cell", name=str(days["first_day"]))).to_be_visible()


@slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_cancels_runs_and_keeps_schedules_active(tmp_path, shared_server, signal_number):
    with start_toy_server(tmp_path, **shared_server) as server:
        run_ids = [server.start_sleep_run(name=name)[0] for name in ("sleep", "cron")]
        assert server.count_active_slots() == 1
        process_tree = get_descendants(server.script)
        os.killpg(server.script.pid, signal_number)
        assert server.script.communicate() == ("", "")
        assert server.script.returncode == 0
        assert not get_live_processes(process_tree)
        assert [server.get_state(run_id).name for run_id in run_ids] == ["Cancelled", "Cancelled"]
        assert server.count_active_slots() == 0
        cron = server.client.read_deployment(server.get_deployment_id("cron"))
        assert not cron.paused
        assert cron.schedules[0].active


@slow
def test_runner_polls_rarely_when_idle_and_survives_server_errors(tmp_path, shared_server):
    with (
        start_proxy(shared_server["PREFECT_API_URL"]) as proxy,
        start_toy_server(tmp_path, **shared_server | {"PREFECT_API_URL": proxy.url}) as server,
    ):
        time.sleep(3)
        proxy.request_count = 0
        time.sleep(20)
        assert proxy.request_count <= 3

        # A run that starts just after an idle poll does not wait for the next one.
        proxy.request_count = 0
        wait_until(lambda: proxy.request_count)
        run = server.client.create_flow_run_from_deployment(server.get_deployment_id("cron"))
        wait_until(lambda: not server.get_state(run.id).is_scheduled(), timeout_seconds=5)

        run_id, _ = server.start_sleep_run(5)  # it ends during the outage
        for proxy.error_status in (500, 504):
            time.sleep(6)
        proxy.error_status = None
        wait_until(lambda: server.get_state(run_id).is_final())
        assert server.get_state(run_id).is_completed()
        server.start_sleep_run()
        assert server.script.poll() is None


@slow
def test_sigterm_finalizes_run_that_is_starting(tmp_path, shared_server):
    with start_toy_server(tmp_path, **shared_server) as server:
        run = server.client.create_flow_run_from_deployment(
            server.get_deployment_id("sleep"), parameters={"seconds": 600}
        )
        wait_until(lambda: not server.get_state(run.id).is_scheduled())
        server.script.terminate()
        assert server.script.wait(20) == 0
        assert server.get_state(run.id).is_final()
        assert server.count_active_slots() == 0


@slow
def test_killed_flow_and_killed_launcher_leave_crashed_runs(tmp_path):
    with start_toy_server(tmp_path) as server:
        first_run_id, process = server.start_sleep_run()
        process.kill()
        wait_until(lambda: server.get_state(first_run_id).is_crashed())
        second_run_id, _ = server.start_sleep_run()
        process_tree = get_descendants(server.script)
        server.script.kill()
        wait_until(lambda: not get_live_processes(process_tree), timeout_seconds=5)
    with start_toy_server(tmp_path) as server:
        assert server.get_state(second_run_id).is_crashed()
        assert server.count_active_slots() == 0
        assert len(server.client.read_automations()) == 1


@slow
def test_heartbeat_automation_crashes_only_runs_without_heartbeats(tmp_path, shared_server):
    with start_toy_server(tmp_path, **shared_server) as server:
        killed_run_id, _ = server.start_sleep_run()
        # Simulate a power failure: no process survives to report the crash.
        process_tree = [psutil.Process(server.script.pid), *get_descendants(server.script)]
        for send_signal in (psutil.Process.suspend, psutil.Process.kill):
            for process in process_tree:
                send_signal(process)
    with start_toy_server(tmp_path, TOY_CRON="* * * * *", **shared_server) as server:
        long_run_id, _ = server.start_sleep_run(130, name="cron")
        wait_until(lambda: server.get_state(killed_run_id).is_crashed(), timeout_seconds=150)
        assert server.count_active_slots() == 0
        wait_until(lambda: server.get_state(long_run_id).is_final(), timeout_seconds=150)
        assert server.get_state(long_run_id).is_completed()
        scheduled_runs = [
            run for run in server.client.read_flow_runs() if run.auto_scheduled and run.state.is_completed()
        ]
        assert scheduled_runs
        assert not any(run.state.is_crashed() for run in server.client.read_flow_runs() if run.id != killed_run_id)


@slow
def test_sigint_during_dask_task_finalizes_every_run(tmp_path):
    with start_toy_server(tmp_path) as server:
        server.start_sleep_run(name="dask")
        process_tree = get_descendants(server.script)
        os.killpg(server.script.pid, signal.SIGINT)
        assert server.script.communicate(timeout=20) == ("", "")
        assert not get_live_processes(process_tree)
    with closing(sqlite3.connect(tmp_path / "server/prefect.db")) as database:
        flow_states, task_states = (
            {state for (state,) in database.execute(f"select state_type from {table}")}
            for table in ("flow_run", "task_run")
        )
    assert flow_states - {"SCHEDULED"} in ({"CANCELLED"}, {"CRASHED"})
    # The task fails if its thread sees the Dask client close before the flow's process exits.
    assert task_states <= {"CANCELLED", "CRASHED", "FAILED"}
