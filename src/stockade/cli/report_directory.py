"""Writes the report in a directory where a command may have left symlinks, FIFOs or a forged report."""

from __future__ import annotations

import os
import stat
import sys

_NAME_SURROGATE_BIT = 0x20000000  # Set in the reparse tag of a Windows symlink or junction.
_DIRECTORY_OPEN_FLAGS = sum(getattr(os, flag, 0) for flag in ("O_PATH", "O_DIRECTORY", "O_NOFOLLOW"))


class ReportDirectory:
    """A directory traversed without following symlinks. A conflicting entry is renamed, not deleted."""

    def __init__(self, path: str) -> None:
        # Windows does not support `dir_fd`, so there `_prefix` makes each name an absolute path.
        self._prefix = path if sys.platform == "win32" else ""
        self._fd = None if self._prefix else os.open(path, _DIRECTORY_OPEN_FLAGS)

    def enter_subdirectory(self, name: str) -> None:
        """Descend into the subdirectory `name`, and create it if it is missing."""
        name = os.path.join(self._prefix, name)
        mode = self._get_mode(name)
        if not stat.S_ISDIR(mode):
            if mode:
                self._rename_conflicting_entry(name)
            os.mkdir(name, dir_fd=self._fd)
        elif mode & 0o700 != 0o700 and not os.access(name, os.R_OK | os.W_OK | os.X_OK, dir_fd=self._fd):
            # Otherwise a command could keep a forged report in place by making its directory read-only.
            os.chmod(name, stat.S_IMODE(mode) | 0o700, dir_fd=self._fd)
        if self._fd is None:
            self._prefix = name
        else:
            subdirectory_fd = os.open(name, _DIRECTORY_OPEN_FLAGS, dir_fd=self._fd)
            os.close(self._fd)
            self._fd = subdirectory_fd

    def replace_file(self, name: str, data: bytes) -> None:
        """Atomically replace the entry `name` with a regular file that contains `data`."""
        fd, name = self._fd, os.path.join(self._prefix, name)
        temp_name = os.path.join(self._prefix, f".stockade-{os.urandom(6).hex()}")
        if (mode := self._get_mode(name)) and not (stat.S_ISREG(mode) and mode & stat.S_IWUSR):
            self._rename_conflicting_entry(name)
        try:
            with open(
                temp_name, "xb", opener=lambda path, flags: os.open(path, flags, 0o666, dir_fd=fd)
            ) as file:
                file.write(data)
            os.replace(temp_name, name, src_dir_fd=fd, dst_dir_fd=fd)
        except OSError:
            # If the write fails, for example on a full disk, the existing file may be forged: remove it too.
            for existing_name in filter(self._get_mode, (temp_name, name)):
                os.unlink(existing_name, dir_fd=fd)
            raise

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def _get_mode(self, name: str) -> int:
        """Return the `st_mode` of `name` itself, with a junction as a symlink, or 0 if it is missing."""
        try:
            stat_result = os.stat(name, dir_fd=self._fd, follow_symlinks=False)
        except FileNotFoundError:
            return 0
        is_junction = getattr(stat_result, "st_reparse_tag", 0) & _NAME_SURROGATE_BIT
        return stat.S_IFLNK if is_junction else stat_result.st_mode

    def _rename_conflicting_entry(self, name: str) -> None:
        new_name = os.path.join(self._prefix, f"displaced-by-report-{os.urandom(4).hex()}")
        os.rename(name, new_name, src_dir_fd=self._fd, dst_dir_fd=self._fd)
