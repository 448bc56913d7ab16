"""Cleartext HTTP through the proxy."""

import hashlib
import re
import socket
import struct
import sys
import threading

import pytest
from support.proxy.proxy_fixture import (
    HttpHandler,
    LoopbackServer,
    ProxyFixture,
    echo_data,
    read_exactly,
    read_head,
    read_until_eof,
)


def parse_ports_and_paths(responses):
    """Return the server port and request path from each response of `HttpHandler` in `responses`."""
    return [(int(port), path.decode()) for port, path in re.findall(rb"<(\d+) (\S+) ", responses)]


def test_request_is_forwarded_only_to_allowed_port(http_server):
    with (
        LoopbackServer(HttpHandler) as other_server,
        ProxyFixture([http_server.authority]) as proxy,
        proxy.capture_denials() as denials,
    ):
        response = proxy.send_request(http_server.url + "/a?b")
        assert parse_ports_and_paths(response) == [(http_server.port, "/a?b")]
        head, _, body = proxy.send_request(other_server.url + "/x?key=secret").partition(b"\r\n\r\n")
    assert not other_server.requests
    flag = f"--allow-host {other_server.authority}"
    assert head.startswith(b"HTTP/1.1 403 ")
    assert flag.encode() in head.splitlines()[0]
    assert flag.encode() in body
    [denial] = denials
    assert (denial.target, denial.source, denial.grant.flag) == (other_server.authority, "proxy", flag)
    assert denial.evidence == f"GET {other_server.url}/x"


@pytest.mark.parametrize(
    "auth_header", ["X: y", "Proxy-Authorization: Basic eDp5", "Proxy-Authorization: Basic é"]
)
def test_unauthenticated_request_returns_407_without_denial(proxy, http_server, auth_header):
    with proxy.capture_denials() as denials:
        for method, target in (("GET", http_server.url), ("CONNECT", "denied.invalid:443")):
            response = proxy.send_request(target, method=method, auth_header=auth_header)
            assert response.startswith(b"HTTP/1.1 407 ")
    assert not http_server.requests
    assert not denials


def test_forwarded_request_omits_token_and_hop_by_hop_headers(proxy, http_server):
    headers = ["Connection: X-Hop", "Connection: Host", "X-Hop: 1", "Upgrade: h2c"]
    headers += ["Proxy-Connection: close", "X-KePt: é"]
    with proxy.connect() as sock:
        sock.sendall(proxy.build_request(http_server.url, *headers))
        read_head(sock)
    assert http_server.requests[0].headers.items() == [
        ("Host", http_server.authority),
        ("X-KePt", "é".encode().decode("latin-1")),
    ]


def test_pipelined_requests_to_several_servers_get_ordered_responses(proxy, http_server):
    with LoopbackServer(HttpHandler) as other_server:
        responses = proxy.send_bytes(
            proxy.build_request(http_server.url + "/1")
            + proxy.build_request(http_server.url + "/head", method="HEAD")
            + proxy.build_request(http_server.url + "/2")
            + proxy.build_request(other_server.url + "/3")
            + proxy.build_request("http://denied.invalid/")
        )
    assert parse_ports_and_paths(responses) == [
        (http_server.port, "/1"),
        (http_server.port, "/2"),
        (other_server.port, "/3"),
    ]
    assert re.findall(rb"HTTP/1.1 (\d+)", responses) == [b"200"] * 4 + [b"403"]
    assert len({request.client_address for request in http_server.requests}) == 1


def test_mismatched_host_header_in_later_request_is_denied(proxy, http_server):
    with proxy.capture_denials() as denials:
        responses = proxy.send_bytes(
            proxy.build_request(http_server.url + "/1")
            + proxy.build_request(http_server.url + "/2", host="other.invalid")
        )
    assert parse_ports_and_paths(responses) == [(http_server.port, "/1")]
    assert [denial.target for denial in denials] == [f"other.invalid:{http_server.port}"]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_request_body_is_forwarded_intact(proxy, http_server, is_chunked):
    body = bytes(range(256)) * 12_000
    framing_header = "Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {len(body)}"
    with proxy.connect() as sock:
        sock.sendall(
            proxy.build_request(http_server.url, framing_header, "Expect: 100-continue", method="POST")
        )
        assert read_head(sock).startswith(b"HTTP/1.1 100 ")
        sock.sendall(b"%x;x=y\r\n%s\r\n0\r\n\r\n" % (len(body), body) if is_chunked else body)
        sock.sendall(proxy.build_request(http_server.url + "/next"))
        sock.shutdown(socket.SHUT_WR)
        responses = read_until_eof(sock)
    assert hashlib.sha256(body).hexdigest().encode() in responses
    assert parse_ports_and_paths(responses) == [(http_server.port, "/"), (http_server.port, "/next")]


def test_denied_upload_receives_403(proxy):
    request = proxy.build_request("http://denied.invalid/", "Content-Length: 4000000", method="POST")
    assert proxy.send_bytes(request + bytes(4_000_000)).startswith(b"HTTP/1.1 403 ")


def test_http_1_0_request_without_host_header_gets_host_header(proxy, http_server):
    responses = proxy.send_bytes(f"GET {http_server.url}?q HTTP/1.0\r\n{proxy.auth_header}\r\n\r\n".encode())
    assert parse_ports_and_paths(responses) == [(http_server.port, "/?q")]
    request = http_server.requests[0]
    assert (request.request_version, request.headers["Host"]) == ("HTTP/1.0", http_server.authority)


@pytest.mark.parametrize(
    "response",
    [
        b"HTTP/1.1 200 OK\r\n\r\nbody until EOF",
        b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\ntruncated",
        b"ICY 200\n\n",
    ],
)
def test_response_terminated_by_eof_is_forwarded_unchanged(proxy, response):
    with LoopbackServer(lambda sock, *_: read_head(sock) and sock.sendall(response)) as server:
        assert proxy.send_bytes(proxy.build_request(server.url)) == response


@pytest.mark.skipif(
    sys.platform == "win32", reason="asyncio on Windows closes every connection without a reset"
)
def test_server_reset_during_download_is_propagated(proxy):
    head_received_event = threading.Event()

    def reset_after_head(sock, *_):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        head_received_event.wait(10)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        sock.close()

    with LoopbackServer(reset_after_head) as server, proxy.connect() as sock:
        sock.sendall(proxy.build_request(server.url))
        read_head(sock)
        head_received_event.set()
        with pytest.raises(ConnectionResetError):
            read_until_eof(sock)


def test_disconnecting_or_unreachable_server_returns_502_without_denial(proxy):
    with proxy.capture_denials() as denials:
        with LoopbackServer(lambda sock, *_: read_head(sock)) as server:
            assert proxy.send_request(server.url).startswith(b"HTTP/1.1 502 ")
        assert b"but the connection failed" in proxy.send_request(server.url)
    assert not denials


def test_client_disconnect_closes_server_connection(proxy):
    eof_event = threading.Event()
    with LoopbackServer(lambda sock, *_: read_until_eof(sock) and eof_event.set()) as server:
        with proxy.connect() as sock:
            sock.sendall(proxy.build_request(server.url))
        assert eof_event.wait(10)


def test_websocket_upgrade_relays_frames(proxy):
    def accept_upgrade(sock, *args):
        assert b"Connection: Upgrade\r\nUpgrade: websocket" in read_head(sock)
        sock.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n\x81hi"
        )
        echo_data(sock, *args)

    with LoopbackServer(accept_upgrade) as server, proxy.connect() as sock:
        sock.sendall(proxy.build_request(server.url, "Connection: Upgrade", "Upgrade: websocket"))
        assert read_head(sock).startswith(b"HTTP/1.1 101 ")
        sock.sendall(b"\x00frame")
        assert read_exactly(sock, 9) == b"\x81hi\x00frame"


def test_request_after_ignored_upgrade_is_still_checked(proxy, http_server):
    upgrade_request = proxy.build_request(http_server.url + "/1", "Connection: Upgrade", "Upgrade: websocket")
    next_request = proxy.build_request(http_server.url + "/2", host="other.invalid")
    assert b" 403 " in proxy.send_bytes(upgrade_request + next_request)
    assert len(http_server.requests) == 1
