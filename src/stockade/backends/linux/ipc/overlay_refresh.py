"""The runner's requests to the monitor to refresh the overlays.

An overlay caches a dentry for each name that a command looks up, and so misses later changes on the host.
Only the monitor can drop that cache, and the call is slow because it waits for every CPU. The runner
therefore requests a refresh as soon as its last child exits. No lookup happens after that, so the next
command rarely has to wait.
"""

from __future__ import annotations

import os
import select
import sys
import time

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from stockade.backends.posix.channel import Channel

_REFRESH_REQUEST, _REFRESH_ACK = b"r", b"a"
_THROTTLE_INTERVAL_SECONDS = 0.005  # A burst of commands shares one refresh of the throttled overlays.


class OverlayRefreshClient:
    """The runner's end of the protocol."""

    def __init__(self, monitor_channel: Channel) -> None:
        self._monitor_channel = monitor_channel
        self._may_be_stale = False
        self._is_ack_pending = False

    def request_refresh_if_stale(self) -> None:
        if self._may_be_stale:
            self._request_refresh()

    def wait_until_fresh(self, *, has_client_accessed_overlay: bool) -> None:
        """Wait for a refresh before a command starts. The client's own lookups also fill the cache."""
        if self._may_be_stale or has_client_accessed_overlay:
            self._request_refresh()
        self._wait_for_ack()
        self._may_be_stale = True

    def _request_refresh(self) -> None:
        self._wait_for_ack()
        os.write(self._monitor_channel.fd, _REFRESH_REQUEST)
        self._may_be_stale, self._is_ack_pending = False, True

    def _wait_for_ack(self) -> None:
        if self._is_ack_pending:
            os.read(self._monitor_channel.fd, 1)
            self._is_ack_pending = False


class OverlayRefreshServer:
    """The monitor's end of the protocol.

    `immediate_fds` and `throttled_fds` are the file system contexts of overlays. The former are refreshed
    for every request, and the latter at most once per `_THROTTLE_INTERVAL_SECONDS`.
    """

    def __init__(
        self,
        runner_fd: int | None = None,
        immediate_fds: Sequence[int] = (),
        throttled_fds: Sequence[int] = (),
    ) -> None:
        self.runner_fd = runner_fd  # The socket to the runner, or None if the sandbox has no overlays.
        self._immediate_fds = immediate_fds
        self._throttled_fds = throttled_fds
        self._last_throttled_time = 0.0
        self._next_throttled_time = float("inf")

    def serve_until_readable(self, fds: Sequence[int], timeout_seconds: float) -> list[int]:
        """Serve requests until some of `fds` are readable, and return those. Return [] after a timeout."""
        deadline = time.monotonic() + timeout_seconds
        poller = select.poll()
        for fd in fds if self.runner_fd is None else (*fds, self.runner_fd):
            poller.register(fd, select.POLLIN)
        while (now := time.monotonic()) < deadline:
            events = poller.poll(max(min(deadline, self._next_throttled_time) - now, 0) * 1000)
            readable_fds = [fd for fd, _ in events]
            if self.runner_fd in readable_fds:
                readable_fds.remove(self.runner_fd)
                self._handle_request(self.runner_fd)
            self._refresh_throttled_if_due()
            if readable_fds:
                return readable_fds
        return []

    def _handle_request(self, runner_fd: int) -> None:
        try:
            if os.read(runner_fd, 1):
                for context_fd in self._immediate_fds:
                    syscalls.drop_dentry_cache(context_fd)
                self._next_throttled_time = self._last_throttled_time + _THROTTLE_INTERVAL_SECONDS
                self._refresh_throttled_if_due()
                os.write(runner_fd, _REFRESH_ACK)
        except ConnectionError:
            pass  # The runner has exited. The monitor's event loop detects that through the pidfd.

    def _refresh_throttled_if_due(self) -> None:
        if (now := time.monotonic()) >= self._next_throttled_time:
            self._next_throttled_time, self._last_throttled_time = float("inf"), now
            for context_fd in self._throttled_fds:
                syscalls.drop_dentry_cache(context_fd)
