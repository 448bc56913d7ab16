"""The description of the access that commands have to one path, for `stockade explain` and for denials."""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable

from stockade.common.record import Record
from stockade.policy.resolver import resolve_path
from stockade.policy.rules import HIDDEN, PRIVATE, READ, WRITE, PathRules, Rule

_SANDBOX_DEVICE_NAMES = "null zero full random urandom tty ptmx pts shm fd stdin stdout stderr"
_SUMMARIES_BY_ACCESS = {
    HIDDEN: "hidden",
    READ: "read-only",
    PRIVATE: "writable, but the host's copy never changes",
    WRITE: "writable",
}
RENAME_PROTECTED_REASON = (
    "the path leads to a protected or hidden path, so it cannot be moved, replaced or removed"
)


class PathAccess(Record):
    """The names and values of the fields are part of the output of `stockade explain --json`."""

    path: str  # As the user specified it.
    real_path: str
    rule: Rule
    pinned: bool  # Whether the path is rename-protected.
    notes: tuple[str, ...]

    @property
    def summary(self) -> str:
        return _SUMMARIES_BY_ACCESS[self.rule.access]


def describe_path_access(rules: PathRules, path: str) -> PathAccess:
    """Return the access to `path`. A relative `path` is resolved against the workspace."""
    entry_path = resolve_parent_directory(path, rules.policy.workspace)
    real_path = entry_path if is_sandbox_device(entry_path) else resolve_path(path, rules.policy.workspace)
    rule = match_device_rule(rules, real_path) or rules.match_rule(real_path)
    normalize_path = rules.path_style.normalize_path
    is_rename_protected = normalize_path(entry_path) in map(
        normalize_path, rules.get_rename_protected_paths()
    )
    notes = [RENAME_PROTECTED_REASON] if is_rename_protected else []
    if stat.S_ISSOCK(get_file_mode(real_path)):
        is_allowed = real_path in rules.scan_results.sockets
        notes.append("commands may connect to it" if is_allowed else "connecting requires --allow-socket")
    if rules.policy.git == "commit" and rule.kind == "protected" and ".git" in real_path.split(os.sep):
        notes.append(
            "git writes to a private directory, from which only objects, refs and the index are imported"
        )
    return PathAccess(path, real_path, rule, is_rename_protected, tuple(notes))


def resolve_parent_directory(
    path: str, base_directory: str, resolve_path: Callable[[str, str], str] = resolve_path
) -> str:
    """Return `path` with every component resolved except the last, which rename and unlink do not follow."""
    parent_directory, name = os.path.split(os.path.expanduser(path).rstrip("/" + os.sep))
    if name in ("", ".", "..") or (os.path.splitdrive(path)[0] and not parent_directory):
        return resolve_path(path, base_directory)
    return os.path.join(resolve_path(parent_directory, base_directory), name)


def is_sandbox_device(path: str) -> bool:
    """Return whether `path` is in an entry of /dev that every sandbox provides."""
    return path.startswith("/dev/") and path.split("/")[2] in _SANDBOX_DEVICE_NAMES.split()


def match_device_rule(rules: PathRules, path: str) -> Rule | None:
    """Return the effective rule for a `path` in /dev, or None if `rules` decide its access.

    No default rule covers /dev, in which commands get only the basic devices and `allow_devices`.
    """
    if not path.startswith("/dev/") or rules.match_rule(path).by_user:
        return None
    if is_sandbox_device(path):
        return Rule(path, PRIVATE, "device", "every sandbox has its own")
    if any(rules.path_style.contains(device, path) for device in rules.scan_results.devices):
        return Rule(path, WRITE, "device", "an allowed device", by_user=True)
    return Rule(path, HIDDEN, "device", "a device of the host")


def get_file_mode(path: str) -> int:
    """Return the st_mode from lstat, or 0 if `path` is missing or inaccessible to this user."""
    try:
        return os.lstat(path).st_mode
    except OSError:
        return 0


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _kernel32 = ctypes.WinDLL("kernel32")
    _kernel32.CreateFileW.restype = wintypes.HANDLE
    _FILE_READ_DATA, _FILE_WRITE_DATA, _FILE_SHARE_ALL, _OPEN_EXISTING = 1, 2, 7, 3
    _FILE_FLAG_BACKUP_SEMANTICS = 0x02000000  # CreateFileW requires it to open a directory.

    def can_access_on_host(path: str, mode: int, /) -> bool:
        """Test `mode` by opening `path`, because `os.access` ignores ACLs. The file is not modified."""
        if not (os.path.isfile(path) or os.path.isdir(path)):
            return False
        desired_access = _FILE_WRITE_DATA if mode & os.W_OK else _FILE_READ_DATA
        handle = _kernel32.CreateFileW(
            path, desired_access, _FILE_SHARE_ALL, None, _OPEN_EXISTING, _FILE_FLAG_BACKUP_SEMANTICS, None
        )
        return handle != wintypes.HANDLE(-1).value and bool(_kernel32.CloseHandle(wintypes.HANDLE(handle)))

else:
    can_access_on_host = os.access
