"""Where views are kept. Each has an owner that holds a lock on it, so a dead owner's view can be told."""

from __future__ import annotations

import os
import sys
import time

assert sys.platform == "linux"

from stockade.backends.posix.directory_locks import ExclusiveDirectoryLock
from stockade.backends.posix.helper_process import fork_and_run
from stockade.git_sync.folder import Folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from stockade.git_sync.repository import Repository

_FORMAT = b"stockade-git-view 1"
_GRACE = 30 * 24 * 3600  # A repository that is gone may only be on a drive that is not mounted.


class Slot(ExclusiveDirectoryLock):
    """A folder with `lock`, `owner` (the format and the repository), `view` and `quarantine`."""

    # Not the directory itself: a forked helper inherits the descriptor, and a directory descriptor would give
    # it access to the host's file system.
    lock_file_name = "lock"

    @property
    def view(self) -> str:
        return f"{self.path}/view"

    @property
    def quarantine(self) -> str:
        return f"{self.path}/quarantine"

    @classmethod
    def create(cls, store: str, repository: Repository) -> Slot:
        os.makedirs(os.path.dirname(store), 0o700, exist_ok=True)
        os.makedirs(store, 0o700, exist_ok=True)
        while True:
            os.mkdir(path := f"{store}/{os.urandom(8).hex()}", 0o700)
            try:
                slot = cls(path)
                break
            except (BlockingIOError, FileNotFoundError):
                continue  # Another process saw it without an owner, and is removing it.
        try:
            os.mkdir(slot.view)
            fields = _FORMAT, os.fsencode(repository.common), os.fsencode(repository.own)
            Folder(path, trusted=True).write("owner", b"\0".join(fields))
        except OSError:
            slot.remove()
            raise
        return slot

    def remove(self, *, may_fork: bool = False) -> None:
        """Removing each folder waits for the disk, so a process that may fork leaves that to a child."""
        store, name = os.path.split(self.path)
        try:
            Folder(self.path, trusted=True).remove("owner")  # A half-removed view must never be salvaged.
            if may_fork:
                fork_and_run(lambda: Folder(store, trusted=True).remove_tree(name))
            else:
                Folder(store, trusted=True).remove_tree(name)
        except OSError:
            pass  # The next sandbox tries again.
        finally:
            self.release()


def abandoned(store: str, repository: Repository) -> Iterator[tuple[Slot, str]]:
    """Dead owners' views of this repository, each with its `own`. Those of no use to anyone are removed."""
    for slot in Slot.iter_abandoned(store):
        try:
            fields = (Folder(slot.path, trusted=True).read("owner") or b"").split(b"\0")
            if fields == [b""]:
                slot.remove()
            elif fields[0] == _FORMAT and len(fields) == 3:
                if os.fsdecode(fields[1]) == repository.common:
                    yield slot, os.fsdecode(fields[2])
                elif not os.path.exists(fields[1]) and time.time() - os.stat(slot.path).st_mtime > _GRACE:
                    slot.remove()
        except OSError:
            continue
