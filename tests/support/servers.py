"""S3 servers and a Dask cluster on loopback, started as a user would start them."""

import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from distributed import Client
from moto.server import ThreadedMotoServer

from tests.support.scripts import wait_until

S3_ACCESS_KEY, S3_SECRET_KEY = "dummy-key-id", "dummy-secret-that-must-not-leak"
BIN_DIRECTORY = Path(sys.executable).parent


def find_free_ports(count):
    """Return `count` distinct loopback ports that are not in use."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def check_certificate_required(address):
    """Assert that the Dask node at `address`, which a test started, sends no data to a client without a certificate."""
    assert address.startswith("tls://127.0.0.1:")
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with (
        suppress(ssl.SSLError, ConnectionError),
        socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])), timeout=20) as connection,
        context.wrap_socket(connection) as tls_connection,
    ):
        assert not tls_connection.recv(1)  # a node sends its handshake to every client that it accepts


@contextmanager
def start_process(directory, *command):
    """Run `command` with its output in servers.log, and kill its process group when the block ends."""
    with (directory / "servers.log").open("ab") as log:
        process = subprocess.Popen(
            list(map(str, command)), cwd=directory, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class S3Server:
    """An S3 server with one bucket, whose objects survive a restart."""

    def __init__(self, start_backend, directory):
        self._start_backend, self.directory = start_backend, directory
        self.ports, self.exit_stack = find_free_ports(8), ExitStack()
        self.url, endpoint = f"s3://bucket-{self.ports[0]}", f"http://127.0.0.1:{self.ports[0]}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": S3_ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": S3_SECRET_KEY,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
        }
        self.client = boto3.client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id=S3_ACCESS_KEY,
            aws_secret_access_key=S3_SECRET_KEY,
            config=Config(proxies={}, retries={"total_max_attempts": 1}),
        )

    def start(self):
        self._start_backend(self)
        wait_until(self._is_ready, timeout_seconds=120)

    def stop(self):
        self.exit_stack.close()

    def _is_ready(self):
        bucket = self.url.removeprefix("s3://")
        with suppress(BotoCoreError, ClientError):
            self.client.create_bucket(Bucket=bucket)
        with suppress(BotoCoreError, ClientError):
            self.client.put_object(Bucket=bucket, Key="probe", Body=b"x" * 5000)
            return self.client.get_object(Bucket=bucket, Key="probe")["Body"].read()


def start_moto(s3):
    server = ThreadedMotoServer("127.0.0.1", s3.ports[0], verbose=False)
    server.start()
    s3.exit_stack.callback(server._server.server_close)
    s3.exit_stack.callback(server.stop)


def start_seaweedfs(s3):
    if not shutil.which("weed"):
        pytest.skip("`make test-slow` installs SeaweedFS")
    user = {
        "name": "test",
        "credentials": [{"accessKey": S3_ACCESS_KEY, "secretKey": S3_SECRET_KEY}],
        "actions": ["Admin"],
    }
    (s3.directory / "s3.json").write_text(json.dumps({"identities": [user]}))
    components = ("s3", "master", "volume", "filer")
    names = [f"{component}.port{suffix}" for component in components for suffix in ("", ".grpc")]
    options = [f"-{name}={port}" for name, port in zip(names, s3.ports, strict=True)]
    options += ["-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-volume.max=40"]
    options += ["-master.volumeSizeLimitMB=128", "-s3", "-s3.port.iceberg=0", "-s3.config=s3.json"]
    s3.exit_stack.enter_context(start_process(s3.directory, "weed", "server", *options))


@pytest.fixture(params=[start_moto, pytest.param(start_seaweedfs, marks=pytest.mark.slow)], ids=["moto", "seaweedfs"])
def s3(request, tmp_path_factory, monkeypatch):
    server = S3Server(request.param, tmp_path_factory.mktemp("s3"))
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    with server.exit_stack:
        server.start()
        yield server


@contextmanager
def start_external_cluster(directory):
    """Start `dask scheduler` and two `dask worker` processes in the new `directory`, and yield a client."""
    (port,), loopback_options = (find_free_ports(1), ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"))
    directory.mkdir()
    with ExitStack() as stack:
        dask, address = BIN_DIRECTORY / "dask", f"tcp://127.0.0.1:{port}"
        stack.enter_context(
            start_process(directory, dask, "scheduler", "--port", port, "--no-dashboard", *loopback_options)
        )
        for _ in range(2):
            options = ("--nthreads", 1, "--memory-limit", 0, "--no-nanny", "--no-dashboard", *loopback_options)
            stack.enter_context(start_process(directory, dask, "worker", address, *options))
        client = stack.enter_context(Client(address, timeout=90, set_as_default=False))
        client.wait_for_workers(2, timeout=90)
        yield client
