"""The shared base of the bindings: function declarations, error messages, handles, SIDs and SDDL.

Every module of this package declares its functions in a `Library`, its structures as ctypes classes and its
constants and GUIDs at module level, all under Microsoft's names. The tests compare each declaration with
Microsoft's metadata. A name that starts with an underscore is Stockade's own, and is not compared.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes.wintypes import BOOL, BYTE, DWORD, HANDLE, LPCWSTR, LPVOID, LPWSTR, WORD

assert sys.platform == "win32"

from stockade.common.errors import StockadeError
from stockade.common.text import escape_control_characters

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Self

LOAD_LIBRARY_SEARCH_SYSTEM32 = 0x800
LOAD_LIBRARY_SEARCH_DEFAULT_DIRS = 0x1000
ERROR_FILE_NOT_FOUND = 2
SDDL_REVISION_1 = 1
OWNER_SECURITY_INFORMATION = 0x1
DACL_SECURITY_INFORMATION = 0x4

_FIXES_BY_ERROR_CODE = {
    2: "check that the path exists",
    3: "check that the path exists",
    5: "check that your account has access, and that no security product blocks Stockade",
    32: "close the program that has the file open, and try again",
    112: "free some disk space",
    267: "choose a directory on a local drive that the sandbox can read",
    740: "the program requires administrator rights, which no sandboxed command can have",
    1056: "try again",
    1058: "enable the Secondary Logon service: sc config seclogon start= demand",
    1223: "run `stockade setup` again and accept the prompt",
    1260: "ask your administrator to allow the program in AppLocker or the software restriction policy",
    1314: "run `stockade setup` from an account that can become an administrator",
    1326: "run `stockade setup`, which resets the password",
    1330: "run `stockade setup`, which resets the password",
    1331: "run `stockade setup`, which enables the account",
    1385: "ask your administrator to grant the group StockadeUsers the right 'Allow log on locally'",
    1753: "start the services Base Filtering Engine (BFE) and Windows Defender Firewall (mpssvc)",
    1907: "run `stockade setup`, which resets the password",
    1909: "run `stockade setup`, which unlocks the account",
    1920: "specify the program's executable file, not its alias in WindowsApps",
}
_DEFAULT_FIX = "run `stockade doctor`; `stockade setup` repairs a corrupt installation"


class Library:
    """The functions of one system DLL. Each prototype is the result type followed by the argument types.

    The DLL is loaded and a function is resolved only when that function is first used.
    """

    def __init__(self, name: str, /, **prototypes: tuple[Any, ...]) -> None:
        self.name = name
        self.prototypes = prototypes

    def __getattr__(self, function_name: str) -> Callable[..., Any]:
        if function_name not in self.prototypes:
            raise AttributeError(f"{function_name} is not declared for {self.name}")
        # Only System32 is searched: the current directory is the workspace, where a command can create a DLL.
        dll = ctypes.WinDLL(f"{self.name}.dll", use_last_error=True, winmode=LOAD_LIBRARY_SEARCH_SYSTEM32)
        function = dll[function_name]
        function.restype, *function.argtypes = self.prototypes[function_name]
        setattr(self, function_name, function)
        return function


kernel32 = Library(
    "kernel32", CloseHandle=(BOOL, HANDLE), LocalFree=(HANDLE, HANDLE), SetDefaultDllDirectories=(BOOL, DWORD)
)
advapi32 = Library(
    "advapi32",
    ConvertStringSidToSidW=(BOOL, LPCWSTR, LPVOID),
    ConvertSidToStringSidW=(BOOL, LPVOID, LPVOID),
    GetLengthSid=(DWORD, LPVOID),
    ConvertStringSecurityDescriptorToSecurityDescriptorW=(BOOL, LPCWSTR, DWORD, LPVOID, LPVOID),
    ConvertSecurityDescriptorToStringSecurityDescriptorW=(BOOL, LPVOID, DWORD, DWORD, LPVOID, LPVOID),
)


class GUID(ctypes.Structure):
    _fields_ = (("Data1", DWORD), ("Data2", WORD), ("Data3", WORD), ("Data4", BYTE * 8))

    @classmethod
    def parse(cls, text: str) -> Self:
        raw_bytes = bytes.fromhex(text.replace("-", ""))
        return cls.from_buffer_copy(raw_bytes[3::-1] + raw_bytes[5:3:-1] + raw_bytes[7:5:-1] + raw_bytes[8:])

    def __str__(self) -> str:
        data4_hex = bytes(self)[8:].hex()
        return f"{self.Data1:08x}-{self.Data2:04x}-{self.Data3:04x}-{data4_hex[:4]}-{data4_hex[4:]}"


class SECURITY_ATTRIBUTES(ctypes.Structure):
    _fields_ = (("nLength", DWORD), ("lpSecurityDescriptor", LPVOID), ("bInheritHandle", BOOL))


class Win32Error(StockadeError):
    """A failed Win32 call. `code` is a Win32 error code, or an HRESULT that does not wrap one."""

    def __init__(self, action: str, subject: str = "", code: int | None = None, *, fix: str = "") -> None:
        """Build the message "could not `action` `subject`". `code` defaults to the thread's last error."""
        code = (ctypes.get_last_error() if code is None else code) & 0xFFFFFFFF
        self.code = code & 0xFFFF if code >> 16 == 0x8007 else code
        description = ctypes.FormatError(ctypes.c_int32(self.code).value).strip().rstrip(".")
        code_text = f"0x{self.code:08X}" if self.code > 0xFFFF else self.code
        operation = f"{action} {escape_control_characters(subject)}".rstrip()
        fix = fix or _FIXES_BY_ERROR_CODE.get(self.code, _DEFAULT_FIX)
        super().__init__(f"could not {operation}: {description} (Windows error {code_text}).\nFix: {fix}")


def check_result(result: Any, action: str, subject: str = "", *, fix: str = "") -> Any:
    """Return `result`, or raise `Win32Error` for the last error if `result` is FALSE or NULL."""
    if not result:
        raise Win32Error(action, subject, fix=fix)
    return result


def check_status(status: int, action: str, subject: str = "", *, fix: str = "") -> None:
    """Raise `Win32Error` unless `status`, the error code that a call has returned, is 0."""
    if status:
        raise Win32Error(action, subject, status, fix=fix)


def restrict_dll_search_path() -> None:
    """Stop system DLLs from loading their dependencies from the current directory or from PATH.

    The setting applies to the whole process, so it must not be used where Stockade runs as a library.
    """
    check_result(
        kernel32.SetDefaultDllDirectories(LOAD_LIBRARY_SEARCH_DEFAULT_DIRS), "restrict the DLL search path"
    )


class Handle(HANDLE):
    """A kernel handle with one owner. Use it as a result type, or pass `byref(Handle())` to receive one.

    NULL and INVALID_HANDLE_VALUE are both false, so `check_result` accepts every call that returns a handle.
    """

    def __bool__(self) -> bool:
        return self.value is not None and self.value != HANDLE(-1).value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def detach(self) -> int:
        """Return the handle's value, and transfer its ownership to the caller."""
        value, self.value = self.value, None
        return value or 0

    def close(self) -> None:
        if self:
            kernel32.CloseHandle(self.detach())


def _copy_and_free_buffer(pointer: ctypes.c_void_p, size: int) -> ctypes.Array[ctypes.c_char]:
    buffer = ctypes.create_string_buffer(ctypes.string_at(pointer, size), size)
    kernel32.LocalFree(pointer)
    return buffer


def _copy_and_free_string(pointer: ctypes.c_wchar_p) -> str:
    text = pointer.value or ""
    kernel32.LocalFree(pointer)
    return text


def parse_sid(text: str) -> ctypes.Array[ctypes.c_char]:
    """Return a binary SID. Keep a reference to the buffer for as long as a structure holds its address."""
    sid = LPVOID()
    check_result(advapi32.ConvertStringSidToSidW(text, ctypes.byref(sid)), "parse the SID", text)
    return _copy_and_free_buffer(sid, advapi32.GetLengthSid(sid))


def format_sid(sid: Any) -> str:
    """Return the string form of `sid`, which is a buffer or an address."""
    text = LPWSTR()
    check_result(advapi32.ConvertSidToStringSidW(sid, ctypes.byref(text)), "read a SID")
    return _copy_and_free_string(text)


def parse_sddl(sddl: str) -> ctypes.Array[ctypes.c_char]:
    """Return the self-relative security descriptor that `sddl` describes."""
    descriptor, size = LPVOID(), DWORD()
    convert_descriptor = advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    check_result(
        convert_descriptor(sddl, SDDL_REVISION_1, ctypes.byref(descriptor), ctypes.byref(size)),
        "parse the ACL",
        sddl,
    )
    return _copy_and_free_buffer(descriptor, size.value)


def format_sddl(descriptor: Any, security_information: int = DACL_SECURITY_INFORMATION) -> str:
    """Return the SDDL of `descriptor`, which is a buffer or an address."""
    text = LPWSTR()
    convert_descriptor = advapi32.ConvertSecurityDescriptorToStringSecurityDescriptorW
    check_result(
        convert_descriptor(descriptor, SDDL_REVISION_1, security_information, ctypes.byref(text), None),
        "read an ACL",
    )
    return _copy_and_free_string(text)
