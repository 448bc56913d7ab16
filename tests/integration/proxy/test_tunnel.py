"""CONNECT and SOCKS5 tunnels, and the checks of the host names inside them."""

import socket
import threading
import time

import pytest
from support.proxy.proxy_fixture import (
    LoopbackServer,
    ProxyFixture,
    build_client_hello,
    echo_data,
    read_exactly,
    read_until_eof,
)

ACCESS_DENIED_ALERT = b"\x15\x03\x03\x00\x02\x02\x31"


def fragment_record(hello, fragment_size):
    fragments = [hello[start : start + fragment_size] for start in range(5, len(hello), fragment_size)]
    return b"".join(hello[:3] + len(fragment).to_bytes(2) + fragment for fragment in fragments)


def send_socks_handshake(proxy, encoded_address, port, *, command=1, token=None):
    """Return the socket, and the replies to the method selection, the authentication and the request."""
    password = (token or proxy.token).encode()
    sock = proxy.connect()
    sock.sendall(b"\x05\x02\x00\x02" + b"\x01\x01u" + bytes([len(password)]) + password)
    sock.sendall(bytes([5, command, 0]) + encoded_address + port.to_bytes(2))
    return sock, read_exactly(sock, 14)


def encode_socks_domain(domain):
    return bytes([3, len(domain)]) + domain


@pytest.mark.parametrize(
    "first_message", [b"ping", b"SET a b\r\n", b"\x00\x01", b"\x16\x01\x00\x00", b"SSH-2.0-x\r\n"]
)
def test_unknown_protocol_is_relayed_without_delay(proxy, echo_server, first_message):
    with proxy.open_tunnel(echo_server.authority) as sock:
        for _ in range(2):
            sock.sendall(first_message)
            assert read_exactly(sock, len(first_message)) == first_message


def test_cleartext_http_2_is_relayed(proxy, echo_server):
    with proxy.open_tunnel(echo_server.authority) as sock:
        sock.sendall(preface := b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert read_exactly(sock, len(preface)) == preface


def test_tunnel_supports_server_greeting_and_client_half_close(proxy):
    def send_greeting_and_reply(sock, *_):
        sock.sendall(b"220 ")
        sock.sendall(read_until_eof(sock).upper())

    with LoopbackServer(send_greeting_and_reply) as server, proxy.open_tunnel(server.authority) as sock:
        assert read_exactly(sock, 4) == b"220 "
        sock.sendall(b"quit\r\n")
        sock.shutdown(socket.SHUT_WR)
        assert read_until_eof(sock) == b"QUIT\r\n"


def test_bulk_data_is_relayed_in_both_directions_concurrently(proxy, echo_server):
    data = bytes(range(256)) * 80_000
    with proxy.open_tunnel(echo_server.authority) as sock:
        sender_thread = threading.Thread(target=lambda: sock.sendall(data) or sock.shutdown(socket.SHUT_WR))
        sender_thread.start()
        assert read_until_eof(sock) == data
        sender_thread.join()


def test_client_that_does_not_read_applies_backpressure_to_server(proxy):
    send_blocked_event = threading.Event()

    def send_until_blocked(sock, *_):
        sock.settimeout(0.3)
        try:
            for _ in range(256):
                sock.sendall(bytes(1 << 20))
        except TimeoutError:
            send_blocked_event.set()

    with LoopbackServer(send_until_blocked) as server, proxy.open_tunnel(server.authority):
        assert send_blocked_event.wait(10)


def test_500_concurrent_tunnels_relay_separate_data(proxy):
    with socket.create_server(("127.0.0.1", 0), backlog=8) as listener:
        authority = f"127.0.0.1:{listener.getsockname()[1]}"
        socket_pairs = [(proxy.open_tunnel(authority), listener.accept()[0]) for _ in range(500)]
    for index, (client_socket, _) in enumerate(socket_pairs):
        client_socket.sendall(index.to_bytes(4))
    for index, (client_socket, server_socket) in enumerate(socket_pairs):
        with client_socket, server_socket:
            assert read_exactly(server_socket, 4) == index.to_bytes(4)


@pytest.mark.parametrize("fragment_size", [1, 7, 10_000])
def test_tls_server_name_must_match_host_at_any_fragment_size(proxy, echo_server, fragment_size):
    with proxy.open_tunnel(f"localhost:{echo_server.port}") as sock:
        sock.sendall(hello := fragment_record(build_client_hello("LocalHost"), fragment_size))
        assert read_exactly(sock, len(hello)) == hello
    with proxy.capture_denials() as denials, proxy.open_tunnel(f"localhost:{echo_server.port}") as sock:
        sock.sendall(fragment_record(build_client_hello("other.invalid"), fragment_size))
        assert read_until_eof(sock) == ACCESS_DENIED_ALERT
    assert [denial.target for denial in denials] == [f"other.invalid:{echo_server.port}"]


def test_client_hello_is_allowed_without_server_name_and_rejected_after_alert(proxy, echo_server):
    with proxy.open_tunnel(echo_server.authority) as sock:
        sock.sendall(hello := build_client_hello(None))
        assert read_exactly(sock, len(hello)) == hello
    with proxy.open_tunnel(echo_server.authority) as sock:
        sock.sendall(b"\x15\x03\x03\x00\x02\x01\x00" + build_client_hello("other.invalid"))
        assert read_until_eof(sock) == ACCESS_DENIED_ALERT


@pytest.mark.parametrize("split_offset", [0, 1, 4, 12])
def test_http_host_header_inside_tunnel_is_checked(proxy, http_server, split_offset):
    with proxy.capture_denials() as denials, proxy.open_tunnel(http_server.authority) as sock:
        data = b"".join(
            f"GET /{host} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode() for host in ("127.1", "x.invalid")
        )
        sock.sendall(data[:split_offset])
        time.sleep(0.02)
        sock.sendall(data[split_offset:])
        response = read_until_eof(sock)
    assert response.startswith(b"HTTP/1.1 200 ")
    assert b"HTTP/1.1 403 " in response
    assert len(http_server.requests) == 1
    assert [denial.target for denial in denials] == [f"x.invalid:{http_server.port}"]


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"GET http://x.invalid/ HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"\r\nGET / HTTP/1.1\r\nHost: x.invalid\r\n\r\n",
        b"GET\t/  HTTP/1.1\nHost: x.invalid\n\n",
        b"GET http://x.invalid/\r\n\r\n",
        b"CONNECT x.invalid:443 HTTP/1.1\r\nHost: localhost\r\n\r\n",
    ],
)
def test_nonstandard_http_request_is_not_relayed_as_unknown_protocol(proxy, echo_server, request_bytes):
    with proxy.open_tunnel(echo_server.authority) as sock:
        sock.sendall(request_bytes)
        assert read_until_eof(sock).startswith(b"HTTP/1.1 40")


def test_data_pipelined_after_connect_is_relayed(proxy, echo_server):
    with proxy.connect() as sock:
        sock.sendall(
            proxy.build_request(echo_server.authority, "Content-Length: 0", method="CONNECT") + b"\x00early"
        )
        sock.shutdown(socket.SHUT_WR)
        assert read_until_eof(sock).endswith(b"\r\n\r\n\x00early")


@pytest.mark.parametrize(
    "encoded_address",
    [encode_socks_domain(b"LOCALHOST."), encode_socks_domain(b"0x7f000001"), b"\x01\x7f\x00\x00\x01"],
)
def test_socks_client_reaches_only_allowed_port(encoded_address):
    with (
        LoopbackServer(echo_data) as allowed_server,
        LoopbackServer(echo_data) as other_server,
        ProxyFixture([allowed_server.authority]) as proxy,
    ):
        with proxy.capture_denials() as denials:
            sock, replies = send_socks_handshake(proxy, encoded_address, other_server.port)
            sock.close()
        assert replies[:6] == b"\x05\x02\x01\x00\x05\x02"
        assert denials[0].target.endswith(f":{other_server.port}")
        sock, replies = send_socks_handshake(proxy, encoded_address, allowed_server.port)
        with sock:
            assert replies[:6] == b"\x05\x02\x01\x00\x05\x00"
            sock.sendall(b"\x00data")
            assert read_exactly(sock, 5) == b"\x00data"


def test_invalid_socks_handshake_receives_error_reply(proxy, echo_server):
    def get_replies(*args, **options):
        sock, data = send_socks_handshake(proxy, *args, echo_server.port, **options)
        sock.close()
        return data

    assert proxy.send_bytes(b"\x05\x01\x00") == b"\x05\xff"
    assert get_replies(encode_socks_domain(b"localhost"), token="wrong") == b"\x05\x02\x01\x01"
    assert get_replies(encode_socks_domain(b"localhost"), command=3)[5] == 7
    assert get_replies(encode_socks_domain(b"localhost\0.invalid"))[5] == 1
