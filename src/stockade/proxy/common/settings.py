"""The messages between the client process and the proxy process.

They use the proxy's stdin and stdout, and not its command line, because the settings contain the token.
The client sends `ProxySettings`. The proxy replies with `READY_MESSAGE`, and then sends each denial.
The client acknowledges each denial with `DENIAL_ACK_MESSAGE`, and finally sends `SHUTDOWN_MESSAGE`.
"""

from __future__ import annotations

from stockade.common.record import Record

READY_MESSAGE = b"s"
DENIAL_ACK_MESSAGE = b"r"
SHUTDOWN_MESSAGE = b"f"

# A listener's file descriptor, then the addresses and the port to which its connections are relayed.
RelayRoute = tuple[int, tuple[str, ...], int]


class ProxySettings(Record):
    allow_hosts: tuple[str, ...]
    # The proxy's password. Set if the sandbox shares the host's loopback interface, where any process on
    # the host can connect to the proxy.
    token: bytes | None
    listener: int | bytes  # The proxy's port: a file descriptor, or on Windows the result of `socket.share`.
    forwarded_routes: list[RelayRoute]  # From the sandbox's loopback interface to the host's.
    published_routes: list[RelayRoute]  # From the host's loopback interface to the sandbox's.
    socket_source_fd: int | None  # See `SandboxInstance.socket_source_fd`.
    timeout_seconds: float  # For reading a request head or a handshake, and for connecting to a host.
    max_connections: int
    client_pid: int
    # The debug log's pipe, if the log is on: a file descriptor, or on Windows a handle in the proxy process.
    log_pipe: int | None = None
