"""Creates sockets on the host's or the sandbox's loopback interface, in the client and proxy processes."""

from __future__ import annotations

import errno
import os
import sys

from stockade.common.errors import StockadeError
from stockade.common.lowlevel import c_socket

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

LISTEN_BACKLOG = 4096
_IPV6_UNAVAILABLE_ERRNOS = (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)


def get_address_family(address: str) -> int:
    return c_socket.AF_INET6 if ":" in address else c_socket.AF_INET


def create_sandbox_socket(socket_source: c_socket.socket, family: int) -> c_socket.socket:
    """Return a new TCP socket in the sandbox's network namespace. See `SandboxInstance.socket_source_fd`."""
    if sys.platform == "linux":
        socket_source.send(bytes([family]))
        reply, ancillary_data, _, _ = socket_source.recvmsg(
            1, c_socket.CMSG_SPACE(4), c_socket.MSG_CMSG_CLOEXEC
        )
        if not reply:
            raise OSError(errno.EPIPE, "the sandbox has exited")
        if ancillary_data:
            return c_socket.socket(fileno=int.from_bytes(ancillary_data[0][2][:4], sys.byteorder))
    raise OSError(errno.EAFNOSUPPORT, os.strerror(errno.EAFNOSUPPORT))


def create_listener(
    create_socket: Callable[[int], c_socket.socket],
    address: str,
    port: int,
    *,
    purpose: str,
    is_optional: bool = False,
) -> c_socket.socket | None:
    """Return a listening socket, or raise a `StockadeError` that names `purpose`.

    `create_socket` takes an address family. Returns None if `is_optional` and the machine has no IPv6.
    """
    listener = None
    try:
        listener = create_socket(get_address_family(address))
        listener.setsockopt(c_socket.SOL_SOCKET, c_socket.SO_REUSEADDR, 1)
        listener.bind((address, port))
        listener.listen(LISTEN_BACKLOG)
    except OSError as error:
        if listener:
            listener.close()
        if is_optional and error.errno in _IPV6_UNAVAILABLE_ERRNOS:
            return None
        hint = "choose another port or address"
        if error.errno == errno.EADDRINUSE:
            hint = "stop the process that uses the port, or choose another port"
        raise StockadeError(
            f"cannot listen on {address} port {port} for {purpose}: {error.strerror}; {hint}"
        ) from None
    return listener
