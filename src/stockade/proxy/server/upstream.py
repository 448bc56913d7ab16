"""The upstream proxy: the user's own HTTP or SOCKS5 proxy, if any, which receives the allowed requests."""

from __future__ import annotations

import os
import sys
from base64 import b64encode
from contextlib import suppress
from functools import cache, lru_cache
from ipaddress import ip_address, ip_network
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from stockade.common.record import Record
from stockade.policy.base.network_rules import is_address, is_loopback, join_authority, normalize_host
from stockade.proxy.server import socks
from stockade.proxy.server.errors import ProxyError
from stockade.proxy.server.stream import TcpStream

DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080, "socks": 1080}


class UpstreamProxy(Record):
    scheme: str
    host: str
    port: int
    credentials: tuple[bytes, bytes] | None

    @property
    def is_http_proxy(self) -> bool:
        return self.scheme.startswith("http")

    @property
    def authorization_headers(self) -> list[tuple[bytes, bytes]]:
        return (
            [(b"Proxy-Authorization", b"Basic " + b64encode(b":".join(self.credentials)))]
            if self.credentials
            else []
        )

    async def open_tunnel(self, stream: TcpStream, host: str, port: int) -> None:
        """Request a tunnel to `host` and `port` on `stream`, which is connected to this proxy."""
        if not self.is_http_proxy:
            await socks.request_tunnel(stream, host, port, self.credentials)
            return
        target = join_authority(host, port).encode()
        parser = h11.Connection(h11.CLIENT)
        request = h11.Request(
            method=b"CONNECT", target=target, headers=[(b"Host", target), *self.authorization_headers]
        )
        stream.write(parser.send(request) + parser.send(h11.EndOfMessage()))
        try:
            while not isinstance(event := parser.next_event(), h11.Response):
                if event is h11.NEED_DATA:
                    parser.receive_data(await stream.read())
        except h11.RemoteProtocolError:
            raise ConnectionError("the upstream proxy sent no valid HTTP response to CONNECT") from None
        if event.status_code >= 300:
            raise ConnectionError(f"the upstream proxy responded to CONNECT with status {event.status_code}")
        stream.unread(parser.trailing_data[0])


@lru_cache(1024)
def find_upstream_proxy(scheme: str, host: str, port: int) -> UpstreamProxy | None:
    """Return the proxy for `host` from the user's environment variables, or else the system's settings."""
    proxy_urls = _load_proxy_urls()
    url = proxy_urls.get(scheme) or proxy_urls.get("all")
    if not url or is_loopback(host) or _is_proxy_bypassed(host, port, proxy_urls.get("no", "")):
        return None
    return parse_upstream_url(url)


def parse_upstream_url(url: str) -> UpstreamProxy:
    try:
        parts = urlsplit(url if "://" in url else "http://" + url)
        credentials = None
        if parts.username is not None:
            credentials = unquote_to_bytes(parts.username), unquote_to_bytes(parts.password or "")
        default_port = DEFAULT_PORTS[parts.scheme]
        return UpstreamProxy(
            parts.scheme, normalize_host(parts.hostname or ""), parts.port or default_port, credentials
        )
    except (ValueError, KeyError):
        # Commands can read this message, so it omits `url`, which may contain a password.
        raise ProxyError(
            502,
            "Stockade cannot use this machine's proxy setting; set HTTP_PROXY, HTTPS_PROXY and ALL_PROXY "
            "to an http://, https:// or socks5:// URL, or unset them",
        ) from None


@cache
def _load_proxy_urls() -> dict[str, str]:
    if sys.platform == "linux" and not any(name.lower().endswith("_proxy") for name in os.environ):
        return {}  # Importing urllib.request would delay the first request.
    from urllib.request import getproxies

    return getproxies()


def _is_proxy_bypassed(host: str, port: int, no_proxy: str) -> bool:
    from urllib.request import proxy_bypass

    if is_address(host):  # `proxy_bypass` does not support CIDR ranges in NO_PROXY.
        for entry in no_proxy.split(","):
            with suppress(ValueError):
                if ip_address(host) in ip_network(entry.strip(), strict=False):
                    return True
    return bool(proxy_bypass(join_authority(host, port)))
