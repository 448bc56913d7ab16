"""Copies data, in the client, between a command's pipes and the files or buffers that it must not access."""

from __future__ import annotations

import errno
import os
import select
import sys

assert sys.platform != "win32"

from stockade.backends.posix.helper_process import close_fds
from stockade.common.lowlevel import allocate_lock, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

CHUNK_BYTES = 1 << 16
_MAX_PIPE_CAPACITY_BYTES = 1 << 20


class Relay:
    """One direction of one stream. A relay owns its file descriptors, and is finished once it is `closed`."""

    closed = False
    write_error: OSError | None = None
    # The longest wait in poll(). A relay lowers it if its poll request can change without any event.
    poll_interval_seconds = 86400.0

    def get_poll_request(self) -> tuple[int, int]:
        """Return the file descriptor and the event mask to poll."""
        raise NotImplementedError

    def transfer_data(self) -> object:
        """Transfer one chunk, after poll() has reported the requested event."""
        raise NotImplementedError

    def handle_command_exit(self) -> None:
        """Flush the pending output, or stop the input. Idempotent."""
        raise NotImplementedError


class OutputRelay(Relay):
    """Passes the output on `source_fd` to `sink`, until the command's background processes close it too.

    The relay closes `extra_owned_fds` together with `source_fd`.
    """

    def __init__(self, source_fd: int, sink: Callable[[bytes], object], *extra_owned_fds: int) -> None:
        self.sink = sink
        self._source_fd = source_fd
        self._owned_fds = (source_fd, *extra_owned_fds)
        self._lock = allocate_lock()
        os.set_blocking(source_fd, False)

    def get_poll_request(self) -> tuple[int, int]:
        return self._source_fd, select.POLLIN

    def transfer_data(self) -> int:
        """Pass one chunk to the sink, and return its size in bytes."""
        with self._lock:
            if self.closed:
                return 0
            try:
                data = os.read(self._source_fd, CHUNK_BYTES)
            except BlockingIOError:
                return 0
            except OSError:
                data = b""  # read() on a pty master fails with EIO once the last slave descriptor is closed.
            try:
                if data:
                    self.sink(data)
                    return len(data)
            except OSError as error:
                if error.errno not in (errno.EPIPE, errno.ECONNRESET, errno.EIO):
                    self.write_error = error  # Output lost to an error such as ENOSPC must fail the command.
            self.closed = True
            close_fds(self._owned_fds)
            return 0

    def handle_command_exit(self) -> None:
        remaining_bytes = _MAX_PIPE_CAPACITY_BYTES  # A background process may write indefinitely.
        while remaining_bytes > 0 and (transferred_bytes := self.transfer_data()):
            remaining_bytes -= transferred_bytes


class InputRelay(Relay):
    """Writes `initial_data` to the command's `target_fd`, followed by the data of `source_fd` if any."""

    def __init__(self, source_fd: int | None, target_fd: int, initial_data: bytes = b"") -> None:
        self._source_fd = source_fd
        self._target_fd = target_fd
        self._pending_data = memoryview(initial_data)
        self._lock = allocate_lock()
        os.set_blocking(target_fd, False)

    def get_poll_request(self) -> tuple[int, int]:
        if self._pending_data or self._source_fd is None:
            return self._target_fd, select.POLLOUT
        return self._source_fd, select.POLLIN

    def transfer_data(self) -> None:
        with self._lock:
            try:
                if self.closed:
                    return
                if self._pending_data:
                    written_bytes = os.write(self._target_fd, self._pending_data[:CHUNK_BYTES])
                    self._pending_data = self._pending_data[written_bytes:]
                elif self._source_fd is not None:
                    self._pending_data = memoryview(os.read(self._source_fd, CHUNK_BYTES))
                    if not self._pending_data:
                        self._close()
                if not self._pending_data and self._source_fd is None:
                    self._close()
            except BlockingIOError:
                pass
            except OSError:
                self._close()

    def handle_command_exit(self) -> None:
        with self._lock:
            self._close()

    def _close(self) -> None:
        if not self.closed:
            self.closed = True
            close_fds((self._target_fd, self._source_fd))


def create_fd_output_relay(source_fd: int, destination_fd: int) -> OutputRelay:
    """Relay `source_fd` to a duplicate of `destination_fd`, so that the caller may close the original."""
    duplicate_fd = os.dup(destination_fd)
    return OutputRelay(source_fd, lambda data: write_all(duplicate_fd, data), duplicate_fd)


def write_all(fd: int, data: bytes) -> None:
    """Write all of `data`, and wait as necessary even if `fd` is non-blocking."""
    remaining_data = memoryview(data)
    while remaining_data:
        try:
            remaining_data = remaining_data[os.write(fd, remaining_data) :]
        except BlockingIOError:
            _poll_fds({fd: select.POLLOUT}, None)


def wait_until_readable(fd: int, timeout_seconds: float) -> bool:
    """Return whether `fd` has data or reaches end of file within `timeout_seconds`."""
    return fd in _poll_fds({fd: select.POLLIN}, timeout_seconds)


def poll_relays(relays: Sequence[Relay], watched_fd: int | None, timeout_seconds: float | None) -> bool:
    """Poll once, transfer the data of each ready relay, and return whether `watched_fd` is readable."""
    events_by_fd = {} if watched_fd is None else {watched_fd: select.POLLIN}
    relays_by_fd = {}
    for relay in relays:
        if not relay.closed:
            fd, events_by_fd[fd] = relay.get_poll_request()
            relays_by_fd[fd] = relay
            if timeout_seconds is None or relay.poll_interval_seconds < timeout_seconds:
                timeout_seconds = relay.poll_interval_seconds
    ready_fds = _poll_fds(
        events_by_fd,
        None if timeout_seconds is None else min(max(timeout_seconds, 0), Relay.poll_interval_seconds),
    )
    for fd in ready_fds:
        if fd != watched_fd:
            relays_by_fd[fd].transfer_data()
    return watched_fd in ready_fds


def _poll_fds(events_by_fd: dict[int, int], timeout_seconds: float | None) -> dict[int, int]:
    """Return the events that occurred, by file descriptor."""
    poller = select.poll()
    for fd, event_mask in events_by_fd.items():
        poller.register(fd, event_mask)
    ready_events = dict(poller.poll(None if timeout_seconds is None else timeout_seconds * 1000))
    # On macOS, poll() reports POLLNVAL for /dev/tty, which select() does support.
    if sys.platform == "darwin" and select.POLLNVAL in ready_events.values():
        read_fds, write_fds = (
            [fd for fd in events_by_fd if events_by_fd[fd] == event_mask]
            for event_mask in (select.POLLIN, select.POLLOUT)
        )
        try:
            return {
                fd: events_by_fd[fd]
                for ready_fds in select.select(read_fds, write_fds, [], timeout_seconds)
                for fd in ready_fds
            }
        except (OSError, ValueError):
            pass  # Another thread has closed one of the descriptors.
    return ready_events


def run_relays_in_background(relays: Sequence[Relay]) -> None:
    """Run `relays` on a new thread until all are closed, which happens at the latest with the sandbox."""

    def run_relays() -> None:
        while not all(relay.closed for relay in relays):
            poll_relays(relays, None, 1.0)  # poll() does not return when another thread closes a relay.

    if not all(relay.closed for relay in relays):
        start_new_thread(run_relays, ())
