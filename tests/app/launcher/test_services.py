import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil
import pytest
from distributed import Client, LocalCluster

from bidwright.launcher import start_services
from bidwright.storage.errors import UnavailableError
from tests.support.scripts import get_descendants, get_listening_addresses, get_live_processes, run_script, wait_until
from tests.support.servers import check_certificate_required

slow = pytest.mark.slow


@contextmanager
def reserve_closed_port():
    """Yield a port that is bound but not listening, so that connections to it fail."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket.getsockname()[1]


def test_launcher_import_loads_neither_prefect_nor_dask():
    program = "import sys, bidwright.launcher; assert not {'prefect', 'dask', 'distributed'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@slow
def test_start_services_prints_nothing_and_restores_environment(tmp_path):
    source = """
        import os
        initial_environment = dict(os.environ)
        for _ in range(2):
            with start_services(workers=1):
                from prefect import flow, get_client
                from tests.support.scripts import wait_until
                from tests.support.toy_flows import sum_flow
                print(sum_flow(5))
                assert flow(lambda: 1 / 0)(return_state=True).is_failed()
                with get_client(sync_client=True) as client:
                    assert len(client.read_flow_runs()) == 2
                    wait_until(lambda: "Fanning out" in [log.message for log in client.read_logs()])
                    assert client.read_task_runs()
        from prefect.settings import get_current_settings
        assert get_current_settings().api.url is None
        assert dict(os.environ) == initial_environment
    """
    with reserve_closed_port() as port:
        proxies = dict.fromkeys(["HTTP_PROXY", "http_proxy", "ALL_PROXY"], f"http://127.0.0.1:{port}")
        with run_script(tmp_path, source, PREFECT_API_AUTH_STRING="me:secret", **proxies) as script:
            assert script.communicate() == ("10\n10\n", "")
    assert not (tmp_path / "user/.prefect").exists()
    assert not list((tmp_path / "tmp").iterdir())


def test_local_services_bind_loopback_replace_dead_worker_and_detect_dead_scheduler(monkeypatch):
    monkeypatch.setenv("PREFECT_SERVER_API_AUTH_STRING", "me:secret")
    existing_processes = set(get_descendants(psutil.Process()))
    with start_services(workers=2) as services, Client(services.dask_address, set_as_default=False) as dask_client:
        assert (services.ui_url, services.dashboard_url) == (None, None)
        process_tree = set(get_descendants(psutil.Process())) - existing_processes
        assert {address.ip for address in get_listening_addresses(process_tree)} == {"127.0.0.1"}

        count_url = f"{services.api_url}/flows/count"
        assert "CSRF" in httpx.post(count_url, auth=("me", "secret"), trust_env=False).text
        assert httpx.get(f"{services.api_url}/hello", trust_env=False).status_code == 401
        for headers in ({"Origin": "http://localhost:1"}, {"Host": "elsewhere.invalid"}):
            assert httpx.get(f"{services.api_url}/health", headers=headers, trust_env=False).status_code == 403

        assert services.password_path is None
        workers = dask_client.scheduler_info()["workers"]
        for address in (services.dask_address, *workers, *(worker["nanny"] for worker in workers.values())):
            check_certificate_required(address)

        assert list(dask_client.nthreads().values()) == [1, 1]
        loaded_modules = dask_client.run(lambda: set(sys.modules)).popitem()[1]
        assert "bidwright.tasks.pipeline.execution" in loaded_modules
        assert "prefect" not in loaded_modules
        worker_address, pid = dask_client.run(os.getpid).popitem()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: len(set(dask_client.nthreads()) - {worker_address}) == 2)
        process_tree |= set(get_descendants(psutil.Process())) - existing_processes

        # To a second launcher, these services are external.
        with start_services(services.dask_address) as external:
            assert (external.api_url, external.dask_address) == (services.api_url, services.dask_address)
        with monkeypatch.context() as patch:
            patch.setenv("PREFECT_API_AUTH_STRING", "me:wrong")
            with (
                pytest.raises(UnavailableError, match="rejected the credentials"),
                start_services(external.dask_address),
            ):
                pass

        services.check_running()
        scheduler_pid = dask_client.run_on_scheduler(os.getpid)
        dask_client.close()
        os.kill(scheduler_pid, signal.SIGKILL)
        with pytest.raises(UnavailableError, match="Dask cluster has stopped"):
            wait_until(services.check_running)
    assert not get_live_processes(process_tree)


@pytest.mark.parametrize(
    "signal_number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=slow), pytest.param(signal.SIGTERM, marks=slow)]
)
def test_signal_to_launcher_stops_all_child_processes(tmp_path, signal_number):
    source = """
        import time
        with start_services(workers=1):
            print("ready")
            time.sleep(600)
    """
    with run_script(tmp_path, source) as script:
        assert script.stdout.readline() == "ready\n"
        process_tree = get_descendants(script)
        os.killpg(script.pid, signal_number)
        script.wait()
        wait_until(
            lambda: not get_live_processes(process_tree), timeout_seconds=5 if signal_number == signal.SIGKILL else 0
        )
    assert not list((tmp_path / "tmp").iterdir())


@slow
def test_concurrent_launchers_do_not_conflict(tmp_path):
    source = """
        with start_services(workers=1):
            from tests.support.toy_flows import sum_flow
            print(sum_flow(4))
    """
    with run_script(tmp_path, source) as first, run_script(tmp_path, source) as second:
        assert first.communicate() == second.communicate() == ("6\n", "")


def test_start_services_rejects_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        port = bound_socket.getsockname()[1]
        with pytest.raises(UnavailableError, match=f"port {port} .*in use"), start_services(ui_port=port):
            pass


@slow
def test_server_start_failure_includes_log_tail(tmp_path):
    (tmp_path / "prefect.db").write_text("not a database" * 100)
    existing_processes = set(get_descendants(psutil.Process()))
    with pytest.raises(UnavailableError, match="not a database"), start_services(home=tmp_path, workers=1):
        pass
    assert not get_live_processes(set(get_descendants(psutil.Process())) - existing_processes)


def test_unreachable_server_error_omits_password(tmp_path):
    with reserve_closed_port() as port:
        (tmp_path / "profiles.toml").write_text(
            f'active = "team"\n[profiles.team]\nPREFECT_API_URL = "http://me:secret@127.0.0.1:{port}/api"'
        )
        with (
            pytest.raises(UnavailableError, match=f"{port}/api does not answer") as error,
            start_services(f"tcp://127.0.0.1:{port}"),
        ):
            pass
    assert "secret" not in str(error.value)


@slow
def test_start_services_rejects_unreachable_scheduler():
    with (
        reserve_closed_port() as port,
        pytest.raises(UnavailableError, match=r"Dask scheduler .* does not answer"),
        start_services(f"tcp://127.0.0.1:{port}"),
    ):
        pass


@slow
def test_start_services_accepts_external_cluster_without_workers():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with (
        LocalCluster(n_workers=0, processes=False, **options) as cluster,
        start_services(cluster.scheduler_address) as services,
    ):
        assert os.environ["BIDWRIGHT_DASK_ADDRESS"] == services.dask_address == cluster.scheduler_address


@slow
def test_server_home_persists_last_logs_and_rejects_second_server(tmp_path):
    with start_services(home=tmp_path / "server", workers=1) as services:
        password = services.password_path.read_text().strip()
        from prefect import get_client

        from tests.support.toy_flows import sum_flow

        with run_script(
            tmp_path, "import pathlib\nstart_services(home=pathlib.Path('server')).__enter__()"
        ) as second_launcher:
            assert "Another server is using the directory" in second_launcher.communicate()[1]
        sum_flow(3)
    with start_services(home=tmp_path / "server", workers=1), get_client(sync_client=True) as client:
        url = f"{os.environ['PREFECT_API_URL']}/hello"
        assert httpx.get(url, trust_env=False).status_code == 401
        assert httpx.get(url, auth=tuple(password.split(":")), trust_env=False).status_code == 200
        assert "Fanning out" in [log.message for log in client.read_logs()]
        assert [run.state_name for run in client.read_task_runs()] == ["Completed"]


@slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_interrupts_flow_imported_before_start_services(tmp_path, signal_number):
    source = """
        from tests.support.toy_flows import dask_sleep_flow
        try:
            with start_services(workers=1):
                dask_sleep_flow(600, "task.pid")
        except KeyboardInterrupt:
            pass
    """
    with run_script(tmp_path, source, DO_NOT_TRACK="1") as script:
        wait_until((tmp_path / "task.pid").exists)
        process_tree = get_descendants(script)
        os.killpg(script.pid, signal_number)
        assert script.communicate(timeout=10) == ("", "")
        assert not get_live_processes(process_tree)


@slow
def test_recover_abandoned_runs_reads_all_pages(tmp_path, monkeypatch):
    monkeypatch.setenv("PREFECT_SERVER_API_DEFAULT_LIMIT", "2")
    with start_services(home=tmp_path, workers=1):
        from prefect import flow, get_client, task
        from prefect.states import Running

        from bidwright.launcher.prefect_client import recover_abandoned_runs

        async def create_task_run(flow_run_id):
            async with get_client() as async_client:
                return await async_client.create_task_run(task(lambda: None), flow_run_id, "0", state=Running())

        with get_client(sync_client=True) as client:
            run_ids = [client.create_flow_run(flow(lambda: None), state=Running()).id for _ in range(5)]
            task_run = asyncio.run(create_task_run(run_ids[0]))
            with recover_abandoned_runs():
                assert client.read_task_run(task_run.id).state_name == "Crashed"
                assert [client.read_flow_run(run_id).state_name for run_id in run_ids] == ["Crashed"] * 5
