"""Forwards cleartext HTTP that is sent to the proxy or inside a tunnel.

Every request on a connection is checked, not only the first. Responses reach the client unchanged, and are
parsed afterwards only to find where each one ends.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import Enum, auto
from functools import cache

import h11

from stockade.policy.base.network_rules import join_authority
from stockade.proxy.server.client_context import ClientContext, parse_authority
from stockade.proxy.server.errors import MalformedRequestError, ProxyError
from stockade.proxy.server.http_request import MAX_HEAD_BYTES, HttpRequest, read_request
from stockade.proxy.server.stream import TcpStream
from stockade.proxy.server.upstream import DEFAULT_PORTS, find_upstream_proxy

_END_OF_REQUEST = h11.EndOfMessage()


class ResponseState(Enum):
    IDLE = auto()  # Every request has a complete response, and the connection can be reused.
    IN_PROGRESS = auto()
    UNTRACKED = auto()  # Only EOF will show where the current response ends.
    SWITCHED = auto()  # The connection has been upgraded to a WebSocket.
    ENDED = auto()  # The server has sent EOF, or the connection is lost.


class ResponseForwarder:
    """Copies one server's responses to the client, and parses them to find the end of each."""

    def __init__(self, server: TcpStream, client: TcpStream, *, is_tunneled: bool) -> None:
        self.server = server
        self.state = ResponseState.IDLE
        self.has_response_started = False  # Part of the current response has been written to the client.
        self.has_sent_client_eof = False  # The server's EOF has been propagated to the client.
        self._client = client
        self._is_tunneled = is_tunneled
        self._request_count = 0
        self._parser = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)

    def expect_response(self, request: HttpRequest) -> None:
        """Track the response to `request`. Call after writing its head, before the event loop runs again."""
        self.has_response_started = False
        self._request_count += 1
        if self.state is not ResponseState.IDLE or (request.is_last and not request.is_websocket_upgrade):
            self.state = ResponseState.UNTRACKED
        else:
            self.state = ResponseState.IN_PROGRESS
            self._parser.send(_build_minimal_request(request.method == b"HEAD", request.is_websocket_upgrade))
            self._parser.send(_END_OF_REQUEST)
        if self._request_count == 1:
            self.server.forward_to_stream(self._client, self._forward_data, self._handle_server_eof)

    async def wait_for_tracked_response(self) -> None:
        """Wait for the end of the current response, unless only EOF can show where it ends."""
        await self._client.wait_until(
            lambda: self.state is not ResponseState.IN_PROGRESS or self._client.is_closed
        )

    async def wait_for_final_response(self) -> None:
        """Wait for the end of the response to the client's last request, even if that end is EOF."""
        await self._client.wait_until(
            lambda: self.state in (ResponseState.IDLE, ResponseState.ENDED) or self._client.is_closed
        )

    def _forward_data(self, data: bytes) -> None:
        self._client.write(data)
        self.has_response_started = True
        if self.state is ResponseState.IDLE:
            self.state = ResponseState.UNTRACKED
        elif self.state is ResponseState.IN_PROGRESS:
            self.state = self._parse_response_data(data)
            if self.state is not ResponseState.IN_PROGRESS:
                self._client.wake_waiter()

    def _parse_response_data(self, data: bytes) -> ResponseState:
        parser = self._parser
        parser.receive_data(data)
        try:
            while parser.their_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
                if parser.next_event() is h11.NEED_DATA:
                    return ResponseState.IN_PROGRESS
        except h11.RemoteProtocolError:
            return ResponseState.UNTRACKED  # The client's parser may be more lenient than h11.
        if parser.their_state is h11.SWITCHED_PROTOCOL:
            return ResponseState.SWITCHED
        if parser.their_state is h11.DONE and parser.our_state is h11.DONE and not parser.trailing_data[0]:
            parser.start_next_cycle()
            return ResponseState.IDLE
        return ResponseState.UNTRACKED

    def _handle_server_eof(self) -> None:
        if self.state is ResponseState.ENDED:
            return
        # Outside a tunnel, an idle server's EOF is not propagated: the next request may be for another host.
        if self.state is not ResponseState.IDLE or self._is_tunneled:
            self.has_sent_client_eof = True
            if self.has_response_started or self._request_count > 1 or self._is_tunneled:
                self._client.propagate_eof(self.server)  # Clients retry when a reused connection closes.
            else:
                self._client.write(
                    ProxyError(
                        502, "the server closed the connection without a response"
                    ).build_http_response()
                )
                self._client.write_eof()
        self.state = ResponseState.ENDED
        self._client.wake_waiter()


@cache
def _build_minimal_request(is_head: bool, is_websocket_upgrade: bool) -> h11.Request:
    """Return a request with only the properties from which h11 determines the framing of the response."""
    headers = [("Host", "server")]
    if is_websocket_upgrade:
        headers.append(("Upgrade", "websocket"))
    return h11.Request(method="HEAD" if is_head else "GET", target="/", headers=headers)


class _HttpConnection(ABC):
    """One client's requests. Each is checked, and is forwarded only after the previous response has ended."""

    def __init__(self, context: ClientContext) -> None:
        self._context = context
        self._forwarder: ResponseForwarder | None = None  # For the server that received the last request.
        self._is_sending_body = False

    @abstractmethod
    async def _route_request(self, request: HttpRequest) -> tuple[ResponseForwarder, bytes] | None:
        """Check `request`. Return its server's forwarder and the head to send, or None to stop serving."""

    async def serve_requests(self) -> None:
        """Read, check and forward each request. A `ProxyError` is sent to the client, and then raised."""
        try:
            while request := await self._read_next_request():
                self._context.evidence = request.summary
                if (route := await self._route_request(request)) is None:
                    return
                forwarder, head = route
                await self._send_request(request, head, forwarder)
                if forwarder.state is ResponseState.SWITCHED:
                    await self._context.client.relay_bidirectionally(forwarder.server)
                    return
        except TimeoutError:
            await self._send_error(ProxyError(408, "Stockade's proxy timed out reading the request"))
            raise
        except ProxyError as error:
            await self._send_error(error)
            raise

    async def _read_next_request(self) -> HttpRequest | None:
        client, forwarder = self._context.client, self._forwarder
        try:
            request = await read_request(client, self._context.services.timeout_seconds)
        except (ProxyError, TimeoutError):
            await self._wait_for_previous_response()
            raise
        if request is None:
            if forwarder and forwarder.state is not ResponseState.IDLE:
                forwarder.server.propagate_eof(client)
                await forwarder.wait_for_final_response()
            return None
        await self._wait_for_previous_response()
        return None if client.is_closed or (forwarder and forwarder.has_sent_client_eof) else request

    async def _send_request(self, request: HttpRequest, head: bytes, forwarder: ResponseForwarder) -> None:
        forwarder.server.write(head)
        forwarder.expect_response(request)
        if request.has_body:
            self._is_sending_body = True
            async for data in request.iter_body(self._context.services.timeout_seconds):
                forwarder.server.write(data)
                await forwarder.server.drain()
            self._is_sending_body = False
        if request.is_websocket_upgrade:
            # Only the response shows whether the client's next bytes are still HTTP.
            await forwarder.wait_for_tracked_response()
        if request.is_last and forwarder.state is not ResponseState.SWITCHED:
            self._context.client.discard_input()  # The next read returns only EOF.

    async def _send_error(self, error: ProxyError) -> None:
        await self._context.report_error(error)
        if self._forwarder:
            self._forwarder.server.discard_input()
            if self._is_sending_body and self._forwarder.has_response_started:
                return  # The server responded early, and the error would be inserted into its response.
        self._context.client.write(error.build_http_response())

    async def _wait_for_previous_response(self) -> None:
        """Keep the responses in order for a client that pipelines its requests."""
        if self._forwarder:
            await self._forwarder.wait_for_tracked_response()

    def _check_host_header(self, request: HttpRequest, host: str, port: int) -> None:
        if b"host" in request.headers:
            claimed_host, _ = parse_authority(request.headers[b"host"])
            self._context.services.access_control.check_claimed_host(
                host, port, claimed_host, "the Host header"
            )


class ProxyHttpConnection(_HttpConnection):
    """Serves requests whose target is an absolute URL, until the first CONNECT."""

    tunnel_target: tuple[str, int] | None = None  # The host and port of that CONNECT, not yet checked.
    _origin: tuple[str, str, int] | None = None  # The scheme, host and port of the last request.

    async def serve_requests(self) -> None:
        try:
            await super().serve_requests()
        finally:
            self._close_server_connection()

    async def _route_request(self, request: HttpRequest) -> tuple[ResponseForwarder, bytes] | None:
        if not self._context.authenticate_client(request.credentials):
            raise ProxyError(407, "Stockade's proxy requires the credentials in its sandbox's HTTP_PROXY")
        if request.method == b"CONNECT":
            self.tunnel_target = await self._read_connect_target(request)
            return None
        return await self._route_absolute_url(request)

    async def _read_connect_target(self, request: HttpRequest) -> tuple[str, int]:
        host, port = parse_authority(request.target)
        if port is None or request.headers.get(b"content-length", b"0") != b"0":
            raise MalformedRequestError("a CONNECT request must have the target HOST:PORT and no body")
        if request.has_body:  # Some clients declare an empty body. The tunnel's data follows it.
            async for _ in request.iter_body(self._context.services.timeout_seconds):
                pass
        return host, port

    async def _route_absolute_url(self, request: HttpRequest) -> tuple[ResponseForwarder, bytes]:
        services = self._context.services
        scheme, authority, target = request.split_target()
        host, port = parse_authority(authority)
        port = port or DEFAULT_PORTS[scheme]
        is_same_origin = self._origin == (scheme, host, port)
        if not is_same_origin:
            services.access_control.check_host(host, port)
        self._check_host_header(request, host, port)
        extra_headers = [] if b"host" in request.headers else [(b"Host", authority)]
        upstream = find_upstream_proxy(scheme, host, port)
        use_tunnel = True
        if upstream and upstream.is_http_proxy and scheme == "http":
            # Many proxies allow CONNECT only to port 443, so cleartext HTTP is sent with an absolute URL.
            if upstream.credentials and request.method.upper() == b"TRACE":
                raise ProxyError(
                    405,
                    "Stockade does not send TRACE through an upstream proxy, "
                    "because the response could contain that proxy's credentials",
                )
            use_tunnel = False
            target = f"http://{join_authority(host, port)}".removesuffix(":80").encode() + target
            extra_headers += upstream.authorization_headers
        if not (is_same_origin and self._forwarder and self._forwarder.state is ResponseState.IDLE):
            self._close_server_connection()
            server = await services.connector.connect(
                host, port, upstream, use_tunnel=use_tunnel, use_tls=scheme == "https"
            )
            self._forwarder = ResponseForwarder(server, self._context.client, is_tunneled=False)
            self._origin = scheme, host, port
        return self._forwarder, request.build_head(target, extra_headers)

    def _close_server_connection(self) -> None:
        if self._forwarder:
            self._forwarder.server.discard_input()
            self._forwarder.server.abort()
            self._forwarder = None


class TunneledHttpConnection(_HttpConnection):
    """Serves requests inside a tunnel. `server` has already received `sent_prefix` of the first request."""

    def __init__(
        self, context: ClientContext, host: str, port: int, server: TcpStream, sent_prefix: bytes
    ) -> None:
        super().__init__(context)
        self._host, self._port, self._sent_prefix = host, port, sent_prefix
        self._forwarder = ResponseForwarder(server, context.client, is_tunneled=True)

    async def _route_request(self, request: HttpRequest) -> tuple[ResponseForwarder, bytes]:
        if not request.target.startswith((b"/", b"*")):
            claimed_host, _ = parse_authority(request.split_target()[1])
            self._context.services.access_control.check_claimed_host(
                self._host, self._port, claimed_host, "the host in the URL"
            )
        self._check_host_header(request, self._host, self._port)
        head, sent_prefix, self._sent_prefix = request.build_head(request.target), self._sent_prefix, b""
        if not head.startswith(sent_prefix):
            raise MalformedRequestError("the request line is not in the form METHOD TARGET HTTP/VERSION")
        assert self._forwarder
        return self._forwarder, head[len(sent_prefix) :]
