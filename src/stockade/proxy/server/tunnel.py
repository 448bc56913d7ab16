"""Serves a CONNECT or SOCKS5 tunnel. A host that TLS or HTTP names inside it must be the allowed host."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable

from stockade.proxy.server import tls
from stockade.proxy.server.client_context import ClientContext, parse_authority
from stockade.proxy.server.errors import MalformedRequestError, ProxyError
from stockade.proxy.server.http_forward import TunneledHttpConnection
from stockade.proxy.server.http_request import MAX_HEAD_BYTES
from stockade.proxy.server.stream import TcpStream
from stockade.proxy.server.upstream import find_upstream_proxy

_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n"  # Used by gRPC without TLS. The proxy cannot parse HTTP/2 headers.
# These patterns are as lenient as any server. Data that a server would parse as an HTTP request must not
# be relayed unchecked as another protocol.
_METHOD_REGEX = rb"\s*+[\w!#$%&'*+.^`|~-]{1,32}+"
_SPACE_REGEX = rb"[^\S\n]"
_NEWLINE_LOOKAHEAD_REGEX = rb"(?=[^\n]*+\n)"
# A request line without a version is HTTP/0.9, and its URL can still name a host.
_VERSION_OR_URL_REGEX = rb"(?:[^\n]*HTTP/|%b*+https?://)" % _SPACE_REGEX
_REQUEST_LINE_PATTERN = re.compile(
    _METHOD_REGEX + _SPACE_REGEX + _NEWLINE_LOOKAHEAD_REGEX + _VERSION_OR_URL_REGEX, re.IGNORECASE
)
# Matches data that further bytes could extend to a request line.
_PARTIAL_REQUEST_LINE_PATTERN = re.compile(rb"\s*+|%b(%b[^\n\0]*+)?" % (_METHOD_REGEX, _SPACE_REGEX))


async def serve_tunnel(
    context: ClientContext, host: str, port: int, build_reply: Callable[[ProxyError | None], bytes]
) -> None:
    """Check, open and relay a tunnel. `build_reply` encodes the result in the client's proxy protocol."""
    client, services = context.client, context.services
    try:
        services.access_control.check_host(host, port)
        upstream = find_upstream_proxy("http" if port == 80 else "https", host, port)
        server = await services.connector.connect(host, port, upstream)
    except ProxyError as error:
        await context.report_error(error)
        client.write(build_reply(error))
        raise
    try:
        client.write(build_reply(None))
        server.forward_to_stream(client)  # In SSH, SMTP and MySQL, the server sends first.
        if await _detect_tls(context, port):
            await _forward_client_hello(context, host, port, server)
        elif (sent_prefix := await _detect_http_request(client, server, port)) is not None:
            await TunneledHttpConnection(context, host, port, server, sent_prefix).serve_requests()
            return
        await client.relay_bidirectionally(server)
    finally:
        server.discard_input()
        await server.close()


async def _detect_tls(context: ClientContext, port: int) -> bool:
    """Return whether the client's data starts with a TLS record. The data stays unread."""
    prefix = await context.client.read(2)
    try:
        if not prefix or prefix[0] not in tls.RECORD_TYPES:
            return False
        if len(prefix) == 1:
            async with asyncio.timeout(context.services.timeout_seconds):
                prefix += await context.client.read(1)
        # Servers tolerate an invalid record version, so on port 443 the first byte is sufficient. On other
        # ports the major version must match too: the first byte may be part of another protocol's length.
        return port == 443 or prefix[1:] == b"\x03"
    finally:
        context.client.unread(prefix)


async def _forward_client_hello(context: ClientContext, host: str, port: int, server: TcpStream) -> None:
    """Send the ClientHello to `server` if each server name in it passes the check against `host`."""
    try:
        async with asyncio.timeout(context.services.timeout_seconds):
            records, server_names = await tls.read_client_hello(context.client)
        for server_name in server_names:
            context.services.access_control.check_claimed_host(
                host, port, parse_authority(server_name)[0], "the TLS server name"
            )
    except ProxyError as error:
        await context.report_error(error)
        context.client.write(tls.ACCESS_DENIED_ALERT)
        raise
    server.write(records)


async def _detect_http_request(client: TcpStream, server: TcpStream, port: int) -> bytes | None:
    """Return None unless `client` uses HTTP/1. Otherwise return the prefix already sent to `server`.

    A partial request line cannot be buffered, because it may be a complete message of another protocol.
    Forwarding it is safe: no server processes a request before it has the headers.
    """
    sent_prefix = b""
    if port == 80:
        return sent_prefix  # Servers on this port host many sites, so all data must pass the HTTP checks.
    while chunk := await client.read(MAX_HEAD_BYTES):
        prefix = sent_prefix + chunk
        if _REQUEST_LINE_PATTERN.match(prefix) and not prefix.startswith(_HTTP2_PREFACE):
            client.unread(prefix)
            return sent_prefix
        if not _PARTIAL_REQUEST_LINE_PATTERN.fullmatch(prefix):
            client.unread(chunk)
            break
        if len(prefix) > MAX_HEAD_BYTES:
            raise MalformedRequestError(f"the request line exceeds the limit of {MAX_HEAD_BYTES} bytes")
        server.write(chunk)
        sent_prefix = prefix
    return None
