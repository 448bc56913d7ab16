"""Accepts the proxy process's connections, up to a limit, and passes each to its listener's handler."""

from __future__ import annotations

import asyncio
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial

from stockade.common.debug_log import log_debug
from stockade.policy.base.network_rules import join_authority
from stockade.proxy.common.settings import RelayRoute
from stockade.proxy.server.errors import ProxyError
from stockade.proxy.server.stream import TcpStream, connect_to_any_address

ConnectionHandler = Callable[[TcpStream], Awaitable[None]]

_LINGER_SECONDS = 2
_ACCEPT_RETRY_DELAY_SECONDS = 0.1
_IDLE_INTERVAL_SECONDS = 0.001


class ConnectionAcceptor:
    def __init__(self, max_connections: int, timeout_seconds: float) -> None:
        self._max_connections = max_connections
        self._timeout_seconds = timeout_seconds
        self._loop = asyncio.get_running_loop()
        self._connection_tasks: set[asyncio.Task[None]] = set()
        self._connecting_tasks: set[asyncio.Task[None] | None] = set()  # Relays with no server stream yet.

    def serve_proxy(self, listener: socket.socket, handler: ConnectionHandler) -> None:
        """Call `handler` for each connection to `listener`. Above the limit, respond with status 503."""
        error = ProxyError(
            503, f"Stockade's proxy serves at most {self._max_connections} connections at once"
        )
        self._start_accepting(
            listener,
            partial(self._start_task, handler=handler, overload_response=error.build_http_response()),
        )

    def serve_relays(
        self, routes: Iterable[RelayRoute], connect: Callable[[str, int], Awaitable[TcpStream]], reason: str
    ) -> None:
        """Relay the connections of each route without inspection. `connect` opens the target's stream.

        `reason` tells the debug log why these connections are allowed.
        """

        def start_relay(addresses: Sequence[str], port: int, sock: socket.socket) -> None:
            if task := self._start_task(sock, partial(relay_connection, addresses, port)):
                self._connecting_tasks.add(task)
                task.add_done_callback(self._connecting_tasks.discard)

        async def relay_connection(addresses: Sequence[str], port: int, client: TcpStream) -> None:
            log_debug("allowed %s: %s", join_authority(addresses[0], port), reason)
            try:
                async with asyncio.timeout(self._timeout_seconds):
                    server = await connect_to_any_address(addresses, port, connect)
            except OSError:
                client.reset()  # After accept(), a reset is the closest equivalent of ECONNREFUSED.
                return
            self._connecting_tasks.discard(asyncio.current_task())
            try:
                await client.relay_bidirectionally(server)
            finally:
                await server.close()

        for listener_fd, addresses, port in routes:
            self._start_accepting(socket.socket(fileno=listener_fd), partial(start_relay, addresses, port))

    async def drain_connections(self) -> None:
        """Wait up to `_LINGER_SECONDS` to deliver data that commands wrote just before they exited."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while not await self._is_idle():
                    pass

    async def _is_idle(self) -> bool:
        """Return whether no data is buffered, and no data or connection arrives during one interval."""
        had_pending_data = self._connecting_tasks or TcpStream.has_any_unsent_data()
        initial_counts = TcpStream.total_read_count, len(self._connection_tasks)
        await asyncio.sleep(_IDLE_INTERVAL_SECONDS)
        final_counts = TcpStream.total_read_count, len(self._connection_tasks)
        return not (had_pending_data or self._connecting_tasks) and initial_counts == final_counts

    def _start_accepting(self, listener: socket.socket, on_accept: Callable[[socket.socket], object]) -> None:
        def accept_connection() -> None:
            try:
                on_accept(listener.accept()[0])
            except (BlockingIOError, ConnectionError):
                pass
            except OSError:  # After EMFILE the listener stays readable, so an immediate retry would spin.
                self._loop.remove_reader(listener)
                self._loop.call_later(
                    _ACCEPT_RETRY_DELAY_SECONDS, self._loop.add_reader, listener, accept_connection
                )

        def run_accept_loop() -> None:
            while True:
                try:
                    self._loop.call_soon_threadsafe(on_accept, listener.accept()[0])
                except OSError:
                    time.sleep(_ACCEPT_RETRY_DELAY_SECONDS)

        if sys.platform == "win32":
            # A socket's association with an I/O completion port is permanent. The listener must stay usable
            # after a restart of the proxy, so a thread calls the blocking accept() instead of asyncio.
            listener.setblocking(True)
            threading.Thread(target=run_accept_loop, daemon=True).start()
        else:
            listener.setblocking(False)
            self._loop.add_reader(listener, accept_connection)

    def _start_task(
        self, sock: socket.socket, handler: ConnectionHandler, overload_response: bytes = b""
    ) -> asyncio.Task[None] | None:
        """Return the task that serves `sock`. At the limit, send `overload_response` and return None."""
        if len(self._connection_tasks) >= self._max_connections:
            log_debug("rejected a connection: the limit of %d is reached", self._max_connections)
            with sock, suppress(OSError):
                sock.setblocking(False)
                sock.send(overload_response)
            return None
        task = self._loop.create_task(self._serve_connection(sock, handler))
        self._connection_tasks.add(task)
        task.add_done_callback(self._connection_tasks.discard)
        return task

    async def _serve_connection(self, sock: socket.socket, handler: ConnectionHandler) -> None:
        try:
            _, client = await self._loop.connect_accepted_socket(TcpStream, sock)
        except OSError:
            sock.close()
            return
        try:
            await handler(client)
        except (ProxyError, EOFError, TimeoutError) as error:
            # The error's message is not logged, because it can quote a URL or a header.
            log_debug(
                "closing a connection after %s, status %s",
                type(error).__name__,
                getattr(error, "status", None),
            )
            # close() with unread input sends a TCP reset, and the client could lose the error response.
            client.discard_input()
            client.write_eof()
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_SECONDS):
                    await client.read()
        finally:
            await client.close()
