"""Logon rights, which the local security policy stores for each SID."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from ctypes.wintypes import BOOLEAN, DWORD, HANDLE, LONG, LPVOID, ULONG, USHORT

assert sys.platform == "win32"

from stockade.backends.windows.win32.api import ERROR_FILE_NOT_FOUND, Library, check_status, parse_sid

POLICY_CREATE_ACCOUNT = 0x10
POLICY_LOOKUP_NAMES = 0x800
SE_INTERACTIVE_LOGON_NAME = "SeInteractiveLogonRight"
SE_DENY_NETWORK_LOGON_NAME = "SeDenyNetworkLogonRight"
SE_DENY_BATCH_LOGON_NAME = "SeDenyBatchLogonRight"
SE_DENY_SERVICE_LOGON_NAME = "SeDenyServiceLogonRight"
SE_DENY_REMOTE_INTERACTIVE_LOGON_NAME = "SeDenyRemoteInteractiveLogonRight"


class LSA_UNICODE_STRING(ctypes.Structure):
    _fields_ = (("Length", USHORT), ("MaximumLength", USHORT), ("Buffer", LPVOID))


class LSA_OBJECT_ATTRIBUTES(ctypes.Structure):
    _fields_ = (
        ("Length", ULONG),
        ("RootDirectory", HANDLE),
        ("ObjectName", LPVOID),
        ("Attributes", ULONG),
        ("SecurityDescriptor", LPVOID),
        ("SecurityQualityOfService", LPVOID),
    )


advapi32 = Library(
    "advapi32",
    LsaOpenPolicy=(LONG, LPVOID, LPVOID, DWORD, LPVOID),
    LsaClose=(LONG, HANDLE),
    LsaFreeMemory=(LONG, LPVOID),
    LsaNtStatusToWinError=(ULONG, LONG),
    LsaEnumerateAccountRights=(LONG, HANDLE, LPVOID, LPVOID, LPVOID),
    LsaAddAccountRights=(LONG, HANDLE, LPVOID, LPVOID, ULONG),
    LsaRemoveAccountRights=(LONG, HANDLE, LPVOID, BOOLEAN, LPVOID, ULONG),
)


@contextmanager
def _open_policy(access: int) -> Iterator[HANDLE]:
    policy = HANDLE()
    status = advapi32.LsaOpenPolicy(None, ctypes.byref(LSA_OBJECT_ATTRIBUTES()), access, ctypes.byref(policy))
    check_status(advapi32.LsaNtStatusToWinError(status), "open the local security policy")
    try:
        yield policy
    finally:
        advapi32.LsaClose(policy)


def list_rights(sid: str) -> set[str]:
    rights, right_count = ctypes.POINTER(LSA_UNICODE_STRING)(), ULONG()
    with _open_policy(POLICY_LOOKUP_NAMES) as policy:
        status = advapi32.LsaEnumerateAccountRights(
            policy, parse_sid(sid), ctypes.byref(rights), ctypes.byref(right_count)
        )
    error_code = advapi32.LsaNtStatusToWinError(status)
    if error_code == ERROR_FILE_NOT_FOUND:  # The policy has no entry for `sid`.
        return set()
    check_status(error_code, "read the logon rights of", sid)
    try:
        return {ctypes.wstring_at(right.Buffer, right.Length // 2) for right in rights[: right_count.value]}
    finally:
        advapi32.LsaFreeMemory(rights)


def add_rights(sid: str, names: Collection[str]) -> None:
    buffers = [ctypes.create_unicode_buffer(name) for name in names]
    rights = (LSA_UNICODE_STRING * len(buffers))(
        *(
            LSA_UNICODE_STRING(2 * len(buffer) - 2, 2 * len(buffer), ctypes.addressof(buffer))
            for buffer in buffers
        )
    )
    with _open_policy(POLICY_LOOKUP_NAMES | POLICY_CREATE_ACCOUNT) as policy:
        status = advapi32.LsaAddAccountRights(policy, parse_sid(sid), rights, len(rights))
    check_status(advapi32.LsaNtStatusToWinError(status), "set the logon rights of", sid)


def remove_all_rights(sid: str) -> None:
    with _open_policy(POLICY_LOOKUP_NAMES) as policy:
        status = advapi32.LsaRemoveAccountRights(policy, parse_sid(sid), True, None, 0)
    check_status(advapi32.LsaNtStatusToWinError(status), "remove the logon rights of", sid)
