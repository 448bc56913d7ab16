"""Elevation through User Account Control (UAC)."""

from __future__ import annotations

import ctypes
import sys
from ctypes.wintypes import BOOL, DWORD, HANDLE, HINSTANCE, HKEY, HWND, LPCWSTR, LPVOID, ULONG

assert sys.platform == "win32"

from stockade.backends.windows.win32 import com
from stockade.backends.windows.win32.api import Handle, Library, check_result
from stockade.backends.windows.win32.files import get_system_directory

SEE_MASK_NOCLOSEPROCESS = 0x40
SEE_MASK_NOASYNC = 0x100
SEE_MASK_FLAG_NO_UI = 0x400
SW_HIDE = 0


class _IconUnion(ctypes.Union):
    _fields_ = (("hIcon", HANDLE),)


class SHELLEXECUTEINFOW(ctypes.Structure):
    _fields_ = (
        ("cbSize", DWORD),
        ("fMask", ULONG),
        ("hwnd", HWND),
        ("lpVerb", LPCWSTR),
        ("lpFile", LPCWSTR),
        ("lpParameters", LPCWSTR),
        ("lpDirectory", LPCWSTR),
        ("nShow", ctypes.c_int),
        ("hInstApp", HINSTANCE),
        ("lpIDList", LPVOID),
        ("lpClass", LPCWSTR),
        ("hkeyClass", HKEY),
        ("dwHotKey", DWORD),
        ("Anonymous", _IconUnion),
        ("hProcess", HANDLE),
    )


shell32 = Library("shell32", IsUserAnAdmin=(BOOL,), ShellExecuteExW=(BOOL, LPVOID))
kernel32 = Library("kernel32", GetConsoleWindow=(HWND,))


def is_elevated() -> bool:
    return bool(shell32.IsUserAnAdmin())


def start_elevated(program: str, arguments: str) -> Handle:
    """Show the UAC prompt, and return the elevated process once the user has accepted.

    The process starts in System32, where an unprivileged process cannot create a DLL for it to load.
    """
    request = SHELLEXECUTEINFOW(
        cbSize=ctypes.sizeof(SHELLEXECUTEINFOW),
        fMask=SEE_MASK_NOCLOSEPROCESS | SEE_MASK_NOASYNC | SEE_MASK_FLAG_NO_UI,
        hwnd=kernel32.GetConsoleWindow(),  # Without an owner, the prompt only blinks in the taskbar.
        lpVerb="runas",
        lpFile=program,
        lpParameters=arguments,
        lpDirectory=get_system_directory(),
        nShow=SW_HIDE,
    )
    with com.enter_apartment():
        check_result(shell32.ShellExecuteExW(ctypes.byref(request)), "get administrator rights for", program)
    return Handle(request.hProcess)
