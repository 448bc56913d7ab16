"""Requests through a mock upstream proxy on loopback. The targets are documentation addresses (RFC 5737)."""

import base64

import pytest
from support.proxy.proxy_fixture import (
    LoopbackServer,
    ProxyFixture,
    echo_data,
    read_exactly,
    read_head,
    read_until_eof,
)

REMOTE_ADDRESS = "192.0.2.1"
UPSTREAM_AUTH_HEADER = b"Proxy-Authorization: Basic " + base64.b64encode(b"me:p@ss")


def serve_http_proxy(sock, address, server):
    server.requests.append(head := read_head(sock))
    if UPSTREAM_AUTH_HEADER not in head:
        sock.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
    elif head.startswith(b"CONNECT"):
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\nhello")
        echo_data(sock, address, server)
    else:
        sock.sendall(b"HTTP/1.1 200 OK\r\n\r\nrelayed")


def serve_socks_proxy(sock, address, server):
    for request_length, response in (
        (4, b"\x05\x02"),
        (9, b"\x01\x00"),
        (10, b"\x05\x00\x00\x01" + bytes(6) + b"hello"),
    ):
        server.requests.append(read_exactly(sock, request_length))
        sock.sendall(response)
    echo_data(sock, address, server)


def start_proxy(upstream_url):
    return ProxyFixture([REMOTE_ADDRESS, "localhost"], {"ALL_PROXY": upstream_url})


def test_upstream_proxy_receives_only_allowed_requests_with_credentials(http_server):
    with (
        LoopbackServer(serve_http_proxy) as upstream,
        start_proxy(f"http://me:p%40ss@{upstream.authority}") as proxy,
    ):
        assert proxy.send_request(f"http://{REMOTE_ADDRESS}/a").endswith(b"relayed")
        with proxy.open_tunnel(f"{REMOTE_ADDRESS}:22") as sock:
            assert read_exactly(sock, 5) == b"hello"
        assert b" 403 " in proxy.send_request("http://192.0.2.2/")
        assert b" 405 " in proxy.send_request(f"http://{REMOTE_ADDRESS}/", "Max-Forwards: 0", method="TRACE")
        assert b" 200 " in proxy.send_request(http_server.url)
    assert [head.split(b" HTTP/")[0].decode() for head in upstream.requests] == [
        f"GET http://{REMOTE_ADDRESS}/a",
        f"CONNECT {REMOTE_ADDRESS}:22",
    ]
    assert all(head.count(b"Proxy-Authorization") == 1 for head in upstream.requests)


def test_upstream_authentication_failure_is_reported_without_password():
    with LoopbackServer(serve_http_proxy) as upstream, start_proxy(f"me:wrong@{upstream.authority}") as proxy:
        response = proxy.send_request(f"{REMOTE_ADDRESS}:443", method="CONNECT")
    assert response.startswith(b"HTTP/1.1 502 ")
    assert b"status 407" in response
    assert b"wrong" not in response


def test_socks_upstream_proxy_receives_credentials_and_target():
    with (
        LoopbackServer(serve_socks_proxy) as upstream,
        start_proxy(f"socks5h://me:p%40ss@{upstream.authority}") as proxy,
        proxy.open_tunnel(f"{REMOTE_ADDRESS}:22") as sock,
    ):
        assert read_exactly(sock, 5) == b"hello"
    assert upstream.requests[1:] == [b"\x01\x02me\x04p@ss", b"\x05\x01\x00\x01\xc0\x00\x02\x01\x00\x16"]


@pytest.mark.parametrize("response", [b"HTTP/1.1 400 Bad Request\r\n\r\n", b"\x05\x00" + b"\x05\x00\x00\x09"])
def test_invalid_socks_reply_returns_502_naming_upstream_proxy(response):
    def send_invalid_reply(sock, *_):
        sock.sendall(response)
        read_until_eof(sock)

    with (
        LoopbackServer(send_invalid_reply) as upstream,
        start_proxy(f"socks5://{upstream.authority}") as proxy,
    ):
        status_line = proxy.send_request(f"{REMOTE_ADDRESS}:443", method="CONNECT").splitlines()[0]
    assert status_line.startswith(b"HTTP/1.1 502 ")
    assert upstream.authority.encode() in status_line and b"SOCKS5" in status_line


def test_unsupported_upstream_url_fails_request_without_direct_fallback():
    with start_proxy("gopher://me:hunter2@localhost") as proxy:
        response = proxy.send_request(f"http://{REMOTE_ADDRESS}/")
    assert b"cannot use this machine's proxy setting" in response
    assert b"hunter2" not in response
