import os
import socket
import sys
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bidwright.storage.errors import InvalidSettingsError, UnavailableError
from bidwright.storage.store import remote_client
from bidwright.storage.store.bucket import Bucket
from tests.support.projects import create_project, run_command, write_logs
from tests.support.servers import S3_ACCESS_KEY, S3_SECRET_KEY


@pytest.fixture(autouse=True)
def _credentials(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", S3_ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", S3_SECRET_KEY)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))


@pytest.fixture
def silent_server(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        yield server


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(remote_client, "READ_TIMEOUT", timedelta(seconds=0.4))
    monkeypatch.setattr(remote_client, "RETRY_TIMEOUT", timedelta(seconds=0.6))


@contextmanager
def serve_requests(monkeypatch, respond, variable="AWS_ENDPOINT_URL"):
    """Serve on loopback. `respond` takes the handler, and returns a status and the chunks of a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, chunks = respond(self)
            self.send_response(status)
            self.send_header("ETag", '"1"')
            self.send_header("Last-Modified", self.date_time_string())
            self.send_header("Content-Length", sum(map(len, chunks)))
            self.end_headers()
            for chunk in chunks:
                self.wfile.write(chunk)
                time.sleep(0.1 * (len(chunks) > 1))

        do_PUT = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv(variable, f"http://127.0.0.1:{server.server_port}")
        try:
            yield
        finally:
            server.shutdown()


def test_request_to_silent_server_times_out(silent_server, short_timeouts):
    start_time = time.monotonic()
    with pytest.raises(UnavailableError, match="Cannot list"):
        Bucket("s3://bucket").list_objects("manifests")
    assert time.monotonic() - start_time < 5


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["status", "rollback", "prune", "repair", "ingest auctions logs"])
def test_command_fails_within_seconds_on_silent_server(tmp_path, silent_server, arguments):
    create_project(tmp_path, 'store = "s3://bucket/store"\n')
    write_logs(tmp_path / "logs", day_count=1)
    start_time = time.monotonic()
    assert "s3://bucket/store" in run_command(tmp_path, *arguments.split(), check=False).stderr
    assert time.monotonic() - start_time < 28


def test_slow_transfers_outlast_read_timeout(monkeypatch, short_timeouts):
    def respond(handler):
        time.sleep(handler.command == "PUT")
        return 200, [b"x"] * 10 * (handler.command == "GET")

    with serve_requests(monkeypatch, respond):
        Bucket("s3://bucket").put_object("key", bytes(1 << 20))
        assert Bucket("s3://bucket").get_object("key").to_pybytes() == b"x" * 10


@pytest.mark.parametrize(("responses", "expected"), [([409, 404, 200], True), ([409, 404, 412, 200], False)])
def test_create_object_retries_conflict(monkeypatch, responses, expected):
    statuses = iter(responses)
    with serve_requests(monkeypatch, lambda handler: (next(statuses), [b"other"])):
        assert Bucket("s3://bucket").create_object("key", b"own") is expected


def test_s3_endpoint_variable_takes_precedence(monkeypatch, silent_server):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{silent_server.getsockname()[1]}")
    with serve_requests(monkeypatch, lambda handler: (200, [b"data"]), "AWS_ENDPOINT_URL_S3"):
        assert Bucket("s3://bucket").get_object("key").to_pybytes() == b"data"


def test_allow_http_variable_permits_plain_http(monkeypatch):
    with serve_requests(monkeypatch, lambda handler: (200, [b"data"])):
        monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["AWS_ENDPOINT_URL"].upper())
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        assert Bucket("s3://bucket").get_object("key").to_pybytes() == b"data"


def test_profile_supplies_credentials_or_clear_error(monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    (tmp_path / "credentials").write_text("[ads]\naws_access_key_id = profile-key\naws_secret_access_key = dummy\n")
    with serve_requests(monkeypatch, lambda handler: (200, [handler.headers["Authorization"].encode()])):
        monkeypatch.setenv("AWS_PROFILE", "ads")
        assert b"Credential=profile-key/" in Bucket("s3://bucket").get_object("key").to_pybytes()
        monkeypatch.setenv("AWS_PROFILE", "absent")
        with pytest.raises(InvalidSettingsError, match="AWS_PROFILE=absent has no usable credentials"):
            Bucket("s3://bucket").get_object("key")
        monkeypatch.setitem(sys.modules, "boto3", None)
        with pytest.raises(InvalidSettingsError, match="pip install boto3"):
            Bucket("s3://bucket").get_object("key")
