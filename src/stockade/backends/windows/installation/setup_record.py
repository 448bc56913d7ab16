"""The installation record: one registry value that setup writes, and that only enrolled users may read.

The record is machine-wide because the accounts are. It is in the registry because a standard user can create
a directory in ProgramData but not a key under HKLM\\SOFTWARE, and because a value is replaced atomically.
"""

from __future__ import annotations

import sys

from stockade.backends.windows.plan.account_kinds import LOOPBACK, OFFLINE, ONLINE
from stockade.common.errors import SetupRequired
from stockade.common.record import Record

# Only an administrator can list WFP filters, so the version also identifies the filters that setup added.
# Version 1 has the same lines, but its setup did not add the filters that block UDP.
FORMAT_VERSION = 2
REGISTRY_KEY = r"SOFTWARE\Stockade"
REGISTRY_VALUE_NAME = "Installation"

GROUP_NAME = "StockadeUsers"
# Each open sandbox has its own account, because a process can take the token of any process of its account.
ACCOUNT_NAMES = tuple(
    f"{account_kind}{number if number > 1 else ''}"
    for account_kind, account_count in ((OFFLINE, 8), (LOOPBACK, 4), (ONLINE, 4))
    for number in range(1, account_count + 1)
)


class Account(Record):
    name: str
    sid: str
    encrypted_password: bytes

    def decrypt_password(self) -> str:
        if sys.platform != "win32":
            raise SetupRequired(f"the password of {self.name} can be decrypted only on Windows")
        from stockade.backends.windows.win32 import dpapi

        return dpapi.decrypt_password(self.encrypted_password, self.name).decode()

    def __repr__(self) -> str:
        # The encrypted password is omitted, because any local account that reads it in a log can decrypt it.
        return f"Account({self.name!r}, {self.sid!r})"


class Installation(Record):
    group_sid: str
    accounts: tuple[Account, ...]  # In the order of ACCOUNT_NAMES.
    proxy_ports: range
    owner_sids: tuple[str, ...]  # The users and groups for which setup has run.
    waivers: tuple[str, ...]
    is_finished: bool
    format_version: int = FORMAT_VERSION

    def get_accounts(self, account_kind: str) -> list[Account]:
        return [account for account in self.accounts if account.name.startswith(account_kind)]

    def to_lines(self) -> list[str]:
        """Return the strings of the REG_MULTI_SZ registry value."""
        return [
            f"format {self.format_version}",
            f"group {self.group_sid}",
            *(
                f"{account.name} {account.sid} {account.encrypted_password.hex()}"
                for account in self.accounts
            ),
            f"ports {self.proxy_ports.start} {self.proxy_ports.stop}",
            " ".join(("owners", *self.owner_sids)),
            " ".join(("waivers", *self.waivers)),
            f"finished {self.is_finished:d}",
        ]

    @classmethod
    def from_lines(cls, lines: object) -> Installation:
        """Parse the registry value. Raises `CorruptInstallationError` or `NewerInstallationError`."""
        try:
            if not isinstance(lines, list):
                raise ValueError
            fields = {name: values for name, *values in map(str.split, lines)}
            if (format_version := int(*fields["format"])) > FORMAT_VERSION:
                raise NewerInstallationError(
                    f"HKLM\\{REGISTRY_KEY} was written by a newer Stockade (format {format_version}).\n"
                    "Fix: upgrade Stockade"
                )
            accounts = (
                Account(name, fields[name][0], bytes.fromhex(fields[name][1])) for name in ACCOUNT_NAMES
            )
            start_port, stop_port = map(int, fields["ports"])
            return cls(
                fields["group"][0],
                tuple(accounts),
                range(start_port, stop_port),
                tuple(fields["owners"]),
                tuple(fields["waivers"]),
                fields["finished"] == ["1"],
                format_version,
            )
        except (LookupError, TypeError, ValueError):
            raise CorruptInstallationError(
                f"the value {REGISTRY_VALUE_NAME} of HKLM\\{REGISTRY_KEY} is corrupt.\n"
                "Fix: run `stockade setup`, which rebuilds the value"
            ) from None


class CorruptInstallationError(SetupRequired):
    """The record cannot be parsed. Setup may replace it."""


class NewerInstallationError(SetupRequired):
    """A newer version of Stockade wrote the record, so this version must not modify it."""


def read_installation() -> Installation | None:
    """Return the record, even if it is unfinished, or None if setup has not run for the current user."""
    if sys.platform != "win32":
        return None
    import winreg

    try:
        with winreg.OpenKey(
            winreg.HKEY_LOCAL_MACHINE, REGISTRY_KEY, 0, winreg.KEY_READ | winreg.KEY_WOW64_64KEY
        ) as key:
            lines, _ = winreg.QueryValueEx(key, REGISTRY_VALUE_NAME)
    except (FileNotFoundError, PermissionError):
        return None
    return Installation.from_lines(lines)


def load_finished_installation() -> Installation | None:
    """Return the record, or None before setup. Raises `SetupRequired` if it is unfinished or outdated."""
    installation = read_installation()
    if installation and not installation.is_finished:
        raise SetupRequired("the last setup or uninstall did not finish.\nFix: run `stockade setup`")
    if installation and installation.format_version < FORMAT_VERSION:
        raise SetupRequired(
            "this computer was set up by an earlier Stockade, and lacks some network filters.\n"
            "Fix: run `stockade setup`, which adds them"
        )
    return installation
