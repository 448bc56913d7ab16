"""Parses HTTP/1 requests with h11 and serializes them again, so a server receives only what was checked."""

from __future__ import annotations

import asyncio
import re
from base64 import b64decode
from collections.abc import AsyncIterator, Sequence

import h11

from stockade.proxy.server.errors import MalformedRequestError, ProxyError
from stockade.proxy.server.stream import TcpStream

MAX_HEAD_BYTES = 64 << 10  # The head is the request line and the headers.
_BODY_TIMEOUT_FACTOR = 10  # The timeout for each read of a body, as a multiple of the timeout for a head.
_ABSOLUTE_URL_PATTERN = re.compile(rb"(https?)://([^/?#]*)([^#]*)", re.IGNORECASE)
_HOP_BY_HOP_HEADERS = frozenset(
    (b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"upgrade")
)
# These determine a request's destination and length. Listing them in Connection must not remove them.
_ROUTING_AND_FRAMING_HEADERS = frozenset((b"host", b"content-length", b"transfer-encoding"))


class HttpRequest:
    """A parsed request head. The body, if there is one, has not been read from `client` yet."""

    def __init__(self, client: TcpStream, parser: h11.Connection, event: h11.Request) -> None:
        self._client = client
        self._parser = parser
        self._raw_headers = event.headers.raw_items()
        self.method, self.target, self.version = event.method, event.target, event.http_version
        self.headers = {name.lower(): value for name, value in self._raw_headers}
        self._is_chunked = b"transfer-encoding" in self.headers
        self.has_body = self._is_chunked or b"content-length" in self.headers
        if self.version not in (b"1.0", b"1.1"):
            raise ProxyError(505, "Stockade's proxy supports only HTTP/1.0 and HTTP/1.1")
        if self._is_chunked and (b"content-length" in self.headers or self.version == b"1.0"):
            raise MalformedRequestError(
                "the body length is ambiguous: Transfer-Encoding is used with Content-Length or HTTP/1.0"
            )
        connection_header = b",".join(value for name, value in event.headers if name == b"connection")
        self._connection_options = {option.strip() for option in connection_header.lower().split(b",")}
        # No other upgrade is forwarded. After one to HTTP/2, requests could name hosts without a check.
        self.is_websocket_upgrade = self.headers.get(b"upgrade", b"").lower() == b"websocket"
        self.is_last = self.version == b"1.0" or b"close" in self._connection_options
        if not self.has_body:
            client.unread(parser.trailing_data[0])

    @property
    def credentials(self) -> tuple[bytes, bytes] | None:
        scheme, _, encoded_credentials = self.headers.get(b"proxy-authorization", b"").partition(b" ")
        try:
            username, _, password = b64decode(encoded_credentials).partition(b":")
        except ValueError:
            return None
        return (username, password) if scheme.lower() == b"basic" else None

    @property
    def summary(self) -> str:
        """The method and the target, without the query string, which may contain secrets."""
        return (self.method + b" " + self.target.partition(b"?")[0]).decode("latin-1")

    def split_target(self) -> tuple[str, bytes, bytes]:
        """Return the scheme, the authority, and the path with the query, of an absolute URL."""
        if not (match := _ABSOLUTE_URL_PATTERN.match(self.target)):
            raise MalformedRequestError(
                "the target must be an absolute http:// or https:// URL, unless the method is CONNECT"
            )
        scheme, authority, path = match.groups()
        return scheme.lower().decode(), authority, path if path.startswith(b"/") else b"/" + path

    def build_head(self, target: bytes, extra_headers: Sequence[tuple[bytes, bytes]] = ()) -> bytes:
        """Return the head to forward, with `target` and `extra_headers` and without hop-by-hop headers."""
        removed_names = _HOP_BY_HOP_HEADERS | (self._connection_options - _ROUTING_AND_FRAMING_HEADERS)
        headers = [header for header in self._raw_headers if header[0].lower() not in removed_names]
        headers += extra_headers
        if self.is_websocket_upgrade:
            headers += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
        elif self.is_last:
            headers.append((b"Connection", b"close"))
        return b"%s %s HTTP/%s\r\n%s\r\n" % (self.method, target, self.version, _encode_headers(headers))

    async def iter_body(self, timeout_seconds: float) -> AsyncIterator[bytes]:
        """Yield the body with newly encoded framing. Call only if `has_body` is true."""
        while not isinstance(event := _parse_next_event(self._parser), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                yield (
                    b"%x\r\n%s\r\n" % (len(event.data), event.data) if self._is_chunked else bytes(event.data)
                )
            else:
                async with asyncio.timeout(timeout_seconds * _BODY_TIMEOUT_FACTOR):
                    self._parser.receive_data(await self._client.read())
        self._client.unread(self._parser.trailing_data[0])
        if self._is_chunked:
            trailers = [
                trailer
                for trailer in event.headers.raw_items()
                if trailer[0].lower() not in _ROUTING_AND_FRAMING_HEADERS
            ]
            yield b"0\r\n%s\r\n" % _encode_headers(trailers)


async def read_request(client: TcpStream, timeout_seconds: float) -> HttpRequest | None:
    """Read the next request head, or return None at EOF. `timeout_seconds` starts at the first byte."""
    if not (data := await client.read(MAX_HEAD_BYTES)):
        return None
    remaining_bytes = MAX_HEAD_BYTES - len(data)
    parser = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)
    parser.receive_data(data)
    event = _parse_next_event(parser)
    if not isinstance(event, h11.Request):  # Most heads arrive in one read, and avoid the cost of a timer.
        async with asyncio.timeout(timeout_seconds):
            while not isinstance(event, h11.Request):
                if not remaining_bytes:
                    raise ProxyError(
                        431, f"Stockade's proxy accepts a request head of at most {MAX_HEAD_BYTES} bytes"
                    )
                data = await client.read(remaining_bytes)
                remaining_bytes -= len(data)
                parser.receive_data(data)
                event = _parse_next_event(parser)
    return HttpRequest(client, parser, event)


def _parse_next_event(parser: h11.Connection) -> object:
    try:
        return parser.next_event()
    except h11.RemoteProtocolError as error:
        raise MalformedRequestError(error, error.error_status_hint) from None


def _encode_headers(headers: Sequence[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%s: %s\r\n" % header for header in headers])
