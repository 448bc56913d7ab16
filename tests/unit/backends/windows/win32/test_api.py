"""The shared base of the bindings: errors, DLL loading, handles and GUIDs. Also covers DPAPI."""

import shutil
import uuid
from ctypes.wintypes import DWORD

import pytest
from support.marks import require_platform

require_platform("win32")

import _winapi

from stockade.backends.windows.win32 import api, dpapi
from stockade.backends.windows.win32.files import get_system_directory


def test_win32_error_message_has_action_subject_code_and_fix():
    error = api.Win32Error("log on as", "Some\x1b[2Jone", 0x80070000 + 1385)
    assert error.code == 1385
    assert str(error).startswith("could not log on as Some\\x1b[2Jone: ")
    assert "(Windows error 1385).\nFix: ask your administrator" in str(error)


def test_dll_in_current_directory_is_not_loaded(tmp_path, monkeypatch):
    shutil.copyfile(f"{get_system_directory()}\\version.dll", tmp_path / "untrusted.dll")
    monkeypatch.chdir(tmp_path)
    assert api.Library("version", GetFileVersionInfoSizeW=(DWORD,)).GetFileVersionInfoSizeW
    with pytest.raises(FileNotFoundError):
        _ = api.Library("untrusted", GetFileVersionInfoSizeW=(DWORD,)).GetFileVersionInfoSizeW


def test_handle_is_closed_once():
    read_end, write_end = map(api.Handle, _winapi.CreatePipe(None, 0))
    with read_end, write_end:
        write_end.close()
        with pytest.raises(BrokenPipeError):
            _winapi.ReadFile(read_end.value, 1)
    assert not (read_end or write_end or api.Handle(-1))


def test_guid_uses_windows_byte_order():
    text = "c38d57d1-05a7-4c33-904f-7fbceee60e82"
    assert (bytes(api.GUID.parse(text)), str(api.GUID.parse(text))) == (uuid.UUID(text).bytes_le, text)


def test_corrupt_encrypted_password_raises_error_with_account_name():
    encrypted_password = dpapi.encrypt_password(b"a\0secret", "Someone")
    assert dpapi.decrypt_password(encrypted_password, "Someone") == b"a\0secret"
    with pytest.raises(api.Win32Error, match=r"(?s)decrypt the password of Someone.*stockade setup"):
        dpapi.decrypt_password(encrypted_password[:-4], "Someone")
