"""The servers and the client that proxy.py times, all on loopback.

`traffic.py HTTP_PORT HTTPS_PORT CERTIFICATE` runs the client. Each input line is a JSON list of a
`TrafficClient` method's name and its arguments. The client prints each result as a line of JSON.
"""

import base64
import contextlib
import json
import os
import socket
import socketserver
import ssl
import sys
import threading
import time
from urllib.parse import unquote, urlsplit

MEGABYTE = 1_000_000


class OriginServer(socketserver.ThreadingTCPServer):
    """Responds to `GET /N` with N bytes. It also accepts `\\0 /N`, which a tunnel relays like ciphertext."""

    daemon_threads = True
    request_queue_size = 1024
    zeros = memoryview(bytes(MEGABYTE))

    def __init__(self, tls_context=None):
        super().__init__(("127.0.0.1", 0), None)
        self.tls_context = tls_context
        self.port = self.server_address[1]
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, sock, _address):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError):
            sock = self.tls_context.wrap_socket(sock, server_side=True) if self.tls_context else sock
            while request := read_head(sock)[0]:
                byte_count = int(request.split()[1].rpartition(b"/")[2])
                head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % byte_count
                sock.sendall(head + self.zeros[: byte_count % MEGABYTE])
                for _ in range(byte_count // MEGABYTE):
                    sock.sendall(self.zeros)


def read_head(sock):
    """Return an HTTP head, and the bytes of the body that were received with it."""
    data = b""
    while b"\r\n\r\n" not in data and (chunk := sock.recv(4096)):
        data += chunk
    return data.partition(b"\r\n\r\n")[::2]


class TrafficClient:
    """Sends requests through the proxy in HTTP_PROXY, or directly if that variable is unset."""

    def __init__(self, http_port, https_port, certificate):
        self._authority_by_tls = {False: f"127.0.0.1:{http_port}", True: f"127.0.0.1:{https_port}"}
        self._buffer = bytearray(MEGABYTE)
        self._tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls_context.load_verify_locations(cadata=certificate)
        self._proxy_url = urlsplit(os.environ["HTTP_PROXY"]) if "HTTP_PROXY" in os.environ else None
        self._auth_header = ""
        if self._proxy_url and self._proxy_url.username:
            credentials = unquote(f"{self._proxy_url.username}:{self._proxy_url.password}").encode()
            self._auth_header = f"Proxy-Authorization: Basic {base64.b64encode(credentials).decode()}\r\n"

    def measure_latency(self, use_tls, keep_alive):
        """Return the seconds that each request took, for up to 60 requests or 0.2 seconds."""
        durations, sock = [], self._connect(use_tls, use_tunnel=use_tls)
        while len(durations) < 60 and sum(durations) < 0.2:
            start_time = time.perf_counter()
            if not keep_alive:
                sock.close()
                sock = self._connect(use_tls, use_tunnel=use_tls)
            self._send_request(sock, 100, use_tls, use_tunnel=use_tls)
            self._read_response(sock, 100)
            durations.append(time.perf_counter() - start_time)
        sock.close()
        return durations

    def measure_throughput(self, use_tunnel, byte_count):
        """Download `byte_count` bytes, and return the megabytes per second."""
        start_time = time.perf_counter()
        with self._connect(use_tls=False, use_tunnel=use_tunnel) as sock:
            self._send_request(sock, byte_count, use_tls=False, use_tunnel=use_tunnel)
            self._read_response(sock, byte_count)
        return byte_count / MEGABYTE / (time.perf_counter() - start_time)

    def measure_concurrent_tunnels(self, tunnel_count):
        """Open all tunnels, then send a request on each. Return the response count and the total seconds."""
        start_time, response_count, sockets = time.perf_counter(), 0, []
        for _ in range(tunnel_count):
            with contextlib.suppress(OSError):
                sockets.append(self._connect(use_tls=False, use_tunnel=True))
        for sock in sockets:
            self._send_request(sock, 10_000, use_tls=False, use_tunnel=True)
        for sock in sockets:
            with sock, contextlib.suppress(OSError):
                self._read_response(sock, 10_000)
                response_count += 1
        return response_count, time.perf_counter() - start_time

    def _connect(self, use_tls, use_tunnel):
        authority = self._authority_by_tls[use_tls]
        sock = socket.socket()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.connect(
            ("127.0.0.1", self._proxy_url.port if self._proxy_url else int(authority.partition(":")[2]))
        )
        if self._proxy_url and use_tunnel:
            sock.sendall(
                f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n{self._auth_header}\r\n".encode()
            )
            self._read_response(sock, 0)
        return self._tls_context.wrap_socket(sock, server_hostname="127.0.0.1") if use_tls else sock

    def _send_request(self, sock, byte_count, use_tls, use_tunnel):
        authority = self._authority_by_tls[use_tls]
        method = "\0" if use_tunnel and not use_tls else "GET"
        is_proxy_request = self._proxy_url and not use_tunnel
        url_prefix, auth_header = (f"http://{authority}", self._auth_header) if is_proxy_request else ("", "")
        headers = f"Host: {authority}\r\nUser-Agent: benchmark\r\nAccept: */*\r\n{auth_header}"
        sock.sendall(f"{method} {url_prefix}/{byte_count} HTTP/1.1\r\n{headers}\r\n".encode())

    def _read_response(self, sock, body_length):
        head, body_prefix = read_head(sock)
        if not head.startswith(b"HTTP/1.1 200"):
            raise ConnectionError(f"expected status 200, got the response head {head!r}")
        remaining_bytes = body_length - len(body_prefix)
        while remaining_bytes:
            if not (received_bytes := sock.recv_into(self._buffer)):
                raise ConnectionError(f"the response is truncated: {remaining_bytes} bytes are missing")
            remaining_bytes -= received_bytes


if __name__ == "__main__":
    client = TrafficClient(*sys.argv[1:])
    for method_name, *args in map(json.loads, sys.stdin):
        print(json.dumps(getattr(client, method_name)(*args)), flush=True)
