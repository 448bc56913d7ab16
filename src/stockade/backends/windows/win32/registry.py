"""Registry keys under HKLM, and their DACLs, which `winreg` does not expose. Always uses the 64-bit view."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes.wintypes import DWORD, HKEY, LONG, LPCWSTR, LPVOID, LPWSTR
from typing import Any

assert sys.platform == "win32"

import winreg

from stockade.backends.windows.win32 import security
from stockade.backends.windows.win32.api import (
    DACL_SECURITY_INFORMATION,
    Library,
    Win32Error,
    check_status,
    format_sddl,
    parse_sddl,
)

_HIVE = winreg.HKEY_LOCAL_MACHINE
_VIEW = winreg.KEY_WOW64_64KEY
_MAX_DESCRIPTOR_BYTES = 1 << 17

advapi32 = Library(
    "advapi32",
    RegCreateKeyExW=(LONG, HKEY, LPCWSTR, DWORD, LPWSTR, DWORD, DWORD, LPVOID, LPVOID, LPVOID),
    RegCloseKey=(LONG, HKEY),
    RegGetKeySecurity=(LONG, HKEY, DWORD, LPVOID, LPVOID),
    RegSetKeySecurity=(LONG, HKEY, DWORD, LPVOID),
)


@contextmanager
def _translate_errors(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Win32Error(action, f"HKLM\\{path}", error.winerror) from None


def _open_key(path: str, access: int = winreg.KEY_READ) -> winreg.HKEYType:
    return winreg.OpenKey(_HIVE, path, 0, access | _VIEW)


def has_key(path: str) -> bool:
    with _translate_errors("open", path), suppress(FileNotFoundError):
        with suppress(PermissionError):
            _open_key(path).Close()
        return True
    return False


def read_value(path: str, name: str) -> Any:
    """Return the value `name` of the key `path`, or None if either does not exist."""
    with _translate_errors("read", path), suppress(FileNotFoundError), _open_key(path) as key:
        return winreg.QueryValueEx(key, name)[0]
    return None


def write_value(path: str, name: str, value: int | list[str]) -> None:
    with (
        _translate_errors("write", path),
        winreg.CreateKeyEx(_HIVE, path, 0, winreg.KEY_WRITE | _VIEW) as key,
    ):
        if isinstance(value, int):
            winreg.SetValueEx(key, name, 0, winreg.REG_DWORD, value)
        else:
            winreg.SetValueEx(key, name, 0, winreg.REG_MULTI_SZ, value)


def delete_value(path: str, name: str) -> None:
    with _translate_errors("delete a value of", path), _open_key(path, winreg.KEY_SET_VALUE) as key:
        winreg.DeleteValue(key, name)


def is_key_empty(path: str) -> bool:
    """Return whether the key `path` exists and has no subkey or value."""
    with _translate_errors("read", path), suppress(FileNotFoundError), _open_key(path) as key:
        return winreg.QueryInfoKey(key)[:2] == (0, 0)
    return False


def delete_key(path: str) -> None:
    with _translate_errors("delete", path):
        winreg.DeleteKeyEx(_HIVE, path, _VIEW)


def set_key_dacl(path: str, sddl: str) -> None:
    """Set the DACL of the key `path` to `sddl`, and create the key if it is missing.

    A new key is created with the DACL, since any user could otherwise open it first and keep the handle.
    """
    key, attributes = HKEY(), security.create_security_attributes(parse_sddl(sddl).raw)
    status = advapi32.RegCreateKeyExW(
        _HIVE,
        path,
        0,
        None,
        0,
        winreg.KEY_ALL_ACCESS | _VIEW,
        ctypes.byref(attributes),
        ctypes.byref(key),
        None,
    )
    check_status(status, "create", f"HKLM\\{path}")
    try:
        status = advapi32.RegSetKeySecurity(key, DACL_SECURITY_INFORMATION, parse_sddl(sddl))
        check_status(status, "set the ACL of", f"HKLM\\{path}")
    finally:
        advapi32.RegCloseKey(key)


def has_key_dacl(path: str, sddl: str) -> bool:
    """Return whether the key `path` exists and has exactly the ACEs of `sddl`."""
    descriptor = ctypes.create_string_buffer(_MAX_DESCRIPTOR_BYTES)
    with _translate_errors("read the ACL of", path), suppress(FileNotFoundError), _open_key(path) as key:
        size_pointer = ctypes.byref(DWORD(len(descriptor)))
        status = advapi32.RegGetKeySecurity(int(key), DACL_SECURITY_INFORMATION, descriptor, size_pointer)
        check_status(status, "read the ACL of", f"HKLM\\{path}")
        actual_sddl, expected_sddl = format_sddl(descriptor), format_sddl(parse_sddl(sddl))
        return actual_sddl.partition("(")[2] == expected_sddl.partition("(")[2]
    return False
