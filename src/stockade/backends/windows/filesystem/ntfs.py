"""The `FileSystem` for Windows. It edits files by handle and follows no symlink or junction."""

from __future__ import annotations

import os
import sys
import time
from contextlib import AbstractContextManager

assert sys.platform == "win32"

from stockade.backends.windows.filesystem.interface import UPDATE_LOCK_SLOT, FileNode, FileSystem
from stockade.backends.windows.plan import acl
from stockade.backends.windows.win32 import files, security
from stockade.backends.windows.win32.api import Handle, Win32Error

LOCK_FILE_NAME = "locks"


class _File(FileNode):
    def __init__(self, path: str, access_mask: int) -> None:
        self._handle = files.open_resolved_path(path, access_mask)
        try:
            self.is_directory, self.file_id, self.link_count = files.get_file_info(self._handle)
        except BaseException:
            self.close()
            raise

    def read_dacl(self) -> acl.Dacl:
        return acl.decode_descriptor(security.read_descriptor(self._handle))

    def write_dacl(self, dacl: acl.Dacl) -> None:
        security.write_descriptor(self._handle, acl.encode_descriptor(dacl))

    def close(self) -> None:
        self._handle.close()


class _ByteLock:
    def __init__(self, lock_file: Handle, slot: int) -> None:
        self._lock_file, self._slot = lock_file, slot

    def __enter__(self) -> None:
        # Ctrl-C cannot interrupt LockFileEx, so a lock that may be held for a long time is polled.
        while not files.lock_byte(self._lock_file, self._slot, should_wait=self._slot == UPDATE_LOCK_SLOT):
            time.sleep(0.02)

    def __exit__(self, *_: object) -> None:
        files.unlock_byte(self._lock_file, self._slot)


class NtfsFileSystem(FileSystem, AbstractContextManager["NtfsFileSystem"]):
    """Each lock is one byte of a file in `state_directory`. A command could acquire a named mutex first."""

    def __init__(self, state_directory: str) -> None:
        try:
            os.makedirs(state_directory, exist_ok=True)
            lock_path = os.path.join(os.path.abspath(state_directory), LOCK_FILE_NAME)
            self._lock_file = files.open_path(lock_path, acl.FILE_READ_DATA, disposition=files.OPEN_ALWAYS)
        except OSError as error:
            raise Win32Error("open Stockade's state in", state_directory, error.winerror) from None

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lock_file.close()

    def open(self, path: str, *, is_writable: bool = False) -> FileNode:
        return _File(path, acl.READ_CONTROL | (acl.WRITE_DAC if is_writable else 0))

    def list_directory(self, directory: str) -> list[str]:
        return os.listdir(files.to_verbatim_path(directory))

    def hold_lock(self, slot: int) -> _ByteLock:
        return _ByteLock(self._lock_file, slot)

    def is_locked(self, slot: int) -> bool:
        if not files.lock_byte(self._lock_file, slot, should_wait=False):
            return True
        files.unlock_byte(self._lock_file, slot)
        return False


def get_owner_sid(path: str) -> str:
    """Return the SID of the owner of `path`, or "unknown" if it cannot be read."""
    try:
        with files.open_resolved_path(path, acl.READ_CONTROL) as handle:
            return security.read_owner(handle)
    except OSError:
        return "unknown"


def transfer_ownership(path: str, account_sid: str, user_sid: str) -> None:
    """Make `user_sid` the owner of `path` if `account_sid` owns it. An inherited ACE grants WRITE_OWNER."""
    if get_owner_sid(path) == account_sid:
        with files.open_resolved_path(path, acl.WRITE_OWNER) as handle:
            security.write_owner(handle, user_sid)
