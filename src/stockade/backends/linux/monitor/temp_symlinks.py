"""The monitor's fallback for an overlay of /tmp: a private directory with a symlink to each host entry."""

from __future__ import annotations

import os
import sys

assert sys.platform == "linux"

from stockade.backends.linux.plan.mounts import HOST_ALIAS_ROOT, RENAME_PROTECTION, MountOperation

_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class TempSymlinkDirectory:
    def __init__(self, host_directory: str, private_fd: int, operations: list[MountOperation]) -> None:
        """Create the mount points of `operations` in `private_fd`, which replaces `host_directory`."""
        # The private directory for each host path. Descriptors are kept instead of paths, because a command
        # can replace any name with a symlink that points outside the sandbox.
        self.directory_fds = {host_directory: private_fd}
        self._created_paths: set[str] = set()
        covered_prefixes: list[str] = []
        for operation in operations:
            if (
                operation.action != RENAME_PROTECTION
                and operation.target.startswith(host_directory + "/")
                and not operation.target.startswith(tuple(covered_prefixes))
            ):
                covered_prefixes.append(operation.target + "/")
                self._create_mount_point(operation.target, operation.path_status.kind == "directory")

    def _create_mount_point(self, path: str, is_directory: bool) -> None:
        """Create `path` and its ancestors as real entries, because a mount target must contain no symlink."""
        parent, name = os.path.split(path)
        if parent not in self.directory_fds:
            self._create_mount_point(parent, is_directory=True)
            self.directory_fds[parent] = os.open(
                os.path.basename(parent), _DIRECTORY_FLAGS, dir_fd=self.directory_fds[os.path.dirname(parent)]
            )
        if path not in self._created_paths:
            self._created_paths.add(path)
            (os.mkdir if is_directory else os.mknod)(name, dir_fd=self.directory_fds[parent])

    def link_new_entries(self) -> None:
        """Create a symlink for each new host entry. A symlink that a command removed is not recreated."""
        for host_directory, private_fd in self.directory_fds.items():
            try:
                new_paths = {
                    f"{host_directory}/{name}" for name in os.listdir(host_directory)
                } - self._created_paths
            except OSError:
                continue
            self._created_paths |= new_paths
            for path in new_paths:
                try:
                    os.symlink(HOST_ALIAS_ROOT + path, os.path.basename(path), dir_fd=private_fd)
                except OSError:
                    pass  # A command has already created a file with that name.
