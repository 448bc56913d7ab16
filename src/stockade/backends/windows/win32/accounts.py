"""Local users and groups: their names, SIDs, logons and profiles."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, LPWSTR
from typing import Any

assert sys.platform == "win32"

from stockade.backends.windows.win32.api import (
    Handle,
    Library,
    Win32Error,
    check_result,
    check_status,
    format_sid,
    parse_sid,
)
from stockade.common.record import Record

USER_PRIV_USER = 1
UF_SCRIPT = 0x1
UF_ACCOUNTDISABLE = 0x2
UF_LOCKOUT = 0x10
UF_PASSWD_NOTREQD = 0x20
UF_PASSWD_CANT_CHANGE = 0x40
UF_NORMAL_ACCOUNT = 0x200
UF_DONT_EXPIRE_PASSWD = 0x10000
MAX_PREFERRED_LENGTH = 0xFFFFFFFF
SECURITY_MAX_SID_SIZE = 68
LOGON32_LOGON_INTERACTIVE = 2
LOGON32_PROVIDER_DEFAULT = 0
ERROR_NONE_MAPPED = 1332
ERROR_NO_SUCH_ALIAS = 1376
ERROR_TRUSTED_DOMAIN_FAILURE = 1788
ERROR_TRUSTED_RELATIONSHIP_FAILURE = 1789
NERR_GroupNotFound = 2220
NERR_UserNotFound = 2221
_NAME_BUFFER_LENGTH = 257


class USER_INFO_1(ctypes.Structure):
    _fields_ = (
        ("usri1_name", LPWSTR),
        ("usri1_password", LPWSTR),
        ("usri1_password_age", DWORD),
        ("usri1_priv", DWORD),
        ("usri1_home_dir", LPWSTR),
        ("usri1_comment", LPWSTR),
        ("usri1_flags", DWORD),
        ("usri1_script_path", LPWSTR),
    )


class USER_INFO_1003(ctypes.Structure):
    _fields_ = (("usri1003_password", LPWSTR),)


class USER_INFO_1008(ctypes.Structure):
    _fields_ = (("usri1008_flags", DWORD),)


class LOCALGROUP_INFO_1(ctypes.Structure):
    _fields_ = (("lgrpi1_name", LPWSTR), ("lgrpi1_comment", LPWSTR))


class LOCALGROUP_USERS_INFO_0(ctypes.Structure):
    _fields_ = (("lgrui0_name", LPWSTR),)


class LOCALGROUP_MEMBERS_INFO_0(ctypes.Structure):
    _fields_ = (("lgrmi0_sid", LPVOID),)


class WTS_PROCESS_INFOW(ctypes.Structure):
    _fields_ = (("SessionId", DWORD), ("ProcessId", DWORD), ("pProcessName", LPWSTR), ("pUserSid", LPVOID))


netapi32 = Library(
    "netapi32",
    NetApiBufferFree=(DWORD, LPVOID),
    NetUserAdd=(DWORD, LPCWSTR, DWORD, LPVOID, LPVOID),
    NetUserGetInfo=(DWORD, LPCWSTR, LPCWSTR, DWORD, LPVOID),
    NetUserSetInfo=(DWORD, LPCWSTR, LPCWSTR, DWORD, LPVOID, LPVOID),
    NetUserDel=(DWORD, LPCWSTR, LPCWSTR),
    NetUserGetLocalGroups=(DWORD, LPCWSTR, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, LPVOID, LPVOID),
    NetLocalGroupAdd=(DWORD, LPCWSTR, DWORD, LPVOID, LPVOID),
    NetLocalGroupGetInfo=(DWORD, LPCWSTR, LPCWSTR, DWORD, LPVOID),
    NetLocalGroupDel=(DWORD, LPCWSTR, LPCWSTR),
    NetLocalGroupAddMembers=(DWORD, LPCWSTR, LPCWSTR, DWORD, LPVOID, DWORD),
    NetLocalGroupDelMembers=(DWORD, LPCWSTR, LPCWSTR, DWORD, LPVOID, DWORD),
)
advapi32 = Library(
    "advapi32",
    LookupAccountNameW=(BOOL, LPCWSTR, LPCWSTR, LPVOID, LPVOID, LPWSTR, LPVOID, LPVOID),
    LookupAccountSidW=(BOOL, LPCWSTR, LPVOID, LPWSTR, LPVOID, LPWSTR, LPVOID, LPVOID),
    LogonUserW=(BOOL, LPCWSTR, LPCWSTR, LPCWSTR, DWORD, DWORD, LPVOID),
)
kernel32 = Library("kernel32", GetComputerNameW=(BOOL, LPWSTR, LPVOID))
userenv = Library("userenv", DeleteProfileW=(BOOL, LPCWSTR, LPCWSTR, LPCWSTR))
wtsapi32 = Library(
    "wtsapi32",
    WTSEnumerateProcessesW=(BOOL, HANDLE, DWORD, DWORD, LPVOID, LPVOID),
    WTSFreeMemory=(None, LPVOID),
)

_PASSWORD_FIX = "if a password policy applies, ask your administrator to allow random 40-character passwords"


class LocalPrincipal(Record):
    """A local user or group."""

    sid: str
    comment: str
    flags: int = 0


@contextmanager
def _receive_net_buffer(structure_type: Any) -> Iterator[Any]:
    """Yield a null pointer for a netapi32 function to set, and free the buffer afterward."""
    pointer = ctypes.POINTER(structure_type)()
    try:
        yield pointer
    finally:
        if pointer:
            netapi32.NetApiBufferFree(pointer)


def _create_name_buffer() -> ctypes.Array[ctypes.c_wchar]:
    return ctypes.create_unicode_buffer(_NAME_BUFFER_LENGTH)


def _create_size_pointer(size: int = _NAME_BUFFER_LENGTH) -> Any:
    """Return a pointer to `size`, for an in/out parameter whose output is ignored."""
    return ctypes.byref(DWORD(size))


def lookup_sid(name: str) -> str | None:
    sid, domain = ctypes.create_string_buffer(SECURITY_MAX_SID_SIZE), _create_name_buffer()
    if advapi32.LookupAccountNameW(
        None,
        name,
        sid,
        _create_size_pointer(len(sid)),
        domain,
        _create_size_pointer(),
        _create_size_pointer(0),
    ):
        return format_sid(sid)
    if ctypes.get_last_error() == ERROR_NONE_MAPPED:
        return None
    raise Win32Error("look up the account", name)


def lookup_name(sid: str) -> str:
    """Return the account name of `sid` without its domain. The names of built-in groups are localized."""
    name, domain = _create_name_buffer(), _create_name_buffer()
    succeeded = advapi32.LookupAccountSidW(
        None,
        parse_sid(sid),
        name,
        _create_size_pointer(),
        domain,
        _create_size_pointer(),
        _create_size_pointer(0),
    )
    check_result(succeeded, "look up the account", sid)
    return name.value


def is_known_sid(sid: str) -> bool:
    """Return whether the local account `sid` exists.

    Windows looks up a SID from before the machine was cloned in the domain, and may report a trust error.
    """
    not_found_codes = ERROR_NONE_MAPPED, ERROR_TRUSTED_DOMAIN_FAILURE, ERROR_TRUSTED_RELATIONSHIP_FAILURE
    try:
        return bool(lookup_name(sid))
    except Win32Error as error:
        if error.code not in not_found_codes:
            raise
        return False


def _lookup_local_sid(name: str) -> str | None:
    """Qualify `name` with the computer's name, since `LookupAccountNameW` would also search the domain."""
    computer_name = _create_name_buffer()
    check_result(kernel32.GetComputerNameW(computer_name, _create_size_pointer()), "read the computer's name")
    return lookup_sid(f"{computer_name.value}\\{name}")


def find_user(name: str) -> LocalPrincipal | None:
    with _receive_net_buffer(USER_INFO_1) as info:
        status = netapi32.NetUserGetInfo(None, name, 1, ctypes.byref(info))
        if status == NERR_UserNotFound:
            return None
        check_status(status, "read the user", name)
        sid = _lookup_local_sid(name)
        return LocalPrincipal(sid, info[0].usri1_comment or "", info[0].usri1_flags) if sid else None


def add_user(name: str, password: str, comment: str, flags: int) -> None:
    info = USER_INFO_1(name, password, 0, USER_PRIV_USER, None, comment, flags, None)
    status = netapi32.NetUserAdd(None, 1, ctypes.byref(info), None)
    check_status(status, "create the user", name, fix=_PASSWORD_FIX)


def set_password(name: str, password: str) -> None:
    status = netapi32.NetUserSetInfo(None, name, 1003, ctypes.byref(USER_INFO_1003(password)), None)
    check_status(status, "set the password of", name, fix=_PASSWORD_FIX)


def set_user_flags(name: str, flags: int) -> None:
    status = netapi32.NetUserSetInfo(None, name, 1008, ctypes.byref(USER_INFO_1008(flags)), None)
    check_status(status, "change the settings of", name)


def delete_user(name: str) -> None:
    check_status(netapi32.NetUserDel(None, name), "delete the user", name)


def find_group(name: str) -> LocalPrincipal | None:
    with _receive_net_buffer(LOCALGROUP_INFO_1) as info:
        status = netapi32.NetLocalGroupGetInfo(None, name, 1, ctypes.byref(info))
        if status in (NERR_GroupNotFound, ERROR_NO_SUCH_ALIAS):
            return None
        check_status(status, "read the group", name)
        sid = _lookup_local_sid(name)
        return LocalPrincipal(sid, info[0].lgrpi1_comment or "") if sid else None


def add_group(name: str, comment: str) -> None:
    status = netapi32.NetLocalGroupAdd(None, 1, ctypes.byref(LOCALGROUP_INFO_1(name, comment)), None)
    check_status(status, "create the group", name)


def delete_group(name: str) -> None:
    check_status(netapi32.NetLocalGroupDel(None, name), "delete the group", name)


def list_user_groups(user_name: str) -> set[str]:
    group_count = DWORD()
    with _receive_net_buffer(LOCALGROUP_USERS_INFO_0) as groups:
        status = netapi32.NetUserGetLocalGroups(
            None,
            user_name,
            0,
            0,
            ctypes.byref(groups),
            MAX_PREFERRED_LENGTH,
            ctypes.byref(group_count),
            _create_size_pointer(0),
        )
        if status != NERR_UserNotFound:
            check_status(status, "list the groups of", user_name)
        return {groups[index].lgrui0_name for index in range(group_count.value)}


def set_membership(group_name: str, sid: str, *, is_member: bool) -> None:
    entry = LOCALGROUP_MEMBERS_INFO_0(ctypes.cast(parse_sid(sid), LPVOID))
    update_members = netapi32.NetLocalGroupAddMembers if is_member else netapi32.NetLocalGroupDelMembers
    check_status(
        update_members(None, group_name, 0, ctypes.byref(entry), 1), "change the members of", group_name
    )


def verify_credentials(name: str, password: str) -> None:
    """Perform the interactive logon that `CreateProcessWithLogonW` uses, and close the token."""
    with Handle() as token:
        succeeded = advapi32.LogonUserW(
            name, ".", password, LOGON32_LOGON_INTERACTIVE, LOGON32_PROVIDER_DEFAULT, ctypes.byref(token)
        )
        check_result(succeeded, "log on as", name)


def delete_profile(sid: str, name: str) -> None:
    fix = "restart Windows, which unloads the profile, and run `stockade uninstall` again"
    check_result(userenv.DeleteProfileW(sid, None, None), "delete the profile of", name, fix=fix)


def list_processes_owned_by(sids: set[str]) -> list[str]:
    """Return "name (PID)" for each process. Only an administrator can see the owner of every process."""
    process_list, process_count = ctypes.POINTER(WTS_PROCESS_INFOW)(), DWORD()
    check_result(
        wtsapi32.WTSEnumerateProcessesW(None, 0, 1, ctypes.byref(process_list), ctypes.byref(process_count)),
        "list processes",
    )
    try:
        return [
            f"{process.pProcessName} ({process.ProcessId})"
            for process in process_list[: process_count.value]
            if process.pUserSid and format_sid(process.pUserSid) in sids
        ]
    finally:
        wtsapi32.WTSFreeMemory(process_list)
