"""Placeholders, and the status of host paths for the mount plan.

A mount needs an existing mount point, so the monitor creates an empty directory at each protected path that
is missing. The client removes these placeholders if the monitor is killed.
"""

from __future__ import annotations

import errno
import os
import stat
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings.syscalls import open_without_symlinks
from stockade.backends.linux.plan.mounts import PathStatus, get_placeholder_paths
from stockade.backends.posix.directory_locks import PLACEHOLDER_MODE, SharedDirectoryLock, is_placeholder
from stockade.policy.rules import PathRules

_KINDS_BY_FILE_TYPE = {stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


def stat_path(path: str) -> PathStatus | None:
    if not os.access(path, os.F_OK, effective_ids=True, follow_symlinks=False):
        return None  # Most queried paths are missing, and access() is faster than an exception.
    try:
        return convert_stat_result(os.lstat(path))
    except OSError:
        return None


def convert_stat_result(stat_result: os.stat_result) -> PathStatus:
    kind = _KINDS_BY_FILE_TYPE.get(stat.S_IFMT(stat_result.st_mode), "file")
    return PathStatus(kind, (stat_result.st_dev, stat_result.st_ino), is_placeholder(stat_result.st_mode))


def remove_placeholders(rules: PathRules) -> None:
    """Remove the placeholders that a killed monitor left for `rules`, unless another sandbox uses them."""
    locks = PlaceholderLocks()
    try:
        locks.acquire(rules, should_create=False)
    finally:
        locks.release()


class PlaceholderLocks:
    """Shared locks on one sandbox's placeholders. The last sandbox to release a placeholder removes it."""

    def __init__(self) -> None:
        self._locks_by_path: dict[str, SharedDirectoryLock] = {}

    def acquire(self, rules: PathRules, *, should_create: bool = True) -> None:
        """Lock each placeholder that `rules` needs, including those that another sandbox created."""
        previous_umask = os.umask(0) if should_create else None
        try:
            for protected_path in get_placeholder_paths(rules):
                paths = [protected_path]  # Followed by each ancestor that a command could create.
                while rules.match_parent_rule(parent_directory := os.path.dirname(paths[-1])).is_writable:
                    paths.append(parent_directory)
                for path in reversed(paths):
                    if not self._lock_placeholder(path, should_create):
                        break
        finally:
            if previous_umask is not None:
                os.umask(previous_umask)

    def release(self) -> None:
        for path in sorted(self._locks_by_path, reverse=True):
            self._locks_by_path.pop(path).release_placeholder()

    def _lock_placeholder(self, path: str, should_create: bool) -> bool:
        """Lock `path` if it is a placeholder or can become one. Return whether `path` is now a directory."""
        if lock := self._locks_by_path.get(path):
            if lock.is_at_original_path():
                return True
            self._locks_by_path.pop(path).release_placeholder()
        status = stat_path(path)
        if not (status.is_placeholder if status else should_create):
            return status is not None and status.kind == "directory"
        parent_directory, name = os.path.split(path)
        parent_fd = open_without_symlinks(parent_directory, os.O_PATH | os.O_DIRECTORY)
        try:
            self._locks_by_path[path] = SharedDirectoryLock(parent_fd, name, PLACEHOLDER_MODE)
        except OSError as error:
            # If the monitor cannot create `path`, commands cannot either, unless they can chmod() the parent.
            is_other_owner = error.errno == errno.EACCES and os.fstat(parent_fd).st_uid != os.geteuid()
            if is_other_owner or error.errno in (errno.EROFS, errno.ENOTDIR, errno.ENAMETOOLONG):
                return False
            fix = "; make its parent directory writable with chmod u+w" if error.errno == errno.EACCES else ""
            raise OSError(error.errno, f"{error.strerror}{fix}", path) from None
        finally:
            os.close(parent_fd)
        return True
