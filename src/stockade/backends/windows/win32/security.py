"""Tokens, and the security descriptors of open objects. Each descriptor is in self-relative form."""

from __future__ import annotations

import ctypes
import sys

assert sys.platform == "win32"

from ctypes.wintypes import BOOL, DWORD, HANDLE, LPVOID

from stockade.backends.windows.win32.api import (
    DACL_SECURITY_INFORMATION,
    OWNER_SECURITY_INFORMATION,
    SECURITY_ATTRIBUTES,
    Handle,
    Library,
    Win32Error,
    check_result,
    format_sid,
    parse_sddl,
    parse_sid,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

WRITE_DAC = 0x40000
TOKEN_QUERY = 0x8
TOKEN_ALL_ACCESS = 0xF01FF
DISABLE_MAX_PRIVILEGE = 0x1
LUA_TOKEN = 0x4
WRITE_RESTRICTED = 0x8
SE_GROUP_USE_FOR_DENY_ONLY = 0x10
SE_GROUP_LOGON_ID = 0xC0000000
ERROR_INSUFFICIENT_BUFFER = 122
TokenUser = 1
TokenGroups = 2
TokenDefaultDacl = 6
TokenStatistics = 10
TokenRestrictedSids = 11
_CURRENT_PROCESS = HANDLE(-1)


class SID_AND_ATTRIBUTES(ctypes.Structure):
    _fields_ = (("Sid", LPVOID), ("Attributes", DWORD))


class TOKEN_GROUPS(ctypes.Structure):
    _fields_ = (("GroupCount", DWORD), ("Groups", SID_AND_ATTRIBUTES * 1))


class TOKEN_DEFAULT_DACL(ctypes.Structure):
    _fields_ = (("DefaultDacl", LPVOID),)


advapi32 = Library(
    "advapi32",
    OpenProcessToken=(BOOL, HANDLE, DWORD, LPVOID),
    GetTokenInformation=(BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD, LPVOID),
    SetTokenInformation=(BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD),
    CreateRestrictedToken=(BOOL, HANDLE, DWORD, DWORD, LPVOID, DWORD, LPVOID, DWORD, LPVOID, LPVOID),
    ImpersonateLoggedOnUser=(BOOL, HANDLE),
    RevertToSelf=(BOOL,),
    GetKernelObjectSecurity=(BOOL, HANDLE, DWORD, LPVOID, DWORD, LPVOID),
    SetKernelObjectSecurity=(BOOL, HANDLE, DWORD, LPVOID),
)


def create_security_attributes(descriptor: bytes | None) -> SECURITY_ATTRIBUTES:
    """Return a structure that points to a copy of `descriptor` and keeps that copy alive."""
    pointer = ctypes.cast(ctypes.create_string_buffer(descriptor), LPVOID) if descriptor else None
    return SECURITY_ATTRIBUTES(ctypes.sizeof(SECURITY_ATTRIBUTES), pointer, False)


def read_descriptor(handle: HANDLE, security_information: int = DACL_SECURITY_INFORMATION) -> bytes:
    size = DWORD(1024)
    while True:
        buffer = ctypes.create_string_buffer(size.value)
        if advapi32.GetKernelObjectSecurity(
            handle, security_information, buffer, len(buffer), ctypes.byref(size)
        ):
            return buffer.raw
        if ctypes.get_last_error() != ERROR_INSUFFICIENT_BUFFER:
            raise ctypes.WinError(ctypes.get_last_error())


def write_descriptor(
    handle: HANDLE, descriptor: bytes, security_information: int = DACL_SECURITY_INFORMATION
) -> None:
    """Write `descriptor` to the object `handle` only.

    For files Microsoft recommends `SetSecurityInfo`, which also propagates inherited ACEs to the children.
    `filesystem/acl_propagation.py` does that instead.
    """
    if not advapi32.SetKernelObjectSecurity(handle, security_information, descriptor):
        raise ctypes.WinError(ctypes.get_last_error())


def read_owner(handle: HANDLE) -> str:
    descriptor = read_descriptor(handle, OWNER_SECURITY_INFORMATION)
    offset = int.from_bytes(descriptor[4:8], "little")
    return format_sid(descriptor[offset:]) if offset else "no account"


def write_owner(handle: HANDLE, sid: str) -> None:
    write_descriptor(handle, parse_sddl(f"O:{sid}").raw, OWNER_SECURITY_INFORMATION)


def open_current_token(access: int = TOKEN_QUERY) -> Handle:
    token = Handle()
    check_result(
        advapi32.OpenProcessToken(_CURRENT_PROCESS, access, ctypes.byref(token)), "open this process's token"
    )
    return token


def write_token_descriptor(process: HANDLE, descriptor: bytes) -> None:
    with Handle() as token:
        check_result(
            advapi32.OpenProcessToken(process, WRITE_DAC, ctypes.byref(token)), "open a command's token"
        )
        write_descriptor(token, descriptor)


def _get_token_information(token: Handle, info_class: int) -> ctypes.Array[ctypes.c_char]:
    size = DWORD(4096)
    while True:
        buffer = ctypes.create_string_buffer(size.value)
        if advapi32.GetTokenInformation(token, info_class, buffer, len(buffer), ctypes.byref(size)):
            return buffer
        if ctypes.get_last_error() != ERROR_INSUFFICIENT_BUFFER:
            raise Win32Error("read a token")


def get_user_sid(token: Handle) -> str:
    buffer = _get_token_information(token, TokenUser)  # The SID pointer points into this buffer.
    return format_sid(SID_AND_ATTRIBUTES.from_buffer(buffer).Sid)


def get_token_sids(token: Handle, info_class: int = TokenGroups) -> dict[str, int]:
    """Return the attributes of each group, or with `TokenRestrictedSids` of each restricting SID."""
    buffer = _get_token_information(token, info_class)
    array_type = SID_AND_ATTRIBUTES * DWORD.from_buffer(buffer).value
    return {
        format_sid(entry.Sid): entry.Attributes
        for entry in array_type.from_buffer(buffer, TOKEN_GROUPS.Groups.offset)
    }


def get_logon_sids(token: Handle) -> list[str]:
    return [
        sid for sid, flags in get_token_sids(token).items() if flags & SE_GROUP_LOGON_ID == SE_GROUP_LOGON_ID
    ]


def get_logon_id(token: Handle) -> int:
    """Return TOKEN_STATISTICS.AuthenticationId. Unlike the logon SID, it is different for each logon."""
    return int.from_bytes(_get_token_information(token, TokenStatistics).raw[8:16], "little")


def _create_sid_array(sids: Sequence[str]) -> ctypes.Array[SID_AND_ATTRIBUTES] | None:
    entries = [SID_AND_ATTRIBUTES(ctypes.cast(parse_sid(sid), LPVOID), 0) for sid in sids]
    return (SID_AND_ATTRIBUTES * len(entries))(*entries) if entries else None


def create_restricted_token(
    token: Handle, restricting_sids: Sequence[str], deny_only_sids: Sequence[str]
) -> Handle:
    """Return a write-restricted copy of `token` whose only privilege is to bypass traverse checking."""
    restricted_token = Handle()
    succeeded = advapi32.CreateRestrictedToken(
        token,
        DISABLE_MAX_PRIVILEGE | LUA_TOKEN | WRITE_RESTRICTED,
        len(deny_only_sids),
        _create_sid_array(deny_only_sids),
        0,
        None,
        len(restricting_sids),
        _create_sid_array(restricting_sids),
        ctypes.byref(restricted_token),
    )
    check_result(succeeded, "restrict the runner's token", fix="run Stockade outside any other sandbox")
    return restricted_token


def set_default_dacl(token: Handle, descriptor: bytes) -> None:
    dacl = ctypes.create_string_buffer(descriptor[int.from_bytes(descriptor[16:20], "little") :])
    info = TOKEN_DEFAULT_DACL(ctypes.addressof(dacl))
    succeeded = advapi32.SetTokenInformation(token, TokenDefaultDacl, ctypes.byref(info), ctypes.sizeof(info))
    check_result(succeeded, "set a token's default ACL")


class Impersonation:
    """A context in which Windows uses `token` for the access checks of the current thread."""

    def __init__(self, token: Handle) -> None:
        self._token = token

    def __enter__(self) -> None:
        check_result(advapi32.ImpersonateLoggedOnUser(self._token), "impersonate the restricted token")

    def __exit__(self, *_: object) -> None:
        check_result(advapi32.RevertToSelf(), "stop impersonating the restricted token")
