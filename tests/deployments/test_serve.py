"""`bidwright serve` and `bidwright demo`, as a user runs them."""

import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
from playwright.sync_api import expect
from prefect.client.orchestration import SyncPrefectClient

from bidwright.tasks.pipeline.graph import ON_DEMAND_STAGES, SELECTABLE_STAGES
from tests.support.browser import get_artifacts_url, needs_chromium, open_page, sign_in, submit_run
from tests.support.projects import COMMAND, run_command
from tests.support.scripts import get_descendants, get_listening_addresses, get_live_processes, wait_until
from tests.support.servers import find_free_ports
from tests.support.stores import YESTERDAY, create_live_project


@dataclass
class ServeProcess:
    process: subprocess.Popen
    lines: list
    urls: dict
    client: SyncPrefectClient
    password: str

    def get_deployment_id(self, name):
        return self.urls[name].rpartition("/")[2]

    def start_run(self, name, **parameters):
        return self.client.create_flow_run_from_deployment(self.get_deployment_id(name), parameters=parameters).id

    def get_state(self, run_id):
        return self.client.read_flow_run(run_id).state

    def wait_for_completion(self, run_id):
        wait_until(lambda: self.get_state(run_id).is_final(), timeout_seconds=240)
        assert self.get_state(run_id).is_completed(), self.get_state(run_id).message


@contextmanager
def start_serve_command(directory, *arguments):
    with (
        (directory / "messages.log").open("w") as messages,
        subprocess.Popen(
            [COMMAND, *arguments, "--port", "0"],
            cwd=directory,
            stdout=subprocess.PIPE,
            stderr=messages,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        try:
            lines = []
            while not (lines and re.match(r"report +http", lines[-1])):
                lines.append(process.stdout.readline())
                assert lines[-1], (directory / "messages.log").read_text()
            urls = dict(re.findall(r"^([\w -]+?) +(http://\S+)$", "".join(lines), re.MULTILINE))
            password = next(directory.rglob("bidwright-server/password")).read_text().strip()
            api_url = f"{urls['Prefect UI']}/api"
            with SyncPrefectClient(api_url, auth_string=password, httpx_settings={"trust_env": False}) as client:
                yield ServeProcess(process, lines, urls, client, password)
        finally:
            process.kill()


@pytest.fixture(scope="module")
def nightly_server(tmp_path_factory, _isolated_environment):
    """A server whose schedule has fired once. Cron's sixth field is seconds."""
    directory = tmp_path_factory.mktemp("server")
    project = create_live_project(directory, day_count=4, extra_settings='[schedule]\ncron = "* * * * * */10"\n')
    with start_serve_command(directory, "serve") as server:
        started_runs = wait_until(
            lambda: [run for run in server.client.read_flow_runs() if not run.state.is_scheduled()]
        )
        (schedule,) = server.client.read_deployment_schedules(server.get_deployment_id("nightly"))
        server.client.update_deployment_schedule(server.get_deployment_id("nightly"), schedule.id, active=False)
        yield directory, project, server, started_runs[0]


def test_scheduled_run_hands_over_bids(nightly_server):
    directory, _, server, scheduled_run = nightly_server
    assert scheduled_run.auto_scheduled
    server.wait_for_completion(scheduled_run.id)
    assert f"{YESTERDAY + timedelta(1)}\n" in (directory / "bidwright-store/current/bids.csv").read_text()
    assert server.urls.keys() >= {"nightly", "backfill", "ingest", "what-if", *SELECTABLE_STAGES}


@needs_chromium
def test_backfill_form_starts_run_and_shows_artifacts(nightly_server):
    _, project, server, _ = nightly_server
    first_day, last_day = YESTERDAY - timedelta(2), YESTERDAY - timedelta(1)
    expect.set_options(timeout=30_000)
    with open_page() as page:
        sign_in(page, server.urls["Prefect UI"], server.password)
        run_id = submit_run(page, server.urls["backfill"], first_day=first_day, last_day=last_day, only=["bids"])
        server.wait_for_completion(run_id)
        page.goto(get_artifacts_url(server.urls["Prefect UI"], run_id))
        expect(page.get_by_text("Completed").first).to_be_visible()
        page.get_by_role("tabpanel").get_by_role("link", name="markdown bids").click()
        expect(page.get_by_role("heading", name=f"run for {last_day}")).to_be_visible()
        expect(page.locator("img[src^='data:image/svg']").first).to_have_js_property("naturalWidth", 864)
        page.go_back()
        page.get_by_role("tabpanel").get_by_role("link", name="markdown run").click()
        expect(page.get_by_role("cell", name=f"bidwright show bids --day {last_day}")).to_be_visible()
    assert {first_day, last_day} <= set(project.store.list_nonempty_days("bids"))


def test_client_environment_file_connects_second_terminal(nightly_server):
    directory, _, server, _ = nightly_server
    program = (
        "import os, distributed, prefect;"
        "print(distributed.Client(os.environ['BIDWRIGHT_DASK_ADDRESS']).submit(abs, -7).result());"
        "print(prefect.get_client(sync_client=True).read_deployment_by_name('nightly/nightly').id)"
    )
    command = ["sh", "-c", '. bidwright-server/client.env && "$0" -c "$1"', sys.executable, program]
    assert subprocess.check_output(command, cwd=directory, text=True).split() == [
        "7",
        server.get_deployment_id("nightly"),
    ]


def test_serve_keeps_credentials_in_private_files_only(nightly_server):
    directory, _, server, scheduled_run = nightly_server
    server.wait_for_completion(scheduled_run.id)
    secret = server.password.partition(":")[2]
    pattern = re.compile(f"{secret}|BEGIN PRIVATE KEY".encode())
    paths = [path for path in directory.rglob("*") if path.is_file() and "ui" not in path.parts]
    modes = {path.name: path.stat().st_mode & 0o777 for path in paths if pattern.search(path.read_bytes())}
    assert modes == {"password": 0o600, "client.env": 0o600, "dask.pem": 0o600}
    command_lines = [process.cmdline() for process in get_live_processes(get_descendants(server.process))]
    assert secret not in repr([server.lines, command_lines])
    assert f"cat {directory}/bidwright-server/password" in (directory / "messages.log").read_text()


def test_sigint_during_run_stops_processes_and_cancels_run(nightly_server):
    directory, _, server, _ = nightly_server
    run_id = server.start_run("backfill", first_day=str(YESTERDAY - timedelta(3000)), last_day=str(YESTERDAY))
    wait_until(lambda: server.get_state(run_id).is_running())
    process_tree = get_descendants(server.process)
    assert {address.ip for address in get_listening_addresses(get_live_processes(process_tree))} == {"127.0.0.1"}
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.process.wait() == 0
    assert not get_live_processes(process_tree)
    assert "Traceback" not in (directory / "messages.log").read_text()
    with closing(sqlite3.connect(directory / "bidwright-server/prefect.db")) as database:
        states = dict(database.execute("select id, state_type from flow_run"))
    assert states[str(run_id)] == "CANCELLED"
    assert not {"PENDING", "RUNNING", "CANCELLING"} & set(states.values())


@pytest.mark.slow
def test_serve_exits_with_error_when_scheduler_dies(tmp_path):
    with start_serve_command(tmp_path, "serve") as server:
        process_tree = get_descendants(server.process)
        port = int(re.search(r"Dask scheduler +tls://.*:(\d+)", "".join(server.lines))[1])
        (scheduler,) = (
            process for process in process_tree if ("127.0.0.1", port) in get_listening_addresses([process])
        )
        scheduler.kill()
        assert server.process.wait(60) == 1
    assert not get_live_processes(process_tree)
    messages = (tmp_path / "messages.log").read_text()
    assert "Error: The local Dask cluster has stopped" in messages
    assert "Traceback" not in messages


@pytest.fixture
def production_environment(monkeypatch, tmp_path):
    """Configure a store, a server and a cluster that the demo must ignore. Their port is closed."""
    (port,) = find_free_ports(1)
    monkeypatch.setenv("BIDWRIGHT_STORE", str(tmp_path / "real"))
    monkeypatch.setenv("BIDWRIGHT_DASK_ADDRESS", f"tcp://127.0.0.1:{port}")
    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{port}/api")
    yield
    assert not (tmp_path / "real").exists()


@pytest.mark.slow
def test_demo_runs_every_stage_and_serves_every_deployment(tmp_path, production_environment):
    with start_serve_command(tmp_path, "demo", "--serve") as server:
        lines = dict(line.split(": ", 1) for line in server.lines if ": " in line)
        assert list(lines) == [stage for stage in SELECTABLE_STAGES if stage not in ON_DEMAND_STAGES]
        assert "skipped" not in (tmp_path / "messages.log").read_text()
        server.wait_for_completion(server.start_run("ingest", kind="goals", files=["inputs/goals.csv"]))
        for name in ("nightly", "what-if", *SELECTABLE_STAGES):
            server.wait_for_completion(server.start_run(name, day=str(YESTERDAY)))
        keys = {artifact.key for artifact in server.client.read_artifacts()}
        assert keys >= {"run", "what-if", *SELECTABLE_STAGES} - {"curves", "handover", "report"}
        server.process.terminate()
        assert server.process.wait() == 0


@pytest.mark.slow
def test_demo_succeeds_without_pretrained_models(tmp_path, production_environment, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "no-models"))
    lines = dict(line.split(": ", 1) for line in run_command(tmp_path, "demo").stdout.splitlines())
    assert list(lines) == [stage for stage in SELECTABLE_STAGES if stage not in ON_DEMAND_STAGES]
    assert "a pretrained model is unavailable" in lines["creatives"]
    assert "holds the plan" in lines["handover"]
    assert "<html" in Path(lines["report"]).read_text()
