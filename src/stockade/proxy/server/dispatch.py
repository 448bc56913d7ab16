"""Serves a connection to the proxy's own port. The first byte distinguishes SOCKS5 from HTTP."""

from __future__ import annotations

import asyncio

from stockade.proxy.server import socks
from stockade.proxy.server.client_context import ClientContext, ProxyServices
from stockade.proxy.server.errors import ProxyError
from stockade.proxy.server.http_forward import ProxyHttpConnection
from stockade.proxy.server.stream import TcpStream
from stockade.proxy.server.tunnel import serve_tunnel


async def serve_client(services: ProxyServices, client: TcpStream) -> None:
    context = ClientContext(client, services)
    async with asyncio.timeout(services.timeout_seconds):
        first_byte = await client.read(1)
        client.unread(first_byte)
        socks_target = await _perform_socks_handshake(context) if first_byte == socks.VERSION else None
    if socks_target:
        await serve_tunnel(context, *socks_target, socks.build_reply)
        return
    connection = ProxyHttpConnection(context)
    await connection.serve_requests()
    if connection.tunnel_target:
        await serve_tunnel(context, *connection.tunnel_target, _build_connect_response)


async def _perform_socks_handshake(context: ClientContext) -> tuple[str, int]:
    """Authenticate a SOCKS5 client, and return the host and port that it requests."""
    client = context.client
    if credentials := await socks.negotiate_authentication(
        client, is_required=context.services.token is not None
    ):
        is_accepted = context.authenticate_client(credentials)
        client.write(socks.build_authentication_reply(is_accepted=is_accepted))
        if not is_accepted:
            raise ProxyError(407, "the SOCKS5 password is not the sandbox's token")
    try:
        host, port = await socks.read_request(client)
    except ProxyError as error:
        client.write(socks.build_reply(error))
        raise
    context.evidence = f"SOCKS5 CONNECT {host} port {port}"
    return host, port


def _build_connect_response(error: ProxyError | None) -> bytes:
    return error.build_http_response() if error else b"HTTP/1.1 200 Connection established\r\n\r\n"
