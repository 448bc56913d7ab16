"""The client's handle to one Linux sandbox."""

from __future__ import annotations

import os
import select
import sys

assert sys.platform == "linux"

import fcntl

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.ipc.monitor_protocol import FORCED_REPAIR_REQUEST, REPAIR_REQUEST, BuildRequest
from stockade.backends.linux.plan.kernel_features import (
    BUBBLEWRAP_BUILDER,
    LANDLOCK_BUILDER,
    NAMESPACE_BUILDER,
    get_mount_identity,
)
from stockade.backends.posix.runner_client import PosixSandboxInstance, wait_for_runner_ready
from stockade.backends.posix.stdio import DeviceOpener
from stockade.common.debug_log import log_debug
from stockade.common.errors import CannotEnforce, StockadeError
from stockade.common.lowlevel import allocate_lock, c_socket
from stockade.policy.base.mountinfo import MountTable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.backends.linux.monitor_client import MonitorClient
    from stockade.policy.rules import PathRules

_TIOCGPTN, _TIOCSPTLCK = 0x80045430, 0x40045431


class LinuxSandboxInstance(PosixSandboxInstance):
    def __init__(self, monitor: MonitorClient, request: BuildRequest, rules: PathRules) -> None:
        """Wait until `monitor` has built the sandbox for `request` and the runner is ready."""
        self._monitor = monitor
        self._builder_name = request.builder_name
        self._writable_prefixes = tuple(f"{root}/" for root in rules.writable_roots)
        self._close_lock = allocate_lock()
        self.socket_source_fd = monitor.channels.socket_requests.fd if request.has_network_namespace else None
        self.is_traced = request.is_traced
        self._mountinfo_fd = os.open("/proc/self/mountinfo", os.O_RDONLY)
        try:
            self._initial_mounts = self._read_mounts_in_writable_roots()
            self._redirected_variables, self.gaps = monitor.wait_until_ready()
            (root_fd,) = wait_for_runner_ready(monitor.channels.requests)
            super().__init__(
                monitor.channels.requests,
                _SandboxDeviceOpener(root_fd, has_private_devpts=request.builder_name != LANDLOCK_BUILDER),
            )
        except BaseException:
            os.close(self._mountinfo_fd)
            raise
        self._invalidation_poller = select.poll()
        self._invalidation_poller.register(self._mountinfo_fd, select.POLLPRI)  # Signals a mount or unmount.
        for fd in monitor.invalidation_fds:
            self._invalidation_poller.register(fd, select.POLLIN)

    def repair_if_stale(self) -> bool:
        if self.is_runner_lost:
            log_debug("rebuild required: the runner exited or stopped responding")
            return False
        if not (events := self._invalidation_poller.poll(0)):
            return True
        has_mount_event = self._mountinfo_fd in dict(events)
        # Later host mounts do not propagate to the namespace builder's mount tree, so commands would write
        # to the directories that those mounts cover.
        if (
            has_mount_event
            and self._builder_name == NAMESPACE_BUILDER
            and (changed_mounts := self._read_mounts_in_writable_roots() ^ self._initial_mounts)
        ):
            log_debug("rebuild required: host mounts changed in a writable root: %s", changed_mounts)
            return False
        is_forced = has_mount_event and self._builder_name == BUBBLEWRAP_BUILDER
        return self._monitor.request_repair(FORCED_REPAIR_REQUEST if is_forced else REPAIR_REQUEST)

    def _read_mounts_in_writable_roots(self) -> set[object]:
        return {
            get_mount_identity(mount)
            for mount in MountTable.read().mounts
            if f"{mount.mount_point}/".startswith(self._writable_prefixes)
        }

    def get_runner_loss_reason(self) -> str | None:
        return self._monitor.get_failure_reason()

    def build_environment(self, env: dict[str, str], *, is_explicit: bool) -> dict[str, str]:
        return env | self._redirected_variables if "HOME" in env or not is_explicit else env

    def create_proxy_listener(self) -> int:
        self._monitor.channels.socket_requests.send_bytes(bytes([c_socket.AF_INET]))
        _, fds = self._monitor.channels.socket_requests.receive_bytes(1)
        if not fds:
            raise CannotEnforce("the runner could not create the proxy's socket inside the sandbox")
        listener = c_socket.socket(fileno=fds[0])
        listener.bind(("127.0.0.1", 0))
        listener.listen(c_socket.SOMAXCONN)
        return listener.detach()

    def kill_all_processes(self) -> None:
        self._monitor.close_connection()

    def close(self) -> None:
        with self._close_lock:
            if not self.closed:
                self.closed = True
                self._monitor.close_connection()
                with self._send_lock:  # A thread that is starting a command still uses the channels.
                    self._monitor.stop_monitor()
                    super().close()
                os.close(self._mountinfo_fd)


class _SandboxDeviceOpener(DeviceOpener):
    """Opens paths below `root_fd`, the sandbox's root directory, where the host's files are read-only."""

    def __init__(self, root_fd: int, *, has_private_devpts: bool) -> None:
        self._root_fd = root_fd
        self._has_private_devpts = has_private_devpts
        super().__init__()

    def open_null_device(self) -> int:
        return syscalls.open_without_symlinks(os.devnull, os.O_RDWR, self._root_fd)

    def open_terminal(self) -> tuple[int, int, str]:
        if not self._has_private_devpts:
            return super().open_terminal()
        flags = os.O_RDWR | os.O_NOCTTY
        try:
            master_fd = syscalls.open_without_symlinks("/dev/pts/ptmx", flags, self._root_fd)
        except PermissionError:
            raise StockadeError(
                "a command has removed the permissions of /dev/pts/ptmx; "
                "run `chmod 666 /dev/pts/ptmx` in the sandbox"
            ) from None
        fcntl.ioctl(master_fd, _TIOCSPTLCK, bytes(4))
        slave_path = f"/dev/pts/{int.from_bytes(fcntl.ioctl(master_fd, _TIOCGPTN, bytes(4)), sys.byteorder)}"
        return master_fd, syscalls.open_without_symlinks(slave_path, flags, self._root_fd), slave_path

    def reopen_read_only(self, fd: int, stat_result: os.stat_result) -> int | None:
        try:
            path = os.readlink(f"/proc/self/fd/{fd}")
            reopened_fd = syscalls.open_without_symlinks(
                path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, self._root_fd
            )
        except OSError:
            return None
        reopened_stat = os.fstat(reopened_fd)
        self.has_accessed_overlay |= reopened_stat.st_dev != stat_result.st_dev
        if _get_file_signature(reopened_stat) == _get_file_signature(stat_result):
            os.set_blocking(reopened_fd, True)
            return reopened_fd
        os.close(reopened_fd)
        return None

    def close(self) -> None:
        super().close()
        os.close(self._root_fd)


def _get_file_signature(stat_result: os.stat_result) -> tuple[int, int, int]:
    """Return the fields that identify a file even through an overlay, which reports another `st_dev`."""
    return stat_result.st_ino, stat_result.st_ctime_ns, stat_result.st_size
