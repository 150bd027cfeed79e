import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from bidwright.storage.errors import UnavailableError
from bidwright.storage.store.bucket import Bucket
from tests.support.servers import S3_ACCESS_KEY, S3_SECRET_KEY


@pytest.fixture
def buckets(tmp_path, s3):
    return Bucket(str(tmp_path / "a b")), Bucket((tmp_path / "c d").as_uri()), Bucket(f"{s3.url}/store")


def test_local_and_s3_buckets_behave_identically(buckets):
    for bucket in buckets:
        assert not bucket.list_objects("a")
        bucket.put_object("a/x", b"old")
        bucket.put_object("a/x", b"0123456789")
        bucket.put_object("ab/y", b"")
        assert [(item.key, item.size) for item in bucket.list_objects("a")] == [("a/x", 10)]
        file = bucket.open_object("a/x", 10)
        file.seek(7)
        assert file.read(5) == b"789"
        assert [bucket.create_object("m", data) for data in (b"first", b"first", b"second")] == [True, True, False]
        bucket.delete_objects(["a/x", "a/never"])
        with pytest.raises(UnavailableError, match=r"Cannot read .*a/x"):
            bucket.get_object("a/x")


def test_create_object_has_one_winner(buckets):
    for bucket in buckets:
        with ThreadPoolExecutor(8) as pool:
            is_winner = list(pool.map(bucket.create_object, ["m"] * 8, [bytes([number]) for number in range(8)]))
        assert [bytes([number]) for number in range(8) if is_winner[number]] == [bucket.get_object("m").to_pybytes()]


def test_put_object_overwrites_atomically(tmp_path):
    bucket, versions = Bucket(str(tmp_path)), [b"a" * 300_000, b"b" * 200_000]
    bucket.put_object("current", versions[0])
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [bucket.put_object("current", data) for data in versions * 50])
        while not writing.done():
            assert (tmp_path / "current").read_bytes() in versions


def test_error_message_redacts_credentials(monkeypatch):
    class ForbiddenHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.end_headers()
            self.wfile.write(f"Denied to {S3_ACCESS_KEY} with {S3_SECRET_KEY}".encode())

    with HTTPServer(("127.0.0.1", 0), ForbiddenHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_REGION", "us-east-1")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", S3_ACCESS_KEY)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", S3_SECRET_KEY)
        with pytest.raises(UnavailableError, match=r"Denied to \$AWS_ACCESS_KEY_ID with \$AWS_SECRET_ACCESS_KEY"):
            Bucket("s3://bucket").get_object("key")
