"""The file system operations and locks that the ACL writer uses. `ntfs` implements them on Windows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from zlib import crc32

from stockade.backends.windows.plan.acl import Dacl
from stockade.backends.windows.plan.permissions import PATH_STYLE

MISSING_PATH_ERRORS = (FileNotFoundError, NotADirectoryError)

# A slot identifies a lock. To prevent deadlock, a long-held lock is acquired before a briefly held lock.
UPDATE_LOCK_SLOT = 0  # Held for one read-modify-write of the journal or of a DACL.
SHARED_STATE_LOCK_SLOT = 1  # Held for decisions that affect every sandbox, such as what an account may read.


def get_lock_slot(name: str) -> int:
    """Return the slot for `name`, such as a path during propagation or the ID of an open sandbox.

    Different versions of Stockade exclude each other only if this function and its arguments are unchanged.
    """
    return 2 + crc32(PATH_STYLE.normalize_path(name).encode(errors="surrogatepass"))


class FileNode(AbstractContextManager["FileNode"]):
    """An open file or directory. A symlink or junction is not followed, and is not a directory."""

    is_directory: bool
    file_id: int  # Equal for all hard links of a file, and unchanged by a rename.
    link_count: int

    @abstractmethod
    def read_dacl(self) -> Dacl: ...

    @abstractmethod
    def write_dacl(self, dacl: Dacl) -> None:
        """Replace the DACL of this node, without propagating it to descendants."""

    @abstractmethod
    def close(self) -> None: ...

    def __exit__(self, *_: object) -> None:
        self.close()


class FileSystem(ABC):
    @abstractmethod
    def open(self, path: str, *, is_writable: bool = False) -> FileNode:
        """Open `path` for reading its DACL, and also for replacing it if `is_writable` is true.

        Raises `OSError` if an ancestor is a symlink or junction, because a command may have created it.
        """

    @abstractmethod
    def list_directory(self, directory: str) -> list[str]:
        """Return the names in `directory`. The listing may follow a junction, which `open` then detects."""

    @abstractmethod
    def hold_lock(self, slot: int) -> AbstractContextManager[None]:
        """Exclude every other `FileSystem` with the same state directory. Process exit releases the lock."""

    @abstractmethod
    def is_locked(self, slot: int) -> bool: ...

    def read_dacl_if_exists(self, path: str) -> Dacl | None:
        try:
            with self.open(path) as node:
                return node.read_dacl()
        except MISSING_PATH_ERRORS:
            return None
