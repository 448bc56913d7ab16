"""Finds the users, group and stored state that setup manages. Setup and uninstall share these queries."""

from __future__ import annotations

import os
import sys

assert sys.platform == "win32"

from stockade.backends.windows.installation import setup_record
from stockade.backends.windows.installation.setup_record import ACCOUNT_NAMES, GROUP_NAME, Installation
from stockade.backends.windows.win32 import accounts, registry

# Identifies an account as Stockade's. The call that creates the account sets it, so no crash can omit it.
ACCOUNT_COMMENT = "Runs commands for Stockade. Remove with: stockade uninstall"
WINDOWS_NT_KEY = r"SOFTWARE\Microsoft\Windows NT\CurrentVersion"
SPECIAL_ACCOUNTS_KEY = rf"{WINDOWS_NT_KEY}\Winlogon\SpecialAccounts"
HIDDEN_USERS_KEY = rf"{SPECIAL_ACCOUNTS_KEY}\UserList"

ENABLED_FLAGS = (
    accounts.UF_SCRIPT
    | accounts.UF_NORMAL_ACCOUNT
    | accounts.UF_DONT_EXPIRE_PASSWD
    | accounts.UF_PASSWD_CANT_CHANGE
)
DISABLED_FLAGS = ENABLED_FLAGS | accounts.UF_ACCOUNTDISABLE
_COMPARED_FLAGS = (DISABLED_FLAGS | accounts.UF_LOCKOUT | accounts.UF_PASSWD_NOTREQD) & ~accounts.UF_SCRIPT
# The firewall API returns these errors while its service is stopped, disabled or replaced by another product.
FIREWALL_UNAVAILABLE_ERRORS = (1058, 1060, 1062, 1722, 1753)


def get_journal_directory() -> str:
    """Return the directory of the journal for the ACEs that setup adds to shared directories.

    It is in Program Files, because an administrator must not act on a journal that a user can write.
    """
    program_files = registry.read_value(r"SOFTWARE\Microsoft\Windows\CurrentVersion", "ProgramFilesDir")
    return os.path.join(program_files, "Stockade")


def find_principals() -> dict[str, accounts.LocalPrincipal]:
    """Return the users and the group that have Stockade's names, even if Stockade did not create them."""
    principals_by_name = {name: accounts.find_user(name) for name in ACCOUNT_NAMES} | {
        GROUP_NAME: accounts.find_group(GROUP_NAME)
    }
    return {name: principal for name, principal in principals_by_name.items() if principal}


def find_managed_sids() -> dict[str, str]:
    """Return the SIDs, by name, of the users and the group that Stockade created."""
    return {
        name: principal.sid
        for name, principal in find_principals().items()
        if principal.comment == ACCOUNT_COMMENT
    }


def has_flags(account_name: str, expected_flags: int) -> bool:
    user = accounts.find_user(account_name)
    return user is not None and not (user.flags ^ expected_flags) & _COMPARED_FLAGS


def read_installation_if_valid() -> Installation | None:
    """Return the record, or None if it is missing or corrupt. Setup can recreate all of its content."""
    try:
        return setup_record.read_installation()
    except setup_record.CorruptInstallationError:
        return None
