import asyncio
import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import Response

from bidwright.launcher import prefect_server


@pytest.mark.parametrize(("failure_count", "expected_status"), [(2, 200), (100, 503)])
def test_add_request_retries_replays_request_after_503(monkeypatch, failure_count, expected_status):
    monkeypatch.setattr(prefect_server, "RETRY_DELAYS_SECONDS", (0.001,) * 3)
    bodies = []

    async def handle_request(scope, receive, send):
        bodies.append(await Request(scope, receive).body())
        await Response(status_code=503 if len(bodies) <= failure_count else 200)(scope, receive, send)

    transport = httpx.ASGITransport(prefect_server.add_request_retries(handle_request))
    client = httpx.AsyncClient(transport=transport, trust_env=False)
    assert asyncio.run(client.post("http://127.0.0.1/", content=b"form")).status_code == expected_status
    assert bodies == [b"form"] * min(failure_count + 1, 4)


def test_create_empty_database_replaces_corrupt_cache_and_then_reuses_it(tmp_path):
    def create_database(name):
        """Return the new database's SQL dump. Prefect binds a process to one database, hence the subprocess."""
        path = tmp_path / name
        program = (
            "import pathlib, sys; from bidwright.launcher.prefect_server import create_empty_database; "
            "create_empty_database(pathlib.Path(sys.argv[1]))"
        )
        environment = os.environ | {
            "HOME": str(tmp_path),
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
            "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{path}",
        }
        subprocess.run([sys.executable, "-c", program, path], env=environment, check=True)
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("select count(*) from flow_run").fetchone() == (0,)
            return sorted(database.iterdump())

    create_database("first.db")
    (cache_path,) = tmp_path.rglob("prefect-*.db")
    cache_path.write_bytes(cache_path.read_bytes()[:5000])
    # Migrations insert rows with random ids, so equal dumps mean that the second database is a copy.
    assert create_database("migrated.db") == create_database("copied.db")
