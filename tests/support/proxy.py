"""A loopback proxy in front of a test's Prefect server, which counts requests and can answer with an error."""

import re
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        with suppress(OSError), socket.create_connection(proxy.upstream_address) as upstream:
            while data := (source := select.select([client, upstream], [], [])[0][0]).recv(1 << 16):
                if source is client and re.match(rb"[A-Z]+ /api", data):
                    proxy.request_count += 1
                    if status := proxy.error_status:
                        client.sendall(b"HTTP/1.1 %d Error\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)
                        while client.recv(1 << 16):  # closing with an unread body would reset the connection
                            pass
                        return
                (upstream if source is client else client).sendall(data)


@contextmanager
def start_proxy(api_url):
    """Yield a proxy with `url`, `request_count` and `error_status`, which answers every request unless it is None."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ProxyHandler) as proxy:
        proxy.daemon_threads, proxy.request_count, proxy.error_status = True, 0, None
        proxy.upstream_address = ("127.0.0.1", urlsplit(api_url).port)
        proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}/api"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
