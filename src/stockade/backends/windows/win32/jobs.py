"""Job objects, which contain a process and all of its descendants."""

from __future__ import annotations

import ctypes
import sys

assert sys.platform == "win32"

from ctypes import c_size_t
from ctypes.wintypes import BOOL, DWORD, HANDLE, LARGE_INTEGER, LPCWSTR, LPVOID, UINT, ULARGE_INTEGER

from stockade.backends.windows.win32.api import Handle, Library, check_result
from stockade.common.polling import wait_until
from stockade.common.record import Record

JOB_OBJECT_LIMIT_ACTIVE_PROCESS = 0x8
JOB_OBJECT_LIMIT_JOB_MEMORY = 0x200
JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION = 0x400
JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = 0x2000
JobObjectBasicAccountingInformation = 1
JobObjectBasicUIRestrictions = 4
JobObjectExtendedLimitInformation = 9
# Denies access to other jobs' windows, the clipboard, system and display settings, global atoms, desktop
# switching and logoff.
_ALL_UI_LIMITS = 0xFF


class JOBOBJECT_BASIC_LIMIT_INFORMATION(ctypes.Structure):
    _fields_ = (
        ("PerProcessUserTimeLimit", LARGE_INTEGER),
        ("PerJobUserTimeLimit", LARGE_INTEGER),
        ("LimitFlags", DWORD),
        ("MinimumWorkingSetSize", c_size_t),
        ("MaximumWorkingSetSize", c_size_t),
        ("ActiveProcessLimit", DWORD),
        ("Affinity", c_size_t),
        ("PriorityClass", DWORD),
        ("SchedulingClass", DWORD),
    )


class IO_COUNTERS(ctypes.Structure):
    _fields_ = tuple(
        (f"{io_type}{unit}Count", ULARGE_INTEGER)
        for unit in ("Operation", "Transfer")
        for io_type in ("Read", "Write", "Other")
    )


class JOBOBJECT_EXTENDED_LIMIT_INFORMATION(ctypes.Structure):
    _fields_ = (
        ("BasicLimitInformation", JOBOBJECT_BASIC_LIMIT_INFORMATION),
        ("IoInfo", IO_COUNTERS),
        ("ProcessMemoryLimit", c_size_t),
        ("JobMemoryLimit", c_size_t),
        ("PeakProcessMemoryUsed", c_size_t),
        ("PeakJobMemoryUsed", c_size_t),
    )


class JOBOBJECT_BASIC_ACCOUNTING_INFORMATION(ctypes.Structure):
    _fields_ = (
        ("TotalUserTime", LARGE_INTEGER),
        ("TotalKernelTime", LARGE_INTEGER),
        ("ThisPeriodTotalUserTime", LARGE_INTEGER),
        ("ThisPeriodTotalKernelTime", LARGE_INTEGER),
        ("TotalPageFaultCount", DWORD),
        ("TotalProcesses", DWORD),
        ("ActiveProcesses", DWORD),
        ("TotalTerminatedProcesses", DWORD),
    )


kernel32 = Library(
    "kernel32",
    CreateJobObjectW=(Handle, LPVOID, LPCWSTR),
    SetInformationJobObject=(BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD),
    QueryInformationJobObject=(BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD, LPVOID),
    TerminateJobObject=(BOOL, HANDLE, UINT),
)


def _set_information(job: Handle, info_class: int, limits: ctypes.Structure | DWORD) -> None:
    succeeded = kernel32.SetInformationJobObject(job, info_class, ctypes.byref(limits), ctypes.sizeof(limits))
    check_result(succeeded, "set the limits of a job object")


def _query_information(job: Handle, info_class: int, result: ctypes.Structure | DWORD) -> None:
    """Fill in `result`. On failure it remains zeroed, which no caller accepts as a limit that is set."""
    kernel32.QueryInformationJobObject(job, info_class, ctypes.byref(result), ctypes.sizeof(result), None)


class JobLimits(Record):
    max_memory_bytes: int | None = None  # The total committed memory of the job's processes.
    max_processes: int | None = None
    should_kill_on_close: bool = True


def _encode_limits(limits: JobLimits) -> JOBOBJECT_EXTENDED_LIMIT_INFORMATION:
    extended_info = JOBOBJECT_EXTENDED_LIMIT_INFORMATION()
    basic_info = extended_info.BasicLimitInformation
    # Without this flag, a crashed process would wait on an error dialog on the invisible private desktop.
    basic_info.LimitFlags = JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION
    if limits.should_kill_on_close:
        basic_info.LimitFlags |= JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
    if limits.max_memory_bytes:
        basic_info.LimitFlags |= JOB_OBJECT_LIMIT_JOB_MEMORY
        # Windows rounds the limit down to whole pages, and `has_limits` must see the same value.
        extended_info.JobMemoryLimit = min(limits.max_memory_bytes, sys.maxsize) & ~0xFFF
    if limits.max_processes:
        basic_info.LimitFlags |= JOB_OBJECT_LIMIT_ACTIVE_PROCESS
        basic_info.ActiveProcessLimit = min(limits.max_processes, 0xFFFFFFFF)
    return extended_info


def create_job(limits: JobLimits) -> Handle:
    """Create a job object with `limits`. Its processes cannot break away from it."""
    job: Handle = check_result(kernel32.CreateJobObjectW(None, None), "create a job object")
    try:
        _set_information(job, JobObjectExtendedLimitInformation, _encode_limits(limits))
    except BaseException:
        job.close()
        raise
    return job


def has_limits(job: Handle, limits: JobLimits) -> bool:
    actual, expected = JOBOBJECT_EXTENDED_LIMIT_INFORMATION(), _encode_limits(limits)
    _query_information(job, JobObjectExtendedLimitInformation, actual)
    return bool(
        actual.JobMemoryLimit == expected.JobMemoryLimit
        and actual.BasicLimitInformation.LimitFlags == expected.BasicLimitInformation.LimitFlags
        and actual.BasicLimitInformation.ActiveProcessLimit
        == expected.BasicLimitInformation.ActiveProcessLimit
    )


def set_ui_limits(job: Handle) -> None:
    _set_information(job, JobObjectBasicUIRestrictions, DWORD(_ALL_UI_LIMITS))


def has_ui_limits(job: Handle) -> bool:
    actual = DWORD()
    _query_information(job, JobObjectBasicUIRestrictions, actual)
    return actual.value & _ALL_UI_LIMITS == _ALL_UI_LIMITS


def terminate_job(job: Handle, timeout_seconds: float = 0) -> None:
    """Kill every process in `job`, and wait up to `timeout_seconds` until they have closed their files.

    Returns without an error if processes remain after `timeout_seconds`.
    """
    check_result(kernel32.TerminateJobObject(job, 1), "terminate a job object")
    if timeout_seconds:
        wait_until(lambda: is_empty(job), timeout_seconds, 0.002)


def is_empty(job: Handle) -> bool:
    accounting_info = JOBOBJECT_BASIC_ACCOUNTING_INFORMATION()
    _query_information(job, JobObjectBasicAccountingInformation, accounting_info)
    return not accounting_info.ActiveProcesses
