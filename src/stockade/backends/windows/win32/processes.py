"""Process creation with a token or a logon, thread enumeration, handle duplication and named events."""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import contextmanager

assert sys.platform == "win32"

import _winapi
from ctypes import c_size_t
from ctypes.wintypes import BOOL, DWORD, HANDLE, LONG, LPCWSTR, LPVOID, LPWSTR, UINT, WORD

from stockade.backends.windows.win32.api import Handle, Library, check_result
from stockade.backends.windows.win32.security import create_security_attributes, write_token_descriptor

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

CREATE_SUSPENDED = 0x4
CREATE_UNICODE_ENVIRONMENT = 0x400
EXTENDED_STARTUPINFO_PRESENT = 0x80000
CREATE_BREAKAWAY_FROM_JOB = 0x1000000
CREATE_NO_WINDOW = 0x8000000
STARTF_USESTDHANDLES = 0x100
STARTF_FORCEOFFFEEDBACK = 0x80
PROC_THREAD_ATTRIBUTE_HANDLE_LIST = 0x20002
PROC_THREAD_ATTRIBUTE_JOB_LIST = 0x2000D
PROC_THREAD_ATTRIBUTE_PSEUDOCONSOLE = 0x20016
LOGON_WITH_PROFILE = 0x1
TH32CS_SNAPTHREAD = 0x4
PROCESS_TERMINATE = 0x1
PROCESS_VM_READ = 0x10
PROCESS_DUP_HANDLE = 0x40
PROCESS_QUERY_LIMITED_INFORMATION = 0x1000
SYNCHRONIZE = 0x100000
SEM_FAILCRITICALERRORS = 0x1
SEM_NOOPENFILEERRORBOX = 0x8000
ERROR_ALREADY_EXISTS = 183


class STARTUPINFOW(ctypes.Structure):
    _fields_ = (
        ("cb", DWORD),
        ("lpReserved", LPWSTR),
        ("lpDesktop", LPWSTR),
        ("lpTitle", LPWSTR),
        *((f"dw{name}", DWORD) for name in ("X", "Y", "XSize", "YSize", "XCountChars", "YCountChars")),
        ("dwFillAttribute", DWORD),
        ("dwFlags", DWORD),
        ("wShowWindow", WORD),
        ("cbReserved2", WORD),
        ("lpReserved2", LPVOID),
        ("hStdInput", HANDLE),
        ("hStdOutput", HANDLE),
        ("hStdError", HANDLE),
    )


class STARTUPINFOEXW(ctypes.Structure):
    _fields_ = (("StartupInfo", STARTUPINFOW), ("lpAttributeList", LPVOID))


class PROCESS_INFORMATION(ctypes.Structure):
    _fields_ = (("hProcess", HANDLE), ("hThread", HANDLE), ("dwProcessId", DWORD), ("dwThreadId", DWORD))


class THREADENTRY32(ctypes.Structure):
    _fields_ = (
        ("dwSize", DWORD),
        ("cntUsage", DWORD),
        ("th32ThreadID", DWORD),
        ("th32OwnerProcessID", DWORD),
        ("tpBasePri", LONG),
        ("tpDeltaPri", LONG),
        ("dwFlags", DWORD),
    )


_CREATE_PROCESS_ARGUMENT_TYPES = (
    LPCWSTR,
    LPWSTR,
    LPVOID,
    LPVOID,
    BOOL,
    DWORD,
    LPVOID,
    LPCWSTR,
    LPVOID,
    LPVOID,
)
kernel32 = Library(
    "kernel32",
    CreateProcessW=(BOOL, *_CREATE_PROCESS_ARGUMENT_TYPES),
    InitializeProcThreadAttributeList=(BOOL, LPVOID, DWORD, DWORD, LPVOID),
    UpdateProcThreadAttribute=(BOOL, LPVOID, DWORD, c_size_t, LPVOID, c_size_t, LPVOID, LPVOID),
    DeleteProcThreadAttributeList=(None, LPVOID),
    OpenProcess=(Handle, DWORD, BOOL, DWORD),
    OpenThread=(Handle, DWORD, BOOL, DWORD),
    TerminateProcess=(BOOL, HANDLE, UINT),
    CreateToolhelp32Snapshot=(Handle, DWORD, DWORD),
    Thread32First=(BOOL, HANDLE, LPVOID),
    Thread32Next=(BOOL, HANDLE, LPVOID),
    SetErrorMode=(UINT, UINT),
    ResumeThread=(DWORD, HANDLE),
    CreateEventExW=(Handle, LPVOID, LPCWSTR, DWORD, DWORD),
)
advapi32 = Library(
    "advapi32",
    CreateProcessAsUserW=(BOOL, HANDLE, *_CREATE_PROCESS_ARGUMENT_TYPES),
    CreateProcessWithLogonW=(
        *(BOOL, LPCWSTR, LPCWSTR, LPCWSTR, DWORD, LPCWSTR, LPWSTR),
        *(DWORD, LPVOID, LPCWSTR, LPVOID, LPVOID),
    ),
)


def _fill_startup_info(
    info: STARTUPINFOW, size: int, desktop: str | None, std_handles: Sequence[int]
) -> None:
    info.cb, info.lpDesktop, info.dwFlags = size, desktop, STARTF_FORCEOFFFEEDBACK
    if std_handles:
        info.dwFlags |= STARTF_USESTDHANDLES
        info.hStdInput, info.hStdOutput, info.hStdError = std_handles


def _take_process_handle(succeeded: int, process_info: PROCESS_INFORMATION) -> tuple[Handle, int]:
    """Close the thread handle and return the process handle and PID, or raise if the creation failed."""
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())
    Handle(process_info.hThread).close()
    return Handle(process_info.hProcess), process_info.dwProcessId


def create_process(
    program_path: str,
    command_line: str,
    environment_block: bytes,
    cwd: str,
    *,
    token: Handle | None = None,
    descriptor: bytes | None = None,
    desktop: str | None = None,
    std_handles: Sequence[int] = (),
    pseudoconsole: int | None = None,
    jobs: Sequence[int] = (),
    flags: int = 0,
) -> tuple[Handle, int]:
    """Create a process, and return its handle and PID.

    The process inherits only `std_handles`, and is in `jobs` before its first instruction runs.
    """
    flags |= (
        CREATE_UNICODE_ENVIRONMENT | EXTENDED_STARTUPINFO_PRESENT | (0 if pseudoconsole else CREATE_NO_WINDOW)
    )
    should_resume = not flags & CREATE_SUSPENDED
    if token and descriptor:
        flags |= CREATE_SUSPENDED  # The process must not run before its token has `descriptor` too.
    with _create_attribute_list(std_handles, jobs, pseudoconsole) as list_address:
        startup_info, process_info = STARTUPINFOEXW(lpAttributeList=list_address), PROCESS_INFORMATION()
        # Null handles select the pseudoconsole. If none were set, the child would receive its parent's.
        _fill_startup_info(
            startup_info.StartupInfo,
            ctypes.sizeof(startup_info),
            desktop,
            (0, 0, 0) if pseudoconsole else std_handles,
        )
        attributes = ctypes.byref(create_security_attributes(descriptor))
        arguments = (
            *(program_path, ctypes.create_unicode_buffer(command_line), attributes, attributes),
            *(bool(std_handles), flags, environment_block, cwd),
            *(ctypes.byref(startup_info), ctypes.byref(process_info)),
        )
        if not token:
            return _take_process_handle(kernel32.CreateProcessW(*arguments), process_info)
        succeeded = advapi32.CreateProcessAsUserW(token, *arguments)
        if succeeded and descriptor:
            _finish_creation(process_info, descriptor, should_resume=should_resume)
        return _take_process_handle(succeeded, process_info)


@contextmanager
def _create_attribute_list(
    std_handles: Sequence[int], jobs: Sequence[int], pseudoconsole: int | None
) -> Iterator[int]:
    """Yield the address of a new attribute list. Keep its values alive, since it stores only pointers."""
    values: dict[int, tuple[object, int]] = {}
    for attribute, handles in (
        (PROC_THREAD_ATTRIBUTE_HANDLE_LIST, set(std_handles)),
        (PROC_THREAD_ATTRIBUTE_JOB_LIST, jobs),
    ):
        if handles:
            array = (HANDLE * len(handles))(*handles)
            values[attribute] = array, ctypes.sizeof(array)
    if pseudoconsole:
        values[PROC_THREAD_ATTRIBUTE_PSEUDOCONSOLE] = pseudoconsole, ctypes.sizeof(HANDLE)
    list_size, action = c_size_t(), "build the attribute list of a process"
    kernel32.InitializeProcThreadAttributeList(None, len(values), 0, ctypes.byref(list_size))
    buffer = ctypes.create_string_buffer(list_size.value)
    check_result(
        kernel32.InitializeProcThreadAttributeList(buffer, len(values), 0, ctypes.byref(list_size)), action
    )
    try:
        for attribute, (value, value_size) in values.items():
            check_result(
                kernel32.UpdateProcThreadAttribute(buffer, 0, attribute, value, value_size, None, None),
                action,
            )
        yield ctypes.addressof(buffer)
    finally:
        kernel32.DeleteProcThreadAttributeList(buffer)


def _finish_creation(process_info: PROCESS_INFORMATION, descriptor: bytes, *, should_resume: bool) -> None:
    """Write `descriptor` to the token of a suspended process. Terminate the process on failure.

    The process has a copy of the token. That copy may have the creator's default DACL, which would deny the
    process access to its own token.
    """
    try:
        write_token_descriptor(HANDLE(process_info.hProcess), descriptor)
        check_result(
            not should_resume or kernel32.ResumeThread(process_info.hThread) != 0xFFFFFFFF,
            "resume a new process",
        )
    except BaseException:
        kernel32.TerminateProcess(process_info.hProcess, 1)
        _take_process_handle(True, process_info)[0].close()
        raise


def create_process_with_logon(
    user_name: str,
    password: str,
    program_path: str,
    command_line: str,
    environment_block: bytes,
    cwd: str,
    *,
    desktop: str | None = None,
    std_handles: Sequence[int] = (),
    is_suspended: bool = False,
) -> tuple[Handle, int]:
    """Create a process as a local account. The profile is loaded, since Schannel and other APIs need it."""
    startup_info, process_info = STARTUPINFOW(), PROCESS_INFORMATION()
    _fill_startup_info(startup_info, ctypes.sizeof(startup_info), desktop, std_handles)
    flags = CREATE_UNICODE_ENVIRONMENT | CREATE_NO_WINDOW | (CREATE_SUSPENDED if is_suspended else 0)
    succeeded = advapi32.CreateProcessWithLogonW(
        *(user_name, ".", password, LOGON_WITH_PROFILE),
        *(program_path, ctypes.create_unicode_buffer(command_line), flags, environment_block, cwd),
        *(ctypes.byref(startup_info), ctypes.byref(process_info)),
    )
    return _take_process_handle(succeeded, process_info)


def open_process(pid: int, access: int) -> Handle:
    process: Handle = kernel32.OpenProcess(access, False, pid)
    if not process:
        raise ctypes.WinError(ctypes.get_last_error())
    return process


def create_named_event(name: str, descriptor: bytes) -> tuple[Handle, bool]:
    """Create or open the event `name`. Return a handle that keeps it in existence, and whether it is new."""
    ctypes.set_last_error(0)
    event = kernel32.CreateEventExW(
        ctypes.byref(create_security_attributes(descriptor)), name, 0, SYNCHRONIZE
    )
    return event, bool(event) and ctypes.get_last_error() != ERROR_ALREADY_EXISTS


def duplicate_handle(handle: int, target_process: int = -1, *, is_inheritable: bool = False) -> int:
    """Duplicate `handle` from this process into `target_process`, which defaults to this process."""
    return _winapi.DuplicateHandle(
        -1, handle, target_process, 0, is_inheritable, _winapi.DUPLICATE_SAME_ACCESS
    )


def close_handles(*handles: int) -> None:
    for handle in handles:
        _winapi.CloseHandle(handle)


def iter_current_thread_ids() -> Iterator[int]:
    """Yield the ID of each thread of this process."""
    entry, pid, action = THREADENTRY32(ctypes.sizeof(THREADENTRY32)), os.getpid(), "list the runner's threads"
    with check_result(kernel32.CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0), action) as snapshot:
        has_entry = check_result(kernel32.Thread32First(snapshot, ctypes.byref(entry)), action)
        while has_entry:
            if entry.th32OwnerProcessID == pid:
                yield entry.th32ThreadID
            has_entry = kernel32.Thread32Next(snapshot, ctypes.byref(entry))
