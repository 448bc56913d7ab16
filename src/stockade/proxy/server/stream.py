"""The proxy process's TCP connections, and the functions that open them to already checked addresses.

A coroutine reads a connection during its handshake. After that, callbacks alone relay its data.
"""

from __future__ import annotations

import asyncio
import socket
import struct
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import ClassVar, cast

from stockade.proxy.common.listeners import get_address_family

CHUNK_BYTES = 256 << 10
# All connections share one buffer, because each read is copied out before the next read starts.
_RECEIVE_BUFFER = memoryview(bytearray(CHUNK_BYTES))
_ZERO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)  # close() then sends a TCP reset.
_CONNECTION_ATTEMPT_DELAY_SECONDS = 0.25  # Before the next address is tried in parallel (RFC 8305).


class TcpStream(asyncio.BufferedProtocol):
    """A connection that buffers about `CHUNK_BYTES` in each direction, however slow either peer is.

    asyncio's own streams wake a task for each chunk, which a relay does not need. Only one task at a time
    may wait on a stream.
    """

    total_read_count: ClassVar[int] = 0  # Summed over all streams.
    _open_streams: ClassVar[set[TcpStream]] = set()

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.is_at_eof = False  # The peer will send no more data.
        self.is_broken = False  # The input ended with an error instead of a FIN.
        self.is_closed = False  # The connection is closed in both directions.
        self._read_buffer = bytearray()
        self._on_data: Callable[[bytes], None] = self._buffer_data
        self._on_eof: Callable[[], None] = _ignore_event
        self._source: TcpStream | None = None  # The stream whose input is forwarded to this stream.
        self._is_write_buffer_full = False
        self._has_written_eof = False
        self._waiter: asyncio.Future[None] | None = None

    @classmethod
    def has_any_unsent_data(cls) -> bool:
        return any(stream.transport.get_write_buffer_size() for stream in cls._open_streams)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition` is true. It is tested after this stream's events and each `wake_waiter`."""
        while not condition():
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter

    def wake_waiter(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    async def read(self, max_bytes: int = CHUNK_BYTES) -> bytes:
        """Return between 1 and `max_bytes` bytes, or no bytes at EOF."""
        if not self._read_buffer:
            self._set_reading_paused(False)
            await self.wait_until(lambda: self._read_buffer or self.is_at_eof)
        data = bytes(self._read_buffer[:max_bytes])
        del self._read_buffer[:max_bytes]
        return data

    async def read_exactly(self, byte_count: int) -> bytes:
        data = bytearray()
        while len(data) < byte_count:
            if not (chunk := await self.read(byte_count - len(data))):
                raise EOFError
            data += chunk
        return bytes(data)

    def unread(self, data: bytes) -> None:
        """Push `data` back to the start of the input."""
        self._read_buffer[:0] = data

    def write(self, data: bytes) -> None:
        if not (self._has_written_eof or self.transport.is_closing()):
            self.transport.write(data)

    async def drain(self) -> None:
        await self.wait_until(lambda: not self._is_write_buffer_full or self.is_closed)

    def write_eof(self) -> None:
        """Half-close the connection. The peer can still send."""
        if self._has_written_eof or self.transport.is_closing():
            return
        self._has_written_eof = True
        if self.transport.can_write_eof():
            with suppress(OSError):
                self.transport.write_eof()
        else:
            self.transport.close()  # A TLS transport cannot be half-closed.

    def propagate_eof(self, source: TcpStream) -> None:
        """End the output as the input of `source` ended, so a truncated download does not look complete."""
        if not source.is_broken or self.transport.is_closing():
            self.write_eof()
        elif self.transport.get_write_buffer_size():
            self.transport.close()
        else:
            self.reset()

    def abort(self) -> None:
        if not self.transport.is_closing():
            self.transport.abort()

    def reset(self) -> None:
        """Abort with a TCP reset, which the peer cannot mistake for a normal EOF."""
        if not self.transport.is_closing():
            self._set_socket_option(socket.SOL_SOCKET, socket.SO_LINGER, _ZERO_LINGER)
            self.transport.abort()

    async def close(self) -> None:
        """Close and wait for the write buffer to drain, so that a slow peer counts as an open connection."""
        if not self.transport.is_closing():
            self.transport.close()
        await self.wait_until(lambda: self.is_closed)

    def forward_to_stream(
        self,
        sink: TcpStream,
        on_data: Callable[[bytes], None] | None = None,
        on_eof: Callable[[], None] | None = None,
    ) -> None:
        """Forward all input to `sink`, and pause reading while the write buffer of `sink` is full.

        `on_data` replaces `sink.write`, and `on_eof` replaces `sink.propagate_eof`.
        """
        self._on_data = on_data or sink.write
        self._on_eof = on_eof or (lambda: sink.propagate_eof(self))
        sink._source = self
        self._set_reading_paused(sink._is_write_buffer_full)
        if self._read_buffer:
            data, self._read_buffer = bytes(self._read_buffer), bytearray()
            self._on_data(data)
        if self.is_at_eof:
            self._on_eof()

    def discard_input(self) -> None:
        """Discard buffered and future input, and stop forwarding to another stream."""
        self._on_data = self._on_eof = _ignore_event
        self._read_buffer.clear()
        self._set_reading_paused(False)

    async def relay_bidirectionally(self, other: TcpStream) -> None:
        """Relay data to and from `other`, until both streams reach EOF or one is closed."""

        def handle_eof(source: TcpStream, sink: TcpStream) -> None:
            sink.propagate_eof(source)
            self.wake_waiter()

        other.forward_to_stream(self, on_eof=lambda: handle_eof(other, self))
        self.forward_to_stream(other, on_eof=lambda: handle_eof(self, other))
        await self.wait_until(
            lambda: (self.is_at_eof and other.is_at_eof) or self.is_closed or other.is_closed
        )

    # The remaining public methods implement `asyncio.BufferedProtocol`.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self._open_streams.add(self)
        self._set_socket_option(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._set_socket_option(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _RECEIVE_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self._on_data(_RECEIVE_BUFFER[:nbytes].tobytes())
        TcpStream.total_read_count += 1

    def eof_received(self) -> bool:
        self.is_at_eof = True
        self._on_eof()
        self.wake_waiter()
        return self.transport.can_write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open_streams.discard(self)
        self.is_broken = exc is not None and not self.is_at_eof
        self.is_at_eof = self.is_closed = True
        self._on_eof()
        self._on_data, self._on_eof, self._source = _ignore_event, _ignore_event, None
        self.wake_waiter()

    def pause_writing(self) -> None:
        self._is_write_buffer_full = True
        if self._source:
            self._source._set_reading_paused(True)

    def resume_writing(self) -> None:
        self._is_write_buffer_full = False
        if self._source:
            self._source._set_reading_paused(False)
        self.wake_waiter()

    def _buffer_data(self, data: bytes) -> None:
        self._read_buffer += data
        if len(self._read_buffer) >= CHUNK_BYTES:
            self._set_reading_paused(True)
        self.wake_waiter()

    def _set_reading_paused(self, is_paused: bool) -> None:
        if self.is_at_eof or self.transport.is_closing():
            return
        if is_paused:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def _set_socket_option(self, level: int, option: int, value: int | bytes) -> None:
        with suppress(OSError):  # setsockopt() can fail if the peer has already disconnected.
            self.transport.get_extra_info("socket").setsockopt(level, option, value)


def _ignore_event(*_: object) -> None:
    pass


async def connect_to_address(address: str, port: int, sock: socket.socket | None = None) -> TcpStream:
    """Connect to the IP address `address`, with the unconnected socket `sock` or a new one."""
    loop = asyncio.get_running_loop()
    sock = sock or socket.socket(get_address_family(address))
    try:
        sock.setblocking(False)
        await loop.sock_connect(sock, (address, port))
    except BaseException:
        sock.close()
        raise
    _, stream = await loop.create_connection(TcpStream, sock=sock)
    return stream


async def connect_to_any_address(
    addresses: Sequence[str],
    port: int,
    connect: Callable[[str, int], Awaitable[TcpStream]] = connect_to_address,
) -> TcpStream:
    """Return the first connection that succeeds (Happy Eyeballs), so a broken IPv6 route only adds a delay.

    asyncio implements this only for a host name, which it would resolve again after the address check.
    """
    if len(addresses) == 1:
        return await connect(addresses[0], port)
    untried_addresses = list(addresses)
    attempts: list[asyncio.Future[TcpStream]] = []
    successful_attempt = None
    try:
        while successful_attempt is None:
            if untried_addresses:
                attempts.append(asyncio.ensure_future(connect(untried_addresses.pop(0), port)))
            pending_attempts = [attempt for attempt in attempts if not attempt.done()]
            if not pending_attempts:
                return attempts[0].result()  # Every attempt has failed, so this raises the first error.
            timeout_seconds = _CONNECTION_ATTEMPT_DELAY_SECONDS if untried_addresses else None
            await asyncio.wait(pending_attempts, timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED)
            successful_attempt = next(filter(_has_connected, attempts), None)
        return successful_attempt.result()
    finally:
        for attempt in attempts:
            if not _has_connected(attempt):
                attempt.cancel()
            elif attempt is not successful_attempt:
                attempt.result().abort()


def _has_connected(attempt: asyncio.Future[TcpStream]) -> bool:
    return attempt.done() and not attempt.exception()
