"""SOCKS5 (RFC 1928) with password authentication (RFC 1929).

The proxy process is the server for commands, and the client of an upstream proxy.
"""

from __future__ import annotations

import socket

from stockade.policy.base.network_rules import is_address, normalize_host
from stockade.proxy.server.errors import MalformedRequestError, ProxyError
from stockade.proxy.server.stream import TcpStream

VERSION = b"\x05"
_METHOD_NO_AUTH, _METHOD_PASSWORD, _METHOD_NONE_ACCEPTABLE = 0, 2, 255
_COMMAND_CONNECT = 1
_ADDRESS_IPV4, _ADDRESS_DOMAIN, _ADDRESS_IPV6 = 1, 3, 4
_AUTH_VERSION = b"\x01"
_REPLY_SUCCEEDED, _REPLY_FAILED, _REPLY_NOT_ALLOWED, _REPLY_UNREACHABLE, _REPLY_NOT_SUPPORTED = 0, 1, 2, 4, 7
_REPLY_CODE_BY_HTTP_STATUS = {
    403: _REPLY_NOT_ALLOWED,
    501: _REPLY_NOT_SUPPORTED,
    502: _REPLY_UNREACHABLE,
    504: _REPLY_UNREACHABLE,
}


async def negotiate_authentication(client: TcpStream, *, is_required: bool) -> tuple[bytes, bytes] | None:
    """Select an authentication method, and return the user name and password if `client` offers them.

    After receiving credentials, the caller must send `build_authentication_reply`.
    """
    await client.read_exactly(len(VERSION))
    methods = await _read_length_prefixed(client)
    if _METHOD_PASSWORD in methods:
        client.write(VERSION + bytes([_METHOD_PASSWORD]))
        await client.read_exactly(len(_AUTH_VERSION))
        return await _read_length_prefixed(client), await _read_length_prefixed(client)
    if is_required or _METHOD_NO_AUTH not in methods:
        client.write(VERSION + bytes([_METHOD_NONE_ACCEPTABLE]))
        raise ProxyError(407, "the client offered no acceptable SOCKS5 authentication method")
    client.write(VERSION + bytes([_METHOD_NO_AUTH]))
    return None


def build_authentication_reply(*, is_accepted: bool) -> bytes:
    return _AUTH_VERSION + bytes([_REPLY_SUCCEEDED if is_accepted else _REPLY_FAILED])


async def read_request(client: TcpStream) -> tuple[str, int]:
    """Return the normalized host and the port of a CONNECT request."""
    try:
        command, host, port = await _read_message(client)
        if command != _COMMAND_CONNECT:
            raise ProxyError(501, f"Stockade's proxy supports only SOCKS5 CONNECT, got command {command}")
        if not port:
            raise ValueError("the port must be between 1 and 65535, got 0")
        return normalize_host(host.decode()), port
    except ValueError as error:
        raise MalformedRequestError(error) from None


def build_reply(error: ProxyError | None) -> bytes:
    reply_code = _REPLY_CODE_BY_HTTP_STATUS.get(error.status, _REPLY_FAILED) if error else _REPLY_SUCCEEDED
    return _encode_message(reply_code, "0.0.0.0", 0)


async def request_tunnel(
    upstream: TcpStream, host: str, port: int, credentials: tuple[bytes, bytes] | None
) -> None:
    """Perform the client's side of the handshake, so that `upstream` connects to `host` and `port`."""
    methods = [_METHOD_NO_AUTH, _METHOD_PASSWORD] if credentials else [_METHOD_NO_AUTH]
    upstream.write(VERSION + _add_length_prefix(bytes(methods)))
    version, method = await upstream.read_exactly(2)
    _check_version(version)
    is_accepted = method == _METHOD_NO_AUTH
    if method == _METHOD_PASSWORD and credentials:
        upstream.write(
            _AUTH_VERSION + _add_length_prefix(credentials[0]) + _add_length_prefix(credentials[1])
        )
        _, reply_code = await upstream.read_exactly(2)
        is_accepted = reply_code == _REPLY_SUCCEEDED
    if not is_accepted:
        raise ConnectionError("authentication with the upstream proxy failed")
    upstream.write(_encode_message(_COMMAND_CONNECT, host, port))
    reply_code, _, _ = await _read_message(upstream)
    if reply_code != _REPLY_SUCCEEDED:
        raise ConnectionError(f"the upstream proxy replied with SOCKS5 error {reply_code}")


def _check_version(version: int) -> None:
    if bytes([version]) != VERSION:
        raise ValueError(f"the peer does not use SOCKS5: the version byte is {version}")


def _encode_message(code: int, host: str, port: int) -> bytes:
    """Encode a request or a reply, which have the same format. `code` is the command or the reply code."""
    if not is_address(host):
        address = bytes([_ADDRESS_DOMAIN]) + _add_length_prefix(host.encode())
    elif ":" in host:
        address = bytes([_ADDRESS_IPV6]) + socket.inet_pton(socket.AF_INET6, host)
    else:
        address = bytes([_ADDRESS_IPV4]) + socket.inet_aton(host)
    return VERSION + bytes([code, 0]) + address + port.to_bytes(2)


async def _read_message(stream: TcpStream) -> tuple[int, bytes, int]:
    """Return the code, host and port of a request or a reply."""
    version, code, _, address_type = await stream.read_exactly(4)
    _check_version(version)
    if address_type == _ADDRESS_DOMAIN:
        host = await _read_length_prefixed(stream)
    elif address_type == _ADDRESS_IPV4:
        host = socket.inet_ntop(socket.AF_INET, await stream.read_exactly(4)).encode()
    elif address_type == _ADDRESS_IPV6:
        host = socket.inet_ntop(socket.AF_INET6, await stream.read_exactly(16)).encode()
    else:
        raise ValueError(f"the SOCKS5 address type must be 1, 3 or 4, got {address_type}")
    return code, host, int.from_bytes(await stream.read_exactly(2))


def _add_length_prefix(data: bytes) -> bytes:
    return bytes([len(data)]) + data


async def _read_length_prefixed(stream: TcpStream) -> bytes:
    (length,) = await stream.read_exactly(1)
    return await stream.read_exactly(length)
