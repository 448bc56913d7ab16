"""The monitor's entry point and event loop.

The rules and the builders are imported lazily, after `SandboxNamespaces` has started the runner, so that
the imports of the two processes overlap.
"""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.ipc import monitor_protocol
from stockade.backends.linux.ipc.monitor_protocol import (
    BuilderUnavailableError,
    BuildRequest,
    ConcurrentModificationError,
    SandboxChannels,
)
from stockade.backends.linux.monitor.namespaces import SandboxNamespaces
from stockade.backends.linux.plan.kernel_features import BUBBLEWRAP_BUILDER, NAMESPACE_BUILDER
from stockade.backends.posix.channel import Channel
from stockade.backends.posix.helper_process import close_fds_except, ensure_new_session
from stockade.common.debug_log import log_debug, start_helper_log
from stockade.common.errors import StockadeError
from stockade.common.lowlevel import c_signal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.backends.linux.monitor.builder import SandboxBuilder
    from stockade.backends.linux.monitor.cgroups import CgroupLimits

# The first rescan finds symlinks that were created between the resolution of the rules and the inotify
# watches. The delay lets a short command finish first.
_INITIAL_RESCAN_DELAY_SECONDS = 0.02
_DEBOUNCE_SECONDS = 0.001  # Prevents a busy loop while a watched directory changes constantly.
_MAX_POLL_TIMEOUT_SECONDS = 86400.0


def main() -> None:
    """Run as a new interpreter, for a client that must not fork. The client passes descriptors 3 to 6."""
    run_monitor(SandboxChannels(Channel(3), Channel(4), Channel(5)), client_pidfd=6)
    os._exit(0)


def run_monitor(channels: SandboxChannels, client_pidfd: int) -> None:
    """Build one sandbox, maintain it until the client closes it or exits, and clean up.

    `client_pidfd` detects the client's exit. EOF would not, if a fork of the client holds the sockets open.
    """
    start_helper_log("monitor")
    log_debug("started with PID %d", os.getpid())
    _detach_from_client((*channels.fds, client_pidfd))
    send_if_connected = channels.control.send_if_connected
    monitor = None
    try:
        monitor = Monitor(BuildRequest.deserialize(channels.control.receive()[0]), channels)
        monitor.serve(client_pidfd, runner_pidfd=monitor.build())
    except ConcurrentModificationError as error:
        send_if_connected((monitor_protocol.CONCURRENT_MODIFICATION, str(error)))
    except BuilderUnavailableError as error:
        send_if_connected((monitor_protocol.UNAVAILABLE, str(error)))
    except (EOFError, StockadeError, OSError) as error:
        log_debug("stopping after %r", error)
        send_if_connected((monitor_protocol.FAILED, _format_failure(error)))
    finally:
        if monitor:
            monitor.clean_up()


class Monitor:
    def __init__(self, request: BuildRequest, channels: SandboxChannels) -> None:
        self._request = request
        self._channels = channels
        self._builder = _create_builder(request, channels)
        from stockade.backends.linux.monitor.repair import SandboxRepairer

        self._repairer = SandboxRepairer(request, self._builder)
        self._cgroups: CgroupLimits | None = None

    def build(self) -> int:
        """Build the sandbox, send READY to the client, and return the runner's pidfd."""
        builder, repairer, watcher = self._builder, self._repairer, self._repairer.watcher
        policy = repairer.rules.policy
        if policy.max_memory or policy.max_processes:
            from stockade.backends.linux.monitor.cgroups import CgroupLimits

            self._cgroups = CgroupLimits()
            builder.process_rlimit = self._cgroups.apply_limits(policy, self._request)
        builder.create_directories(repairer.rules)  # Before the watches, which would report the directories.
        repairer.start_watching()  # Before the plan is computed, so that any change it misses is reported.
        try:
            builder.build(repairer.rules)
        except (OSError, BuilderUnavailableError) as error:
            if watcher.consume_events() and not watcher.is_unreliable:
                raise ConcurrentModificationError(str(error)) from None
            raise
        self._channels.requests.close()
        self._channels.socket_requests.close()
        assert builder.runner_pid
        if self._cgroups:
            self._cgroups.add_process(builder.runner_pid)
        watcher.watch_directories(
            path for directory in builder.symlink_directories for path in directory.directory_fds
        )
        runner_pidfd = syscalls.pidfd_open(builder.runner_pid)
        gaps = [gap.as_dict() for gap in builder.find_gaps()]
        self._channels.control.send_if_connected(
            (monitor_protocol.READY, (builder.redirected_variables, gaps)),
            (runner_pidfd, *watcher.invalidation_fds),
        )
        return runner_pidfd

    def serve(self, client_pidfd: int, runner_pidfd: int) -> None:
        """Repair the sandbox and refresh its overlays until the client or the runner exits, or until EOF."""
        control, repairer = self._channels.control, self._repairer
        wait_for_fds = self._builder.refresh_server.serve_until_readable
        priority_fds = [client_pidfd, runner_pidfd, control.fd]
        inotify_fd = repairer.watcher.inotify_fd
        all_fds = priority_fds if inotify_fd is None else [*priority_fds, inotify_fd]
        readable_fds = wait_for_fds(priority_fds, _INITIAL_RESCAN_DELAY_SECONDS)
        while True:
            repair_request = control.receive_bytes(1)[0] if control.fd in readable_fds else None
            if client_pidfd in readable_fds or runner_pidfd in readable_fds or repair_request == b"":
                return
            repairer.repair_if_stale(repair_request)
            if repair_request:
                control.send_if_connected((monitor_protocol.REPAIR_RESULT, not repairer.needs_rebuild))
            readable_fds = wait_for_fds(priority_fds, _DEBOUNCE_SECONDS) or wait_for_fds(
                all_fds, _DEBOUNCE_SECONDS if repairer.pending_cause else _MAX_POLL_TIMEOUT_SECONDS
            )

    def clean_up(self) -> None:
        self._builder.kill_processes()
        try:
            self._repairer.rename_untrusted_head_files()
        finally:
            # Removing a placeholder detaches the mount on it, so no command may be running at this point.
            self._builder.placeholders.release()
            if self._cgroups:
                self._cgroups.remove()
            self._channels.control.send_if_connected((monitor_protocol.CLOSED, None))
            if self._builder.private_storage:
                self._builder.private_storage.remove()
            self._channels.control.send_if_connected((monitor_protocol.STORAGE_REMOVED, None))


def _detach_from_client(kept_fds: tuple[int, ...]) -> None:
    close_fds_except(kept_fds)
    ensure_new_session()
    os.chdir("/")
    # The monitor must exit only after the client has closed the sandbox or exited, and after the cleanup.
    for signal_number in (c_signal.SIGINT, c_signal.SIGTERM, c_signal.SIGHUP, c_signal.SIGPIPE):
        c_signal.signal(signal_number, c_signal.SIG_IGN)
    c_signal.signal(c_signal.SIGCHLD, c_signal.SIG_DFL)


def _create_builder(request: BuildRequest, channels: SandboxChannels) -> SandboxBuilder:
    if request.builder_name == NAMESPACE_BUILDER:
        namespaces = SandboxNamespaces(request, channels)  # Starts the runner, so it precedes the import.
        from stockade.backends.linux.monitor.namespace_builder import NamespaceBuilder

        return NamespaceBuilder(request, channels, namespaces)
    if request.builder_name == BUBBLEWRAP_BUILDER:
        from stockade.backends.linux.monitor.bubblewrap_builder import BubblewrapBuilder

        return BubblewrapBuilder(request, channels)
    from stockade.backends.linux.monitor.landlock_builder import LandlockBuilder

    return LandlockBuilder(request, channels)


def _format_failure(error: Exception) -> str:
    if isinstance(error, EOFError):  # The EOF may also be the client's, but then the message has no reader.
        return f"the sandbox's runner process ({sys.executable}) exited during start-up"
    if isinstance(error, OSError):
        location = f" at {error.filename}" if error.filename else ""
        return f"could not build the sandbox{location}: {error.strerror}"
    return str(error)
