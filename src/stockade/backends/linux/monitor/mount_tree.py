"""The second phase of a mount operation: the monitor attaches the mount in the sandbox's mount namespace.

Commands may be running, so each target is opened without following symlinks, and compared with the
`PathStatus` in the plan.
"""

from __future__ import annotations

import errno
import os
import stat
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls
from stockade.backends.linux.monitor.mount_sources import (
    BIND_MOUNT_ATTRIBUTES,
    create_unique_directory,
    generate_unique_name,
)
from stockade.backends.linux.monitor.namespaces import (
    DEFAULT_ATTRIBUTES,
    READ_ONLY_ATTRIBUTES,
    SandboxNamespaces,
)
from stockade.backends.linux.monitor.placeholders import convert_stat_result
from stockade.backends.linux.plan import mounts
from stockade.backends.linux.plan.mounts import MountOperation
from stockade.backends.posix.helper_process import close_fds

_DEV_SYMLINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}


class MountTree:
    def __init__(self, namespaces: SandboxNamespaces) -> None:
        self._namespaces = namespaces
        self._staging_fd = namespaces.staging_fd
        self._has_message_queues = syscalls.has_message_queues()
        self._operations_by_target: dict[str, MountOperation | None] = {}
        # For a target that shows a directory that the monitor created: a writable root, and the path in it.
        self._backing_directories: dict[str, tuple[int, str] | None] = {}

    def attach_mounts(self, operations: list[MountOperation], mount_fds: list[int | None]) -> None:
        """Apply each of `operations` with its detached mount from `mount_fds`, and close `mount_fds`."""
        self._namespaces.enter_sandbox_namespace()
        try:
            for operation, mount_fd in zip(operations, mount_fds, strict=True):
                try:
                    self._apply_operation(operation, mount_fd)
                except OSError as error:
                    raise OSError(error.errno, error.strerror, operation.target) from None
        finally:
            self._namespaces.enter_host_namespace()
            close_fds(mount_fds)

    def _apply_operation(self, operation: MountOperation, mount_fd: int | None) -> None:
        if operation.action == mounts.RENAME_PROTECTION:
            assert mount_fd is not None
            self._protect_from_rename(mount_fd, os.path.basename(operation.target))
            return
        target_fd = self._open_target(operation)
        try:
            if mount_fd is None:
                self._attach_generated_mount(operation, target_fd)
            else:
                syscalls.attach_mount_to_fd(mount_fd, target_fd)
        finally:
            os.close(target_fd)

    def _open_target(self, operation: MountOperation) -> int:
        target = operation.target
        enclosing_target = os.path.dirname(target)
        while enclosing_target != "/" and enclosing_target not in self._operations_by_target:
            enclosing_target = os.path.dirname(enclosing_target)
        if backing_directory := self._backing_directories.get(enclosing_target):
            relative_path = target[len(enclosing_target) + 1 :]
            _create_mount_point(*backing_directory, relative_path, operation.path_status.kind == "directory")
        target_fd = syscalls.open_without_symlinks(target)
        if self._is_target_replaced(operation, self._operations_by_target.get(enclosing_target), target_fd):
            os.close(target_fd)
            raise OSError(errno.ESTALE, "the path in the sandbox no longer refers to the host's file")
        self._operations_by_target[target], self._backing_directories[target] = operation, None
        return target_fd

    def _is_target_replaced(
        self, operation: MountOperation, enclosing: MountOperation | None, target_fd: int
    ) -> bool:
        """Detect that a command has renamed a private ancestor directory and recreated the target's path."""
        is_in_host_mount = (
            enclosing and enclosing.action in BIND_MOUNT_ATTRIBUTES and enclosing.source == enclosing.target
        )
        if not is_in_host_mount or operation.source not in ("", operation.target):
            return False
        stat_result = os.fstat(target_fd)
        # An earlier operation may have covered the target with a staged file or with /dev/null.
        is_covered = stat_result.st_dev == os.fstat(self._staging_fd).st_dev or stat.S_ISCHR(
            stat_result.st_mode
        )
        return convert_stat_result(stat_result).identity != operation.path_status.identity and not is_covered

    def _attach_generated_mount(self, operation: MountOperation, target_fd: int) -> None:
        """Apply an operation that has no detached mount from the host."""
        if operation.action == mounts.READ_ONLY_OVERLAY:
            _bind_read_only(os.dup(target_fd), target_fd)
        elif operation.action == mounts.SUBSTITUTE_FILE:
            name = generate_unique_name()
            with open(os.open(name, os.O_WRONLY | os.O_CREAT, 0o444, dir_fd=self._staging_fd), "wb") as file:
                file.write(os.fsencode(operation.source))
            _bind_read_only(syscalls.open_without_symlinks(name, root_fd=self._staging_fd), target_fd)
        else:
            name = create_unique_directory(
                self._staging_fd, 0o755 if operation.action == mounts.DEV_DIRECTORY else 0o111
            )
            self._backing_directories[operation.target] = self._staging_fd, name
            _bind_read_only(syscalls.open_without_symlinks(name, root_fd=self._staging_fd), target_fd)
            if operation.action == mounts.DEV_DIRECTORY:
                self._populate_dev_directory(name)

    def _populate_dev_directory(self, staged_name: str) -> None:
        for name, symlink_target in _DEV_SYMLINKS.items():
            os.symlink(symlink_target, f"{staged_name}/{name}", dir_fd=self._staging_fd)
        shm_fd = syscalls.create_mount("tmpfs", DEFAULT_ATTRIBUTES, mode="1777")
        mount_fds = {
            "pts": syscalls.create_mount("devpts", syscalls.MOUNT_ATTR_NOSUID, ptmxmode="0666", mode="0620")
        }
        if self._has_message_queues:
            mount_fds["mqueue"] = syscalls.create_mount("mqueue", DEFAULT_ATTRIBUTES)
        for name, mount_fd in (("shm", shm_fd), *mount_fds.items()):
            os.mkdir(f"{staged_name}/{name}", dir_fd=self._staging_fd)
            syscalls.attach_mount(mount_fd, f"/dev/{name}")
        close_fds(mount_fds.values())
        self._operations_by_target["/dev/shm"], self._backing_directories["/dev/shm"] = None, (shm_fd, ".")

    def _protect_from_rename(self, parent_mount_fd: int, name: str) -> None:
        """Make `name` a mount point in a second, unreachable mount of its parent directory.

        rename() and rmdir() fail with EBUSY for an entry that is a mount point anywhere in the namespace.
        Commands see no mount boundary at `name`, so they can still move files into and out of it.
        """
        syscalls.attach_mount(parent_mount_fd, create_unique_directory(self._staging_fd), self._staging_fd)
        entry_fd = syscalls.open_without_symlinks(name, root_fd=parent_mount_fd)
        _bind_read_only(os.dup(entry_fd), entry_fd)
        os.close(entry_fd)


def _bind_read_only(source_fd: int, target_fd: int) -> None:
    """Mount `source_fd` read-only on `target_fd`, and close `source_fd`."""
    mount_fd = syscalls.clone_mount(source_fd, READ_ONLY_ATTRIBUTES)
    try:
        syscalls.attach_mount_to_fd(mount_fd, target_fd)
    finally:
        close_fds((mount_fd, source_fd))


def _create_mount_point(root_fd: int, directory: str, relative_path: str, is_directory: bool) -> None:
    """Create `relative_path` and its missing ancestors below `directory`, which is relative to `root_fd`."""
    names = relative_path.split("/")
    for depth, name in enumerate(names, 1):
        parent_fd = syscalls.open_without_symlinks(directory, root_fd=root_fd)
        try:
            (os.mkdir if is_directory or depth < len(names) else os.mknod)(name, 0o755, dir_fd=parent_fd)
        except FileExistsError:
            pass
        finally:
            os.close(parent_fd)
        directory += "/" + name
