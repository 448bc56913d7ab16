"""Socket utilities for all of Stockade's processes, chiefly the `Channel` that connects two of them."""

from __future__ import annotations

import os
import struct
import sys
from io import BytesIO

assert sys.platform != "win32"

from stockade.backends import runner_protocol
from stockade.common.lowlevel import c_socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

MAX_FD_COUNT = 250  # Per message.
_ANCILLARY_BUFFER_BYTES = c_socket.CMSG_SPACE(4 * MAX_FD_COUNT)
_MSG_CMSG_CLOEXEC = getattr(c_socket, "MSG_CMSG_CLOEXEC", 0)
_MSG_NOSIGNAL = getattr(c_socket, "MSG_NOSIGNAL", 0)


class Channel:
    """One end of a Unix stream socket that carries marshalled values and file descriptors."""

    def __init__(self, fd: int) -> None:
        self._socket = c_socket.socket(fileno=fd)
        self._socket.setblocking(True)  # The embedding program may have called socket.setdefaulttimeout().
        self.fd = fd

    @classmethod
    def create_pair(cls) -> tuple[Channel, Channel]:
        first_socket, second_socket = c_socket.socketpair()
        return cls(first_socket.detach()), cls(second_socket.detach())

    def send(self, value: Any, fds: Sequence[int] = ()) -> None:
        """Send `value` with `fds` attached. Raise `ConnectionError` if the peer has closed its end."""
        self.send_bytes(runner_protocol.encode_request(value), fds)

    def send_if_connected(self, value: Any, fds: Sequence[int] = ()) -> None:
        """Like `send`, but ignore a closed peer, which the next `receive` reports."""
        try:
            self.send(value, fds)
        except ConnectionError:
            pass

    def receive(self) -> tuple[Any, list[int]]:
        """Return the next value and its descriptors. Raise `EOFError` if the peer has closed its end.

        The peer must be trusted, because `marshal` is not safe on malicious input.
        """
        header, fds = self.receive_bytes(runner_protocol.REQUEST_HEADER.size)
        try:
            return runner_protocol.read_request(self._socket.recv, header), fds
        except ConnectionError:
            raise EOFError from None

    def peek(self) -> Any:
        """Return the next value without consuming it, or None unless one of at most 64 KiB is pending."""
        try:
            data = self._socket.recv(1 << 16, c_socket.MSG_PEEK | c_socket.MSG_DONTWAIT)
            return runner_protocol.read_request(BytesIO(data).read)
        except (OSError, EOFError):
            return None

    def send_bytes(self, data: bytes, fds: Sequence[int] = ()) -> None:
        """Send all of `data`, without framing, and with `fds` attached."""
        ancillary_data = (
            [(c_socket.SOL_SOCKET, c_socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
        )
        sent_bytes = self._socket.sendmsg([data], ancillary_data, _MSG_NOSIGNAL)
        if sent_bytes < len(data):
            self._socket.sendall(memoryview(data)[sent_bytes:], _MSG_NOSIGNAL)

    def receive_bytes(self, max_bytes: int) -> tuple[bytes, list[int]]:
        """Return up to `max_bytes`, or b"" at end of file, and the attached descriptors as close-on-exec."""
        try:
            data, ancillary_data, _, _ = self._socket.recvmsg(
                max_bytes, _ANCILLARY_BUFFER_BYTES, _MSG_CMSG_CLOEXEC
            )
        except ConnectionError:
            return b"", []
        fds = memoryview(ancillary_data[0][2]).cast("i").tolist() if ancillary_data else []
        if not _MSG_CMSG_CLOEXEC:
            for fd in fds:
                os.set_inheritable(fd, False)
        return data, fds

    def shutdown_write(self) -> None:
        """Send end of file to the peer. `close` does not while a fork of this process holds the socket."""
        self._shutdown(c_socket.SHUT_WR)

    def shutdown_read(self) -> None:
        """Make this end read end of file, as if the peer had closed the socket."""
        self._shutdown(c_socket.SHUT_RD)

    def close(self) -> None:
        self._socket.close()

    def _shutdown(self, direction: int) -> None:
        try:
            self._socket.shutdown(direction)
        except OSError:
            pass


def create_listener(family: int, address: str | tuple[str, int]) -> c_socket.socket:
    """Return a stream socket of `family` that listens on `address`."""
    listener = c_socket.socket(family)
    listener.bind(address)
    listener.listen(c_socket.SOMAXCONN)
    return listener
