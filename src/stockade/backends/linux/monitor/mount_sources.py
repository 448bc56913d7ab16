"""The first phase of a mount operation: creating its detached mount in the monitor's host mount namespace.

Each source is opened without following symlinks, and compared with the `PathStatus` in the plan.
"""

from __future__ import annotations

import errno
import os
import stat
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.monitor.namespaces import DEFAULT_ATTRIBUTES, READ_ONLY_ATTRIBUTES
from stockade.backends.linux.monitor.placeholders import convert_stat_result
from stockade.backends.linux.plan import mounts
from stockade.backends.linux.plan.mounts import MountOperation
from stockade.backends.posix.directory_locks import PrivateStorage
from stockade.backends.posix.helper_process import close_fds

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.backends.linux.monitor.temp_symlinks import TempSymlinkDirectory

BIND_MOUNT_ATTRIBUTES = {
    mounts.WRITABLE: DEFAULT_ATTRIBUTES,
    mounts.READ_ONLY: READ_ONLY_ATTRIBUTES,
    # A read-only mount denies chmod() on a device, but not write().
    mounts.DEVICE: syscalls.MOUNT_ATTR_NOSUID | syscalls.MOUNT_ATTR_RDONLY,
}
_name_counter = iter(range(sys.maxsize))


class OverlayUnavailableError(OSError):
    """The kernel or the file system does not support an overlay of the directory `filename`."""


class MountSources:
    def __init__(self) -> None:
        self.symlink_directories: list[TempSymlinkDirectory] = []
        self.overlay_context_fds: dict[str, int] = {}  # By target, for `syscalls.drop_dentry_cache`.
        self.private_storage: PrivateStorage | None = None  # Holds the upper layers. The fallback is a tmpfs.
        self._tmpfs_fd: int | None = None
        self._source_fds: dict[tuple[str, str], int] = {}  # By action and path.

    def open_mount_sources(self, operations: list[MountOperation]) -> list[int | None]:
        """Return a detached mount for each operation, or None for one that needs no mount from the host."""
        mount_fds: list[int | None] = []
        try:
            mount_fds.extend(self._create_detached_mount(operation, operations) for operation in operations)
        except OSError as error:
            close_fds(mount_fds)
            if isinstance(error, OverlayUnavailableError):  # The builder will retry with another plan.
                close_fds(self.overlay_context_fds.values())
                self.overlay_context_fds.clear()
                self.symlink_directories.clear()
            raise
        return mount_fds

    def _create_detached_mount(self, operation: MountOperation, plan: list[MountOperation]) -> int | None:
        if operation.action == mounts.DEV_DIRECTORY:
            return None
        source_fd = self._open_source(operation)
        if operation.action in BIND_MOUNT_ATTRIBUTES:
            return syscalls.clone_mount(source_fd, BIND_MOUNT_ATTRIBUTES[operation.action])
        if operation.action == mounts.OVERLAY:
            return self._create_overlay(source_fd, operation.target)
        if operation.action == mounts.TEMP_SYMLINKS:
            return self._create_symlink_directory(operation.target, plan)
        if operation.action == mounts.INACCESSIBLE_FILE:
            return _clone_read_only(os.devnull)  # Not even root can open a device on a nodev mount.
        if operation.action == mounts.RENAME_PROTECTION:
            return _clone_read_only(os.path.dirname(operation.target))
        return None

    def _open_source(self, operation: MountOperation) -> int:
        """Open the host file of `operation`, and keep it open so that no new file reuses its inode."""
        path = (
            operation.source
            if operation.action in BIND_MOUNT_ATTRIBUTES
            else operation.target.removeprefix(mounts.HOST_ALIAS_ROOT)
        )
        source_fd = syscalls.open_without_symlinks(path)
        close_fds([self._source_fds.get((operation.action, path))])
        self._source_fds[operation.action, path] = source_fd
        if convert_stat_result(os.fstat(source_fd)).identity != operation.path_status.identity:
            raise OSError(errno.ESTALE, "the path was replaced while the sandbox was being built", path)
        return source_fd

    def _create_overlay(self, lower_fd: int, target: str) -> int:
        try:
            try:
                mount_fd = _create_overlay_mount(lower_fd, self._get_storage_fd())
            except OSError:
                # The upper layer cannot be on NFS, or inside the lower layer as the state directory may be.
                mount_fd = _create_overlay_mount(lower_fd, self._get_tmpfs_fd())
        except OSError as error:
            raise OverlayUnavailableError(error.errno, error.strerror, target) from None
        self.overlay_context_fds[target] = syscalls.open_filesystem_context(mount_fd)
        return mount_fd

    def _create_symlink_directory(self, target: str, plan: list[MountOperation]) -> int:
        from stockade.backends.linux.monitor.temp_symlinks import TempSymlinkDirectory

        storage_fd = self._get_storage_fd()
        directory_fd = os.open(create_unique_directory(storage_fd, 0o1777), os.O_RDONLY, dir_fd=storage_fd)
        self.symlink_directories.append(TempSymlinkDirectory(target, directory_fd, plan))
        return syscalls.clone_mount(directory_fd, DEFAULT_ATTRIBUTES)

    def _get_storage_fd(self) -> int:
        return self.private_storage.fd if self.private_storage else self._get_tmpfs_fd()

    def _get_tmpfs_fd(self) -> int:
        if self._tmpfs_fd is None:
            self._tmpfs_fd = syscalls.create_mount("tmpfs", DEFAULT_ATTRIBUTES, mode="0700")
            # Overlay layers must be attached in this namespace. The monitor never reads /proc/sys again.
            syscalls.attach_mount(self._tmpfs_fd, "/proc/sys")
        return self._tmpfs_fd


def generate_unique_name() -> str:
    return str(next(_name_counter))


def create_unique_directory(parent_fd: int, mode: int = 0o700) -> str:
    """Create a directory with exactly `mode` in the monitor's private `parent_fd`, and return its name."""
    os.mkdir(name := generate_unique_name(), 0o700, dir_fd=parent_fd)
    if mode != 0o700:
        os.chmod(name, mode, dir_fd=parent_fd)
    return name


def _create_overlay_mount(lower_fd: int, storage_fd: int) -> int:
    upper_name = create_unique_directory(storage_fd, stat.S_IMODE(os.fstat(lower_fd).st_mode))
    return syscalls.create_mount(
        "overlay",
        DEFAULT_ATTRIBUTES,
        userxattr=None,
        volatile=None,
        lowerdir=f"/proc/self/fd/{lower_fd}",
        upperdir=f"/proc/self/fd/{storage_fd}/{upper_name}",
        workdir=f"/proc/self/fd/{storage_fd}/{create_unique_directory(storage_fd)}",
    )


def _clone_read_only(path: str) -> int:
    source_fd = syscalls.open_without_symlinks(path)
    try:
        return syscalls.clone_mount(source_fd, READ_ONLY_ATTRIBUTES)
    finally:
        os.close(source_fd)
