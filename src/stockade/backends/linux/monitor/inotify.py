"""Detects, in the monitor, the host's changes to the paths that the sandbox depends on, without polling."""

from __future__ import annotations

import errno
import os
import struct
import sys

assert sys.platform == "linux"

from stockade.backends.linux.bindings import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_ENTRY_EVENTS = 0x40 | 0x80 | 0x100 | 0x200  # IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE and IN_DELETE.
_IN_CLOSE_WRITE = 0x8
_WATCH_FLAGS = 0x20000000 | 0x1000000  # IN_MASK_ADD and IN_ONLYDIR.
_EVENT_HEADER = struct.Struct("iIII")  # struct inotify_event: watch descriptor, mask, cookie, name length.


class PathWatcher:
    """The inotify watches. The sandbox is up to date while none of `invalidation_fds` is readable."""

    def __init__(self) -> None:
        # True if a change could go unreported. Every command then triggers a repair.
        self.is_unreliable = False
        self._stale_eventfd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        # By watch descriptor: the directory, and its relevant entry names. None means every name.
        self._directories: dict[int, str] = {}
        self._relevant_names: dict[int, set[bytes] | None] = {}
        self.inotify_fd: int | None = None
        try:
            self.inotify_fd = syscalls.syscall("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        except OSError:
            self._mark_unreliable()

    @property
    def invalidation_fds(self) -> list[int]:
        """The client must poll these in this order, because the eventfd is set before inotify is drained."""
        return [fd for fd in (self.inotify_fd, self._stale_eventfd) if fd is not None]

    def watch_paths(self, paths: Iterable[str], content_paths: Iterable[str]) -> None:
        """Watch the directory entries of `paths` and of their ancestors, and writes to `content_paths`."""
        names_by_directory: dict[str, set[str]] = {}
        for path in paths:
            while path:
                path, _, name = path.rpartition("/")
                if path in names_by_directory:
                    names_by_directory[path].add(name)
                    break
                names_by_directory[path] = {name}
        content_directories = {path.rpartition("/")[0] for path in content_paths}
        for directory, names in names_by_directory.items():
            extra_events = _IN_CLOSE_WRITE if directory in content_directories else 0
            descriptor = self._add_watch(directory or "/", extra_events)
            if (
                descriptor
                and (relevant_names := self._relevant_names.setdefault(descriptor, set())) is not None
            ):
                relevant_names.update(map(os.fsencode, names))

    def watch_directories(self, directories: Iterable[str]) -> None:
        """Watch every entry of `directories`."""
        for directory in directories:
            self._relevant_names[self._add_watch(directory, 0)] = None

    def consume_events(self) -> str | None:
        """Read the pending events. Return a description of the first relevant one, or None.

        The eventfd stays readable until the next call of `mark_up_to_date`.
        """
        os.eventfd_write(self._stale_eventfd, 1)
        try:
            data = b"" if self.inotify_fd is None else os.read(self.inotify_fd, 1 << 16)
        except BlockingIOError:
            data = b""
        if self.is_unreliable:
            return "a path that inotify cannot watch"
        offset = 0
        while offset < len(data):
            descriptor, _, _, name_length = _EVENT_HEADER.unpack_from(data, offset)
            offset += _EVENT_HEADER.size + name_length
            name = data[offset - name_length : offset].rstrip(b"\0")
            # IN_Q_OVERFLOW has the descriptor -1, so it is always relevant.
            if (relevant_names := self._relevant_names.get(descriptor)) is None or name in relevant_names:
                path = os.path.join(self._directories.get(descriptor, ""), os.fsdecode(name))
                return f"a change to {path}" if path else "an overflow of the inotify queue"
        return "a backlog of inotify events" if len(data) > 1 << 15 else None  # More events may be queued.

    def mark_up_to_date(self) -> None:
        if not self.is_unreliable:
            os.eventfd_read(self._stale_eventfd)

    def _add_watch(self, directory: str, extra_events: int) -> int:
        """Return the watch descriptor of `directory`, or 0 if the directory cannot be watched."""
        if self.inotify_fd is None or not os.access(directory, os.F_OK):
            return 0
        try:
            descriptor = syscalls.syscall(
                "inotify_add_watch", self.inotify_fd, directory, _ENTRY_EVENTS | _WATCH_FLAGS | extra_events
            )
        except OSError as error:
            # The failure is harmless if the directory is gone, or if this user can only traverse it.
            is_traverse_only = error.errno == errno.EACCES and not os.access(directory, os.W_OK)
            if not (is_traverse_only or error.errno in (errno.ENOENT, errno.ENOTDIR)):
                self._mark_unreliable()
            return 0
        self._directories[descriptor] = directory
        return descriptor

    def _mark_unreliable(self) -> None:
        self.is_unreliable = True
        os.eventfd_write(self._stale_eventfd, 1)
