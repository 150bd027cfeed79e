import asyncio
import socket

import httpx
import pytest
from prefect.client.orchestration import PrefectClient
from prefect.settings import temporary_settings

from bidwright.deployments import polling
from tests.support.proxy import start_proxy


@pytest.fixture
def proxy(monkeypatch):
    """A failing API, and a polling policy that is removed after the test."""
    name = "get_scheduled_flow_runs_for_deployments"
    monkeypatch.setattr(PrefectClient, name, getattr(PrefectClient, name))
    polling.PollingPolicy().wrap_client()
    with (
        socket.create_server(("127.0.0.1", 0)) as upstream,
        start_proxy(f"http://127.0.0.1:{upstream.getsockname()[1]}") as started_proxy,
        temporary_settings({"client.csrf_support_enabled": False, "client.max_retries": 0}),
    ):
        yield started_proxy


def poll_api(proxy, poll_count):
    async def poll_repeatedly():
        client = PrefectClient(proxy.url, httpx_settings={"trust_env": False})
        return [await client.get_scheduled_flow_runs_for_deployments([]) for _ in range(poll_count)]

    return asyncio.run(poll_repeatedly())


@pytest.mark.parametrize("status", [500, 504])
def test_polling_policy_ignores_server_errors_until_timeout(proxy, monkeypatch, status):
    monkeypatch.setattr(polling, "IDLE_POLL_INTERVAL_SECONDS", 0)
    proxy.error_status = status
    assert (poll_api(proxy, 5), proxy.request_count) == ([[]] * 5, 5)
    monkeypatch.setattr(polling, "OUTAGE_TIMEOUT_SECONDS", -1)
    with pytest.raises(httpx.HTTPStatusError, match=str(status)):
        poll_api(proxy, 1)


def test_polling_policy_skips_polls_within_idle_interval(proxy):
    proxy.error_status = 500
    poll_api(proxy, 5)
    assert proxy.request_count == 1


def test_polling_policy_raises_authentication_error(proxy):
    proxy.error_status = 401
    with pytest.raises(httpx.HTTPStatusError, match="401"):
        poll_api(proxy, 1)
