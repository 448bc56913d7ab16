"""Invalid input, timeouts and the connection limit. The proxy keeps running, and prints no error."""

import contextlib
import random
import socket

import pytest
from support.proxy.proxy_fixture import ProxyFixture, build_client_hello, read_exactly, read_until_eof

from stockade.proxy import controller


@pytest.mark.parametrize(
    ("target", "headers", "expected_status"),
    [
        ("/relative", [], 400),
        ("ftp://{}/", [], 400),
        ("http://localhost@{}/", [], 400),
        ("http://{}\\@x.invalid/", [], 400),
        ("http://localhost:99999/", [], 400),
        ("http://{}/", ["Host: second"], 400),
        ("http://{}/", ["Bad Name: x"], 400),
        ("http://{}/", ["Content-Length: 1", "Content-Length: 2"], 400),
        ("http://{}/", ["Content-Length: 5", "Transfer-Encoding: chunked"], 400),
        ("http://{}/", ["Transfer-Encoding: gzip"], 501),
        ("http://{}/", ["X: " + "x" * 66_000], 431),
    ],
)
def test_malformed_request_is_rejected_and_not_forwarded(
    proxy, http_server, target, headers, expected_status
):
    response = proxy.send_request(target.format(http_server.authority), *headers, host=http_server.authority)
    assert response.startswith(b"HTTP/1.1 %d " % expected_status)
    assert not http_server.requests
    assert proxy.send_request(http_server.url, "X: " + "x" * 60_000).startswith(b"HTTP/1.1 200 ")


def test_incomplete_handshake_times_out_and_idle_tunnel_stays_open(monkeypatch, http_server, echo_server):
    monkeypatch.setattr(controller, "TIMEOUT_SECONDS", 0.5)
    with ProxyFixture(["localhost"]) as proxy, contextlib.ExitStack() as stack:

        def send_partial_data(sock, data):
            stack.enter_context(sock).sendall(data)
            return sock

        idle_tunnel = send_partial_data(proxy.open_tunnel(echo_server.authority), b"")
        no_data_socket = send_partial_data(proxy.connect(), b"")
        partial_head_socket = send_partial_data(proxy.connect(), b"GET http://")
        partial_socks_socket = send_partial_data(proxy.connect(), b"\x05\x02")
        partial_hello_socket = send_partial_data(
            proxy.open_tunnel(echo_server.authority), build_client_hello("localhost")[:50]
        )
        assert proxy.send_request(http_server.url).startswith(b"HTTP/1.1 200 ")
        assert read_until_eof(partial_head_socket).startswith(b"HTTP/1.1 408 ")
        for sock in (no_data_socket, partial_socks_socket, partial_hello_socket):
            assert read_until_eof(sock) == b""
        idle_tunnel.sendall(b"\x00")
        assert read_exactly(idle_tunnel, 1) == b"\x00"


def test_connection_above_limit_receives_503(monkeypatch, echo_server):
    monkeypatch.setattr(controller, "MAX_CONNECTIONS", 2)
    with (
        ProxyFixture(["localhost"]) as proxy,
        proxy.open_tunnel(echo_server.authority) as first_tunnel,
        proxy.open_tunnel(echo_server.authority),
    ):
        assert proxy.send_bytes(b"").startswith(b"HTTP/1.1 503 ")
        first_tunnel.sendall(b"\x00")
        assert read_exactly(first_tunnel, 1) == b"\x00"


def test_fuzzed_requests_cause_no_crash_or_stderr_output(capfd, http_server):
    rng = random.Random(4)
    with ProxyFixture([http_server.authority]) as proxy:
        connect_request = proxy.build_request(http_server.authority, method="CONNECT")
        post_request = (
            proxy.build_request(http_server.url, "Transfer-Encoding: chunked", method="POST")
            + b"1\r\na\r\n0\r\n\r\n"
        )
        socks_authentication = b"\x05\x01\x02\x01\x01u\x20" + proxy.token.encode()
        seeds = [
            (b"", connect_request),
            (b"", post_request),
            (post_request, post_request),
            (connect_request, build_client_hello("localhost")),
            (connect_request, b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\n\r\n"),
            (b"", socks_authentication),
            (socks_authentication, b"\x05\x01\x00\x03\x09localhost" + http_server.port.to_bytes(2)),
        ]
        for valid_prefix, seed in seeds * 60:
            data = bytearray(seed)
            for _ in range(rng.randint(1, 3)):
                offset = rng.randrange(len(data) + 1)
                data[offset : offset + rng.choice([0, 1, 1, 999])] = rng.randbytes(rng.randint(0, 2))
            with proxy.connect() as sock, contextlib.suppress(ConnectionError):
                sock.sendall(valid_prefix + data)
                sock.shutdown(socket.SHUT_WR)
                if rng.random() < 0.8:
                    read_until_eof(sock)
        assert proxy.send_request(http_server.url).startswith(b"HTTP/1.1 200 ")
    assert capfd.readouterr().err == ""
