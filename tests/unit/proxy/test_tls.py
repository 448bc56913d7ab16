"""Parsing the server names of a TLS ClientHello."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st
from support.proxy.proxy_fixture import build_client_hello

from stockade.proxy.server.errors import ProxyError
from stockade.proxy.server.tls import parse_server_names

RECORD_HEADER_BYTES = 5
hypothesis_settings = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@hypothesis_settings
@given(st.from_regex(r"[a-z][a-z0-9]{0,20}(\.[a-z]{1,20}){0,4}", fullmatch=True))
def test_real_client_hello_yields_server_name(server_name):
    assert parse_server_names(build_client_hello(server_name)[RECORD_HEADER_BYTES:]) == [server_name.encode()]


@hypothesis_settings
@given(st.integers(0, 600), st.binary(max_size=4), st.integers(0, 4))
def test_corrupt_client_hello_is_rejected_or_yields_only_contained_names(
    offset, inserted_bytes, removed_count
):
    message = bytearray(build_client_hello("example.com")[RECORD_HEADER_BYTES:])
    message[offset : offset + removed_count] = inserted_bytes
    with contextlib.suppress(ProxyError):
        assert all(server_name in message for server_name in parse_server_names(bytes(message)))


def test_client_hello_with_several_server_names_yields_all():
    def encode_vector(prefix_bytes, data):
        return len(data).to_bytes(prefix_bytes) + data

    def encode_extension(*server_names):
        name_list = b"".join(b"\0" + encode_vector(2, server_name) for server_name in server_names)
        return b"\0\0" + encode_vector(2, encode_vector(2, name_list))

    body = bytes(34) + bytes(4) + encode_vector(2, encode_extension(b"a", b"b") + encode_extension(b"c"))
    assert parse_server_names(b"\x01" + encode_vector(3, body)) == [b"a", b"b", b"c"]
