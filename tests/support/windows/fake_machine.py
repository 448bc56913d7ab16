"""The machine that the setup tests modify: `FakeWindows`, and a temporary key of the real registry."""

import contextlib
import os
import re
import sys
import winreg

import pytest
from support.windows.fake_windows import FakeWindows

from stockade.backends.windows.installation import setup_record
from stockade.backends.windows.plan.account_kinds import LOOPBACK, OFFLINE, ONLINE
from stockade.backends.windows.setup import install, passwords, principals, uninstall

assert sys.platform == "win32"

HKLM = winreg.HKEY_LOCAL_MACHINE
TEST_ROOT_KEY = rf"SOFTWARE\StockadeTest{os.getpid()}"


def patch_account_names(monkeypatch, account_names):
    for module in (setup_record, install, principals, passwords, uninstall):
        monkeypatch.setattr(module, "ACCOUNT_NAMES", account_names)


@pytest.fixture
def windows(monkeypatch):
    # One account of each kind is sufficient, because setup performs the same steps for the others.
    patch_account_names(monkeypatch, (OFFLINE, LOOPBACK, ONLINE))
    for name in ("WINDOWS_NT_KEY", "SPECIAL_ACCOUNTS_KEY", "HIDDEN_USERS_KEY"):
        monkeypatch.setattr(principals, name, getattr(principals, name).replace("SOFTWARE", TEST_ROOT_KEY))
    monkeypatch.setattr(setup_record, "REGISTRY_KEY", rf"{TEST_ROOT_KEY}\Stockade")
    monkeypatch.setattr(install, "_PRODUCT_OPTIONS_KEY", TEST_ROOT_KEY)
    fake_windows = FakeWindows(monkeypatch)
    _delete_key_tree(TEST_ROOT_KEY)
    for key_name in ("Winlogon", "ProfileList"):
        winreg.CreateKey(HKLM, rf"{principals.WINDOWS_NT_KEY}\{key_name}").Close()
    yield fake_windows
    _delete_key_tree(TEST_ROOT_KEY)
    assert fake_windows.callback_exceptions == []
    assert fake_windows.allocations == {}, "a buffer, handle or COM reference was leaked"


def _list_subkeys(key_path):
    with winreg.OpenKey(HKLM, key_path) as key:
        return [rf"{key_path}\{winreg.EnumKey(key, index)}" for index in range(winreg.QueryInfoKey(key)[0])]


def _delete_key_tree(key_path):
    with contextlib.suppress(FileNotFoundError):
        for subkey_path in _list_subkeys(key_path):
            _delete_key_tree(subkey_path)
        winreg.DeleteKey(HKLM, key_path)


def _read_key_tree(key_path):
    with winreg.OpenKey(HKLM, key_path) as key:
        values = [winreg.EnumValue(key, index) for index in range(winreg.QueryInfoKey(key)[1])]
    return key_path, sorted(values), [_read_key_tree(subkey_path) for subkey_path in _list_subkeys(key_path)]


def snapshot_machine(fake_windows):
    """Return all state that setup can change, as text with names instead of SIDs and without passwords."""
    users, groups = fake_windows.users, fake_windows.groups
    snapshot = repr(
        (
            sorted((name, user.comment, user.flags) for name, user in users.items()),
            [
                (group_name, [name for name in sorted(users) if users[name].sid in group.members])
                for group_name, group in groups.items()
            ],
            {sid: sorted(rights) for sid, rights in fake_windows.rights.items()},
            fake_windows.sublayers,
            sorted(fake_windows.filters),
            sorted((name, fake_windows.count_block_filters(user.sid)) for name, user in users.items()),
            [
                sorted(rule.items())
                for rule in sorted(fake_windows.firewall_rules, key=lambda rule: rule["Name"])
            ],
            _read_key_tree(TEST_ROOT_KEY),
        )
    )
    for name, principal in (users | groups).items():
        snapshot = snapshot.replace(principal.sid, f"<{name}>")
    return re.sub(r"[0-9a-f]{100,}", "<encrypted password>", snapshot)
