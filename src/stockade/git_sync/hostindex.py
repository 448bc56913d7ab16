"""The real repository's index file."""

from __future__ import annotations

import os
import sys
import time

assert sys.platform == "linux"

from stockade.git_sync.folder import LARGE
from stockade.git_sync.index import Index
from stockade.git_sync.watch import Watch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from stockade.git_sync.folder import Folder
    from stockade.git_sync.repository import Repository

_INDEX_WAIT = 0.25  # Seconds.
_LONG_AGO = 10**9  # One second, in nanoseconds. Git takes a time of zero as no time at all.


def await_index(folder: Folder, path: str) -> None:
    """`git commit -a` moves the branch just before it renames the new index into place.

    A commit on top of the new branch with the old index would undo that one. A lock that is held for
    longer belongs to a git that has not moved the branch yet, or that has died.
    """
    deadline = time.monotonic() + _INDEX_WAIT
    while folder.status(f"{path}.lock") and time.monotonic() < deadline:
        time.sleep(0.002)


class HostIndex:
    def __init__(self, repository: Repository) -> None:
        self._host = repository.folder()
        self._path = repository.index_path
        self._algorithm = repository.algorithm
        self._watch = Watch(self._host)
        self._index = Index(None, repository.algorithm)
        # When the host's git last wrote it. Every copy keeps this time, since git trusts the stat data of
        # only those entries that are older than the file.
        self.time = _LONG_AGO

    def read(self) -> Index:
        """The same object for as long as the file has the same content."""
        if self._watch.renew(self._path):
            status = self._host.status(self._path)
            self.time = max(status.st_mtime_ns if status else 0, _LONG_AGO)
            try:
                data = self._host.read(self._path, LARGE)
            except BaseException:
                self._watch.forget()
                raise
            if data != self._index.data:
                self._index = Index(data, self._algorithm)
        return self._index

    def write(self, index: Index, move_refs: Callable[[], None]) -> None:
        """The caller holds the lock."""
        # A full disk must not leave a moved branch with the old index, whose next commit would undo the move.
        self._host.write(draft := f"{self._path}.stockade", index.data, self.time)
        try:
            move_refs()
        finally:
            os.rename(f"{self._host.path}/{draft}", f"{self._host.path}/{self._path}")
            self._index = index
