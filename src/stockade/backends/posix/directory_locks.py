"""Directories that exist only while a process holds a lock on them, such as placeholders and private storage.

Each process that uses such a directory holds a flock() lock, and the last one removes the directory. The
kernel releases the locks of a dead process, so the next sandbox detects and removes what a SIGKILL has left.
The Linux monitor, the macOS runner and the client use this module.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
import time

assert sys.platform != "win32"

import fcntl

from stockade.backends.posix.remove_tree import remove_tree

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Self

PLACEHOLDER_MODE = 0o1755  # The sticky bit distinguishes a placeholder from a directory of the user.
_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_SHARED_LOCK_TIMEOUT_SECONDS = 0.5


class SharedDirectoryLock:
    """A shared lock on the directory `name` in `parent_fd`, which is created with `mode` if it is missing."""

    def __init__(self, parent_fd: int, name: str, mode: int) -> None:
        self._name = name
        while True:
            try:
                os.mkdir(name, mode, dir_fd=parent_fd)
                self._is_creator = True
            except FileExistsError:
                self._is_creator = False
            try:
                self.fd = os.open(name, _DIRECTORY_FLAGS, dir_fd=parent_fd)
            except FileNotFoundError:
                continue
            _acquire_shared_lock(self.fd)
            if _is_at_path(self.fd, parent_fd, name):
                break
            os.close(self.fd)  # The previous holder removed the directory before flock() succeeded.
        self._parent_fd = os.dup(parent_fd)

    def is_at_original_path(self) -> bool:
        return _is_at_path(self.fd, self._parent_fd, self._name)

    def release_placeholder(self) -> None:
        """Release the lock, and remove the directory if it is an empty placeholder with no other holder."""
        mode = os.fstat(self.fd).st_mode
        if (self._is_creator or is_placeholder(mode)) and self._try_upgrade() and self.is_at_original_path():
            try:
                os.rmdir(self._name, dir_fd=self._parent_fd)
            except OSError:
                try:
                    # The host has added entries, so the directory becomes an ordinary one of the user.
                    os.fchmod(self.fd, stat.S_IMODE(mode) & ~stat.S_ISVTX)
                except OSError:
                    pass
        self._close()

    def release_tree(self) -> None:
        """Release the lock, and remove the directory with its contents if it has no other holder."""
        try:
            if self._try_upgrade():
                remove_tree(self._parent_fd, self._name)
        except OSError:
            pass  # The next sandbox retries the removal.
        self._close()

    def _try_upgrade(self) -> bool:
        """Replace the shared lock with an exclusive one. Return False if another holder remains."""
        fcntl.flock(self.fd, fcntl.LOCK_UN)
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _close(self) -> None:
        os.close(self.fd)
        os.close(self._parent_fd)


class ExclusiveDirectoryLock:
    """An exclusive lock on the directory `path`, which is absolute or relative to `parent_fd`.

    The constructor raises `BlockingIOError` if a live process holds a lock on the directory, and
    `FileNotFoundError` if the previous holder has removed the directory.
    """

    # A subclass sets this to lock a file inside the directory. The file is created if it is missing.
    lock_file_name: str | None = None

    def __init__(self, path: str, parent_fd: int | None = None) -> None:
        self.path = path
        lock_path = f"{path}/{self.lock_file_name}" if self.lock_file_name else path
        flags = os.O_RDONLY | os.O_CREAT if self.lock_file_name else _DIRECTORY_FLAGS
        self.fd = os.open(lock_path, flags, 0o600, dir_fd=parent_fd)
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not _is_at_path(self.fd, parent_fd, lock_path):
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), lock_path)
        except OSError:
            self.release()
            raise

    @classmethod
    def iter_abandoned(cls, parent: int | str, name_prefix: str = "") -> Iterator[Self]:
        """Lock in turn each directory in `parent` that has `name_prefix` and that no process has locked.

        `parent` is a file descriptor or a path. Each lock is released when the iteration continues.

        A directory is also yielded between its creator's mkdir() and flock(). It is still empty then, and the
        creator must retry if the directory is removed, as `SharedDirectoryLock` does.
        """
        for name in os.listdir(parent):
            if name.startswith(name_prefix):
                try:
                    lock = cls(name, parent) if isinstance(parent, int) else cls(f"{parent}/{name}")
                except OSError:
                    continue
                try:
                    yield lock
                finally:
                    lock.release()

    def release(self) -> None:
        """Release the lock. Idempotent."""
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1


class PrivateStorage:
    """The private directory of one sandbox, next to those of the other sandboxes in `state_directory`."""

    def __init__(self, state_directory: str) -> None:
        parent_directory = os.path.join(state_directory, "scratch-1")  # The suffix is the layout version.
        create_private_directories(parent_directory)
        self._parent_fd = os.open(parent_directory, _DIRECTORY_FLAGS)
        name = os.urandom(6).hex()
        self._lock = SharedDirectoryLock(self._parent_fd, name, 0o700)
        self.path = os.path.join(parent_directory, name)
        self.fd = self._lock.fd

    def remove(self) -> None:
        """Remove this directory, and those that killed sandboxes have left."""
        self._lock.release_tree()
        remove_abandoned_directories(self._parent_fd)
        os.close(self._parent_fd)


def remove_abandoned_directories(parent_fd: int, name_prefix: str = "") -> None:
    """Remove each directory in `parent_fd` that has `name_prefix` and that no process has locked."""
    for lock in ExclusiveDirectoryLock.iter_abandoned(parent_fd, name_prefix):
        try:
            remove_tree(parent_fd, lock.path)
        except OSError:
            pass  # The next sandbox retries the removal.


def create_private_directories(path: str) -> None:
    """Create `path` and its missing ancestors with mode 0o700, which `os.makedirs` sets only on the leaf."""
    if not os.path.isdir(path):
        create_private_directories(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)


def is_placeholder(mode: int) -> bool:
    """Return whether the `st_mode` value `mode` is that of a placeholder.

    The read and execute bits of group and others are ignored: a default ACL of the parent can clear them.
    """
    return stat.S_ISDIR(mode) and mode & 0o1722 == PLACEHOLDER_MODE & 0o1722


def _acquire_shared_lock(fd: int) -> None:
    """Lock `fd`, or close it and raise `OSError` after a timeout.

    Stockade holds an exclusive lock only during a removal, but a command could hold one indefinitely.
    """
    deadline = time.monotonic() + _SHARED_LOCK_TIMEOUT_SECONDS
    while True:
        try:
            return fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError as error:
            if time.monotonic() >= deadline:
                os.close(fd)
                raise OSError(
                    error.errno, "another process keeps it locked; terminate that process"
                ) from None
        time.sleep(0.001)


def _is_at_path(fd: int, parent_fd: int | None, path: str) -> bool:
    """Return whether `path`, relative to `parent_fd`, still refers to the file that is open as `fd`."""
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path, dir_fd=parent_fd, follow_symlinks=False))
    except FileNotFoundError:
        return False
