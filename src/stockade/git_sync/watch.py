"""Telling from `stat` alone whether files have changed, so that an idle command costs next to nothing."""

from __future__ import annotations

import os
import sys
import time

assert sys.platform == "linux"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from stockade.git_sync.folder import Folder

# Ticks of a file system's clock, in nanoseconds. Some file systems keep only whole seconds.
_FINE_TICK = 12_000_000
_COARSE_TICK = 2_000_000_000


def stamp(status: os.stat_result | None) -> object:
    """Equal for two looks at a file only if it did not change between them."""
    if status is None:
        return None
    tick = _FINE_TICK if status.st_ctime_ns % 1_000_000_000 else _COARSE_TICK
    if abs(time.time_ns() - status.st_ctime_ns) < tick:
        return object()  # Equal to nothing: a second change within this tick would leave the same time.
    return status.st_ino, status.st_size, status.st_ctime_ns


class Watch:
    """Remembers files and folders, to tell with one `stat` each whether any has changed since."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._stamps: dict[str, object] = {}

    def renew(self, path: str) -> bool:
        """Whether `path` is new or has changed. Call it before reading the file."""
        now = stamp(self._folder.status(path))
        has_changed = path not in self._stamps or self._stamps[path] != now
        self._stamps[path] = now
        return has_changed

    def is_stale(self) -> bool:
        status = self._folder.status
        return not self._stamps or any(stamp(status(path)) != old for path, old in self._stamps.items())

    def forget(self, path: str | None = None) -> None:
        if path is None:
            self._stamps.clear()
        else:
            self._stamps.pop(path, None)
