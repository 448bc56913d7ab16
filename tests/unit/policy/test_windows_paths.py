"""The normalization of Windows device and UNC paths, which runs on every platform."""

import pytest

from stockade.policy.base.paths import normalize_windows_path


@pytest.mark.parametrize(
    ("path", "expected_path"),
    [
        ("\\\\?\\C:\\a", "C:\\a"),
        ("//./C:/a", "C:\\a"),
        ("\\??\\C:\\a", "C:\\a"),
        ("\\\\?\\GLOBALROOT\\??\\C:\\a", "C:\\a"),
        ("\\\\.\\Global\\C:\\a", "C:\\a"),
        ("\\\\localhost\\C$\\a", "C:\\a"),
        ("\\\\?\\UNC\\my-pc\\c$", "c:\\"),
        ("\\\\?\\unc\\server\\c$\\a", "\\\\server\\c$\\a"),
        ("\\\\.\\pipe\\a", "\\\\?\\pipe\\a"),
        ("\\\\.\\C:", "\\\\?\\C:"),
    ],
)
def test_device_or_unc_path_is_normalized(path, expected_path):
    assert normalize_windows_path(path, "MY-PC") == expected_path
