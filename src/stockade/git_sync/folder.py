"""File operations below one folder, which never leave it if a command controls what is in it."""

from __future__ import annotations

import errno
import os
import stat
import sys
import time

assert sys.platform == "linux"

from stockade.backends.posix.remove_tree import remove_tree
from stockade.git_sync.trouble import Busy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

# Limits on the size of a file that is read whole.
SMALL = 1 << 20
LARGE = 1 << 29
_MAX_ENTRIES = 1_000_000
_ABSENT = (errno.ENOENT, errno.ENOTDIR)
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY


class Folder:
    """Paths are relative. In a folder that is not `trusted`, no symlink is followed at any depth."""

    def __init__(self, path: str, *, trusted: bool, shared: int = 0) -> None:
        self.path = path
        self.trusted = trusted
        self._shared = shared  # Permission bits that core.sharedRepository adds to the umask's.
        self._flags = os.O_NONBLOCK | os.O_NOCTTY | (0 if trusted else os.O_NOFOLLOW)

    def open(self, path: str) -> int | None:
        """A descriptor for reading a regular file, or None if no file has that name."""
        opened = self._open_with_size(path)
        return opened[0] if opened else None

    def read(self, path: str, limit: int = SMALL) -> bytes | None:
        if (opened := self._open_with_size(path)) is None:
            return None
        descriptor, size = opened
        try:
            if size > limit:
                raise OSError(errno.EFBIG, f"larger than the limit of {limit} bytes", path)
            return os.read(descriptor, size)
        finally:
            os.close(descriptor)

    def read_lines(self, path: str, limit: int) -> bytes:
        """For files with an object id on each line. Splitting a flood of short lines would fill memory."""
        data = self.read(path, limit) or b""
        if data.count(b"\n") > len(data) // 40 + 100:
            raise OSError(errno.EINVAL, "not in git's format", path)
        return data

    def look(self, path: str) -> os.stat_result:
        """Like `status`, for a caller that must tell a missing file from one that cannot be reached."""
        return self._at(path, lambda at, name: os.stat(name, dir_fd=at, follow_symlinks=self.trusted))

    def status(self, path: str) -> os.stat_result | None:
        try:
            return self.look(path)
        except OSError:
            return None

    def is_folder(self, path: str) -> bool:
        return (status := self.status(path)) is not None and stat.S_ISDIR(status.st_mode)

    def list(self, path: str) -> dict[str, os.stat_result]:
        """What a folder holds; nothing if it is not there."""
        try:
            folder = self._at(path, lambda at, name: os.open(name, _DIRECTORY | self._flags, dir_fd=at))
        except OSError as error:
            if error.errno in _ABSENT:
                return {}
            raise OSError(error.errno, error.strerror, path) from None
        found: dict[str, os.stat_result] = {}
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if len(found) == _MAX_ENTRIES:
                        raise OSError(errno.EFBIG, "holds over a million entries", path)
                    try:
                        found[entry.name] = entry.stat(follow_symlinks=self.trusted)
                    except FileNotFoundError:
                        pass
        finally:
            os.close(folder)
        return found

    def write(self, path: str, data: bytes | None, modified: int | None = None) -> None:
        """Replace a file atomically, or with None remove it."""
        if data is None:
            self.remove(path)
            return

        def replace(at: int | None, name: str) -> None:
            draft = os.path.join(os.path.dirname(name), f".{os.urandom(6).hex()}.lock")  # Git skips these.
            with open(self._create(at, draft, os.O_EXCL), "wb") as file:
                try:
                    file.write(data)
                    file.flush()
                    if modified is not None:
                        os.utime(file.fileno(), ns=(modified, modified))
                    os.rename(draft, name, src_dir_fd=at, dst_dir_fd=at)
                except BaseException:
                    os.unlink(draft, dir_fd=at)
                    raise

        self._at(path, replace, create=True)

    def append(self, path: str, data: bytes) -> None:
        descriptor = self._at(path, lambda at, name: self._create(at, name, os.O_APPEND), create=True)
        with open(descriptor, "wb") as file:
            file.write(data)

    def link(self, path: str, target: str) -> None:
        """Make a symlink, unless the name is taken."""
        try:
            self._at(path, lambda at, name: os.symlink(target, name, dir_fd=at), create=True)
        except FileExistsError:
            pass

    def make_folder(self, path: str) -> None:
        self._at(f"{path}/.", lambda at, name: None, create=True)

    def remove(self, path: str) -> None:
        try:
            self._at(path, lambda at, name: os.unlink(name, dir_fd=at))
        except OSError as error:
            if error.errno not in (*_ABSENT, errno.EISDIR):
                raise

    def remove_if_empty(self, path: str) -> bool:
        try:
            self._at(path, lambda at, name: os.rmdir(name, dir_fd=at))
        except OSError:
            return False
        return True

    def remove_tree(self, path: str) -> None:
        """Remove whatever is there, however deep and whatever its modes."""
        self._at(path, remove_tree)

    def lock(self, path: str, patience: float = 0) -> Lock:
        """Take git's own lock on a file. Use it in a `with`."""
        deadline = time.monotonic() + patience
        while True:
            try:
                os.close(self._at(f"{path}.lock", lambda at, n: self._create(at, n, os.O_EXCL), create=True))
                return Lock(self, f"{path}.lock")
            except FileExistsError:
                if time.monotonic() >= deadline:
                    raise Busy(f"another git holds {path}.lock") from None
                time.sleep(0.005)

    def _open_with_size(self, path: str) -> tuple[int, int] | None:
        try:
            descriptor = self._at(path, lambda at, name: os.open(name, self._flags, dir_fd=at))
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise OSError(error.errno, error.strerror, path) from None
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            return descriptor, status.st_size
        os.close(descriptor)
        if stat.S_ISDIR(status.st_mode):
            return None
        raise OSError(errno.EINVAL, "not a regular file", path)

    def _create(self, at: int | None, name: str, flags: int) -> int:
        descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | flags | self._flags, 0o666, dir_fd=at)
        if self._shared and (status := os.fstat(descriptor)).st_uid == os.geteuid():
            os.fchmod(descriptor, status.st_mode | self._shared & 0o666)
        return descriptor

    def _at(self, path: str, action: Callable[[int | None, str], T], *, create: bool = False) -> T:
        """Call `action` with the folder that holds `path` and its name there, or None and a whole path."""
        if "/" not in path or (self.trusted and not create):
            return action(None, f"{self.path}/{path}")
        *folders, name = path.split("/")
        at = os.open(self.path, _DIRECTORY)
        try:
            for folder in folders:
                above, at = at, self._enter(at, folder, create)
                os.close(above)
            return action(at, name)
        finally:
            os.close(at)

    def _enter(self, at: int, name: str, create: bool) -> int:
        if create:
            try:
                os.mkdir(name, dir_fd=at)
                if self._shared:
                    os.chmod(name, os.stat(name, dir_fd=at).st_mode | self._shared, dir_fd=at)
            except FileExistsError:
                pass
        return os.open(name, _DIRECTORY | self._flags, dir_fd=at)


class Lock:
    def __init__(self, folder: Folder, path: str) -> None:
        self._folder = folder
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._folder.remove(self._path)
