"""The client's connection to a monitor: starts the process, requests builds and repairs, and stops it."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.ipc import monitor_protocol
from stockade.backends.linux.ipc.monitor_protocol import BuildRequest, SandboxChannels
from stockade.backends.linux.plan.kernel_features import NAMESPACE_BUILDER
from stockade.backends.posix.channel import Channel
from stockade.backends.posix.helper_process import (
    build_interpreter_argv,
    close_fds,
    fork_and_run,
    reap_child,
    spawn_detached,
)
from stockade.common.debug_log import log_debug
from stockade.common.errors import CannotEnforce, Gap
from stockade.common.lowlevel import start_new_thread
from stockade.policy.rules import PathRules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MONITOR_REPLY_TIMEOUT_SECONDS = 30.0
_ERRORS_BY_MESSAGE_TYPE = {
    monitor_protocol.UNAVAILABLE: monitor_protocol.BuilderUnavailableError,
    monitor_protocol.CONCURRENT_MODIFICATION: monitor_protocol.ConcurrentModificationError,
}


class MonitorClient:
    def __init__(self, *, is_one_shot: bool) -> None:
        """Start a monitor, which imports its modules and then waits for a `BuildRequest`."""
        self._is_one_shot = is_one_shot
        self._build_request: BuildRequest | None = None
        self._runner_pidfd: int | None = None
        self._watcher_fds: list[int] = []  # The monitor's `PathWatcher.invalidation_fds`.
        local_ends, remote_ends = zip(*(Channel.create_pair() for _ in range(3)), strict=True)
        self.channels = SandboxChannels(*local_ends)
        self._control_channel = self.channels.control
        self._monitor_pid = _start_monitor(SandboxChannels(*remote_ends), is_one_shot=is_one_shot)
        self._monitor_pidfd = syscalls.pidfd_open(self._monitor_pid)

    @property
    def invalidation_fds(self) -> list[int]:
        """While none of these descriptors is readable, the sandbox needs no repair."""
        return [
            fd for fd in (self._runner_pidfd, self._control_channel.fd, *self._watcher_fds) if fd is not None
        ]

    def send_build_request(self, request: BuildRequest) -> None:
        """Send `request`, and return without waiting for the build to finish."""
        self._build_request = request
        self._control_channel.send_if_connected(request.serialize())
        if request.builder_name == NAMESPACE_BUILDER:
            self._expect_message(monitor_protocol.MAP_IDS)
            self._control_channel.send_if_connected(_write_id_maps(self._monitor_pid))

    def wait_until_ready(self) -> tuple[dict[str, str], list[Gap]]:
        """Return the environment variables that commands need, and the gaps that the build found."""
        (variables, gaps), (self._runner_pidfd, *self._watcher_fds) = self._expect_message(
            monitor_protocol.READY
        )
        return variables, [Gap(**gap_fields) for gap_fields in gaps]

    def request_repair(self, request: bytes) -> bool:
        """Send the repair `request` and wait for its result. Return False if a rebuild is required."""
        try:
            self._control_channel.send_bytes(request)
            return self._receive_message()[0] == (monitor_protocol.REPAIR_RESULT, True)
        except (OSError, EOFError):
            log_debug("rebuild required: the monitor exited or stopped responding")
            return False
        except BaseException:
            self.close_connection()  # The pending reply would be mistaken for the reply to the next request.
            raise

    def get_failure_reason(self) -> str | None:
        """Return the text of a pending FAILED message, or None if there is none."""
        message_type, payload = self._control_channel.peek() or (None, None)
        return payload if message_type == monitor_protocol.FAILED else None

    def close_connection(self) -> None:
        """Kill the runner and send EOF to the monitor, which would also kill the runner but may be busy."""
        if self._runner_pidfd is not None:
            syscalls.kill_process(self._runner_pidfd)
        self._control_channel.shutdown_write()

    def stop_monitor(self) -> None:
        """Close the connection, and wait until all processes have exited and the placeholders are removed."""
        # The last close() of an inotify descriptor is slow, so the client closes its copy before the monitor.
        close_fds(self._watcher_fds)
        self.close_connection()
        if self._build_request:
            self._wait_for_cleanup(self._build_request)
        runner_pidfd, self._runner_pidfd, self._watcher_fds = self._runner_pidfd, None, []
        close_fds((runner_pidfd, self._monitor_pidfd))
        self.channels.close()
        if not self._is_one_shot:
            try:
                # The monitor's exit destroys the namespaces, which is slow.
                start_new_thread(reap_child, (self._monitor_pid,))
            except RuntimeError:
                reap_child(self._monitor_pid)

    def _wait_for_message(self) -> bool:
        return syscalls.wait_until_readable(self._control_channel.fd, MONITOR_REPLY_TIMEOUT_SECONDS)

    def _receive_message(self) -> tuple[tuple[str, Any], list[int]]:
        """Return a message and its descriptors. Raise `EOFError` if the monitor exited or timed out."""
        if not self._wait_for_message():
            syscalls.kill_process(self._monitor_pidfd)
            raise EOFError
        return self._control_channel.receive()

    def _expect_message(self, expected_type: str) -> tuple[Any, list[int]]:
        """Return the payload and descriptors of the next message, or raise the error that it reports."""
        try:
            (message_type, payload), fds = self._receive_message()
        except EOFError:
            raise CannotEnforce(f"the sandbox's monitor process ({sys.executable}) did not start") from None
        if message_type != expected_type:
            raise _ERRORS_BY_MESSAGE_TYPE.get(message_type, CannotEnforce)(payload)
        return payload, fds

    def _wait_for_cleanup(self, request: BuildRequest) -> None:
        try:
            message_type = None
            while message_type != monitor_protocol.CLOSED:
                (message_type, _), fds = self._receive_message()
                close_fds(fds)  # READY has descriptors, and is still unread if the client was interrupted.
        except EOFError:  # The monitor was killed, so the client cleans up instead.
            from stockade.backends.linux.monitor.placeholders import remove_placeholders

            syscalls.kill_process_and_wait(self._monitor_pidfd)  # Its exit releases the placeholders' locks.
            if self._runner_pidfd is not None:
                syscalls.kill_process_and_wait(self._runner_pidfd)
            remove_placeholders(PathRules.deserialize(request.serialized_rules))
        else:
            if not self._is_one_shot:
                self._wait_for_message()  # STORAGE_REMOVED


def _start_monitor(channels: SandboxChannels, *, is_one_shot: bool) -> int:
    """Start a monitor that takes ownership of `channels`, and return its PID."""
    client_pidfd = syscalls.pidfd_open(os.getpid())

    def run_forked_monitor() -> None:
        # The client is still resolving the rules, so there is time to preload what `main` imports lazily.
        from stockade.backends.linux.monitor import main, namespace_builder, repair  # noqa: F401

        main.run_monitor(channels, client_pidfd)

    try:
        if is_one_shot:
            pid = fork_and_run(run_forked_monitor)
        else:
            argv = build_interpreter_argv("stockade.backends.linux.monitor.main")
            pid = spawn_detached(argv, [*channels.fds, client_pidfd])
    finally:
        os.close(client_pidfd)
        channels.close()
    syscalls.migrate_to_another_cpu(pid)
    return pid


def _write_id_maps(pid: int) -> str | None:
    """Map the client's UID and GID into the user namespace of `pid`. Return an error message, or None."""
    try:
        for map_name, client_id in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
            if os.geteuid() or not _try_map_all_ids(pid, map_name):
                if map_name == "gid_map":
                    syscalls.write_kernel_setting(f"/proc/{pid}/setgroups", "deny")
                syscalls.write_kernel_setting(f"/proc/{pid}/{map_name}", f"{client_id} {client_id} 1")
    except OSError as error:
        return f"cannot map user IDs: {error.strerror}"
    return None


def _try_map_all_ids(pid: int, map_name: str) -> bool:
    """Map every ID to itself. Root needs that to extract an archive or to work in another user's checkout."""
    with open(f"/proc/self/{map_name}", "rb") as file:
        id_ranges = [map(int, line.split()) for line in file]
    identity_map = "".join(f"{first_id} {first_id} {id_count}\n" for first_id, _, id_count in id_ranges)
    try:
        syscalls.write_kernel_setting(f"/proc/{pid}/{map_name}", identity_map)
    except PermissionError:
        return False
    return True
