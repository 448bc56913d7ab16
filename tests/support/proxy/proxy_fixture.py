"""A real proxy controller and proxy process without a sandbox, and small test servers on 127.0.0.1."""

import base64
import contextlib
import hashlib
import http.server
import os
import socket
import socketserver
import ssl
import sys
import threading
from urllib.parse import urlsplit

from stockade.policy.base.host_info import HostInfo
from stockade.policy.model import Policy
from stockade.policy.rules import WRITE, PathRules, Rule
from stockade.proxy.controller import ProxyController


class SharedLoopbackInstance:
    """The members of `SandboxInstance` that `ProxyController` uses, as on Windows and macOS."""

    socket_source_fd = None

    def create_proxy_listener(self):
        return socket.create_server(("127.0.0.1", 0)).detach()


class ProxyFixture:
    """A proxy for `allow_hosts`, and a client. `extra_environ` is added to the proxy's environment."""

    def __init__(self, allow_hosts, extra_environ=None, workspace=None):
        host = HostInfo.detect()
        environ = {name: value for name, value in host.environ.items() if not name.lower().endswith("_proxy")}
        # If any proxy variable is set, urllib ignores the system proxy settings of Windows and macOS.
        host = host.replace(environ=environ | {"NO_PROXY": "exempt.invalid"} | (extra_environ or {}))
        rules = [Rule(os.path.realpath(workspace), WRITE, "workspace", "")] if workspace else []
        self.controller = ProxyController(
            PathRules(Policy(allow_hosts=allow_hosts), host, rules), SharedLoopbackInstance()
        )
        self.env = self.controller.add_proxy_variables({})
        url = urlsplit(self.env["HTTP_PROXY"])
        self.address, self.token = (url.hostname, url.port), url.password
        self.auth_header = build_auth_header(self.env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.controller.close()

    def connect(self):
        sock = socket.create_connection(self.address, timeout=20)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def build_request(self, target, *headers, method="GET", host=None, auth_header=None):
        host = host or urlsplit(target).netloc or target
        lines = [f"{method} {target} HTTP/1.1", f"Host: {host}", auth_header or self.auth_header, *headers]
        return ("\r\n".join(lines) + "\r\n\r\n").encode()

    def send_bytes(self, data):
        """Send `data` on a new connection, and return all bytes received until EOF."""
        with self.connect() as sock:
            sock.sendall(data)
            return read_until_eof(sock)

    def send_request(self, target, *headers, **options):
        """Send one request on a new connection, and return the response."""
        return self.send_bytes(self.build_request(target, "Connection: close", *headers, **options))

    def open_tunnel(self, authority):
        sock = self.connect()
        sock.sendall(self.build_request(authority, method="CONNECT"))
        assert read_head(sock).startswith(b"HTTP/1.1 200 ")
        return sock

    @contextlib.contextmanager
    def capture_denials(self):
        """Yield a list that, after the block, contains the denials recorded during it."""
        denials, command_id = [], self.controller.register_command()
        yield denials
        denials += self.controller.get_denials(command_id)
        self.controller.unregister_command(command_id)


def build_auth_header(env):
    url = urlsplit(env["HTTP_PROXY"])
    credentials = f"{url.username}:{url.password}".encode()
    return "Proxy-Authorization: Basic " + base64.b64encode(credentials).decode()


def read_head(sock):
    head = b""
    while not head.endswith(b"\r\n\r\n") and (byte := sock.recv(1)):
        head += byte
    return head


def read_exactly(sock, byte_count):
    """Return `byte_count` bytes, or fewer at EOF."""
    data = b""
    while len(data) < byte_count and (chunk := sock.recv(byte_count - len(data))):
        data += chunk
    return data


def read_until_eof(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


def build_client_hello(server_name):
    """Return the first record that a real TLS client sends."""
    output_bio = ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), output_bio, server_hostname=server_name).do_handshake()
    return output_bio.read()


class LoopbackServer(socketserver.ThreadingTCPServer):
    """Calls `handler(sock, address, server)` in a thread. A handler may append to `server.requests`."""

    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"
    request_queue_size = 1024

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.requests = []
        self.port = self.server_address[1]
        self.authority = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.authority}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        # The tests disconnect early and send invalid data deliberately.
        if not isinstance(sys.exception(), OSError | ValueError):
            super().handle_error(request, client_address)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def echo_data(sock, _address, _server):
    while data := sock.recv(1 << 16):
        sock.sendall(data)


class HttpHandler(http.server.BaseHTTPRequestHandler):
    """Responds with `<PORT PATH DIGEST>`: the server's port, the request's path and its body's SHA-256."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.requests.append(self)
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers["Transfer-Encoding"]:
            request_body += (chunk := self.rfile.read(int(self.rfile.readline(), 16)))
            self.rfile.readline()
            if not chunk:
                break
        response_body = (
            f"<{self.server.port} {self.path} {hashlib.sha256(request_body).hexdigest()}>".encode()
        )
        self.send_response(200)
        self.send_header("Content-Length", str(len(response_body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response_body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass
