"""The entry point of the proxy process.

The process reads its settings from stdin and writes denials to stdout. It exits when the controller, in the
process that opened the sandbox, requests a shutdown or exits.
"""

from __future__ import annotations

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
from collections import deque
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import cast

from stockade.backends import runner_protocol
from stockade.common.debug_log import log_debug, start_helper_log
from stockade.proxy.common.listeners import create_sandbox_socket, get_address_family
from stockade.proxy.common.settings import DENIAL_ACK_MESSAGE, READY_MESSAGE, ProxySettings
from stockade.proxy.server.acceptor import ConnectionAcceptor, ConnectionHandler
from stockade.proxy.server.errors import RequestDeniedError
from stockade.proxy.server.stream import CHUNK_BYTES, TcpStream, connect_to_address

_RESERVED_FD_COUNT = 128
_PARENT_CHECK_INTERVAL_SECONDS = 0.5


def main() -> None:
    gc.freeze()
    gc.enable()  # The bootstrap code disabled the collector, because imports create no garbage.
    # After one large block is freed, glibc keeps blocks of that size in the heap. Otherwise each chunk
    # would be mapped and paged in again.
    bytes(8 * CHUNK_BYTES)
    with suppress(EOFError):
        asyncio.run(_run_proxy(ProxySettings(**runner_protocol.read_request(partial(os.read, 0)))))


async def _run_proxy(settings: ProxySettings) -> None:
    if log_pipe := settings.log_pipe:
        if sys.platform == "win32":
            import msvcrt

            log_pipe = msvcrt.open_osfhandle(log_pipe, os.O_WRONLY)
        start_helper_log("proxy", log_pipe)
    log_debug("started with PID %d and allow_hosts %s", os.getpid(), list(settings.allow_hosts))
    controller = _ControllerChannel(settings.client_pid)

    @cache
    def load_proxy_handler() -> ConnectionHandler:
        """Import the protocol modules on first use, so that they do not delay a forwarded port."""
        from stockade.proxy.server.client_context import ProxyServices
        from stockade.proxy.server.dispatch import serve_client

        return partial(serve_client, ProxyServices(settings, controller.record_denial))

    acceptor = ConnectionAcceptor(_reserve_connection_fds(settings.max_connections), settings.timeout_seconds)
    if sys.platform == "win32":
        listener = socket.fromshare(cast(bytes, settings.listener))
    else:
        listener = socket.socket(fileno=cast(int, settings.listener))
    acceptor.serve_proxy(listener, lambda client: load_proxy_handler()(client))
    acceptor.serve_relays(settings.forwarded_routes, connect_to_address, "the port is forwarded to the host")
    if settings.socket_source_fd is not None:
        socket_source = socket.socket(fileno=settings.socket_source_fd)
        # One thread, because the socket source handles one blocking request at a time.
        connect_to_sandbox = partial(_connect_to_sandbox, socket_source, ThreadPoolExecutor(1))
        acceptor.serve_relays(settings.published_routes, connect_to_sandbox, "the port is published")
    controller.send_message(READY_MESSAGE)
    await controller.shutdown_event.wait()
    await acceptor.drain_connections()
    os._exit(0)  # A normal exit would wait for threads that are blocked in getaddrinfo().


class _ControllerChannel:
    """The pipes to the controller. Exits this process as soon as the process `parent_pid` has exited."""

    def __init__(self, parent_pid: int) -> None:
        self.shutdown_event = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._pending_acks: deque[asyncio.Event] = deque()
        threading.Thread(target=self._read_messages, daemon=True).start()
        if sys.platform != "win32":
            # This process inherited the mask of the supervisor's thread, which blocks every signal.
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            self._poll_parent(parent_pid)

    async def record_denial(self, username: str, error: RequestDeniedError, evidence: str) -> None:
        """Send a denial to the controller, and wait for its acknowledgment."""
        self._pending_acks.append(ack_event := asyncio.Event())
        grant_fields = error.grant and error.grant.as_dict()
        self.send_message(
            runner_protocol.encode_request((username, error.target, error.rule, evidence, grant_fields))
        )
        await ack_event.wait()

    def send_message(self, message: bytes) -> None:
        try:
            sys.stdout.buffer.write(message)
            sys.stdout.buffer.flush()
        except OSError:
            os._exit(0)

    def _read_messages(self) -> None:
        with suppress(OSError):
            while message := os.read(0, 1):
                self._loop.call_soon_threadsafe(self._handle_message, message)
        os._exit(0)

    def _handle_message(self, message: bytes) -> None:
        if message == DENIAL_ACK_MESSAGE:
            self._pending_acks.popleft().set()
        else:
            self.shutdown_event.set()

    def _poll_parent(self, parent_pid: int) -> None:
        """Exit if the parent has exited. Stdin reaches no EOF while a fork of the parent holds the pipe."""
        if os.getppid() != parent_pid:
            os._exit(0)
        self._loop.call_later(_PARENT_CHECK_INTERVAL_SECONDS, self._poll_parent, parent_pid)


async def _connect_to_sandbox(
    socket_source: socket.socket, executor: Executor, address: str, port: int
) -> TcpStream:
    """Connect to `address` and `port` on the sandbox's loopback interface."""
    raw_socket = await asyncio.get_running_loop().run_in_executor(
        executor, create_sandbox_socket, socket_source, get_address_family(address)
    )
    return await connect_to_address(address, port, socket.socket(fileno=raw_socket.detach()))


def _reserve_connection_fds(max_connections: int) -> int:
    """Raise the soft RLIMIT_NOFILE for `max_connections`, at two descriptors each. Return how many fit."""
    if sys.platform == "win32":
        return max_connections
    import resource

    required_fd_count = 2 * max_connections + _RESERVED_FD_COUNT
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit, hard_limit = (
        required_fd_count if limit == resource.RLIM_INFINITY else limit for limit in limits
    )
    if soft_limit < required_fd_count:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(required_fd_count, hard_limit), limits[1]))
            soft_limit = min(required_fd_count, hard_limit)
    return max(1, (min(soft_limit, required_fd_count) - _RESERVED_FD_COUNT) // 2)
