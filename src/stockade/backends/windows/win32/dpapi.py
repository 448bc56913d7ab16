"""Password encryption with DPAPI.

The machine's key is used, because setup may run as a different account from the one that decrypts. Every
local account can therefore decrypt a blob that it can read: only the ACL of the storage protects the blob.
"""

from __future__ import annotations

import ctypes
import sys
from ctypes.wintypes import BOOL, DWORD, LPCWSTR, LPVOID

assert sys.platform == "win32"

from stockade.backends.windows.win32.api import Library, check_result, kernel32

CRYPTPROTECT_UI_FORBIDDEN = 0x1
CRYPTPROTECT_LOCAL_MACHINE = 0x4


class CRYPT_INTEGER_BLOB(ctypes.Structure):
    _fields_ = (("cbData", DWORD), ("pbData", LPVOID))


_BLOB_POINTER = ctypes.POINTER(CRYPT_INTEGER_BLOB)
crypt32 = Library(
    "crypt32",
    CryptProtectData=(BOOL, _BLOB_POINTER, LPCWSTR, _BLOB_POINTER, LPVOID, LPVOID, DWORD, _BLOB_POINTER),
    CryptUnprotectData=(BOOL, _BLOB_POINTER, LPVOID, _BLOB_POINTER, LPVOID, LPVOID, DWORD, _BLOB_POINTER),
)


def encrypt_password(password: bytes, account_name: str) -> bytes:
    return _call_dpapi("CryptProtectData", CRYPTPROTECT_LOCAL_MACHINE, password, "encrypt", account_name)


def decrypt_password(encrypted_password: bytes, account_name: str) -> bytes:
    return _call_dpapi("CryptUnprotectData", 0, encrypted_password, "decrypt", account_name)


def _call_dpapi(function_name: str, flags: int, data: bytes, action: str, account_name: str) -> bytes:
    input_blob = CRYPT_INTEGER_BLOB(len(data), ctypes.cast(ctypes.c_char_p(data), LPVOID))
    output_blob = CRYPT_INTEGER_BLOB()
    succeeded = getattr(crypt32, function_name)(
        input_blob, None, None, None, None, flags | CRYPTPROTECT_UI_FORBIDDEN, output_blob
    )
    check_result(
        succeeded,
        f"{action} the password of",
        account_name,
        fix="run `stockade setup`, which resets the password",
    )
    try:
        return ctypes.string_at(output_blob.pbData, output_blob.cbData)
    finally:
        kernel32.LocalFree(output_blob.pbData)
