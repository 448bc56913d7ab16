"""Window stations, desktops and object directories, which a process must open in order to start."""

from __future__ import annotations

import ctypes
import os
import sys

assert sys.platform == "win32"

from ctypes.wintypes import BOOL, DWORD, HANDLE, LONG, LPCWSTR, LPVOID, LPWSTR, ULONG, USHORT

from stockade.backends.windows.win32.api import Handle, Library, Win32Error, check_result
from stockade.backends.windows.win32.security import create_security_attributes

UOI_NAME = 2
DIRECTORY_QUERY = 0x1
DIRECTORY_TRAVERSE = 0x2
DIRECTORY_CREATE_OBJECT = 0x4


class UNICODE_STRING(ctypes.Structure):
    _fields_ = (("Length", USHORT), ("MaximumLength", USHORT), ("Buffer", LPWSTR))


class OBJECT_ATTRIBUTES(ctypes.Structure):
    _fields_ = (
        ("Length", ULONG),
        ("RootDirectory", HANDLE),
        ("ObjectName", ctypes.POINTER(UNICODE_STRING)),
        ("Attributes", ULONG),
        ("SecurityDescriptor", LPVOID),
        ("SecurityQualityOfService", LPVOID),
    )


user32 = Library(
    "user32",
    GetProcessWindowStation=(HANDLE,),
    OpenWindowStationW=(HANDLE, LPCWSTR, BOOL, DWORD),
    CloseWindowStation=(BOOL, HANDLE),
    GetUserObjectInformationW=(BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD, LPVOID),
    CreateDesktopW=(HANDLE, LPCWSTR, LPCWSTR, LPVOID, DWORD, DWORD, LPVOID),
    CloseDesktop=(BOOL, HANDLE),
)
kernel32 = Library("kernel32", ProcessIdToSessionId=(BOOL, DWORD, LPVOID))
ntdll = Library(
    "ntdll", NtOpenDirectoryObject=(LONG, LPVOID, DWORD, LPVOID), RtlNtStatusToDosError=(ULONG, LONG)
)


def get_window_station_name() -> str:
    """Return the name of this process's window station, which is not WinSta0 in a service or under SSH."""
    station, name = user32.GetProcessWindowStation(), ctypes.create_unicode_buffer(256)
    succeeded = user32.GetUserObjectInformationW(station, UOI_NAME, name, ctypes.sizeof(name), None)
    check_result(succeeded, "read the name of the window station")
    return name.value


def open_window_station(name: str, access: int) -> HANDLE:
    return HANDLE(
        check_result(user32.OpenWindowStationW(name, False, access), "open the window station", name)
    )


def create_desktop(name: str, access: int, descriptor: bytes) -> int:
    desktop = user32.CreateDesktopW(
        name, None, None, 0, access, ctypes.byref(create_security_attributes(descriptor))
    )
    return int(
        check_result(desktop, "create the private desktop", name, fix="close some sandboxes, and try again")
    )


def open_named_object_directory(access: int) -> Handle | None:
    """Open the session's BaseNamedObjects, or return None in session 0, which uses the public global one."""
    session_id = DWORD()
    check_result(
        kernel32.ProcessIdToSessionId(os.getpid(), ctypes.byref(session_id)), "find the logon session"
    )
    if not session_id.value:
        return None
    return _open_object_directory(f"\\Sessions\\{session_id.value}\\BaseNamedObjects", access)


def open_dos_devices_directory(logon_id: int, access: int) -> Handle:
    """Open the directory of the drive letters of `logon_id`, which take precedence over the global ones."""
    return _open_object_directory(
        f"\\Sessions\\0\\DosDevices\\{logon_id >> 32:08x}-{logon_id & 0xFFFFFFFF:08x}", access
    )


def _open_object_directory(path: str, access: int) -> Handle:
    name = UNICODE_STRING(2 * len(path), 2 * len(path), path)
    attributes = OBJECT_ATTRIBUTES(ctypes.sizeof(OBJECT_ATTRIBUTES), None, ctypes.pointer(name))
    handle = Handle()
    if status := ntdll.NtOpenDirectoryObject(ctypes.byref(handle), access, ctypes.byref(attributes)):
        raise Win32Error("open", path, ntdll.RtlNtStatusToDosError(status))
    return handle
