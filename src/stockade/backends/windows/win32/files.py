"""File operations through handles, volume information, and byte-range locks."""

from __future__ import annotations

import ctypes
import errno
import struct
import sys

assert sys.platform == "win32"

from ctypes.wintypes import (
    BOOL,
    BYTE,
    DWORD,
    FILETIME,
    HANDLE,
    LARGE_INTEGER,
    LPCWSTR,
    LPVOID,
    LPWSTR,
    UINT,
    ULARGE_INTEGER,
)

from stockade.backends.windows.win32.api import Handle, Library
from stockade.backends.windows.win32.security import create_security_attributes

FILE_WRITE_ATTRIBUTES = 0x100
FILE_SHARE_READ = 0x1
FILE_SHARE_WRITE = 0x2
FILE_SHARE_DELETE = 0x4
CREATE_NEW = 1
OPEN_EXISTING = 3
OPEN_ALWAYS = 4
FILE_FLAG_OPEN_REPARSE_POINT = 0x200000
FILE_FLAG_BACKUP_SEMANTICS = 0x2000000
FILE_ATTRIBUTE_DIRECTORY = 0x10
FILE_ATTRIBUTE_NORMAL = 0x80
FILE_ATTRIBUTE_REPARSE_POINT = 0x400
FILE_PERSISTENT_ACLS = 0x8
LOCKFILE_FAIL_IMMEDIATELY = 0x1
LOCKFILE_EXCLUSIVE_LOCK = 0x2
ERROR_SHARING_VIOLATION = 32
ERROR_LOCK_VIOLATION = 33
DRIVE_REMOVABLE = 2
DRIVE_FIXED = 3
FILE_DISPOSITION_FLAG_DELETE = 0x1
FILE_DISPOSITION_FLAG_POSIX_SEMANTICS = 0x2
FILE_DISPOSITION_FLAG_IGNORE_READONLY_ATTRIBUTE = 0x10
FileBasicInfo = 0
FileDispositionInfo = 4
FileAttributeTagInfo = 9
FileIdInfo = 18
FileDispositionInfoEx = 21
# Set in the reparse tag of a symlink or junction, but not in the tag of a cloud placeholder.
_NAME_SURROGATE_BIT = 0x20000000
_SHARE_ALL = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE


class BY_HANDLE_FILE_INFORMATION(ctypes.Structure):
    _fields_ = (
        ("dwFileAttributes", DWORD),
        ("ftCreationTime", FILETIME),
        ("ftLastAccessTime", FILETIME),
        ("ftLastWriteTime", FILETIME),
        ("dwVolumeSerialNumber", DWORD),
        ("nFileSizeHigh", DWORD),
        ("nFileSizeLow", DWORD),
        ("nNumberOfLinks", DWORD),
        ("nFileIndexHigh", DWORD),
        ("nFileIndexLow", DWORD),
    )


class FILE_ATTRIBUTE_TAG_INFO(ctypes.Structure):
    _fields_ = (("FileAttributes", DWORD), ("ReparseTag", DWORD))


class FILE_BASIC_INFO(ctypes.Structure):
    _fields_ = (
        ("CreationTime", LARGE_INTEGER),
        ("LastAccessTime", LARGE_INTEGER),
        ("LastWriteTime", LARGE_INTEGER),
        ("ChangeTime", LARGE_INTEGER),
        ("FileAttributes", DWORD),
    )


class FILE_ID_128(ctypes.Structure):
    _fields_ = (("Identifier", BYTE * 16),)


class FILE_ID_INFO(ctypes.Structure):
    _fields_ = (("VolumeSerialNumber", ULARGE_INTEGER), ("FileId", FILE_ID_128))


kernel32 = Library(
    "kernel32",
    CreateFileW=(Handle, LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE),
    CreateDirectoryW=(BOOL, LPCWSTR, LPVOID),
    GetFinalPathNameByHandleW=(DWORD, HANDLE, LPWSTR, DWORD, DWORD),
    GetFileInformationByHandle=(BOOL, HANDLE, LPVOID),
    GetFileInformationByHandleEx=(BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD),
    SetFileInformationByHandle=(BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD),
    GetVolumeInformationByHandleW=(BOOL, HANDLE, LPWSTR, DWORD, LPVOID, LPVOID, LPVOID, LPWSTR, DWORD),
    GetLogicalDrives=(DWORD,),
    GetDriveTypeW=(UINT, LPCWSTR),
    GetSystemDirectoryW=(UINT, LPWSTR, UINT),
    LockFileEx=(BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID),
    UnlockFileEx=(BOOL, HANDLE, DWORD, DWORD, DWORD, LPVOID),
)


def _raise_on_failure(result: object, path: str | None = None) -> None:
    """Raise `OSError` for the thread's last error if `result` is FALSE, NULL or an invalid handle."""
    if not result:
        raise create_os_error(ctypes.get_last_error(), path)


def create_os_error(code: int, path: str | None) -> OSError:
    """Return the subclass of `OSError` that Python would raise for the Windows error `code`."""
    code = ctypes.c_int32(code).value
    return OSError(0, ctypes.FormatError(code).strip().rstrip("."), path, code)


def to_verbatim_path(path: str) -> str:
    """Return the resolved `path` in extended-length form, which has no normalization or MAX_PATH limit."""
    return "\\\\?\\UNC" + path[1:] if path.startswith("\\\\") else "\\\\?\\" + path + "\\" * (len(path) == 2)


def open_path(path: str, access: int, *, share: int = _SHARE_ALL, disposition: int = OPEN_EXISTING) -> Handle:
    """Open a file or a directory. If `path` is a symlink or junction, open the link and not its target."""
    flags = FILE_FLAG_BACKUP_SEMANTICS | FILE_FLAG_OPEN_REPARSE_POINT
    handle: Handle = kernel32.CreateFileW(
        to_verbatim_path(path), access, share, None, disposition, flags, None
    )
    _raise_on_failure(handle, path)
    return handle


def open_resolved_path(path: str, access: int, *, share: int = _SHARE_ALL) -> Handle:
    """Open the resolved `path`, and raise `OSError` if a link has redirected it since it was resolved."""
    handle = open_path(path, access, share=share)
    try:
        if get_final_path(handle).lower().rstrip("\\") != to_verbatim_path(path).lower().rstrip("\\"):
            raise OSError(errno.ELOOP, "the path contains a symlink or junction", path)
    except BaseException:
        handle.close()
        raise
    return handle


def delete_file(handle: Handle) -> None:
    """Delete the opened hard link, without clearing the read-only attribute that the other links share."""
    flags = DWORD(
        FILE_DISPOSITION_FLAG_DELETE
        | FILE_DISPOSITION_FLAG_POSIX_SEMANTICS
        | FILE_DISPOSITION_FLAG_IGNORE_READONLY_ATTRIBUTE
    )
    # Some file systems lack FileDispositionInfoEx. FileDispositionInfo takes one byte, and fails for a
    # read-only file.
    _raise_on_failure(
        _set_information(handle, FileDispositionInfoEx, flags)
        or _set_information(handle, FileDispositionInfo, BYTE(True))
    )


def clear_attributes(handle: Handle) -> None:
    """Clear attributes such as read-only and hidden. The timestamps are 0, which leaves them unchanged."""
    _raise_on_failure(
        _set_information(handle, FileBasicInfo, FILE_BASIC_INFO(FileAttributes=FILE_ATTRIBUTE_NORMAL))
    )


def _set_information(handle: Handle, info_class: int, value: ctypes.Structure | DWORD | BYTE) -> bool:
    return bool(
        kernel32.SetFileInformationByHandle(handle, info_class, ctypes.byref(value), ctypes.sizeof(value))
    )


def create_directory(path: str, descriptor: bytes | None) -> None:
    """Create the directory `path` with `descriptor` atomically, so that it never has another DACL."""
    attributes = create_security_attributes(descriptor)
    _raise_on_failure(kernel32.CreateDirectoryW(to_verbatim_path(path), ctypes.byref(attributes)), path)


def get_final_path(handle: Handle) -> str:
    buffer_length = 512
    while True:
        buffer = ctypes.create_unicode_buffer(buffer_length)
        _raise_on_failure(path_length := kernel32.GetFinalPathNameByHandleW(handle, buffer, buffer_length, 0))
        if path_length < buffer_length:
            return buffer.value
        buffer_length = path_length + 1


def get_file_info(handle: Handle) -> tuple[bool, int, int]:
    """Return whether `handle` is a directory that is not a link, its file ID, and its hard link count."""
    info, tag_info = BY_HANDLE_FILE_INFORMATION(), FILE_ATTRIBUTE_TAG_INFO()
    _raise_on_failure(kernel32.GetFileInformationByHandle(handle, ctypes.byref(info)))
    if info.dwFileAttributes & FILE_ATTRIBUTE_REPARSE_POINT:
        _raise_on_failure(_query_information(handle, FileAttributeTagInfo, tag_info))
    is_link = tag_info.ReparseTag & _NAME_SURROGATE_BIT
    is_directory = bool(info.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) and not is_link
    return is_directory, _get_file_id(handle, info), info.nNumberOfLinks


def _get_file_id(handle: Handle, info: BY_HANDLE_FILE_INFORMATION) -> int:
    """Combine the volume's serial number with the 128-bit file ID, or else with the 64-bit file index.

    The index is not unique on ReFS, which Dev Drives use. On NTFS the two values are equal.
    """
    file_id, id_info = info.nFileIndexHigh << 32 | info.nFileIndexLow, FILE_ID_INFO()
    if _query_information(handle, FileIdInfo, id_info):
        file_id = int.from_bytes(bytes(id_info.FileId), "little")
    high_bits, low_bits = divmod(file_id, 1 << 64)
    return int(high_bits << 96 | info.dwVolumeSerialNumber << 64 | low_bits)


def _query_information(handle: Handle, info_class: int, result: ctypes.Structure) -> bool:
    return bool(
        kernel32.GetFileInformationByHandleEx(handle, info_class, ctypes.byref(result), ctypes.sizeof(result))
    )


def get_file_system_info(path: str) -> tuple[str, bool]:
    """Return the name of the file system that contains `path`, and whether it stores ACLs."""
    flags, name = DWORD(), ctypes.create_unicode_buffer(261)
    with open_path(path, 0) as handle:
        succeeded = kernel32.GetVolumeInformationByHandleW(
            handle, None, 0, None, None, ctypes.byref(flags), name, len(name)
        )
        _raise_on_failure(succeeded, path)
    return name.value, bool(flags.value & FILE_PERSISTENT_ACLS)


def list_local_drives() -> list[str]:
    drive_mask = kernel32.GetLogicalDrives()
    roots = (f"{chr(65 + index)}:\\" for index in range(26) if drive_mask >> index & 1)
    return [root for root in roots if kernel32.GetDriveTypeW(root) in (DRIVE_REMOVABLE, DRIVE_FIXED)]


def get_system_directory() -> str:
    buffer = ctypes.create_unicode_buffer(261)
    _raise_on_failure(kernel32.GetSystemDirectoryW(buffer, len(buffer)))
    return buffer.value


def _create_overlapped(offset: int) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(struct.pack("PPQP", 0, 0, offset, 0))


def lock_byte(handle: Handle, offset: int, *, should_wait: bool) -> bool:
    """Lock the byte at `offset` exclusively. Return False if it is locked and `should_wait` is false."""
    flags = LOCKFILE_EXCLUSIVE_LOCK | (0 if should_wait else LOCKFILE_FAIL_IMMEDIATELY)
    if kernel32.LockFileEx(handle, flags, 0, 1, 0, _create_overlapped(offset)):
        return True
    if should_wait or ctypes.get_last_error() != ERROR_LOCK_VIOLATION:
        raise create_os_error(ctypes.get_last_error(), None)
    return False


def unlock_byte(handle: Handle, offset: int) -> None:
    kernel32.UnlockFileEx(handle, 0, 1, 0, _create_overlapped(offset))
