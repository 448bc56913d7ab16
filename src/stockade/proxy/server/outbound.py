"""Connects to an allowed host: resolves it once, checks its addresses, and connects to a checked address."""

from __future__ import annotations

import asyncio
import os
import ssl
from contextlib import ExitStack
from functools import cache

from stockade.policy.base.network_rules import is_address, join_authority
from stockade.proxy.server.access_control import AccessControl
from stockade.proxy.server.errors import ProxyError
from stockade.proxy.server.resolver import HostResolver
from stockade.proxy.server.stream import TcpStream, connect_to_any_address
from stockade.proxy.server.upstream import UpstreamProxy

_LOOKUP_TIMEOUT_WITH_UPSTREAM_SECONDS = 2
_get_tls_context = cache(ssl.create_default_context)


class OutboundConnector:
    def __init__(self, access_control: AccessControl, timeout_seconds: float) -> None:
        self._access_control = access_control
        self._timeout_seconds = timeout_seconds
        self._resolver = HostResolver()

    async def connect(
        self,
        host: str,
        port: int,
        upstream: UpstreamProxy | None,
        *,
        use_tunnel: bool = True,
        use_tls: bool = False,
    ) -> TcpStream:
        """Connect to a `host` that has passed `AccessControl.check_host`, or raise `ProxyError`.

        Without `use_tunnel`, the stream's peer is `upstream`, and requests must have absolute URLs.
        With `use_tls`, the stream is a TLS connection to `host`.
        """
        try:
            with ExitStack() as cleanup:
                async with asyncio.timeout(self._timeout_seconds):
                    stream = await self._connect_to_first_hop(host, port, upstream)
                    cleanup.callback(stream.abort)
                    if upstream and upstream.scheme == "https":
                        await _start_tls(stream, upstream.host)
                    if upstream and use_tunnel:
                        await upstream.open_tunnel(stream, host, port)
                    if use_tls:
                        await _start_tls(stream, host)
                cleanup.pop_all()
                return stream
        except TimeoutError:
            status, reason = 504, "the connection timed out"
        except (OSError, EOFError, ValueError) as error:
            status, reason = 502, f"the connection failed: {_describe_error(error)}"
        route = (
            f" through the upstream proxy {join_authority(upstream.host, upstream.port)}" if upstream else ""
        )
        raise ProxyError(status, f"Stockade allows {join_authority(host, port)}{route}, but {reason}")

    async def _connect_to_first_hop(self, host: str, port: int, upstream: UpstreamProxy | None) -> TcpStream:
        if upstream:
            await self._check_all_addresses(host, port)
            lookup_result = await self._resolver.resolve(upstream.host)
            return await connect_to_any_address(lookup_result.addresses, upstream.port)
        if is_address(host):  # An address passes `check_host` only if a rule names exactly that address.
            return await connect_to_any_address([host], port)
        lookup_result = await self._resolver.resolve(host)
        allowed_addresses = self._access_control.filter_addresses(
            host, port, lookup_result.addresses, lookup_result.local_addresses
        )
        return await connect_to_any_address(allowed_addresses, port)

    async def _check_all_addresses(self, host: str, port: int) -> None:
        """Deny `host` unless every address is allowed: an upstream proxy gets the name and may use any."""
        if is_address(host):
            return
        # On a corporate network, often only the proxy can resolve external names. Local lookups fail or hang.
        if result := await self._resolver.resolve_with_timeout(host, _LOOKUP_TIMEOUT_WITH_UPSTREAM_SECONDS):
            for address in result.addresses:
                self._access_control.filter_addresses(host, port, [address], result.local_addresses)


async def _start_tls(stream: TcpStream, host: str) -> None:
    loop = asyncio.get_running_loop()
    transport = await loop.start_tls(stream.transport, stream, _get_tls_context(), server_hostname=host)
    if transport is None:
        raise EOFError
    stream.transport = transport


def _describe_error(error: Exception) -> str:
    if isinstance(error, ConnectionError) and error.errno and os.name == "posix":
        return os.strerror(error.errno)  # asyncio replaces `strerror` with "Connect call failed".
    return getattr(error, "strerror", None) or str(error) or "the peer closed the connection"
