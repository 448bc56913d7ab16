"""The monitor's builder for hosts that allow only the system's bubblewrap to create user namespaces."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.ipc.monitor_protocol import (
    BuilderUnavailableError,
    BuildRequest,
    SandboxChannels,
)
from stockade.backends.linux.monitor.builder import SandboxBuilder, log_operations
from stockade.backends.linux.monitor.placeholders import convert_stat_result
from stockade.backends.linux.monitor.temp_symlinks import TempSymlinkDirectory
from stockade.backends.linux.plan import mounts
from stockade.backends.linux.plan.kernel_features import get_mount_identity
from stockade.backends.posix.channel import Channel
from stockade.backends.posix.helper_process import build_interpreter_argv, close_fds, spawn_detached
from stockade.policy.base.mountinfo import MountTable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from stockade.policy.rules import PathRules

# Holds the mounts that implement rename protection (see `MountTree`). A final tmpfs makes them unreachable.
_STAGING_DIRECTORY = "/dev/.staging"


def build_mount_arguments(
    operations: Sequence[mounts.MountOperation], create_source: Callable[[mounts.MountOperation], str]
) -> list[str]:
    """Translate `operations` into bubblewrap's arguments.

    `create_source` returns the directory for TEMP_SYMLINKS, and the descriptor number for SUBSTITUTE_FILE.
    """
    argv = ["--ro-bind", "/", "/", "--proc", "/proc"]
    remounted_paths = []  # These stay writable until bubblewrap has created the mount points inside them.
    for index, operation in enumerate(operations):
        action, target = operation.action, operation.target
        if action == mounts.DEV_DIRECTORY:
            argv += ["--dev", target, "--tmpfs", "/dev/shm"]
            argv += ["--mqueue", mounts.MQUEUE_PATH] if syscalls.has_message_queues() else []
            remounted_paths.append(target)
        elif action == mounts.DEVICE:
            argv += ["--dev-bind", operation.source, target] if target not in mounts.BASIC_DEVICES else []
        elif action in (mounts.WRITABLE, mounts.READ_ONLY):
            argv += ["--bind" if action == mounts.WRITABLE else "--ro-bind", operation.source, target]
        elif action == mounts.TEMP_SYMLINKS:
            argv += ["--bind", create_source(operation), target]
        elif action == mounts.EMPTY_DIRECTORY:
            argv += ["--perms", "0111", "--tmpfs", target]
            remounted_paths.append(target)
        elif action == mounts.INACCESSIBLE_FILE:
            argv += ["--ro-bind", os.devnull, target]
        elif action == mounts.SUBSTITUTE_FILE:
            argv += ["--ro-bind-data", create_source(operation), target]
        elif operation.path_status.kind != "symlink":  # RENAME_PROTECTION. A symlink is a reported gap.
            parent_directory, name = os.path.split(target)
            argv += ["--ro-bind", parent_directory, f"{_STAGING_DIRECTORY}/{index}"]
            argv += ["--ro-bind", target, f"{_STAGING_DIRECTORY}/{index}/{name}"]
    argv += ["--tmpfs", _STAGING_DIRECTORY]
    for target in (_STAGING_DIRECTORY, *remounted_paths):
        argv += ["--remount-ro", target]
    return argv


class BubblewrapBuilder(SandboxBuilder):
    def __init__(self, request: BuildRequest, channels: SandboxChannels) -> None:
        super().__init__(request, channels)
        self._initial_host_mounts = set(map(get_mount_identity, self.host_filesystem.mount_table.mounts))
        self._initial_writable_mount_points: set[str] | None = None
        self._passed_fds: list[int] = []  # These become bubblewrap's descriptors 3 and up.
        self._runner_pidfd: int | None = None

    def build(self, rules: PathRules) -> None:
        if self.private_storage is None:
            raise BuilderUnavailableError(
                f"the bubblewrap builder cannot write to {rules.host.state_directory}; set XDG_STATE_HOME"
            )
        self.operations = self.create_plan(rules)
        log_operations("mount plan", self.operations)
        # These stay open, so that a replacement file cannot reuse an inode number and escape detection.
        self._target_fds = [
            syscalls.open_without_symlinks(operation.target)
            for operation in self.operations
            if os.path.lexists(operation.target)
        ]
        runner_channel = self._start_runner()
        self._verify_mounts()
        self.send_namespace_restrictions(runner_channel, rules)
        if not self.build_request.is_one_shot:  # A one-shot sandbox has no later command to rebuild for.
            self._initial_writable_mount_points = self._read_writable_mount_points()

    def repair(self, rules: PathRules) -> str | None:
        self.host_filesystem = self.snapshot_host_filesystem()
        pending_operations = self.find_pending_operations(self.create_plan(rules))
        # Later host mounts propagate into the sandbox writable, where commands could change file metadata.
        new_mount_points = {
            mount.mount_point
            for mount in self.host_filesystem.mount_table.mounts
            if get_mount_identity(mount) not in self._initial_host_mounts
        }
        if self._initial_writable_mount_points is not None:
            # A file system that was unmounted and mounted again has its initial identity.
            new_mount_points |= self._read_writable_mount_points() - self._initial_writable_mount_points
        if pending_operations:
            return f"bubblewrap cannot add a mount to a running sandbox: {pending_operations[0]}"
        return next(
            (f"the host mounted {path} writable" for path in new_mount_points if _may_be_writable(path)), None
        )

    def kill_processes(self) -> None:
        if self._runner_pidfd is not None:
            syscalls.kill_process_and_wait(self._runner_pidfd)
        super().kill_processes()

    def _read_writable_mount_points(self) -> set[str]:
        with open(f"/proc/{self.runner_pid}/mountinfo", "rb") as file:
            writable_lines = b"".join(line for line in file if line.split(b" ")[5].startswith(b"rw"))
        return {mount.mount_point for mount in MountTable(os.fsdecode(writable_lines)).mounts}

    def _start_runner(self) -> Channel:
        """Start the runner under bubblewrap, and return a channel to it once its imports are complete."""
        runner_channel, remote_end = Channel.create_pair()
        info_read_fd, info_write_fd = os.pipe()
        stderr_read_fd, stderr_write_fd = os.pipe()
        self._passed_fds = [self.channels.requests.fd, self.channels.socket_requests.fd, remote_end.fd]
        argv = [self.build_request.bubblewrap_path, "--unshare-user", "--unshare-pid", "--unshare-ipc"]
        argv += ["--as-pid-1", "--die-with-parent", "--cap-drop", "ALL", "--chdir", "/"]
        argv += ["--info-fd", self._pass_fd(info_write_fd)]
        if self.build_request.has_network_namespace:
            argv.append("--unshare-net")
        argv += build_mount_arguments(self.operations, self._create_source)
        if self.build_request.kernel_features.is_root:
            argv += ["--remount-ro", "/proc"]  # Root needs no capability to write a sysctl.
        argv += ["--", *build_interpreter_argv("stockade.backends.linux.runner.main")]
        self.child_pid = spawn_detached(argv, self._passed_fds, stderr=stderr_write_fd)
        close_fds((*self._passed_fds[3:], stderr_write_fd))
        remote_end.close()
        self.update_temp_symlinks()  # Overlaps with the runner's start, because a large /tmp is slow.
        try:
            runner_channel.receive()
        except EOFError:
            stderr_text = os.read(stderr_read_fd, 4096).decode(errors="replace").strip()
            raise BuilderUnavailableError(stderr_text or "bwrap failed without an error message") from None
        # The first field of the JSON object is "child-pid". Parsing it here avoids the slow import of `json`.
        self.runner_pid = int(os.read(info_read_fd, 4096).partition(b":")[2].split(b",")[0].split()[0])
        self._runner_pidfd = syscalls.pidfd_open(self.runner_pid)
        close_fds((info_read_fd, stderr_read_fd))
        return runner_channel

    def _pass_fd(self, fd: int) -> str:
        """Add `fd` to bubblewrap's descriptors, and return its number in that process."""
        self._passed_fds.append(fd)
        return str(len(self._passed_fds) + 2)

    def _verify_mounts(self) -> None:
        """Detect a path that was replaced during the build, because bubblewrap's mounts follow symlinks."""
        root_fd = os.open(f"/proc/{self.runner_pid}/root", os.O_PATH)
        for target, operation in mounts.index_by_target(self.operations).items():
            target_fd = syscalls.open_without_symlinks(target, root_fd=root_fd)
            if (
                operation.action in (mounts.WRITABLE, mounts.READ_ONLY)
                and convert_stat_result(os.fstat(target_fd)) != operation.path_status
            ):
                raise OSError(0, "the path was replaced while the sandbox was being built", target)
            os.close(target_fd)
        os.close(root_fd)

    def _create_source(self, operation: mounts.MountOperation) -> str:
        assert self.private_storage
        if operation.action == mounts.SUBSTITUTE_FILE:
            memfd = syscalls.create_memfd("text")
            os.pwrite(memfd, os.fsencode(operation.source), 0)
            return self._pass_fd(memfd)
        os.mkdir(directory := f"{self.private_storage.path}/{len(self.symlink_directories)}")
        os.chmod(directory, 0o1777)
        self.symlink_directories.append(
            TempSymlinkDirectory(operation.target, os.open(directory, os.O_RDONLY), self.operations)
        )
        return directory


def _may_be_writable(mount_point: str) -> bool:
    # Search permission is enough: a root directory that another user owns can contain this user's files.
    is_accessible = os.access(mount_point, os.X_OK) or os.access(mount_point, os.W_OK)
    return is_accessible and not os.statvfs(mount_point).f_flag & os.ST_RDONLY
